//! What a GGUF calls each role's tensors, and what those names tell of their types.

use crate::arch::Place;
use crate::model::{Entry, key};

pub(super) const LAYERS: &str = "blk";
/// What follows the module's name when it has all the experts of a layer, along its first axis.
pub(super) const STACKED: &str = "_exps";

/// Each role's module. An expert's is that of the same role in a dense layer.
pub(super) const MODULES: &[(&str, &str)] = &[
    ("embedding", "token_embd"),
    ("positions", "position_embd"),
    ("token_types", "token_types"),
    ("embedding_norm", "token_embd_norm"),
    ("final_norm", "output_norm"),
    ("head", "output"),
    ("attention_norm", "attn_norm"),
    ("query", "attn_q"),
    ("key", "attn_k"),
    ("value", "attn_v"),
    ("query_key_value", "attn_qkv"),
    ("query_norm", "attn_q_norm"),
    ("key_norm", "attn_k_norm"),
    ("latent_query_down", "attn_q_a"),
    ("latent_query_norm", "attn_q_a_norm"),
    ("latent_query_up", "attn_q_b"),
    ("latent_key_value_down", "attn_kv_a_mqa"),
    ("latent_key_value_norm", "attn_kv_a_norm"),
    ("linear_query_key_value", "attn_qkv"),
    ("linear_convolution", "ssm_conv1d"),
    ("linear_gate", "attn_gate"),
    ("linear_strength", "ssm_beta"),
    ("linear_step", "ssm_alpha"),
    ("linear_output_gain", "ssm_norm"),
    ("linear_output", "ssm_out"),
    ("attention_output", "attn_output"),
    ("attention_output_norm", "post_attention_norm"),
    ("feed_forward_norm", "ffn_norm"),
    ("gate", "ffn_gate"),
    ("up", "ffn_up"),
    ("down", "ffn_down"),
    ("feed_forward_output_norm", "post_ffw_norm"),
    ("router", "ffn_gate_inp"),
    ("expert_gate", "ffn_gate_exps"),
    ("expert_up", "ffn_up_exps"),
    ("expert_down", "ffn_down_exps"),
    ("shared_router", "ffn_gate_inp_shexp"),
    ("shared_gate", "ffn_gate_shexp"),
    ("shared_up", "ffn_up_shexp"),
    ("shared_down", "ffn_down_shexp"),
];

/// What the converter works out from the config, and so has no slot.
pub(super) const FROM_THE_CONFIG: &[&str] =
    &["rope_freqs", "rope_factors_long", "rope_factors_short"];

/// Matrices that ggml computes with only in F32, from `_tensor_requires_f32` in `conversion/base.py`.
const F32_MODULES: &[&str] = &[
    "ffn_gate_inp",
    "ffn_gate_inp_shexp",
    "position_embd",
    "token_types",
    "ssm_conv1d",
    "ssm_conv1d_q",
    "ssm_conv1d_k",
    "ssm_conv1d_v",
    "shortconv.conv",
    "time_mix_first",
    "time_mix_w1",
    "time_mix_w2",
    "time_mix_decay_w1",
    "time_mix_decay_w2",
    "time_mix_lerp_fused",
    "norm1",
    "norm2",
    "altup_correct_coef",
    "altup_predict_coef",
    "indexer.proj",
];

/// Whether llama.cpp needs this tensor of a GGUF in F32, whatever the type of the others.
pub fn needs_f32(name: &str, shape: &[u64]) -> bool {
    let Some((module, "weight" | "lora_a" | "lora_b")) = name.rsplit_once('.') else { return true };
    // A vector may be stored with further axes of size 1, as RWKV's are.
    shape.iter().filter(|&&size| size != 1).count() <= 1
        || module.ends_with("_norm")
        || F32_MODULES.iter().any(|end| key::ends_with(module, end))
}

/// Whether `entries` have llama.cpp's names.
pub fn is_naming_of(entries: &[Entry]) -> bool {
    entries.iter().any(|entry| key::under(&entry.name, LAYERS).is_some())
}

/// What a GGUF's name says.
pub struct Spelled {
    pub role: &'static str,
    /// Only early GGUFs have a tensor for each expert.
    pub expert: Option<u64>,
}

impl Spelled {
    pub fn parse(name: &str) -> Option<Self> {
        let rest = match Place::split(name) {
            Some((LAYERS, _, rest)) => rest,
            Some(_) => return None,
            None => name,
        };
        let (module, _) = rest.split_once('.')?;
        let (_, leaf) = rest.rsplit_once('.')?;
        let expert = Place::expert(name);
        let is_its = |known: &str| match expert {
            Some(_) => known.strip_suffix(STACKED) == Some(module),
            None => known == module && rest.len() == module.len() + 1 + leaf.len(),
        };
        let (role, _) = MODULES.iter().find(|(_, known)| is_its(known))?;
        Some(Self { role, expert })
    }

    pub fn is_stacked(&self) -> bool {
        self.role.starts_with("expert_") && self.expert.is_none()
    }
}
