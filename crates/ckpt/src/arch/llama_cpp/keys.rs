//! A GGUF's keys, each with the type that llama.cpp reads it as.

use ckpt_numeric::DType;
use indexmap::IndexMap;

use crate::model::{Value, key};

/// The key that names a GGUF's family.
pub const ARCHITECTURE: &str = "general.architecture";
pub const FILE_TYPE: &str = "general.file_type";
pub(super) const KIND: &str = "general.type";
pub(super) const ADAPTER: &str = "adapter";

/// Each value has the type of its number or numbers, or none if it is text.
#[derive(Clone, Default)]
pub struct Keys(IndexMap<String, (Value, Option<DType>)>);

impl Keys {
    pub fn set(&mut self, key: impl Into<String>, value: Value, dtype: Option<DType>) {
        self.0.insert(key.into(), (value, dtype));
    }

    pub fn text(&mut self, key: impl Into<String>, text: &str) {
        self.set(key, Value::text(text), None);
    }

    pub fn count(&mut self, key: impl Into<String>, count: u64) {
        self.set(key, Value::integer(count.into()), Some(DType::U32));
    }

    pub fn float(&mut self, key: impl Into<String>, number: f64) {
        self.set(key, Value::Float32(number as f32), Some(DType::F32));
    }

    pub fn flag(&mut self, key: impl Into<String>, flag: bool) {
        self.set(key, Value::Bool(flag), Some(DType::BOOL));
    }

    pub fn flags(&mut self, key: impl Into<String>, flags: Vec<bool>) {
        self.set(key, Value::List(flags.into_iter().map(Value::Bool).collect()), Some(DType::BOOL));
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key).map(|(value, _)| value)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// States the version of ggml's blocks that are written.
    pub fn set_quantization_version(&mut self) {
        self.count("general.quantization_version", 2);
    }

    pub fn retain(&mut self, stays: impl Fn(&str) -> bool) {
        self.0.retain(|key, _| stays(key));
    }

    /// Has the keys that start with the part `from` start with `to`.
    pub fn move_section(&mut self, from: &str, to: &str) {
        let moved = |(name, value): (String, _)| match key::under(&name, from) {
            Some(rest) => (key::join(to, rest), value),
            None => (name, value),
        };
        self.0 = std::mem::take(&mut self.0).into_iter().map(moved).collect();
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value, Option<DType>)> {
        self.0.iter().map(|(key, (value, dtype))| (&**key, value, *dtype))
    }

    /// As the keys of a file that has been read.
    pub fn to_value(&self) -> Value {
        Value::map(self.iter().map(|(key, value, _)| (Value::text(key), value.clone())))
    }
}

/// The `general.file_type` of a model whose matrices are floats of `dtype`.
pub fn file_type_of(dtype: DType) -> Option<u64> {
    [(DType::F32, 0), (DType::F16, 1), (DType::BF16, 32)]
        .into_iter()
        .find(|row| row.0 == dtype)
        .map(|row| row.1)
}

pub fn architecture(keys: &Value) -> Option<&str> {
    keys.child(ARCHITECTURE)?.as_str()
}

/// What the file says that it holds, such as `model` or `imatrix`.
pub fn kind(keys: &Value) -> Option<&str> {
    keys.child(KIND)?.as_str()
}

pub fn is_an_adapter(keys: &Value) -> bool {
    kind(keys) == Some(ADAPTER)
}
