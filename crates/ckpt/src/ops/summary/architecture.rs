//! The model's shape: from GGUF's keys or a config where there is one, and else from the tensors.

use foldhash::{HashMap, HashSet};
use serde::Serialize;

use super::structure::{self, LayerStack};
use crate::layout::{Checkpoint, family};
use crate::model::{Entry, Value};

/// A model's family and sizes.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Architecture {
    /// Such as `llama`.
    pub family: Option<String>,
    /// What the model calls itself, or its class.
    pub name: Option<String>,
    /// The number of layers.
    pub layers: Option<u64>,
    /// The size of the residual stream.
    pub width: Option<u64>,
    /// Attention heads.
    pub heads: Option<u64>,
    /// Key and value heads.
    pub kv_heads: Option<u64>,
    /// The size inside a feed-forward block.
    pub feed_forward: Option<u64>,
    /// Experts in a layer.
    pub experts: Option<u64>,
    /// Experts that one token uses.
    pub experts_used: Option<u64>,
    /// The longest sequence.
    pub context: Option<u64>,
    /// The size of the vocabulary.
    pub vocabulary: Option<u64>,
    /// The numbered lists of modules that hold most of the tensors.
    pub stacks: Vec<LayerStack>,
    /// Whether this comes from the tensors' names and shapes, for want of a config.
    pub inferred: bool,
}

type Field = fn(&mut Architecture) -> &mut Option<u64>;

/// Each size, with its key in GGUF and its keys in configs.
const SIZES: &[(Field, &str, &[&str])] = &[
    (
        |a| &mut a.layers,
        "block_count",
        &["num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers"],
    ),
    (|a| &mut a.width, "embedding_length", &["hidden_size", "n_embd", "n_embed", "d_model", "dim"]),
    (
        |a| &mut a.heads,
        "attention.head_count",
        &["num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads"],
    ),
    (
        |a| &mut a.kv_heads,
        "attention.head_count_kv",
        &["num_key_value_heads", "n_kv_heads", "num_kv_heads"],
    ),
    (
        |a| &mut a.feed_forward,
        "feed_forward_length",
        &["intermediate_size", "n_inner", "d_ff", "ffn_dim", "encoder_ffn_dim"],
    ),
    (|a| &mut a.experts, "expert_count", &["num_local_experts", "num_experts", "n_routed_experts"]),
    (|a| &mut a.experts_used, "expert_used_count", &["num_experts_per_tok", "experts_per_token"]),
    (
        |a| &mut a.context,
        "context_length",
        &["max_position_embeddings", "n_positions", "max_seq_len", "seq_length"],
    ),
    (|a| &mut a.vocabulary, "vocab_size", &["vocab_size"]),
];

const TOKEN_EMBEDDINGS: &[&str] = &[
    "embed_tokens",
    "tok_embeddings",
    "token_embd",
    "word_embeddings",
    "embed_in",
    "wte",
    "shared",
    "embedding",
    "embed",
    "emb",
];
const POSITION_EMBEDDINGS: &[&str] = &["wpe", "position_embeddings"];

impl Architecture {
    pub(crate) fn of(checkpoint: &Checkpoint, config: Option<&Value>, entries: &[Entry]) -> Self {
        let declared = checkpoint.files().first().and_then(|file| Self::from_gguf(file.root()));
        let stacks = structure::stacks(entries);
        let mut found = declared
            .or_else(|| config.and_then(Self::from_config))
            .unwrap_or_else(|| Self::from_tensors(entries, &stacks));
        if let Some((_, real)) = &checkpoint.assembly.class_correction {
            found.name = Some(real.clone());
        }
        found.stacks = stacks;
        found
    }

    fn from_gguf(root: &Value) -> Option<Self> {
        let family = root.child("general.architecture")?.as_str()?;
        let name = root.child("general.name").and_then(Value::as_str).map(str::to_owned);
        let mut found = Self { family: Some(family.to_owned()), name, ..Self::default() };
        for (field, key, _) in SIZES {
            *field(&mut found) = root
                .child(&format!("{family}.{key}"))
                .and_then(Value::as_u64)
                .filter(|&size| size > 0);
        }
        let tokens = root.child("tokenizer.ggml.tokens").and_then(Value::as_list);
        found.vocabulary = found.vocabulary.or(tokens.map(|tokens| tokens.len() as u64));
        Some(found)
    }

    fn from_config(config: &Value) -> Option<Self> {
        let text = |path| config.at(path).and_then(Value::as_str).map(str::to_owned);
        let name = text("architectures.0").or_else(|| text("_class_name"));
        let mut found = Self { family: text("model_type"), name, ..Self::default() };
        // A multimodal model keeps its language model's sizes one level down.
        let sections = [config.child("text_config"), Some(config)];
        let mut knows_a_size = false;
        for (field, _, keys) in SIZES {
            let values = sections
                .iter()
                .flatten()
                .flat_map(|section| keys.iter().filter_map(|key| section.child(key)?.counter()));
            *field(&mut found) = values.into_iter().find(|&size| size > 0);
            knows_a_size |= field(&mut found).is_some();
        }
        (knows_a_size || found.family.is_some() || found.name.is_some()).then_some(found)
    }

    fn from_tensors(entries: &[Entry], stacks: &[LayerStack]) -> Self {
        let Some(layers) = stacks.iter().map(|stack| stack.layers).max() else {
            return Self::default();
        };
        let width = commonest_matrix_side(entries);
        let shape_of = |end: &str| {
            entries.iter().find(|entry| entry.name.ends_with(end)).map(|entry| entry.tensor.shape())
        };
        let rows = |modules: &[&str]| {
            let is_one = |entry: &&Entry| {
                entry.name.rsplit('.').nth(1).is_some_and(|module| modules.contains(&module))
            };
            let mut shapes = entries.iter().filter(is_one).map(|entry| entry.tensor.shape());
            shapes.find(|shape| shape.len() == 2 && Some(shape[1]) == width).map(|shape| shape[0])
        };
        let family = family::from_names(entries.iter().map(|entry| &*entry.name));
        // Llama rotates all of a head, with one frequency for each pair of values.
        let head_size = shape_of(".inv_freq")
            .filter(|_| family == Some("llama"))
            .and_then(|shape| shape.first()?.checked_mul(2));
        let heads = |end| shape_of(end)?.first()?.checked_div(head_size?);
        let mask = entries.iter().find_map(|entry| match entry.tensor.shape() {
            &[1, 1, rows, columns] if rows == columns && entry.name.ends_with(".bias") => {
                Some(rows)
            }
            _ => None,
        });
        let experts: HashSet<u64> = entries
            .iter()
            .filter_map(|entry| {
                entry.name.split_once(".experts.")?.1.split('.').next()?.parse().ok()
            })
            .collect();
        Self {
            family: family.map(str::to_owned),
            layers: Some(layers),
            width,
            heads: heads("q_proj.weight"),
            kv_heads: heads("k_proj.weight"),
            experts: Some(experts.len() as u64).filter(|&count| count > 0),
            context: rows(POSITION_EMBEDDINGS).or(mask),
            vocabulary: rows(TOKEN_EMBEDDINGS),
            inferred: true,
            ..Self::default()
        }
    }

    pub(super) fn active_parameters(&self, all: u64, entries: &[&Entry]) -> Option<u64> {
        let (experts, used) = (self.experts?, self.experts_used?);
        let in_experts = entries
            .iter()
            .filter(|entry| is_expert(&entry.name))
            .map(|entry| entry.tensor.element_count());
        let in_experts =
            Some(in_experts.fold(0, u64::saturating_add)).filter(|&count| count > 0)?;
        Some(all - in_experts / experts * experts.checked_sub(used)?)
    }
}

fn is_expert(name: &str) -> bool {
    // Early GGUFs numbered the experts: `blk.0.ffn_up.3.weight`.
    let numbered = name.contains(".ffn_")
        && name.rsplit('.').nth(1).is_some_and(|part| part.parse::<u32>().is_ok());
    name.contains(".experts.") || name.contains("_exps.") || numbered
}

/// Nearly every matrix of a transformer reads from or writes to the residual stream.
fn commonest_matrix_side(entries: &[Entry]) -> Option<u64> {
    let matrices: Vec<&[u64]> =
        entries.iter().map(|entry| entry.tensor.shape()).filter(|shape| shape.len() == 2).collect();
    let mut counts = HashMap::<u64, usize>::default();
    for shape in &matrices {
        shape
            .iter()
            .take(if shape[0] == shape[1] { 1 } else { 2 })
            .for_each(|&side| *counts.entry(side).or_default() += 1);
    }
    // An adapter's rank is in every matrix too, and says nothing of the model.
    let is_adapter = entries.iter().any(|entry| entry.name.contains("lora_"));
    let (side, count) = counts.into_iter().max_by_key(|&(side, count)| (count, side))?;
    (matrices.len() >= 4 && count * 4 >= matrices.len() * 3 && !is_adapter).then_some(side)
}
