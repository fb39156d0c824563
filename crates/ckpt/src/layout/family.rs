//! Telling a model's family from the names of its tensors, for when there is no config.

/// Each family under transformers' `model_type`, with parts of names that together only it has.
/// Its descendants have them too: by its names, Mistral is `llama`.
const FAMILIES: &[(&str, &[&str])] = &[
    ("flux", &["single_transformer_blocks."]),
    ("mixtral", &["block_sparse_moe.experts."]),
    ("llama", &["self_attn.q_proj.", "mlp.gate_proj.", "post_attention_layernorm."]),
    ("llama", &["attention.wq.", "feed_forward.w1."]),
    ("gpt_neox", &["layers.", ".attention.query_key_value."]),
    ("bloom", &["word_embeddings_layernorm.", "self_attention.query_key_value."]),
    ("gpt2", &["attn.c_attn.", "wpe."]),
    ("codegen", &["attn.qkv_proj.", "mlp.fc_in."]),
    ("t5", &["SelfAttention.q.", "DenseReluDense."]),
    ("bert", &["attention.self.query.", "token_type_embeddings."]),
];

pub fn from_names<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Option<&'static str> {
    let has = |part: &&str| names.clone().any(|name| name.contains(part));
    FAMILIES.iter().find(|(_, parts)| parts.iter().all(has)).map(|(family, _)| *family)
}
