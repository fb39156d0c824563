//! Writing the numbers, strings and arrays of a header, in any version and byte order.

use ckpt_numeric::DType;

use super::cursor::Cursor;
use super::types::{self, ARRAY, STRING};
use super::{ALIGNMENT, DEFAULT_ALIGNMENT, TensorRow};
use crate::error::{Error, Result};
use crate::model::{Key, Value};
use crate::transform::fit;

#[derive(Clone, Copy)]
pub struct Dialect {
    pub version: u32,
    pub big_endian: bool,
}

/// A key, with its type and value as a file has them.
pub type TypedKey = (Key, Vec<u8>);

pub struct Encoder {
    dialect: Dialect,
    bytes: Vec<u8>,
}

impl Dialect {
    pub const CURRENT: Self = Self { version: 3, big_endian: false };

    fn encode(self, work: impl FnOnce(&mut Encoder) -> Result<()>) -> Result<Vec<u8>> {
        let mut out = Encoder { dialect: self, bytes: Vec::new() };
        work(&mut out).map(|()| out.bytes)
    }

    /// Reads `count` keys, and gives them in this dialect.
    pub fn fields(self, cursor: &mut Cursor, count: u64) -> Result<Vec<TypedKey>> {
        (0..count)
            .map(|_| Ok((cursor.string()?, self.encode(|out| cursor.copy_typed(out, 0))?)))
            .collect()
    }

    /// `value` with its type. It, or each of its items, is stored as the type `kind`.
    pub fn value(self, value: &Value, kind: u32) -> Result<Vec<u8>> {
        self.encode(|out| {
            let Some(items) = value.as_list() else {
                out.u32(kind);
                return out.item(value, kind);
            };
            [ARRAY, kind].into_iter().for_each(|kind| out.u32(kind));
            out.size(items.len() as u64);
            items.iter().try_for_each(|item| out.item(item, kind))
        })
    }

    pub fn number(self, value: u64, dtype: DType) -> Result<Vec<u8>> {
        self.value(&Value::integer(value.into()), kind_of(dtype)?)
    }

    /// The type of an encoded value, or of its items.
    pub fn item_kind(self, encoded: &[u8]) -> u32 {
        self.words(encoded).take(2).find(|&kind| kind != ARRAY).unwrap_or(ARRAY)
    }

    /// The alignment that `fields` ask for. ggml takes only a u32.
    pub fn alignment(self, fields: &[TypedKey]) -> Result<u64> {
        let Some((_, encoded)) = fields.iter().find(|(key, _)| key.as_key() == ALIGNMENT) else {
            return Ok(DEFAULT_ALIGNMENT);
        };
        match self.words(encoded).take(3).collect::<Vec<_>>()[..] {
            [kind, size] if types::of_value(kind) == Some(DType::U32) && size.is_power_of_two() => {
                Ok(size.into())
            }
            _ => Err(Error::invalid("it must be a u32 and a power of two").at_key(ALIGNMENT)),
        }
    }

    fn words(self, encoded: &[u8]) -> impl Iterator<Item = u32> {
        let read = if self.big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
        encoded.as_chunks().0.iter().map(move |&word| read(word))
    }

    /// The key that only takes up room.
    pub fn padding(self, spaces: usize) -> Result<TypedKey> {
        let text = Value::text(&format!("v1{}", " ".repeat(spaces)));
        Ok((Value::text(super::PADDING), self.value(&text, STRING)?))
    }

    /// All that comes before the padding and the data.
    pub fn header(self, fields: &[TypedKey], rows: &[TensorRow]) -> Result<Vec<u8>> {
        self.encode(|out| {
            out.bytes.extend(b"GGUF");
            out.u32(self.version);
            [rows.len(), fields.len()].into_iter().for_each(|count| out.size(count as u64));
            for (key, value) in fields {
                out.item(key, STRING)?;
                out.bytes.extend(value);
            }
            for row in rows {
                out.item(&row.name, STRING)?;
                out.u32(row.shape.len() as u32);
                row.shape.iter().rev().for_each(|&size| out.size(size));
                out.u32(row.type_id);
                out.number(&row.offset.to_le_bytes());
            }
            Ok(())
        })
    }
}

pub fn kind_of(dtype: DType) -> Result<u32> {
    types::value_kind(dtype).ok_or_else(|| Error::invalid(format!("a GGUF key cannot be {dtype}")))
}

impl Encoder {
    /// Takes a number's bytes in little-endian order.
    pub fn number(&mut self, bytes: &[u8]) {
        match self.dialect.big_endian {
            true => self.bytes.extend(bytes.iter().rev()),
            false => self.bytes.extend(bytes),
        }
    }

    pub fn u32(&mut self, value: u32) {
        self.number(&value.to_le_bytes());
    }

    pub fn size(&mut self, size: u64) {
        self.number(&size.to_le_bytes()[..if self.dialect.version == 1 { 4 } else { 8 }]);
    }

    pub fn string(&mut self, text: &[u8]) {
        self.size(text.len() as u64);
        self.bytes.extend(text);
    }

    fn item(&mut self, value: &Value, kind: u32) -> Result<()> {
        match (value, kind, types::of_value(kind)) {
            (Value::Str(text), STRING, _) => self.string(text.as_bytes()),
            (Value::Bytes(bytes), STRING, _) => self.string(&bytes.to_vec()?),
            (Value::List(_), ..) | (_, ARRAY, _) => {
                return Err(Error::unsupported(
                    "nested arrays cannot be set, and llama.cpp does not load them",
                ));
            }
            (_, _, Some(dtype)) => self.number(&fit::number(value, dtype)?),
            _ => return Err(Error::invalid(format!("{value} is not a string"))),
        }
        Ok(())
    }
}
