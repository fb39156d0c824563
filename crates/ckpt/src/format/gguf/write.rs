//! A GGUF as ggml wants it: version 3, little-endian, with the tensors in the order of their table.

use std::sync::Arc;

use ckpt_numeric::DType;

use super::cursor::Cursor;
use super::encoder::{Dialect, TypedKey, kind_of};
use super::types::{self, STRING};
use super::{ALIGNMENT, PADDING, TensorRow};
use crate::error::Result;
use crate::format::writer::{Blueprint, Frame, Manifest, ShardPosition};
use crate::model::{Entry, Value};
use crate::source::Span;

const DIALECT: Dialect = Dialect::CURRENT;

/// The keys of a model, less those that only describe the file that they were in.
#[derive(Clone, Default)]
pub struct ModelKeys(Option<Arc<Vec<TypedKey>>>);

impl ModelKeys {
    pub fn of(file: &Span) -> Result<Self> {
        let mut cursor = Cursor::after_version(file)?;
        let (_, count) = (cursor.size()?, cursor.size()?);
        let mut fields = DIALECT.fields(&mut cursor, count)?;
        fields.retain(|(key, _)| !describes_its_file(&key.as_key()));
        Ok(Self(Some(Arc::new(fields))))
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.iter().flat_map(|fields| fields.iter()).any(|(own, _)| own.as_str() == Some(key))
    }

    /// `dtype` is that of the number or numbers in `value`, or `None` for text.
    pub fn set(&mut self, key: &str, value: &Value, dtype: Option<DType>) -> Result<()> {
        let encoded = DIALECT
            .value(value, dtype.map_or(Ok(STRING), kind_of)?)
            .map_err(|error| error.at_key(key))?;
        let fields = Arc::make_mut(self.0.get_or_insert_default());
        match fields.iter_mut().find(|(own, _)| own.as_str() == Some(key)) {
            Some((_, old)) => *old = encoded,
            None => fields.push((Value::text(key), encoded)),
        }
        Ok(())
    }
}

fn describes_its_file(key: &str) -> bool {
    matches!(key, PADDING | "split.no" | "split.count" | "split.tensors.count")
}

pub fn can_hold(dtype: DType) -> bool {
    types::id(dtype).is_some()
}

/// Whether ggml's own reader takes a tensor. The format has no such limits.
pub fn fits_ggml(entry: &Entry) -> bool {
    entry.name.len() < 64 && entry.tensor.shape().len() <= 4
}

pub fn plan(manifest: &Manifest) -> Result<Blueprint> {
    plan_with(manifest, fields(manifest)?)
}

/// With a key that makes the header `bytes` longer, if a key can be so short.
pub fn plan_padded(manifest: &Manifest, bytes: u64) -> Result<Blueprint> {
    let key_len =
        DIALECT.header(&[DIALECT.padding(0)?], &[])?.len() - DIALECT.header(&[], &[])?.len();
    let mut fields = fields(manifest)?;
    fields.push(DIALECT.padding((bytes as usize).saturating_sub(key_len))?);
    plan_with(manifest, fields)
}

fn plan_with(manifest: &Manifest, fields: Vec<TypedKey>) -> Result<Blueprint> {
    let alignment = DIALECT.alignment(&fields)?;
    let mut end = 0;
    let row = |Entry { name, tensor, .. }: &Entry| {
        let offset = end;
        end = (end + tensor.byte_len()).next_multiple_of(alignment);
        let type_id = types::id(tensor.dtype()).unwrap_or_default();
        TensorRow { name: Value::text(name), shape: tensor.shape().to_vec(), type_id, offset }
    };
    let rows: Vec<TensorRow> = manifest.entries.iter().map(row).collect();
    let header = DIALECT.header(&fields, &rows)?;
    let start = (header.len() as u64).next_multiple_of(alignment);
    let offsets = rows.iter().map(|row| start + row.offset).collect();
    Ok(Blueprint { offsets, len: start + end, frame: Frame::Fixed(header) })
}

/// How large a file gets as tensors are added to it. It errs upward, by less than the alignment.
#[derive(Clone, Copy)]
pub struct Measure {
    pub empty_len: u64,
    alignment: u64,
}

impl Measure {
    pub fn of(empty: &Manifest) -> Result<Self> {
        let fields = fields(empty)?;
        let alignment = DIALECT.alignment(&fields)?;
        Ok(Self {
            empty_len: DIALECT.header(&fields, &[])?.len() as u64 + alignment - 1,
            alignment,
        })
    }

    /// The tensor's padded data, and its row of the table.
    pub fn room_for(&self, Entry { name, tensor, .. }: &Entry) -> u64 {
        // The name's length, the number of axes, the type and the offset.
        const FIXED: usize = 8 + 4 + 4 + 8;
        let row = FIXED + name.len() + 8 * tensor.shape().len();
        tensor.byte_len().next_multiple_of(self.alignment) + row as u64
    }
}

fn fields(manifest: &Manifest) -> Result<Vec<TypedKey>> {
    let text = |(key, text): (&String, &String)| {
        Ok((Value::text(key), DIALECT.value(&Value::text(text), STRING)?))
    };
    let mut fields = match &manifest.typed_keys.0 {
        Some(fields) => fields.to_vec(),
        None => {
            let strings = manifest
                .metadata
                .iter()
                .filter(|(key, _)| *key != ALIGNMENT && !describes_its_file(key));
            strings.map(text).collect::<Result<_>>()?
        }
    };
    if let Some(ShardPosition { index, count, tensors }) = manifest.part {
        fields.retain(|(key, _)| index == 0 || key.as_key() == ALIGNMENT);
        let split = [
            ("no", index, DType::U16),
            ("count", count, DType::U16),
            ("tensors.count", tensors, DType::I32),
        ];
        for (name, number, dtype) in split {
            let key = format!("split.{name}");
            let value = DIALECT.number(number as u64, dtype).map_err(|error| error.at_key(&key))?;
            fields.push((Value::text(&key), value));
        }
    }
    Ok(fields)
}
