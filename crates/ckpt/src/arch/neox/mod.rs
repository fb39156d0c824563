//! GPT-NeoX's own saves, and its names for a model's tensors.
//!
//! Its model is a numbered list of modules. Of L layers, 0 is the embedding, 2 the first layer,
//! L + 3 the last norm and L + 4 the head.

mod cuts;
mod settings;

pub use self::settings::Settings;
use super::Config;
use super::framework::{Naming, Row};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, key};
use crate::wording::{Setting, text};

pub const FRAMEWORK: &str = "GPT-NeoX";
const MODEL_TYPE: &str = "gpt_neox";
const FIRST_LAYER: u64 = 2;

const ROWS: &[Row] = &[
    Row::plain("embedding", &["first.word_embeddings.weight"]),
    Row::plain("attention_norm", &["layers.{layer}.input_layernorm.{leaf}"]),
    Row::plain("query_key_value", &["layers.{layer}.attention.query_key_value.{leaf}"]),
    Row::plain("attention_output", &["layers.{layer}.attention.dense.{leaf}"]),
    Row::plain("feed_forward_norm", &["layers.{layer}.post_attention_layernorm.{leaf}"]),
    Row::plain(
        "up",
        &["layers.{layer}.mlp.linear1.{leaf}", "layers.{layer}.mlp.dense_h_to_4h.{leaf}"],
    ),
    Row::plain(
        "down",
        &["layers.{layer}.mlp.linear2.{leaf}", "layers.{layer}.mlp.dense_4h_to_h.{leaf}"],
    ),
    Row::plain("final_norm", &["last.norm.{leaf}"]),
    Row::plain("head", &["last.final_linear.weight", "last.word_embeddings.weight"]),
];

/// A tensor's module by its number, and the rest of its name.
fn numbered(name: &str) -> Option<(u64, &str)> {
    if let Some(rest) = name.strip_prefix("tied_modules.embed.") {
        return Some((0, rest));
    }
    // With no pipeline, the list of modules is called `sequential`.
    let (number, rest) = name.strip_prefix("sequential.").unwrap_or(name).split_once('.')?;
    Some((number.parse().ok()?, rest))
}

/// Megatron-DeepSpeed numbers its modules too, but has the embedding at 1.
pub fn is_naming_of<'a>(mut names: impl Iterator<Item = &'a str>) -> bool {
    names.any(|name| numbered(name) == Some((FIRST_LAYER, "attention.query_key_value.weight")))
}

/// `entries` as `save_pretrained` has them.
pub fn read(config: &Config, entries: &[Entry]) -> Result<(Vec<Entry>, Vec<Note>)> {
    if config.model_type() != Some(MODEL_TYPE) {
        let error = Error::invalid(format!("{FRAMEWORK}'s names need a config of {MODEL_TYPE}"));
        return Err(error.with_help(text!("name one with {}", Setting::Config)));
    }
    let placed = |entry: &Entry| match numbered(&entry.name) {
        Some((0, rest)) => entry.renamed(key::join("first", rest)),
        Some((number @ FIRST_LAYER.., rest))
            if rest.contains("layernorm.")
                || rest.starts_with("attention.")
                || rest.starts_with("mlp.") =>
        {
            entry.renamed(format!("layers.{}.{rest}", number - FIRST_LAYER))
        }
        Some((_, rest)) => entry.renamed(key::join("last", rest)),
        None => entry.clone(),
    };
    let weights = entries.iter().filter(|entry| !key::ends_with(&entry.name, "inv_freq"));
    let naming = Naming {
        framework: FRAMEWORK,
        rows: ROWS,
        pairs_rotary_rows: false,
        pads_vocabulary: true,
    };
    naming.read(config, &Vec::from_iter(weights.map(placed)))
}
