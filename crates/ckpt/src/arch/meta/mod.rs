//! The naming of Meta's Llama code, which Mistral's and torchtitan's have grown out of.

mod cuts;
mod params;
pub mod torchtitan;

pub use self::cuts::{FIRST_QUERY, is_key_or_value, rule};
pub use self::params::{PARAMS, config, require_understood};
use super::Config;
use super::framework::{Join, Naming, Row};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, key};
use crate::wording::{Setting, text};

const EMBEDDING: &str = "tok_embeddings.weight";
/// The ends of the names of buffers that a model works out again.
const BUFFERS: [&str; 3] = ["rope.freqs", "freqs_cis", "tokens_per_expert"];

/// Where a role has several rows or names, torchtitan 0.4's come first, since those are written.
const ROWS: &[Row] = &[
    Row::plain("embedding", &[EMBEDDING]),
    Row::plain("attention_norm", &["layers.{layer}.attention_norm.weight"]),
    Row::fused(
        Join::Grouped,
        &["query", "key", "value"],
        &["layers.{layer}.attention.qkv_linear.wqkv.weight"],
    ),
    Row::plain(
        "query",
        &["layers.{layer}.attention.wq.weight", "layers.{layer}.attention.qkv_linear.wq.weight"],
    ),
    Row::plain(
        "key",
        &["layers.{layer}.attention.wk.weight", "layers.{layer}.attention.qkv_linear.wk.weight"],
    ),
    Row::plain(
        "value",
        &["layers.{layer}.attention.wv.weight", "layers.{layer}.attention.qkv_linear.wv.weight"],
    ),
    Row::plain("query_norm", &["layers.{layer}.attention.q_norm.weight"]),
    Row::plain("key_norm", &["layers.{layer}.attention.k_norm.weight"]),
    Row::plain("attention_output", &["layers.{layer}.attention.wo.weight"]),
    Row::plain("feed_forward_norm", &["layers.{layer}.ffn_norm.weight"]),
    Row::fused(Join::Stacked, &["gate", "up"], &["layers.{layer}.feed_forward.w13.weight"]),
    Row::plain("gate", &["layers.{layer}.feed_forward.w1.weight"]),
    Row::plain("up", &["layers.{layer}.feed_forward.w3.weight"]),
    Row::plain("down", &["layers.{layer}.feed_forward.w2.weight"]),
    Row::plain(
        "router",
        &[
            "layers.{layer}.feed_forward.router.gate.weight",
            "layers.{layer}.moe.router.gate.weight",
            "layers.{layer}.feed_forward.gate.weight",
        ],
    ),
    Row::fused(
        Join::Stacked,
        &["expert_gate", "expert_up"],
        &["layers.{layer}.feed_forward.routed_experts.w13.weight"],
    ),
    Row::plain(
        "expert_gate",
        &[
            "layers.{layer}.moe.experts.w1",
            "layers.{layer}.feed_forward.experts.{expert}.w1.weight",
        ],
    ),
    Row::plain(
        "expert_up",
        &[
            "layers.{layer}.moe.experts.w3",
            "layers.{layer}.feed_forward.experts.{expert}.w3.weight",
        ],
    ),
    Row::plain(
        "expert_down",
        &[
            "layers.{layer}.feed_forward.routed_experts.w2.weight",
            "layers.{layer}.moe.experts.w2",
            "layers.{layer}.feed_forward.experts.{expert}.w2.weight",
        ],
    ),
    Row::plain("final_norm", &["norm.weight"]),
    Row::plain("head", &["lm_head.weight", "output.weight"]),
];

pub fn is_naming_of(entries: &[Entry]) -> bool {
    let has = |name: &str| entries.iter().any(|entry| entry.name == name);
    has(EMBEDDING) && has("layers.0.attention.wo.weight")
}

/// The family that tensors with these names are likeliest to be of.
pub fn model_type_of(entries: &[Entry]) -> Option<&'static str> {
    let has = |part: &str| entries.iter().any(|entry| entry.name.contains(part));
    is_naming_of(entries).then(|| match (has(".q_norm."), has("experts.")) {
        (true, true) => "qwen3_moe",
        (true, false) => "qwen3",
        (false, true) => "mixtral",
        (false, false) => "llama",
    })
}

/// `entries` as `save_pretrained` has them.
pub fn read(config: &Config, entries: &[Entry]) -> Result<(Vec<Entry>, Vec<Note>)> {
    let is_a_buffer = |entry: &&Entry| BUFFERS.iter().any(|end| key::ends_with(&entry.name, end));
    let weights: Vec<Entry> = entries.iter().filter(|entry| !is_a_buffer(entry)).cloned().collect();
    naming(config, "Meta's or torchtitan's code")?.read(config, &weights)
}

fn naming<'a>(config: &Config, framework: &'a str) -> Result<Naming<'a>> {
    // The names are the same, and only the family says how the rows of a head are ordered.
    let pairs_rotary_rows = match config.model_type() {
        Some("llama" | "mistral" | "mixtral") => true,
        Some("qwen3" | "qwen3_moe") => false,
        other => {
            let model_type = other.unwrap_or("a config with no model_type");
            let error =
                Error::unsupported(format!("how {framework} has {model_type} is not known"));
            return Err(error.with_help(text!(
                "{} takes a config of llama, mistral, mixtral, qwen3 or qwen3_moe",
                Setting::Config
            )));
        }
    };
    Ok(Naming { framework, rows: ROWS, pairs_rotary_rows, pads_vocabulary: false })
}
