//! Values as JSON.
//!
//! What JSON lacks is spelled so that it cannot be mistaken for something else: see `docs/json.md`.

use std::fmt::Write;

use serde::ser::{Error as _, Serialize, SerializeMap, Serializer};
use serde_json::value::RawValue;

use super::Value;

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::None => out.serialize_unit(),
            Self::Bool(value) => out.serialize_bool(*value),
            Self::Int(value) => out.serialize_i64(*value),
            Self::BigInt(digits) => {
                RawValue::from_string(digits.to_string()).map_err(S::Error::custom)?.serialize(out)
            }
            Self::Float(value) if value.is_nan() => out.serialize_str("NaN"),
            Self::Float(f64::INFINITY) => out.serialize_str("Infinity"),
            Self::Float(f64::NEG_INFINITY) => out.serialize_str("-Infinity"),
            Self::Float(value) => out.serialize_f64(*value),
            Self::Float32(value) if value.is_finite() => out.serialize_f32(*value),
            Self::Float32(value) => Self::Float((*value).into()).serialize(out),
            Self::Str(text) | Self::Symbol(text) => out.serialize_str(text),
            Self::Bytes(bytes) => {
                let mut hex = String::new();
                for byte in bytes.to_vec().map_err(S::Error::custom)? {
                    write!(hex, "{byte:02x}").map_err(S::Error::custom)?;
                }
                out.collect_map([("__bytes__", hex)])
            }
            Self::List(items) => out.collect_seq(items.iter()),
            Self::Packed(list) => out.collect_seq(list.unpacked()),
            Self::Map(map) => {
                let mut fields = out.serialize_map(None)?;
                if let Some(class) = map.class() {
                    fields.serialize_entry("__class__", class)?;
                }
                for (segment, (_, value)) in
                    super::key::distinct_segments(map).iter().zip(map.entries())
                {
                    fields.serialize_entry(segment, value)?;
                }
                fields.end()
            }
            // A step counter is a tensor in one optimizer and an integer in the next.
            Self::Tensor(tensor) if tensor.shape().is_empty() && tensor.fault().is_none() => {
                Self::from(tensor.values(0..1).map_err(S::Error::custom)?[0]).serialize(out)
            }
            Self::Tensor(tensor) => out.collect_map([("__tensor__", tensor)]),
            Self::Cycle => out.collect_map([("__cycle__", true)]),
        }
    }
}

/// A tensor serializes as its description, with `null` for what is not known.
impl Serialize for super::Tensor {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let dtype = Some(self.dtype()).filter(|&dtype| dtype != ckpt_numeric::DType::Unknown);
        let mut fields = out.serialize_map(Some(3))?;
        fields.serialize_entry("dtype", &dtype.map(|dtype| dtype.name()))?;
        fields.serialize_entry("shape", &self.has_shape().then(|| self.shape()))?;
        fields.serialize_entry("bytes", &dtype.map(|_| self.byte_len()))?;
        fields.end()
    }
}

/// An entry serializes as its name and its tensor's description.
impl Serialize for super::Entry {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        #[derive(serde::Serialize)]
        struct Named<'a> {
            name: &'a str,
            #[serde(flatten)]
            tensor: &'a super::Tensor,
        }
        Named { name: &self.name, tensor: &self.tensor }.serialize(out)
    }
}

/// For a field that may not be finite.
pub fn serialize_float<S: Serializer>(
    float: &(impl Copy + Into<Option<f64>>),
    out: S,
) -> Result<S::Ok, S::Error> {
    (*float).into().map(Value::Float).serialize(out)
}
