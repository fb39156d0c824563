//! A LevelDB table, as its `table_format.md` describes it.
//!
//! ```text
//! file    blocks | the block that lists them | footer: two handles, padding to 40 bytes, magic
//! block   entries | u32 restart points | u32 their count | u8 compression | u32 masked CRC-32C
//! entry   bytes shared with the last key | bytes not shared | length of the value | key | value
//! ```

use crate::error::{Error, Result};
use crate::format::protobuf::take_varint;
use crate::source::{Span, crc32c};

const MAGIC: [u8; 8] = 0xdb47_7524_8b80_fb57_u64.to_le_bytes();
const FOOTER_BYTES: u64 = 48;
const TRAILER_BYTES: u64 = 5;
/// Inflated and spelled out, a table may take this much, plus [`BYTES_PER_BYTE`] for each it has.
const ALLOWANCE: u64 = 16 << 20;
const BYTES_PER_BYTE: u64 = 64;
/// What an entry takes in memory beyond its key and its value.
const ENTRY_COST: u64 = 64;

pub type Entries = Vec<(Vec<u8>, Vec<u8>)>;

pub fn has_footer(file: &Span) -> bool {
    let end = file.tail(file.len().saturating_sub(MAGIC.len() as u64)).and_then(|end| end.to_vec());
    file.len() >= FOOTER_BYTES && end.is_ok_and(|end| end == MAGIC)
}

/// A stored CRC is rotated and offset, so that data with CRCs in it still sums well.
pub fn unmasked(crc: u32) -> u32 {
    crc.wrapping_sub(0xa282_ead8).rotate_left(15)
}

pub fn entries(file: &Span) -> Result<Entries> {
    let file = file.loaded()?;
    if !has_footer(&file) {
        return Err(Error::truncated("the footer that ends a TensorFlow index is missing"));
    }
    let footer = file.tail(file.len() - FOOTER_BYTES)?.to_vec()?;
    let mut footer = &footer[..];
    let allowance = file.len().saturating_mul(BYTES_PER_BYTE).saturating_add(ALLOWANCE);
    let mut table = Table { file, allowance };
    let _filters = handle(&mut footer)?;
    let index = handle(&mut footer)?;
    let mut entries = Entries::new();
    for (_, place) in table.block(index)? {
        entries.extend(table.block(handle(&mut &place[..])?)?);
    }
    Ok(entries)
}

struct Table {
    file: Span,
    allowance: u64,
}

impl Table {
    fn spend(&mut self, len: u64) -> Result<()> {
        self.allowance = self.allowance.checked_sub(len).ok_or_else(|| {
            Error::unsupported(format!(
                "its entries unfold to more than the limit of {BYTES_PER_BYTE} times its size"
            ))
        })?;
        Ok(())
    }

    fn block_bytes(&mut self, (offset, len): (u64, u64)) -> Result<Vec<u8>> {
        let stored = self.file.slice(offset, len.saturating_add(TRAILER_BYTES));
        let mut bytes = stored.map_err(|_| malformed())?.to_vec()?;
        self.spend(len)?;
        let is_sound = bytes.split_last_chunk().is_some_and(|(summed, saved)| {
            crc32c::hash(summed) == unmasked(u32::from_le_bytes(*saved))
        });
        if !is_sound {
            return Err(Error::damaged(format!(
                "the index's block at {offset} fails its checksum"
            )));
        }
        match bytes.split_off(len as usize)[0] {
            0 => Ok(bytes),
            1 => {
                self.spend(snap::raw::decompress_len(&bytes).map_err(|_| malformed())? as u64)?;
                snap::raw::Decoder::new().decompress_vec(&bytes).map_err(|_| malformed())
            }
            other => Err(Error::unsupported(format!("the index has compression {other}"))),
        }
    }

    fn block(&mut self, handle: (u64, u64)) -> Result<Entries> {
        let bytes = self.block_bytes(handle)?;
        let (body, restarts) = bytes.split_last_chunk().ok_or_else(malformed)?;
        let end = (body.len() as u64).checked_sub(4 * u64::from(u32::from_le_bytes(*restarts)));
        let mut rest = &body[..end.ok_or_else(malformed)? as usize];
        let mut entries = Entries::new();
        while !rest.is_empty() {
            let [shared, own, value] = [number(&mut rest)?, number(&mut rest)?, number(&mut rest)?];
            let last = entries.last().map_or(&[][..], |(key, _)| key);
            let start = last.get(..shared as usize).ok_or_else(malformed)?;
            let key = [start, rest.split_off(..own as usize).ok_or_else(malformed)?].concat();
            self.spend(key.len() as u64 + ENTRY_COST)?;
            entries.push((key, rest.split_off(..value as usize).ok_or_else(malformed)?.to_vec()));
        }
        Ok(entries)
    }
}

fn number(bytes: &mut &[u8]) -> Result<u64> {
    take_varint(bytes).ok_or_else(malformed)
}

/// The offset and the length of a block.
fn handle(bytes: &mut &[u8]) -> Result<(u64, u64)> {
    Ok((number(bytes)?, number(bytes)?))
}

fn malformed() -> Error {
    Error::damaged("the index's table is malformed")
}

#[cfg(test)]
mod tests {
    use prost::encoding::encode_varint;

    use super::*;

    /// Adds a block, and returns its handle.
    fn add_block(file: &mut Vec<u8>, entries: &[(&[u8], &[u8])], is_compressed: bool) -> Vec<u8> {
        let mut block = Vec::new();
        for (key, value) in entries {
            block.extend([&[0, key.len() as u8, value.len() as u8][..], *key, *value].concat());
        }
        block.extend([0, 0, 0, 0, 1, 0, 0, 0]);
        if is_compressed {
            block = snap::raw::Encoder::new().compress_vec(&block).unwrap();
        }
        let mut handle = Vec::new();
        encode_varint(file.len() as u64, &mut handle);
        encode_varint(block.len() as u64, &mut handle);
        block.push(is_compressed.into());
        let masked = crc32c::hash(&block).rotate_right(15).wrapping_add(0xa282_ead8);
        file.extend(block.into_iter().chain(masked.to_le_bytes()));
        handle
    }

    /// TensorFlow reads Snappy, and none of its savers writes it.
    #[test]
    fn blocks_are_joined_whether_compressed_or_not() {
        let mut file = Vec::new();
        let first = add_block(&mut file, &[(b"a", &[7; 100])], true);
        let second = add_block(&mut file, &[(b"b", b"plain")], false);
        let index = add_block(&mut file, &[(b"a", &first), (b"b", &second)], true);
        let mut footer = [&[0, 0][..], &index].concat();
        footer.resize(40, 0);
        file.extend(footer.into_iter().chain(MAGIC));
        let wanted = [(b"a".to_vec(), vec![7; 100]), (b"b".to_vec(), b"plain".to_vec())];
        assert_eq!(entries(&Span::new_bytes(file.clone())).unwrap(), wanted);

        file[3] ^= 1;
        assert!(entries(&Span::new_bytes(file)).unwrap_err().to_string().contains("checksum"));
    }
}
