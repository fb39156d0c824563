//! A GGUF's keys, each with the type that llama.cpp reads it as.

use ckpt_numeric::DType;
use indexmap::IndexMap;

use crate::model::{Value, key};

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

    pub fn are_of_an_adapter(&self) -> bool {
        self.get("general.type").and_then(Value::as_str) == Some("adapter")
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
