//! How Meta's model-parallel ranks cut the tensors.

use crate::model::key;
use crate::transform::merge::MergeRule;

/// The queries of the first layer.
pub const FIRST_QUERY: &str = "layers.0.attention.wq.weight";

const CUTS: &[(MergeRule, &[&str])] = &[
    (
        MergeRule::Axis(0),
        &["wq.weight", "wk.weight", "wv.weight", "w1.weight", "w3.weight", "output.weight"],
    ),
    (MergeRule::Axis(1), &["wo.weight", "w2.weight"]),
    (
        MergeRule::Replicated,
        &["norm.weight", "attention_norm.weight", "ffn_norm.weight", "rope.freqs"],
    ),
];

/// How to join the pieces of `name`, given the shape of one and the model's width.
pub fn rule(name: &str, piece: &[u64], width: Option<u64>) -> Option<MergeRule> {
    if name == "tok_embeddings.weight" {
        // Llama 2 cuts the embedding along its width, and Llama 3 along the vocabulary.
        return Some(MergeRule::Axis(usize::from(*piece.get(1)? != width?)));
    }
    let row = CUTS.iter().find(|(_, ends)| ends.iter().any(|end| key::ends_with(name, end)));
    row.map(|(rule, _)| *rule)
}

pub fn is_key_or_value(name: &str) -> bool {
    name.ends_with(".wk.weight") || name.ends_with(".wv.weight")
}
