//! The decoded bytes of one chunk. Nothing is read for it, not even a shard's index, until they are.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::metadata::{ChunkEncoding, ShardIndex};
use crate::error::{Error, Result};
use crate::source::compressed::{Inflater, Spill};
use crate::source::{Source, Span};

const CHECKSUM_BYTES: u64 = 4;
/// An offset and a length.
const INDEX_ENTRY_BYTES: u64 = 16;

/// Several chunks under one key, with an index of them.
pub struct Shard {
    bytes: Span,
    stored_index: Span,
    has_checksum: bool,
    index: OnceLock<Vec<u8>>,
    /// The element that an absent chunk is full of, or why none may be absent.
    fill: Result<Vec<u8>>,
}

impl Shard {
    pub fn new(
        bytes: Span,
        layout: ShardIndex,
        chunk_count: u64,
        fill: Result<Vec<u8>>,
    ) -> Result<Self> {
        let ShardIndex { is_at_start, has_checksum } = layout;
        let trailer = if has_checksum { CHECKSUM_BYTES } else { 0 };
        let len = chunk_count.saturating_mul(INDEX_ENTRY_BYTES).saturating_add(trailer);
        let start = if is_at_start { 0 } else { bytes.len().saturating_sub(len) };
        let stored_index = bytes.slice(start, len)?;
        Ok(Self { bytes, stored_index, has_checksum, index: OnceLock::new(), fill })
    }

    fn chunk(&self, number: u64) -> Result<Option<Span>> {
        let index = match self.index.get() {
            Some(index) => index,
            // A failure is not kept, since it may be a server's.
            None => {
                let index = checked(&self.stored_index, self.has_checksum)?.to_vec()?;
                self.index.get_or_init(|| index)
            }
        };
        let words = index.as_chunks::<8>().0;
        match [0, 1].map(|at| u64::from_le_bytes(words[2 * number as usize + at])) {
            [u64::MAX, u64::MAX] => Ok(None),
            [offset, len] => self.bytes.slice(offset, len).map(Some),
        }
    }
}

/// `bytes` without the checksum that may end them, and held to it.
fn checked(bytes: &Span, has_checksum: bool) -> Result<Span> {
    if !has_checksum {
        return Ok(bytes.clone());
    }
    let len = bytes.len().saturating_sub(CHECKSUM_BYTES);
    let mut saved = [0; CHECKSUM_BYTES as usize];
    bytes.read_at(len, &mut saved)?;
    Ok(bytes.slice(0, len)?.with_crc32c(u32::from_le_bytes(saved)))
}

pub enum Holder {
    Alone(Span),
    InShard(Arc<Shard>, u64),
}

pub struct Chunk {
    stored: Holder,
    has_checksum: bool,
    whole_len: u64,
    /// At the array's edge, the rest is padding.
    used_len: u64,
    inflater: Option<Inflater>,
    spill: Arc<Spill>,
    /// `None` inside, if its shard does not have it.
    body: OnceLock<Option<Span>>,
}

impl Chunk {
    /// The first `used_len` of the `whole_len` bytes that `stored` stands for.
    pub fn span(
        stored: Holder,
        encoding: ChunkEncoding,
        whole_len: u64,
        used_len: u64,
        spill: &Arc<Spill>,
    ) -> Result<Span> {
        if let Holder::Alone(bytes) = &stored
            && encoding == ChunkEncoding::default()
        {
            return require_len(bytes, whole_len).map(|()| bytes.clone());
        }
        Ok(Span::whole(Arc::new(Self {
            stored,
            has_checksum: encoding.has_checksum,
            whole_len,
            used_len,
            inflater: encoding.codec.map(|codec| Inflater::of_a_chunk(codec, whole_len)),
            spill: spill.clone(),
            body: OnceLock::new(),
        })))
    }

    fn container(&self) -> &Span {
        match &self.stored {
            Holder::Alone(bytes) => bytes,
            Holder::InShard(shard, _) => &shard.bytes,
        }
    }

    fn body(&self) -> Result<Option<&Span>> {
        if let Some(body) = self.body.get() {
            return Ok(body.as_ref());
        }
        let stored = match &self.stored {
            Holder::Alone(bytes) => Some(bytes.clone()),
            Holder::InShard(shard, number) => shard.chunk(*number)?,
        };
        let body = stored.map(|stored| checked(&stored, self.has_checksum)).transpose()?;
        if let (Some(body), None) = (&body, &self.inflater) {
            require_len(body, self.whole_len)?;
        }
        Ok(self.body.get_or_init(|| body).as_ref())
    }
}

fn require_len(raw: &Span, len: u64) -> Result<()> {
    raw.require(0, len)?;
    if raw.len() > len {
        let message = format!("a chunk has {} bytes, and should have {len}", raw.len());
        return Err(Error::damaged(message).in_file(raw.file()));
    }
    Ok(())
}

impl Source for Chunk {
    fn file(&self) -> &str {
        self.container().file()
    }

    fn len(&self) -> u64 {
        self.used_len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        match (self.body()?, &self.inflater, &self.stored) {
            (Some(body), Some(inflater), _) => {
                inflater.read_at(body, self.used_len, &self.spill, offset, buffer)
            }
            (Some(body), None, _) => body.read_at(offset, buffer),
            (None, _, Holder::InShard(shard, _)) => {
                let fill = shard.fill.as_ref().map_err(Error::clone)?;
                let pattern = fill.iter().cycle().skip(offset as usize % fill.len());
                buffer.iter_mut().zip(pattern).for_each(|(byte, fill)| *byte = *fill);
                Ok(())
            }
            (None, _, Holder::Alone(_)) => unreachable!("only a shard lacks chunks"),
        }
    }

    /// Where a part of a stream lies is not known, so only a chunk that is wanted whole is fetched.
    fn expect(&self, range: Range<u64>) {
        if range == (0..self.used_len) && self.container().len() / 2 <= self.whole_len {
            self.container().expect(0, u64::MAX);
        }
    }

    fn is_sequential(&self) -> bool {
        self.inflater.is_some()
    }

    fn compressed_len(&self) -> Option<u64> {
        self.inflater.is_some().then(|| self.container().len())
    }

    fn verify(&self) -> Result<()> {
        self.body()?.map_or(Ok(()), Span::verify)
    }
}
