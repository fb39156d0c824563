//! The fractal heap, where an object with many links or attributes keeps them, and the global
//! heap, where strings are.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::btree;
use super::checksum::is_lookup3;
use super::file::{Hdf5, Structure, malformed, width_for};
use crate::error::{Error, Result};

const WHAT: &str = "fractal heap";

pub struct FractalHeap<'a> {
    file: &'a Hdf5,
    has_checksums: bool,
    /// The B-tree of objects that are too large for a block.
    huge: Option<u64>,
    /// The blocks in a row. They are of `first_block_len` in two rows, and then double with each.
    columns: u64,
    first_block_len: u64,
    /// A larger block is a table of further blocks.
    max_block_len: u64,
    offset_width: u64,
    len_width: u64,
    root: Option<u64>,
    root_is_table: bool,
    blocks: HashMap<u64, Vec<u8>>,
}

impl<'a> FractalHeap<'a> {
    pub fn read(file: &'a Hdf5, address: u64) -> Result<Self> {
        let addresses = file.address_width;
        let lengths = file.length_width;
        let len = 22 + 12 * lengths + 3 * addresses;
        let mut header = file.read_summed(address, len, WHAT)?.signed(b"FRHP")?;
        header.skip(5)?;
        let has_checksums = header.byte()? & 2 != 0;
        let max_object_len = header.number(4)?;
        header.skip(lengths)?;
        let huge = header.address()?;
        header.skip(9 * lengths + addresses)?;
        let columns = header.number(2)?;
        let first_block_len = header.length()?;
        let max_block_len = header.length()?;
        let offset_width = header.number(2)?.div_ceil(8);
        header.skip(2)?;
        if columns == 0 || !(1..=max_block_len.min(1 << 32)).contains(&first_block_len) {
            return Err(malformed(WHAT));
        }
        Ok(Self {
            file,
            has_checksums,
            huge,
            columns,
            first_block_len,
            max_block_len,
            offset_width,
            len_width: width_for(max_object_len).min(max_block_len.ilog2().div_ceil(8).into()),
            root: header.address()?,
            root_is_table: header.number(2)? > 0,
            blocks: HashMap::default(),
        })
    }

    pub fn object(&mut self, mut id: Structure) -> Result<Structure> {
        let first = id.byte()?;
        match first >> 4 {
            0 => self.in_block(id.number(self.offset_width)?, id.number(self.len_width)?),
            1 => self.huge_object(id.number(id.left().min(8))?),
            2 => id.part(u64::from(first & 15) + 1),
            _ => Err(malformed(WHAT)),
        }
    }

    fn huge_object(&self, wanted: u64) -> Result<Structure> {
        for mut record in btree::records(self.file, self.huge.ok_or_else(|| malformed(WHAT))?)? {
            let address = record.required_address()?;
            let len = record.length()?;
            if record.length()? == wanted {
                return self.file.read(address, len, WHAT);
            }
        }
        Err(malformed(WHAT))
    }

    fn in_block(&mut self, offset: u64, len: u64) -> Result<Structure> {
        let (address, block_len, offset) = self.locate(offset)?;
        if !self.blocks.contains_key(&address) {
            self.blocks.insert(address, self.block(address, block_len)?);
        }
        self.file.spend(len)?;
        let rest = self.blocks[&address].get(offset as usize..);
        let object = rest.and_then(|rest| rest.get(..len as usize));
        Ok(self.file.fields(object.ok_or_else(|| malformed(WHAT))?.to_vec(), WHAT))
    }

    /// The bytes of a block or a table before its checksum or its entries.
    fn prefix_len(&self) -> u64 {
        5 + self.file.address_width + self.offset_width
    }

    /// The address and the length of the block that has `offset`, and the offset within that.
    fn locate(&self, mut offset: u64) -> Result<(u64, u64, u64)> {
        let mut address = self.root.ok_or_else(|| malformed(WHAT))?;
        let mut block_len = self.first_block_len;
        let mut is_table = self.root_is_table;
        while is_table {
            let row_len = self.first_block_len * self.columns;
            let row = (offset / row_len).checked_ilog2().map_or(0, |doublings| doublings + 1);
            block_len = self.first_block_len << row.saturating_sub(1);
            offset -= if row == 0 { 0 } else { block_len * self.columns };
            let entry = u64::from(row) * self.columns + offset / block_len;
            let width = self.file.address_width;
            let place = address.saturating_add(self.prefix_len() + entry * width);
            address = self.file.read(place, width, WHAT)?.required_address()?;
            offset %= block_len;
            is_table = block_len > self.max_block_len;
        }
        Ok((address, block_len, offset))
    }

    fn block(&self, address: u64, len: u64) -> Result<Vec<u8>> {
        let mut block = self.file.read(address, len, WHAT)?.rest().to_vec();
        if self.has_checksums {
            let at = self.prefix_len() as usize;
            let field = block.get_mut(at..).and_then(<[u8]>::first_chunk_mut::<4>);
            let saved = field.map(std::mem::take);
            if !saved.is_some_and(|saved| is_lookup3(saved, &block)) {
                return Err(Error::damaged(format!("the {WHAT} at {address} fails its checksum")));
            }
        }
        Ok(block)
    }
}

/// The collections of the global heap that have been read, by address, with their objects by number.
#[derive(Default)]
pub struct GlobalHeap(HashMap<u64, HashMap<u64, Vec<u8>>>);

impl GlobalHeap {
    /// The string that an element of variable length refers to.
    pub fn string(&mut self, file: &Hdf5, element: &mut Structure) -> Result<&[u8]> {
        let len = element.number(4)?;
        let address = element.address()?;
        let number = element.number(4)?;
        let (Some(address), 1..) = (address, len) else { return Ok(&[]) };
        let objects = match self.0.entry(address) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(collection(file, address)?),
        };
        file.spend(len)?;
        let string = objects.get(&number).and_then(|object| object.get(..len as usize));
        string.ok_or_else(|| malformed("global heap"))
    }
}

fn collection(file: &Hdf5, address: u64) -> Result<HashMap<u64, Vec<u8>>> {
    const HEAD_LEN: u64 = 16;
    let mut head = file.read(address, HEAD_LEN, "global heap")?.signed(b"GCOL")?;
    head.skip(4)?;
    let len = head.length()?.saturating_sub(HEAD_LEN);
    let mut body = file.read(address + HEAD_LEN, len, "global heap")?;
    let mut objects = HashMap::default();
    while body.left() >= HEAD_LEN {
        let mut head = body.part(HEAD_LEN)?;
        // Number 0 is the free space at the end.
        let number @ 1.. = head.number(2)? else { break };
        head.skip(6)?;
        let len = head.length()?;
        objects.insert(number, body.take(len)?.to_vec());
        body.skip((len.next_multiple_of(8) - len).min(body.left()))?;
    }
    Ok(objects)
}
