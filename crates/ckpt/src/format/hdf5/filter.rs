//! What is done to a chunk on its way to the file, and how that is undone.

use super::checksum::is_fletcher32;
use super::file::Structure;
use crate::error::{Error, Result};
use crate::source::Span;
use crate::source::compressed::Codec;

#[derive(Clone, Copy)]
pub enum ChunkFilter {
    Deflate,
    Shuffle,
    Fletcher32,
    /// h5py's own.
    Lzf,
}

/// The filters of a pipeline message, in the order that they were applied.
pub fn pipeline(mut message: Structure) -> Result<Vec<ChunkFilter>> {
    let version = message.byte()?;
    let count = message.byte()?;
    message.skip(if version == 1 { 6 } else { 0 })?;
    let filter = |_| {
        let id = message.number(2)?;
        let name_len = if version == 1 || id >= 256 { message.number(2)? } else { 0 };
        message.skip(2)?;
        let settings = message.number(2)?;
        let padding = if version == 1 { settings % 2 } else { 0 };
        message.skip(name_len + 4 * (settings + padding))?;
        match id {
            1 => Ok(ChunkFilter::Deflate),
            2 => Ok(ChunkFilter::Shuffle),
            3 => Ok(ChunkFilter::Fletcher32),
            32000 => Ok(ChunkFilter::Lzf),
            _ => Err(Error::unsupported(format!("HDF5's filter {id} is not read"))
                .with_help("`h5repack -f NONE` writes a copy with no filters")),
        }
    };
    (0..count.min(32)).map(filter).collect()
}

impl ChunkFilter {
    /// `width` is an element's, and `limit` is the most bytes that the result may have.
    pub fn undo(self, mut bytes: Vec<u8>, width: usize, limit: usize) -> Result<Vec<u8>> {
        let corrupt = |how: &str| Error::damaged(format!("the data is corrupt: a chunk {how}"));
        match self {
            Self::Deflate => Codec::Zlib
                .decode(&Span::new_bytes(bytes), limit as u64)
                .map_err(|_| corrupt("does not inflate")),
            Self::Shuffle => Ok(unshuffled(&bytes, width)),
            Self::Fletcher32 => match bytes.split_last_chunk() {
                Some((data, &saved)) if is_fletcher32(u32::from_le_bytes(saved), data) => {
                    bytes.truncate(bytes.len() - 4);
                    Ok(bytes)
                }
                _ => Err(corrupt("fails its checksum")),
            },
            Self::Lzf => expand_lzf(&bytes, limit).ok_or_else(|| corrupt("does not decompress")),
        }
    }
}

/// Shuffling puts the first bytes of all elements together, then the second, and so on.
fn unshuffled(bytes: &[u8], width: usize) -> Vec<u8> {
    let mut plain = bytes.to_vec();
    let count = bytes.len() / width;
    for (at, plane) in bytes[..count * width].chunks(count.max(1)).enumerate() {
        for (element, &byte) in plain.chunks_exact_mut(width).zip(plane) {
            element[at] = byte;
        }
    }
    plain
}

/// LibLZF's format: runs of literal bytes, and copies of earlier output.
fn expand_lzf(packed: &[u8], limit: usize) -> Option<Vec<u8>> {
    let mut plain = Vec::new();
    let mut input = packed.iter();
    while plain.len() < limit
        && let Some(&control) = input.next()
    {
        let mut len = usize::from(control >> 5);
        let low_bits = usize::from(control & 31);
        if len == 0 {
            plain.extend(input.by_ref().take(low_bits + 1));
            continue;
        }
        if len == 7 {
            len += usize::from(*input.next()?);
        }
        let distance = (low_bits << 8) + usize::from(*input.next()?) + 1;
        let start = plain.len().checked_sub(distance)?;
        (start..start + len + 2).for_each(|at| plain.push(plain[at]));
    }
    Some(plain)
}
