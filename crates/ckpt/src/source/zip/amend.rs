//! Changing an archive without moving the records that stay.

use super::write::{self, ALIGNMENT};
use super::{ENTRY_BYTES, Record, combine, locate, zip_error};
use crate::error::Result;
use crate::source::{Overlay, Span, Write};

/// Where the CRC is in a local header and in an entry of the directory.
const LOCAL_CRC: u64 = 14;
const ENTRY_CRC: u64 = 16;
const END_RECORD_BYTES: u64 = 22;

impl Record {
    /// The writes to the archive that make `changes` to this record's data.
    pub(super) fn overwrite(&self, changes: &Overlay) -> Result<Vec<Write>> {
        let file = &self.archive.file;
        let body = self.body()?;
        let mut writes = changes.writes_to(body)?;
        let mut crc = self.saved_crc;
        if changes.patched_bytes() == self.len {
            crc = changes.span()?.crc()?;
        } else if crc == 0 {
            // With CRCs switched off, torch writes zeros.
            return Ok(writes);
        } else {
            // A CRC is linear, so only what changes is read. Damage elsewhere stays detectable.
            for (offset, patch) in changes.patches() {
                let change = body.slice(offset, patch.len())?.crc()? ^ patch.crc()?;
                crc ^= combine(change, 0, self.len - offset - patch.len());
            }
        }

        let end = body.offset + body.len() - file.offset;
        let has_descriptor = file.slice(self.header_offset + 6, 1)?.to_vec()?[0] & 8 != 0;
        let signature = if file.slice(end, 4)?.to_vec()? == b"PK\x07\x08" { 4 } else { 0 };
        let other = if has_descriptor { end + signature } else { self.header_offset + LOCAL_CRC };
        for offset in [other, self.entry_offset + ENTRY_CRC] {
            let bytes = Span::new_bytes(crc.to_le_bytes());
            writes.push(Write { target: file.slice(offset, 4)?, bytes });
        }
        Ok(writes)
    }
}

/// An entry of the central directory.
struct DirectoryEntry {
    name: Vec<u8>,
    bytes: Vec<u8>,
    header_offset: u64,
    wayfinder: rawzip::ZipArchiveEntryWayfinder,
}

/// The archive with `records` added after the others, and with a new directory after them.
///
/// A record whose name is taken replaces the old one, whose data is blanked: what was edited out
/// must not stay readable. The record named `unlisted` is left out of the directory.
pub fn amend(file: &Span, records: &[(String, Span)], unlisted: Option<&str>) -> Result<Overlay> {
    let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
    let zip = locate(file, &mut buffer)?;
    let directory = Span::new_bytes(file.tail(zip.directory_offset())?.to_vec()?);
    let mut listed = Vec::new();
    let mut entries = zip.entries(&mut buffer);
    while let Some(entry) = entries.next_entry().map_err(zip_error)? {
        let (name, start) =
            (entry.file_path(), entry.central_directory_offset() - zip.directory_offset());
        // The lengths of the name, the extra fields and the comment.
        let lengths = directory.slice(start + 28, 6)?.to_vec()?;
        let tail: u64 =
            lengths.as_chunks().0.iter().map(|&len| u64::from(u16::from_le_bytes(len))).sum();
        listed.push(DirectoryEntry {
            name: name.as_ref().to_vec(),
            bytes: directory.slice(start, ENTRY_BYTES + tail)?.to_vec()?,
            header_offset: entry.local_header_offset(),
            wayfinder: entry.wayfinder(),
        });
    }

    let mut overlay = Overlay::new(file.clone());
    let mut position = zip.directory_offset();
    let last = listed.iter().map(|entry| entry.header_offset).max();
    for old in
        listed.iter().filter(|old| records.iter().any(|(name, _)| name.as_bytes() == old.name))
    {
        let (start, end) = zip.get_entry(old.wayfinder).map_err(zip_error)?.compressed_data_range();
        overlay.write(start, Span::zeros(end - start));
        // So an archive does not grow with every edit.
        if Some(old.header_offset) == last {
            position = old.header_offset;
        }
    }
    listed.retain(|entry| unlisted.is_none_or(|name| name.as_bytes() != entry.name));
    let (names, mut entries): (Vec<_>, Vec<_>) =
        listed.into_iter().map(|entry| (entry.name, entry.bytes)).unzip();
    for (name, data) in records {
        let (record, crc) =
            (write::NewRecord::new(name.clone(), data.len(), position, ALIGNMENT), data.crc()?);
        overlay.write(record.data_offset, data.clone());
        for (offset, bytes) in record.frame(crc) {
            overlay.write(offset, Span::new_bytes(bytes));
        }
        match names.iter().position(|old| old == name.as_bytes()) {
            Some(at) => entries[at] = record.directory_entry(crc),
            None => entries.push(record.directory_entry(crc)),
        }
        position = record.end();
    }
    let comment = zip.eocd_offset() + END_RECORD_BYTES;
    let comment = file.slice(comment, zip.end_offset().saturating_sub(comment))?.to_vec()?;
    let directory = Span::new_bytes(write::directory(entries, position, &comment));
    overlay.truncate(position + directory.len());
    overlay.write(position, directory);
    Ok(overlay)
}
