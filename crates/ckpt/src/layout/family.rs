//! What the names of tensors say, for when nothing else does: a model's family, and its buffers.

use crate::model::{Entry, key};

/// Each family under transformers' `model_type`, with parts of names that together only it has.
/// Its descendants have them too: by its names, Mistral is `llama`.
const FAMILIES: &[(&str, &[&str])] = &[
    ("flux", &["single_transformer_blocks."]),
    ("mixtral", &["block_sparse_moe.experts."]),
    ("llama", &["self_attn.q_proj.", "mlp.gate_proj.", "post_attention_layernorm."]),
    ("llama", &["attention.wq.", "feed_forward.w1."]),
    ("gpt_neox", &["layers.", ".attention.query_key_value."]),
    ("bloom", &["word_embeddings_layernorm.", "self_attention.query_key_value."]),
    ("RefinedWeb", &["self_attention.query_key_value.", ".ln_attn."]),
    ("gpt2", &["attn.c_attn.", "wpe."]),
    ("codegen", &["attn.qkv_proj.", "mlp.fc_in."]),
    ("t5", &["SelfAttention.q.", "DenseReluDense."]),
    ("bert", &["attention.self.query.", "token_type_embeddings."]),
];

pub fn from_names<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Option<&'static str> {
    let has = |part: &&str| names.clone().any(|name| name.contains(part));
    FAMILIES.iter().find(|(_, parts)| parts.iter().all(has)).map(|(family, _)| *family)
}

/// Buffers that common layers register.
const BUFFERS: &[&str] = &[
    "inv_freq",
    "running_mean",
    "running_var",
    "num_batches_tracked",
    "position_ids",
    "masked_bias",
];

pub fn is_buffer(entry: &Entry) -> bool {
    let is_causal_mask = entry.name.ends_with(".bias") && entry.tensor.shape().len() == 4;
    is_causal_mask || BUFFERS.iter().any(|end| key::ends_with(&entry.name, end))
}
