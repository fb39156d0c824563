//! `.zarray` of version 2 and `zarr.json` of version 3, as one description.

use ckpt_numeric::{Class, DType};

use crate::error::{Error, Result};
use crate::format::ml_dtypes::Element;
use crate::model::{Tensor, Value, element_count};
use crate::source::compressed::Codec;

pub struct ArrayMetadata {
    pub shape: Vec<u64>,
    pub element: Element,
    /// The shape of what one key holds.
    pub outer_shape: Vec<u64>,
    /// The shape of what is encoded as one. It is the outer shape, unless that is a shard's.
    pub chunk_shape: Vec<u64>,
    /// The axes of a stored chunk, outermost first.
    pub order: Vec<u64>,
    pub encoding: ChunkEncoding,
    pub shard_index: Option<ShardIndex>,
    /// Whether a key starts with `c`.
    has_key_prefix: bool,
    separator: String,
    pub fill_value: Value,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct ChunkEncoding {
    pub codec: Option<Codec>,
    /// Whether a CRC-32C follows.
    pub has_checksum: bool,
}

#[derive(Clone, Copy)]
pub struct ShardIndex {
    pub is_at_start: bool,
    pub has_checksum: bool,
}

impl ArrayMetadata {
    pub fn parse(json: &Value) -> Result<Self> {
        let metadata = match json.child("zarr_format").and_then(Value::as_u64) {
            Some(2) => Self::version_2(json),
            Some(3) => Self::version_3(json),
            _ => Err(lacks("zarr_format")),
        }?;
        let Self { shape, outer_shape, chunk_shape, .. } = &metadata;
        let mut axes = metadata.order.clone();
        axes.sort_unstable();
        let divides = |(outer, chunk): (&u64, &u64)| *outer > 0 && outer.is_multiple_of(*chunk);
        if outer_shape.len() != shape.len()
            || chunk_shape.len() != shape.len()
            || !outer_shape.iter().zip(chunk_shape).all(divides)
            || !axes.into_iter().eq(0..shape.len() as u64)
        {
            return Err(Error::damaged(format!("the chunks {outer_shape:?} do not fit {shape:?}")));
        }
        element_count(outer_shape)?;
        Tensor::size_of(metadata.element.stored, shape)?;
        Ok(metadata)
    }

    /// Row-major chunks with no encoding.
    fn plain(json: &Value, dtype_key: &str, chunks_key: &str) -> Result<Self> {
        let shape = sizes(json, "shape")?;
        let dtype = json.child(dtype_key).ok_or_else(|| lacks(dtype_key))?;
        Ok(Self {
            element: Element::parse(&dtype.as_key())?,
            outer_shape: sizes(json, chunks_key)?,
            chunk_shape: sizes(json, chunks_key)?,
            order: (0..shape.len() as u64).collect(),
            encoding: ChunkEncoding::default(),
            shard_index: None,
            has_key_prefix: false,
            separator: ".".to_owned(),
            fill_value: json.child("fill_value").cloned().unwrap_or(Value::None),
            shape,
        })
    }

    fn version_2(json: &Value) -> Result<Self> {
        let mut metadata = Self::plain(json, "dtype", "chunks")?;
        if let Some(filter) = json.at("filters.0") {
            return Err(not_read(text(filter, "id").unwrap_or("filter")));
        }
        if text(json, "order") == Some("F") {
            metadata.order.reverse();
        }
        metadata.encoding.codec = text(json, "compressor.id").map(compressor).transpose()?;
        metadata.separator = text(json, "dimension_separator").unwrap_or(".").to_owned();
        Ok(metadata)
    }

    fn version_3(json: &Value) -> Result<Self> {
        let mut metadata = Self::plain(json, "data_type", "chunk_grid.configuration.chunk_shape")?;
        if json.at("storage_transformers.0").is_some() {
            return Err(not_read("storage transformer"));
        }
        metadata.has_key_prefix = text(json, "chunk_key_encoding.name") != Some("v2");
        let usual = if metadata.has_key_prefix { "/" } else { "." };
        let separator = text(json, "chunk_key_encoding.configuration.separator");
        metadata.separator = separator.unwrap_or(usual).to_owned();

        let mut codecs = list(json, "codecs")?;
        if let [only] = codecs
            && name_of(only) == "sharding_indexed"
        {
            let index_codecs = list(only, "configuration.index_codecs")?;
            let has_checksum = match Vec::from_iter(index_codecs.iter().map(name_of))[..] {
                _ if index_codecs.iter().any(is_big_endian) => Err(not_read("big-endian index")),
                ["bytes"] => Ok(false),
                ["bytes", "crc32c"] => Ok(true),
                _ => Err(not_read("encoding of a shard's index")),
            }?;
            let is_at_start = text(only, "configuration.index_location") == Some("start");
            metadata.shard_index = Some(ShardIndex { is_at_start, has_checksum });
            metadata.chunk_shape = sizes(only, "configuration.chunk_shape")?;
            codecs = list(only, "configuration.codecs")?;
        }
        codecs.iter().try_for_each(|codec| metadata.add_codec(codec))?;
        Ok(metadata)
    }

    fn add_codec(&mut self, codec: &Value) -> Result<()> {
        match name_of(codec) {
            "transpose" => {
                let order = sizes(codec, "configuration.order")?;
                let axes = order.iter().map(|&axis| self.order.get(axis as usize).copied());
                self.order = axes.collect::<Option<_>>().ok_or_else(|| lacks("order"))?;
            }
            "bytes" => self.element = self.element.in_byte_order(is_big_endian(codec)),
            "crc32c" if !self.encoding.has_checksum => self.encoding.has_checksum = true,
            name if self.encoding == ChunkEncoding::default() => {
                self.encoding.codec = Some(compressor(name)?);
            }
            name => return Err(not_read(&format!("{name} after another codec"))),
        }
        Ok(())
    }

    /// The key of what is at `position` in the grid of outer shapes.
    pub fn key(&self, position: &[u64]) -> String {
        let prefix = self.has_key_prefix.then(|| "c".to_owned());
        let parts = Vec::from_iter(prefix.into_iter().chain(position.iter().map(u64::to_string)));
        if parts.is_empty() { "0".to_owned() } else { parts.join(&self.separator) }
    }

    /// The element that stands for all that was never written, as it would be stored.
    pub fn fill(&self) -> Result<Vec<u8>> {
        let dtype = self.element.dtype;
        let bytes = match &self.fill_value {
            Value::None => Some(vec![0; self.element.stored.block_bytes() as usize]),
            Value::List(parts) => {
                let parts = parts.iter().map(|part| encode(part, dtype.component()));
                parts.collect::<Option<Vec<_>>>().map(|parts| parts.concat())
            }
            value => encode(value, dtype),
        };
        let mut bytes = bytes
            .filter(|bytes| bytes.len() as u64 == self.element.stored.block_bytes())
            .ok_or_else(|| not_read(&format!("fill value {}", self.fill_value)))?;
        if self.element.is_big_endian && bytes.len() > 1 {
            ckpt_numeric::swap_bytes(dtype, &mut bytes);
        }
        Ok(bytes)
    }
}

/// A number's little-endian bytes.
fn encode(value: &Value, dtype: DType) -> Option<Vec<u8>> {
    let width = dtype.block_bytes() as usize;
    let bits = |integer: i128| Some(integer.to_le_bytes().get(..width)?.to_vec());
    let is_integral =
        dtype == DType::BOOL || matches!(dtype.class(), Class::Signed | Class::Unsigned);
    let float: f64 = match value {
        Value::Bool(truth) => return bits((*truth).into()),
        Value::Int(integer) if is_integral => return bits((*integer).into()),
        Value::BigInt(digits) if is_integral => return bits(digits.parse().ok()?),
        Value::Str(text) => match text.strip_prefix("0x") {
            Some(digits) => return bits(i128::from_str_radix(digits, 16).ok()?),
            None => text.parse().ok()?,
        },
        other => other.number()?,
    };
    let mut bytes = vec![0; width];
    match dtype {
        DType::F64 => bytes.copy_from_slice(&float.to_le_bytes()),
        _ if float.to_bits() == 0 => {}
        _ if ckpt_numeric::can_cast_to(dtype) && dtype.block_elements() == 1 => {
            ckpt_numeric::from_f32(&[float as f32], dtype, &mut bytes);
        }
        _ => return None,
    }
    Some(bytes)
}

fn compressor(name: &str) -> Result<Codec> {
    match name {
        "zstd" => Ok(Codec::Zstd),
        "gzip" => Ok(Codec::Gzip),
        "zlib" => Ok(Codec::Zlib),
        other => Err(not_read(&format!("codec {other}"))),
    }
}

fn name_of(codec: &Value) -> &str {
    text(codec, "name").or(codec.as_str()).unwrap_or_default()
}

fn is_big_endian(codec: &Value) -> bool {
    text(codec, "configuration.endian") == Some("big")
}

fn text<'a>(json: &'a Value, path: &str) -> Option<&'a str> {
    json.at(path)?.as_str()
}

fn list<'a>(json: &'a Value, path: &str) -> Result<&'a [Value]> {
    json.at(path).and_then(Value::as_list).ok_or_else(|| lacks(path))
}

fn sizes(json: &Value, path: &str) -> Result<Vec<u64>> {
    json.at(path).and_then(Value::as_sizes).ok_or_else(|| lacks(path))
}

fn lacks(path: &str) -> Error {
    Error::damaged(format!("its zarr metadata has no valid {path}"))
}

fn not_read(what: &str) -> Error {
    Error::unsupported(format!("zarr's {what:.80} is not read"))
}
