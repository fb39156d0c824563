//! What makes two zip readers see two archives in one file.
//!
//! torch's reader follows the offsets that the end records state, and matches names in any case.
//! Python's works back from the end records, and holds each local name against the directory's.

use foldhash::HashSet;

use super::{locate, zip_error};
use crate::error::Result;
use crate::source::Span;

const END_BYTES: u64 = 22;
const LOCATOR_BYTES: u64 = 20;
const WIDE_END_BYTES: u64 = 56;

/// Why readers may differ on what `file` holds, if they may.
pub fn ambiguity(file: &Span) -> Result<Option<String>> {
    if !ends_as_stated(file)? {
        return Ok(Some("its directory is not where its last bytes say".to_owned()));
    }
    let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
    let zip = locate(file, &mut buffer)?;
    let mut entries = zip.entries(&mut buffer);
    let mut seen = HashSet::default();
    while let Some(entry) = entries.next_entry().map_err(zip_error)? {
        let path = entry.file_path();
        let (name, at): (&[u8], _) = (path.as_ref(), entry.local_header_offset());
        let shown = name.escape_ascii();
        // Python cuts a name at a NUL.
        if !seen.insert(name.to_ascii_lowercase()) || name.contains(&0) {
            return Ok(Some(format!("the name {shown} may stand for two of its records")));
        }
        if name.to_ascii_lowercase().ends_with(b".pkl")
            && file.slice(at.saturating_add(30), number(file, at + 26, 2)?)?.to_vec()? != name
        {
            return Ok(Some(format!("record {shown} has another name in its own header")));
        }
    }
    Ok(None)
}

/// Whether the directory, and then each end record, follow one another to the file's last byte.
fn ends_as_stated(file: &Span) -> Result<bool> {
    let is_at = |at: u64, magic: &[u8]| Ok(file.tail(at)?.head(4)? == magic);
    let Some(end) = file.len().checked_sub(END_BYTES) else { return Ok(false) };
    if !is_at(end, b"PK\x05\x06")? {
        return Ok(false);
    }
    match end.checked_sub(LOCATOR_BYTES + WIDE_END_BYTES) {
        Some(wide) if is_at(end - LOCATOR_BYTES, b"PK\x06\x07")? => {
            let (len, offset) = (number(file, wide + 40, 8)?, number(file, wide + 48, 8)?);
            let narrow = number(file, end + 16, 4)?;
            Ok(number(file, end - LOCATOR_BYTES + 8, 8)? == wide
                && offset.checked_add(len) == Some(wide)
                && [offset, u32::MAX.into()].contains(&narrow))
        }
        _ => Ok(number(file, end + 12, 4)? + number(file, end + 16, 4)? == end),
    }
}

/// The little-endian integer of `width` bytes at `offset`.
pub(super) fn number(file: &Span, offset: u64, width: usize) -> Result<u64> {
    let mut bytes = [0; 8];
    file.read_at(offset, &mut bytes[..width]).map(|()| u64::from_le_bytes(bytes))
}
