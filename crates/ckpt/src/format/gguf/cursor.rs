//! The numbers, strings and arrays of a GGUF header.

use std::io::{BufReader, Read};
use std::sync::Arc;

use super::encoder::Encoder;
use super::types::{self, ARRAY, STRING};
use crate::error::{Error, Result};
use crate::model::packed_list::{BLOCK_ITEMS, PackedList};
use crate::model::{MAX_DEPTH, Value};
use crate::source::{MAX_HEADER_BYTES, Reader, Span};

/// Thirty times the largest vocabularies with their merges.
const MAX_ITEMS: u64 = 1 << 25;
/// Room for this many is made at once, which suits most vocabularies.
const RESERVED_ITEMS: u64 = 1 << 18;

pub struct Cursor {
    pub version: u32,
    pub big_endian: bool,
    /// Whether a long array becomes a [`Value::Packed`].
    pub packs_lists: bool,
    reader: BufReader<Reader>,
    file: Arc<str>,
    position: u64,
    len: u64,
    items: u64,
    text: Vec<u8>,
}

impl Cursor {
    pub fn after_version(file: &Span) -> Result<Self> {
        let mut cursor = Self {
            version: 0,
            big_endian: false,
            packs_lists: false,
            reader: Reader::buffered(file.clone()),
            file: file.file().into(),
            position: 0,
            len: file.len(),
            items: 0,
            text: Vec::new(),
        };
        let _magic = cursor.u32()?;
        let version = cursor.u32()?;
        cursor.big_endian = version & 0xFFFF == 0;
        cursor.version = if cursor.big_endian { version.swap_bytes() } else { version };
        if !(1..=3).contains(&cursor.version) {
            return Err(Error::unsupported(format!(
                "GGUF version {} is unknown; 1 to 3 are read",
                cursor.version
            )));
        }
        Ok(cursor)
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    fn require(&self, needed: u64) -> Result<()> {
        let position = self.position;
        let left = self.len - self.position;
        if needed > left {
            return Err(Error::truncated(format!(
                "at byte {position} its header needs {needed} more, and {left} remain"
            )));
        }
        if position + needed > MAX_HEADER_BYTES {
            return Err(Error::unsupported("the header is over the limit of 2 GiB"));
        }
        Ok(())
    }

    /// Accepts a count of things that each take at least `min_bytes`, if the file has room for them.
    pub fn claim(&mut self, count: u64, min_bytes: u64) -> Result<u64> {
        self.require(count.saturating_mul(min_bytes))?;
        self.items += count;
        if self.items > MAX_ITEMS {
            return Err(Error::unsupported(format!("the header has more than {MAX_ITEMS} values")));
        }
        Ok(count)
    }

    /// The next `N` bytes, in little-endian order.
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.require(N as u64)?;
        let mut bytes = [0; N];
        self.reader.read_exact(&mut bytes).map_err(Error::io)?;
        self.position += N as u64;
        if self.big_endian {
            bytes.reverse();
        }
        Ok(bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// A length or a dimension, whose width depends on the version.
    pub fn size(&mut self) -> Result<u64> {
        if self.version == 1 { self.u32().map(u64::from) } else { self.u64() }
    }

    pub fn count(&mut self, min_bytes: u64) -> Result<u64> {
        let count = self.size()?;
        self.claim(count, min_bytes)
    }

    pub fn string(&mut self) -> Result<Value> {
        let len = self.size()?;
        self.fill_text(len)?;
        Ok(Value::text_or_bytes(&self.file, &self.text))
    }

    fn fill_text(&mut self, len: u64) -> Result<()> {
        self.require(len)?;
        self.text.resize(len as usize, 0);
        self.reader.read_exact(&mut self.text).map_err(Error::io)?;
        self.position += len;
        Ok(())
    }

    /// Passes a value and its type on to `out`. A [`Value`] would forget the widths of its numbers.
    /// Below `depth` 0 it is the inside of an array, with a count after the type.
    pub fn copy_typed(&mut self, out: &mut Encoder, depth: usize) -> Result<()> {
        let kind = self.u32()?;
        out.u32(kind);
        let count = if depth > 0 { self.count(1).inspect(|&count| out.size(count))? } else { 1 };
        for _ in 0..count {
            match (kind, types::of_value(kind)) {
                (STRING, _) => {
                    let len = self.size()?;
                    self.fill_text(len).map(|()| out.string(&self.text))?
                }
                (ARRAY, _) if depth < MAX_DEPTH => self.copy_typed(out, depth + 1)?,
                (_, Some(dtype)) => {
                    self.fill_text(dtype.block_bytes())?;
                    if self.big_endian {
                        self.text.reverse();
                    }
                    out.number(&self.text);
                }
                _ => return Err(Error::damaged(format!("value type {kind} cannot be copied"))),
            }
        }
        Ok(())
    }

    pub fn typed_value(&mut self) -> Result<Value> {
        let kind = self.u32()?;
        self.value(kind, 0)
    }

    fn value(&mut self, kind: u32, depth: usize) -> Result<Value> {
        Ok(match kind {
            0 => Value::Int(u8::from_le_bytes(self.bytes()?).into()),
            1 => Value::Int(i8::from_le_bytes(self.bytes()?).into()),
            2 => Value::Int(u16::from_le_bytes(self.bytes()?).into()),
            3 => Value::Int(i16::from_le_bytes(self.bytes()?).into()),
            4 => Value::Int(self.u32()?.into()),
            5 => Value::Int(i32::from_le_bytes(self.bytes()?).into()),
            6 => Value::Float32(f32::from_le_bytes(self.bytes()?)),
            7 => Value::Bool(self.bytes()? != [0]),
            STRING => self.string()?,
            ARRAY if depth >= MAX_DEPTH => {
                return Err(Error::unsupported(format!(
                    "arrays are nested more than {MAX_DEPTH} deep"
                )));
            }
            ARRAY => {
                let kind = self.u32()?;
                let count = self.count(if kind == STRING || kind == ARRAY { 4 } else { 1 })?;
                if self.packs_lists && kind != ARRAY && count > BLOCK_ITEMS as u64 {
                    let list = PackedList::read(count as usize, || self.value(kind, depth + 1))?;
                    return Ok(Value::Packed(list.into()));
                }
                // Each of many nested arrays can claim the same bytes, so a count is not trusted far.
                let mut items = Vec::with_capacity(count.min(RESERVED_ITEMS) as usize);
                for _ in 0..count {
                    items.push(self.value(kind, depth + 1)?);
                }
                Value::List(items.into())
            }
            10 => Value::integer(self.u64()?.into()),
            11 => Value::Int(i64::from_le_bytes(self.bytes()?)),
            12 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(Error::damaged(format!("value type {kind} is unknown"))),
        })
    }
}
