//! Where a dataset's chunks are, by each of the six kinds of index.

use foldhash::HashMap;

use super::btree;
use super::file::{Hdf5, Structure, malformed};
use super::types::Dataspace;
use crate::error::{Error, Result};
use crate::model::element_count;

const WHAT: &str = "chunk index";

/// A chunk in the file.
#[derive(Clone, Copy)]
pub struct StoredChunk {
    pub address: u64,
    pub len: u64,
    /// A bit for each filter that was not applied to it.
    pub skipped_filters: u64,
}

pub enum IndexKind {
    OldBtree,
    /// The address is that of the only chunk. If it is filtered, this is its length and its mask.
    Single(Option<(u64, u64)>),
    /// The chunks lie end to end.
    Implicit,
    FixedArray,
    ExtensibleArray,
    Btree,
}

pub struct ChunkIndex {
    kind: IndexKind,
    address: Option<u64>,
    pub chunk_shape: Vec<u64>,
    /// The bytes of a chunk with no filters.
    pub chunk_len: u64,
    /// The axes in the order that chunks are numbered by, each with its number of chunks.
    numbering: Vec<(usize, u64)>,
}

/// Chunks by their numbers.
pub type Chunks = HashMap<u64, StoredChunk>;

impl ChunkIndex {
    pub fn new(
        kind: IndexKind,
        address: Option<u64>,
        chunk_shape: Vec<u64>,
        space: &Dataspace,
        width: u64,
    ) -> Result<Self> {
        let is_of_its_rank = !chunk_shape.is_empty() && chunk_shape.len() == space.shape.len();
        if !is_of_its_rank || chunk_shape.contains(&0) {
            return Err(malformed(WHAT));
        }
        // Arrays leave room for all that the dataset may grow to.
        let is_tree = matches!(kind, IndexKind::OldBtree | IndexKind::Btree);
        let count = |axis: usize| {
            let room = if is_tree { 0 } else { space.max_shape[axis].unwrap_or(0) };
            room.max(space.shape[axis]).div_ceil(chunk_shape[axis])
        };
        let mut numbering: Vec<_> = (0..chunk_shape.len()).map(|at| (at, count(at))).collect();
        // The axis with no limit comes first.
        numbering.sort_by_key(|(axis, _)| space.max_shape[*axis].is_some());
        element_count(&Vec::from_iter(numbering.iter().map(|(_, count)| *count)))?;
        let chunk_len = element_count(&chunk_shape)?.saturating_mul(width);
        Ok(Self { kind, address, chunk_shape, chunk_len, numbering })
    }

    /// The number of the chunk at `position`, which counts chunks, if the dataset reaches there.
    pub fn number(&self, position: &[u64]) -> Option<u64> {
        self.numbering.iter().try_fold(0, |number, &(axis, count)| {
            (position[axis] < count).then(|| number * count + position[axis])
        })
    }

    pub fn read(&self, file: &Hdf5) -> Result<Chunks> {
        let mut reading = IndexReader { file, index: self, chunks: Chunks::default() };
        let Some(address) = self.address else { return Ok(reading.chunks) };
        match self.kind {
            IndexKind::OldBtree => reading.old_btree(address)?,
            IndexKind::Single(filtered) => {
                let (len, skipped_filters) = filtered.unwrap_or((self.chunk_len, 0));
                reading.chunks.insert(0, StoredChunk { address, len, skipped_filters });
            }
            IndexKind::Implicit => reading.implicit(address)?,
            IndexKind::FixedArray => reading.fixed_array(address)?,
            IndexKind::ExtensibleArray => reading.extensible_array(address)?,
            IndexKind::Btree => reading.btree(address)?,
        }
        Ok(reading.chunks)
    }
}

struct IndexReader<'a> {
    file: &'a Hdf5,
    index: &'a ChunkIndex,
    chunks: Chunks,
}

/// What the blocks of one array have in common.
#[derive(Clone, Copy)]
struct Paging {
    entry_len: u64,
    /// A block with more entries than this has them in pages, which follow it.
    page_entries: u64,
}

impl Paging {
    fn new(entry_len: u8, page_bits: u8) -> Result<Self> {
        if entry_len == 0 || page_bits > 32 {
            return Err(malformed(WHAT));
        }
        Ok(Self { entry_len: entry_len.into(), page_entries: 1 << page_bits })
    }

    fn pages(self, entries: u64) -> u64 {
        if entries > self.page_entries { entries.div_ceil(self.page_entries) } else { 0 }
    }
}

impl IndexReader<'_> {
    fn add_at(&mut self, position: &[u64], chunk: Option<StoredChunk>) {
        self.chunks.extend(self.index.number(position).zip(chunk));
    }

    fn old_btree(&mut self, root: u64) -> Result<()> {
        let chunk_shape = &self.index.chunk_shape;
        for (mut key, address) in btree::leaves(self.file, root, 16 + 8 * chunk_shape.len() as u64)?
        {
            let chunk =
                StoredChunk { address, len: key.number(4)?, skipped_filters: key.number(4)? };
            let position = chunk_shape.iter().map(|size| Ok(key.number(8)? / size));
            self.add_at(&position.collect::<Result<Vec<_>>>()?, Some(chunk));
        }
        Ok(())
    }

    fn btree(&mut self, header: u64) -> Result<()> {
        let rank = self.index.chunk_shape.len() as u64;
        for mut record in btree::records(self.file, header)? {
            let chunk = self.entry(record.part(record.left().saturating_sub(8 * rank))?)?;
            let position = (0..rank).map(|_| record.number(8)).collect::<Result<Vec<_>>>()?;
            self.add_at(&position, chunk);
        }
        Ok(())
    }

    fn implicit(&mut self, start: u64) -> Result<()> {
        let len = self.index.chunk_len;
        let count: u64 = self.index.numbering.iter().map(|(_, count)| count).product();
        self.file.span(start, count.saturating_mul(len))?;
        self.file.spend(count.saturating_mul(8))?;
        let chunk =
            |at: u64| (at, StoredChunk { address: start + at * len, len, skipped_filters: 0 });
        self.chunks.extend((0..count).map(chunk));
        Ok(())
    }

    /// An address, and then, if there are filters, a length and a mask.
    fn entry(&self, mut entry: Structure) -> Result<Option<StoredChunk>> {
        let Some(address) = entry.address()? else { return Ok(None) };
        let (len, skipped_filters) = match entry.left() {
            0 => (self.index.chunk_len, 0),
            left => (entry.number(left.saturating_sub(4))?, entry.number(4)?),
        };
        Ok(Some(StoredChunk { address, len, skipped_filters }))
    }

    fn add_entries(
        &mut self,
        paging: Paging,
        block: &mut Structure,
        first: u64,
        count: u64,
    ) -> Result<()> {
        for at in 0..count {
            let chunk = self.entry(block.part(paging.entry_len)?)?;
            self.chunks.extend(chunk.map(|chunk| (first.saturating_add(at), chunk)));
        }
        Ok(())
    }

    /// Adds `count` entries that lie in pages from `start`. `is_written` takes a page's number.
    fn add_pages(
        &mut self,
        paging: Paging,
        start: u64,
        (first, count): (u64, u64),
        is_written: impl Fn(u64) -> bool,
    ) -> Result<()> {
        for page in (0..paging.pages(count)).filter(|&page| is_written(page)) {
            let before = page * paging.page_entries;
            let entries = paging.page_entries.min(count - before);
            let offset = page.saturating_mul(paging.page_entries * paging.entry_len + 4);
            let len = entries * paging.entry_len;
            let mut block = self.file.read_summed(start.saturating_add(offset), len, WHAT)?;
            self.add_entries(paging, &mut block, first.saturating_add(before), entries)?;
        }
        Ok(())
    }

    /// Reads a block that has `len` bytes after its signature, version, client and owner.
    fn block(&self, address: u64, signature: &[u8; 4], len: u64) -> Result<Structure> {
        let mut block =
            self.file.read_summed(address, len.saturating_add(self.prefix_len()), WHAT)?;
        block = block.signed(signature)?;
        block.skip(self.prefix_len() - 4).map(|()| block)
    }

    fn prefix_len(&self) -> u64 {
        6 + self.file.address_width
    }

    fn fixed_array(&mut self, header: u64) -> Result<()> {
        let len = 8 + self.file.length_width + self.file.address_width;
        let mut header = self.file.read_summed(header, len, WHAT)?.signed(b"FAHD")?;
        header.skip(2)?;
        let paging = Paging::new(header.byte()?, header.byte()?)?;
        let count = header.length()?;
        let Some(address) = header.address()? else { return Ok(()) };
        let bitmap_len = paging.pages(count).div_ceil(8);
        if bitmap_len == 0 {
            let mut block = self.block(address, b"FADB", count * paging.entry_len)?;
            return self.add_entries(paging, &mut block, 0, count);
        }
        let bitmap = self.block(address, b"FADB", bitmap_len)?;
        let start = address + self.prefix_len() + bitmap_len + 4;
        self.add_pages(paging, start, (0, count), |page| is_set(bitmap.rest(), page))
    }

    /// The index block has the first entries, then the addresses of the first data blocks, and then
    /// those of tables of further ones. By turns, each level has twice the blocks, or blocks twice as long.
    fn extensible_array(&mut self, header: u64) -> Result<()> {
        let width = self.file.address_width;
        let len = 12 + 6 * self.file.length_width + width;
        let mut header = self.file.read_summed(header, len, WHAT)?.signed(b"EAHD")?;
        let &[
            _,
            _,
            entry_len,
            bits @ 1..=48,
            own_entries,
            least_entries @ (1..),
            least_blocks @ (1..),
            page_bits,
        ] = header.take(8)?
        else {
            return Err(malformed(WHAT));
        };
        let paging = Paging::new(entry_len, page_bits)?;
        header.skip(6 * self.file.length_width)?;
        let Some(address) = header.address()? else { return Ok(()) };
        let levels = (1 + u32::from(bits)).saturating_sub(least_entries.ilog2());
        let own_levels = 2 * least_blocks.ilog2();
        let addresses =
            2 * (u64::from(least_blocks) - 1) + u64::from(levels.saturating_sub(own_levels));
        let mut first = u64::from(own_entries);
        let mut index =
            self.block(address, b"EAIB", first * paging.entry_len + addresses * width)?;
        self.add_entries(paging, &mut index, 0, first)?;
        for level in 0..levels {
            let level_of = Level {
                paging,
                first,
                blocks: 1 << (level / 2),
                entries: u64::from(least_entries) << level.div_ceil(2),
                offset_width: u64::from(bits).div_ceil(8),
            };
            if level < own_levels {
                self.add_level(&level_of, &mut index, &[])?;
            } else if let Some(table) = index.address()? {
                let bitmap_len = level_of.blocks * paging.pages(level_of.entries).div_ceil(8);
                let len = level_of.offset_width + bitmap_len + level_of.blocks * width;
                let mut table = self.block(table, b"EASB", len)?;
                table.skip(level_of.offset_width)?;
                let bitmap = table.part(bitmap_len)?;
                self.add_level(&level_of, &mut table, bitmap.rest())?;
            }
            first += level_of.blocks * level_of.entries;
        }
        Ok(())
    }

    fn add_level(&mut self, level: &Level, addresses: &mut Structure, bitmap: &[u8]) -> Result<()> {
        let Level { paging, entries, offset_width, .. } = *level;
        let pages = paging.pages(entries);
        if pages > 0 && bitmap.is_empty() {
            return Err(Error::unsupported("a chunk index with such small pages is not read"));
        }
        for at in 0..level.blocks {
            let Some(address) = addresses.address()? else { continue };
            let first = level.first + at * entries;
            if pages == 0 {
                let mut block =
                    self.block(address, b"EADB", offset_width + entries * paging.entry_len)?;
                block.skip(offset_width)?;
                self.add_entries(paging, &mut block, first, entries)?;
            } else {
                let start = address.saturating_add(self.prefix_len() + offset_width + 4);
                self.add_pages(paging, start, (first, entries), |page| {
                    is_set(bitmap, at * pages + page)
                })?;
            }
        }
        Ok(())
    }
}

/// The data blocks of an extensible array that are of one size.
struct Level {
    paging: Paging,
    /// The number of its first entry.
    first: u64,
    blocks: u64,
    /// In each block.
    entries: u64,
    offset_width: u64,
}

fn is_set(bitmap: &[u8], bit: u64) -> bool {
    bitmap.get((bit / 8) as usize).is_some_and(|byte| byte & (0x80 >> (bit % 8)) != 0)
}
