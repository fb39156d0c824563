//! Going through a protobuf message in its file, with no field read until it is asked for.

use std::cell::RefCell;
use std::ops::Range;

use crate::error::{Error, Result};
use crate::source::Span;

/// How much is read at a time. The fields between two tensors usually fit.
const WINDOW: u64 = 4 << 10;
const MAX_VARINT_BYTES: usize = 10;
const MAX_TEXT_BYTES: u64 = 64 << 20;

pub enum WireField {
    Varint(u64),
    /// Where a number of 4 or 8 bytes is.
    Fixed(Range<u64>),
    /// Where a string, a message or packed numbers are. In a truncated file, that may be past the end.
    Bytes(Range<u64>),
}

/// Takes a number from the start of `bytes`.
pub fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for (at, &byte) in bytes.iter().take(MAX_VARINT_BYTES).enumerate() {
        number |= u64::from(byte & 0x7F) << (7 * at);
        if byte < 0x80 {
            *bytes = &bytes[at + 1..];
            return Some(number);
        }
    }
    None
}

pub struct Protobuf {
    pub file: Span,
    /// The bytes that were read last, and their offset.
    window: RefCell<(u64, Vec<u8>)>,
}

impl Protobuf {
    pub fn new(file: &Span) -> Self {
        Self { file: file.clone(), window: RefCell::default() }
    }

    /// Hands `take` the bytes of `range`, which are few.
    fn with_bytes<T>(&self, range: Range<u64>, take: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let (start, held) = &mut *self.window.borrow_mut();
        let len = range.end - range.start;
        if range.start < *start || range.end > *start + held.len() as u64 {
            let ahead = WINDOW.min(self.file.len().saturating_sub(range.start));
            *held = self.file.slice(range.start, len.max(ahead))?.to_vec()?;
            *start = range.start;
        }
        Ok(take(&held[(range.start - *start) as usize..][..len as usize]))
    }

    /// Reads the number at `position`, and moves that past it.
    pub fn varint(&self, position: &mut u64) -> Result<u64> {
        self.file.require(*position, 1)?;
        let end = self.file.len().min(*position + MAX_VARINT_BYTES as u64);
        let take = |mut bytes: &[u8]| Some((take_varint(&mut bytes)?, bytes.len() as u64));
        let Some((number, unused)) = self.with_bytes(*position..end, take)? else {
            self.file.require(*position, MAX_VARINT_BYTES as u64)?;
            return Err(malformed(*position));
        };
        *position = end - unused;
        Ok(number)
    }

    /// Reads the field at `position` with its number, and moves that past it.
    pub fn field(&self, position: &mut u64) -> Result<(u64, WireField)> {
        let start = *position;
        let tag @ 8.. = self.varint(position)? else { return Err(malformed(start)) };
        let (len, field): (u64, fn(Range<u64>) -> WireField) = match tag & 7 {
            0 => return Ok((tag >> 3, WireField::Varint(self.varint(position)?))),
            1 => (8, WireField::Fixed),
            2 => (self.varint(position)?, WireField::Bytes),
            5 => (4, WireField::Fixed),
            _ => return Err(malformed(start)),
        };
        let range = *position..position.checked_add(len).ok_or_else(|| malformed(start))?;
        *position = range.end;
        Ok((tag >> 3, field(range)))
    }

    /// Visits each field of a message, with its number.
    pub fn fields(
        &self,
        message: Range<u64>,
        visit: &mut dyn FnMut(u64, WireField) -> Result<()>,
    ) -> Result<()> {
        let mut position = message.start;
        while position < message.end {
            let start = position;
            let (number, field) = self.field(&mut position)?;
            if position > message.end {
                return Err(malformed(start));
            }
            visit(number, field)?;
        }
        Ok(())
    }

    /// Where the last field of this number is, if it is a string or a message.
    pub fn find(&self, message: Range<u64>, wanted: u64) -> Result<Option<Range<u64>>> {
        let mut found = None;
        self.fields(message, &mut |number, field| {
            if number == wanted
                && let WireField::Bytes(range) = field
            {
                found = Some(range);
            }
            Ok(())
        })?;
        Ok(found)
    }

    /// The last field of this number, if it is an integer.
    pub fn find_integer(&self, message: Range<u64>, wanted: u64) -> Result<Option<u64>> {
        let mut found = None;
        self.fields(message, &mut |number, field| {
            if number == wanted
                && let WireField::Varint(value) = field
            {
                found = Some(value);
            }
            Ok(())
        })?;
        Ok(found)
    }

    /// The string of this number, which is empty if it is left out.
    pub fn find_text(&self, message: Range<u64>, wanted: u64) -> Result<String> {
        self.find(message, wanted)?.map_or(Ok(String::new()), |range| self.text(range))
    }

    pub fn text(&self, range: Range<u64>) -> Result<String> {
        if range.end - range.start > MAX_TEXT_BYTES {
            return Err(Error::unsupported("a string is over the limit of 64 MiB"));
        }
        self.with_bytes(range, |bytes| String::from_utf8_lossy(bytes).into_owned())
    }

    /// Adds the bytes of a short range to `out`.
    pub fn append(&self, range: Range<u64>, out: &mut Vec<u8>) -> Result<()> {
        self.with_bytes(range, |bytes| out.extend_from_slice(bytes))
    }
}

fn malformed(offset: u64) -> Error {
    Error::damaged(format!("the protobuf field at byte {offset} is malformed"))
}
