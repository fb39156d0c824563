//! A directory for an archive that has lost its own, made from the records that are whole.

use super::audit::number;
use super::write::{NewRecord, directory};
use crate::error::Result;
use crate::source::Span;

const DESCRIPTOR: &[u8] = b"PK\x07\x08";
const HAS_DESCRIPTOR: u64 = 8;
const WINDOW_BYTES: u64 = 1 << 20;

/// The records at the start of `file` that are whole and not compressed, as an archive.
pub fn salvage(file: &Span) -> Result<Span> {
    let mut entries = Vec::new();
    let mut end = 0;
    while let Some((entry, next)) = record_at(file, end)? {
        entries.push(entry);
        end = next;
    }
    let directory = Span::new_bytes(directory(entries, end, &[]));
    Ok(Span::concat(file.file(), [file.slice(0, end)?, directory]))
}

/// The record's entry in a directory, and where it ends.
fn record_at(file: &Span, at: u64) -> Result<Option<(Vec<u8>, u64)>> {
    let field = |offset, width| number(file, at + offset, width);
    if file.require(at, 30).is_err()
        || file.tail(at)?.head(4)? != b"PK\x03\x04"
        || field(8, 2)? != 0
    {
        return Ok(None);
    }
    let (name_len, extra_len) = (field(26, 2)?, field(28, 2)?);
    let data = at + 30 + name_len + extra_len;
    let extent = match (field(6, 2)? & HAS_DESCRIPTOR, field(18, 4)?) {
        _ if data > file.len() => None,
        // NumPy states the sizes in a zip64 field, which it puts first.
        (0, 0xFFFF_FFFF) if extra_len >= 20 => {
            let len = field(30 + name_len + 4, 8)?;
            Some((field(14, 4)?, len, data.saturating_add(len)))
        }
        (0, len) => Some((field(14, 4)?, len, data + len)),
        _ => find_descriptor(file, at, data)?,
    };
    let Some((crc, len, end)) = extent.filter(|(.., end)| *end <= file.len()) else {
        return Ok(None);
    };
    let name = String::from_utf8_lossy(&file.slice(at + 30, name_len)?.to_vec()?).into_owned();
    Ok(Some((NewRecord::new(name, len, at, 1).directory_entry(crc as u32), end)))
}

/// torch states a record's size only after its data. The true mark is the one that states its own
/// distance from `data`. Gives the CRC, the size, and where the descriptor ends.
fn find_descriptor(file: &Span, header: u64, data: u64) -> Result<Option<(u64, u64, u64)>> {
    for start in (data..file.len()).step_by(WINDOW_BYTES as usize) {
        let window = file.tail(start)?.head(WINDOW_BYTES as usize + DESCRIPTOR.len() - 1)?;
        for at in memchr::memmem::find_iter(&window, DESCRIPTOR).map(|at| start + at as u64) {
            let len = at - data;
            let width = if len.max(header) >= u32::MAX.into() { 8 } else { 4 };
            let end = at + 8 + 2 * width as u64;
            if end <= file.len() && number(file, at + 8, width)? == len {
                return Ok(Some((number(file, at + 4, 4)?, len, end)));
            }
        }
    }
    Ok(None)
}
