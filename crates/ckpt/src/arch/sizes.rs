//! The sizes that most models have, and the keys that state them.

use super::Architecture;
use crate::model::Value;

pub struct Size {
    /// What a family's file calls it.
    pub name: &'static str,
    /// What a message calls it.
    pub label: &'static str,
    /// Its key in a GGUF, after the architecture's name.
    pub gguf_key: &'static str,
    /// Its keys in configs, the commonest first.
    pub config_keys: &'static [&'static str],
    pub get: fn(&Architecture) -> Option<u64>,
    pub field: fn(&mut Architecture) -> &mut Option<u64>,
}

macro_rules! sizes {
    ($($name:ident, $label:literal, $gguf_key:literal, $config_keys:expr;)*) => {
        &[$(Size {
            name: stringify!($name),
            label: $label,
            gguf_key: $gguf_key,
            config_keys: &$config_keys,
            get: |sizes| sizes.$name,
            field: |sizes| &mut sizes.$name,
        }),*]
    };
}

pub const SIZES: &[Size] = sizes! {
    layers, "number of layers", "block_count",
        ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers"];
    width, "width", "embedding_length", ["hidden_size", "n_embd", "n_embed", "d_model", "dim"];
    heads, "number of heads", "attention.head_count",
        ["num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads"];
    kv_heads, "number of key heads", "attention.head_count_kv",
        ["num_key_value_heads", "n_kv_heads", "num_kv_heads"];
    feed_forward, "feed-forward size", "feed_forward_length",
        ["intermediate_size", "n_inner", "d_ff", "ffn_dim", "encoder_ffn_dim"];
    experts, "number of experts", "expert_count",
        ["num_local_experts", "num_experts", "n_routed_experts"];
    experts_used, "number of experts used", "expert_used_count",
        ["num_experts_per_tok", "experts_per_token"];
    context, "context", "context_length",
        ["max_position_embeddings", "n_positions", "max_seq_len", "seq_length"];
    vocabulary, "vocabulary", "vocab_size", ["vocab_size"];
};

impl Size {
    pub fn named(name: &str) -> Option<&'static Self> {
        SIZES.iter().find(|size| size.name == name)
    }

    /// Its key among those of one of llama.cpp's architectures.
    pub fn key_in(&self, architecture: &str) -> String {
        format!("{architecture}.{}", self.gguf_key)
    }

    /// What a section of a config gives it.
    pub fn in_section(&self, section: &Value) -> Option<u64> {
        let stated = self.config_keys.iter().filter_map(|key| whole_number(section.child(key)?));
        stated.into_iter().find(|&size| size > 0)
    }
}

/// The keys in configs of the size that a family's file calls `name`.
pub fn config_keys(name: &str) -> &'static [&'static str] {
    Size::named(name).map_or(&[], |size| size.config_keys)
}

/// A count, also where a tool has written it as a string.
pub fn whole_number(value: &Value) -> Option<u64> {
    match value.as_str() {
        Some(text) => Value::Float(text.trim().parse().ok()?).counter(),
        None => value.counter(),
    }
}

/// The keys of `config` that give a size as a string, which transformers does not take.
pub fn quoted(config: &Value) -> Vec<&'static str> {
    let keys = SIZES.iter().flat_map(|size| size.config_keys).copied();
    let sections = || [Some(config), config.child("text_config")].into_iter().flatten();
    let is_quoted = |value: &Value| value.as_str().is_some() && whole_number(value).is_some();
    keys.filter(|key| sections().filter_map(|section| section.child(key)).any(is_quoted)).collect()
}
