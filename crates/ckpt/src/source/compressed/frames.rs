//! The length of what a zstd file holds, from the headers of its frames (RFC 8878).

use crate::error::{Error, ErrorKind, Result};
use crate::source::Span;

const FRAME: u64 = 0xFD2F_B528;
/// With any value in its lowest four bits.
const SKIPPABLE_FRAME: u64 = 0x184D_2A50;
const RUN_LENGTH_BLOCK: u64 = 1;

/// `None` if a frame does not say, as in what was compressed from a pipe.
pub fn stated_len(file: &Span) -> Result<Option<u64>> {
    walk(file).map_err(|error| match error.kind() {
        // Only the next block's length is known, and not how many were to follow it.
        ErrorKind::Truncated => {
            Error::truncated(format!("its zstd stream breaks off after {} bytes", file.len()))
                .in_file(file.file())
        }
        _ => error,
    })
}

fn walk(file: &Span) -> Result<Option<u64>> {
    let number = |at: u64, width: u64| {
        let mut bytes = [0; 8];
        file.read_at(at, &mut bytes[..width as usize]).map(|()| u64::from_le_bytes(bytes))
    };
    let mut at = 0;
    let mut len = 0u64;
    while at < file.len() {
        match number(at, 4)? {
            FRAME => {}
            magic if magic & !15 == SKIPPABLE_FRAME => {
                at += 8 + number(at + 4, 4)?;
                continue;
            }
            _ => return Ok(None),
        }
        let descriptor = number(at + 4, 1)? as usize;
        let is_one_segment = descriptor & 0x20 != 0;
        let has_checksum = descriptor & 4 != 0;
        let size_width = [u64::from(is_one_segment), 2, 4, 8][descriptor >> 6];
        if size_width == 0 {
            return Ok(None);
        }
        let dictionary_width = [0, 1, 2, 4][descriptor & 3];
        at += 5 + u64::from(!is_one_segment) + dictionary_width;
        len = len.saturating_add(number(at, size_width)? + if size_width == 2 { 256 } else { 0 });
        at += size_width;
        loop {
            let block = number(at, 3)?;
            // A download that stopped can end in zeros, which would be walked three at a time.
            if block == 0 {
                return Ok(None);
            }
            at += 3 + if (block >> 1) & 3 == RUN_LENGTH_BLOCK { 1 } else { block >> 3 };
            if block & 1 == 1 {
                break;
            }
        }
        at += if has_checksum { 4 } else { 0 };
    }
    file.require(0, at)?;
    Ok(Some(len))
}
