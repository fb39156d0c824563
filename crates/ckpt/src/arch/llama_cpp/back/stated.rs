//! A GGUF's settings as llama.cpp takes them, with its defaults for those that are left out.
//!
//! The defaults are from `load_hparams` in `src/llama-model.cpp`.

use indexmap::IndexMap;

use crate::arch::llama_cpp::architecture;
use crate::model::{Value, key};

pub const SCALING_TYPE: &str = "rope.scaling.type";
pub const SCALING_FACTOR: &str = "rope.scaling.factor";
pub const ORIGINAL_CONTEXT: &str = "rope.scaling.original_context_length";
pub const DRAFT_LAYERS: &str = "nextn_predict_layers";
/// What the first GGUFs had in place of a type and a factor.
pub const LINEAR_SCALE: &str = "rope.scale_linear";
/// The one setting of a model that is among its tokenizer's keys.
const TOKEN_TYPES: &str = "tokenizer.ggml.token_type_count";

pub struct Stated<'a> {
    pub architecture: &'a str,
    /// By the names that a family's file has for them, without the architecture.
    values: IndexMap<&'a str, &'a Value>,
}

impl<'a> Stated<'a> {
    /// `keys` are the values at the top of a GGUF.
    pub fn of(keys: &'a Value) -> Self {
        let architecture = architecture(keys).unwrap_or_default();
        let own = |(name, value): &'a (Value, Value)| match name.as_str()? {
            _ if value.as_tensor().is_some() => None,
            TOKEN_TYPES => Some((TOKEN_TYPES, value)),
            name => Some((key::under(name, architecture)?, value)),
        };
        Self { architecture, values: keys.entries().iter().filter_map(own).collect() }
    }

    /// Those that the file has.
    pub fn names(&self) -> impl Iterator<Item = &'a str> {
        self.values.keys().copied()
    }

    pub fn has(&self, name: &str) -> bool {
        self.values.contains_key(name)
    }

    /// The key as the file has it.
    pub fn key(&self, name: &str) -> String {
        if name == TOKEN_TYPES { name.to_owned() } else { key::join(self.architecture, name) }
    }

    pub fn get(&self, name: &str) -> Option<Value> {
        let stated = self.values.get(name).map(|value| (*value).clone());
        match name {
            SCALING_TYPE => Some(Value::text(self.scaling().0)),
            SCALING_FACTOR => Some(self.scaling().1),
            // It counts the layers that guess further tokens too, and transformers does not.
            "block_count" if self.has(DRAFT_LAYERS) => {
                let layers = stated?.as_u64()?.checked_sub(self.count(DRAFT_LAYERS)?)?;
                Some(Value::integer(layers.into()))
            }
            "attention.sliding_window" => stated.filter(|window| window.as_u64() != Some(0)),
            _ => stated.or_else(|| self.default_of(name)),
        }
    }

    pub fn count(&self, name: &str) -> Option<u64> {
        self.get(name)?.as_u64()
    }

    /// With the digits that a config would have for it.
    pub fn number(&self, name: &str) -> Option<f64> {
        as_in_a_config(self.get(name)?).number()
    }

    /// The type and the factor. LongRoPE is known by its tensors, whatever the type says.
    fn scaling(&self) -> (&'a str, Value) {
        let kind = self.values.get(SCALING_TYPE).and_then(|kind| kind.as_str());
        let factor = [SCALING_FACTOR, LINEAR_SCALE].iter().find_map(|name| self.values.get(name));
        let scales = |factor: &&&Value| !matches!(factor.number(), Some(0.0 | 1.0));
        match (kind.unwrap_or("linear"), factor.filter(scales)) {
            ("none" | "longrope", _) | (_, None) => ("none", Value::Float32(1.0)),
            (kind, Some(factor)) => (kind, (*factor).clone()),
        }
    }

    fn default_of(&self, name: &str) -> Option<Value> {
        Some(match name {
            "attention.head_count_kv" => self.get("attention.head_count")?,
            "attention.key_length" | "attention.value_length" => {
                let heads = self.count("attention.head_count")?;
                Value::integer(self.count("embedding_length")?.checked_div(heads)?.into())
            }
            "rope.dimension_count" => self.get("attention.key_length")?,
            ORIGINAL_CONTEXT => self.get("context_length")?,
            "rope.freq_base_swa" if self.architecture != "gemma3" => self.get("rope.freq_base")?,
            "rope.freq_base" | "rope.freq_base_swa" => Value::Float32(10000.0),
            "rope.scaling.attn_factor" | "expert_weights_scale" => Value::Float32(1.0),
            "attention.causal" => Value::Bool(true),
            "expert_weights_norm" => Value::Bool(false),
            "expert_group_count" | "expert_group_used_count" => Value::Int(1),
            "leading_dense_block_count" => Value::Int(0),
            _ => return None,
        })
    }
}

/// The shortest decimal that gives `number`, so that an epsilon of 1e-5 comes back as that.
pub fn as_written(number: f32) -> f64 {
    number.to_string().parse().unwrap_or(number.into())
}

pub fn as_in_a_config(value: Value) -> Value {
    if let Value::Float32(number) = value { Value::Float(as_written(number)) } else { value }
}
