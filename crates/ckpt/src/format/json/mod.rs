//! JSON files as values.
//!
//! They are read as JSON5, because Python writes `NaN` and `Infinity` into configs and logs.

mod edit;
mod write;

use std::fmt;

use indexmap::IndexMap;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::detect::text_start;
use super::{Contents, Format, FormatRow, Likeness};
use crate::error::{Error, Result};
use crate::model::{MAX_DEPTH, Value};
use crate::source::Span;

pub static ROW: FormatRow = FormatRow {
    sniff: |_, head| matches!(text_start(head), [b'{' | b'[', ..]).then_some(Likeness::Certain),
    read,
    revise: edit::revise,
    ..FormatRow::new("JSON", &[])
};

fn read(file: &Span) -> Result<Contents> {
    let root = parse(file)?;
    let of_another = Format::all().find_map(|format| (format.row().read_json)(&root));
    of_another.unwrap_or_else(|| Ok(Contents::new(Format::Json, root)))
}

pub fn parse(file: &Span) -> Result<Value> {
    let parsed = json5::from_str(&text(file)?).map(|Document(root)| root);
    parsed.map_err(|error| {
        let error = Error::damaged(format!("it is not valid JSON: {error}"));
        error.in_file(file.file()).with_help("mend it there, or fetch it again if it is cut short")
    })
}

/// The text of a file, without a byte-order mark.
pub fn text(file: &Span) -> Result<String> {
    let text = String::from_utf8(file.to_vec()?).map_err(|_| {
        Error::damaged("the text is not UTF-8").in_file(file.file()).with_help("save it as UTF-8")
    })?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

pub(super) struct Document(pub(super) Value);

impl<'de> de::Deserialize<'de> for Document {
    fn deserialize<D: de::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Depth(0).deserialize(input).map(Self)
    }
}

/// Reads a value that is nested this deep.
#[derive(Clone, Copy)]
struct Depth(usize);

impl<'de> DeserializeSeed<'de> for Depth {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, input: D) -> Result<Value, D::Error> {
        if self.0 > MAX_DEPTH {
            return Err(de::Error::custom(format_args!(
                "values are nested more than {MAX_DEPTH} deep"
            )));
        }
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Depth {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::None)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Int(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(Value::integer(value.into()))
    }

    fn visit_i128<E>(self, value: i128) -> Result<Value, E> {
        Ok(Value::integer(value))
    }

    fn visit_u128<E>(self, value: u128) -> Result<Value, E> {
        Ok(i128::try_from(value)
            .map_or_else(|_| Value::BigInt(value.to_string().into()), Value::integer))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(Value::Float(value))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(Value::text(value))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let next = || items.next_element_seed(Self(self.0 + 1)).transpose();
        std::iter::from_fn(next).collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        // The last of a repeated key counts, as in Python.
        let mut entries = IndexMap::<String, Value, foldhash::fast::RandomState>::default();
        while let Some(key) = fields.next_key()? {
            entries.insert(key, fields.next_value_seed(Self(self.0 + 1))?);
        }
        Ok(Value::map(entries.into_iter().map(|(key, value)| (Value::Str(key.into()), value))))
    }
}
