//! llama.cpp's naming: what a GGUF calls each slot, and how it stores it.
//!
//! The facts are from llama.cpp's `gguf-py/gguf/constants.py` and `conversion/`, as vendored in
//! llama-cpp-python 0.3.38.

mod adapter;
pub mod back;
mod cache;
mod changes;
pub mod demands;
mod estimate;
pub mod inside;
mod keys;
mod layers;
mod merges;
mod mixes;
mod model;
mod multimodal;
pub mod older_files;
mod pre_tokenizer;
mod purpose;
mod resize;
mod rotary;
mod sentencepiece;
mod special_tokens;
mod tensors;
mod vocabulary;

use ckpt_numeric::DType;
use indexmap::IndexMap;
use serde::Deserialize;

pub use self::adapter::{Adapter, from_peft};
pub use self::cache::{allocates, cache};
use self::changes::Change;
pub use self::estimate::Estimate;
pub use self::keys::Keys;
pub use self::layers::rearrange_layers;
pub use self::mixes::{Mix, may_be_quantized, sizes_for_mixes};
pub use self::model::{Converted, from_hugging_face, misfit};
pub use self::multimodal::set_within;
pub use self::purpose::{Stage, add_pooling, add_sampling};
pub use self::resize::resize_vocabulary;
pub use self::sentencepiece::count_pieces;
pub use self::vocabulary::{Files as TokenizerFiles, add_tokenizer};
use super::family::Formula;
use super::{Architecture, Family, Place};
use crate::model::{Entry, key};

/// What a family is to llama.cpp.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Counterpart {
    architecture: String,
    /// Whether this is the family that a GGUF of that architecture is read as.
    #[serde(default = "yes")]
    is_namesake: bool,
    /// The ends of the names of the classes that can be written. Absent for the causal language model and its trunk.
    classes: Option<Vec<String>>,
    /// The modules, by their roles, that it calls otherwise than [`MODULES`] does.
    #[serde(default)]
    modules: IndexMap<String, String>,
    /// The roles that llama.cpp has no use for, each with when that is so.
    #[serde(default)]
    left_out: IndexMap<String, Formula>,
    /// Whether llama.cpp needs a head that is tied to be stored all the same.
    #[serde(default)]
    needs_head: bool,
    /// Absent if they are not known.
    changes: Option<Vec<Change>>,
    /// The counts, flags and texts among its keys, by their names after the architecture's. One that
    /// comes to nothing is left out. Absent if it cannot be written.
    keys: Option<IndexMap<String, Formula>>,
    /// Likewise, the floats.
    #[serde(default)]
    float_keys: IndexMap<String, Formula>,
    /// Likewise, the lists of a flag or a count for each `layer`. Counts take the place of one of
    /// `keys`, where they differ.
    #[serde(default)]
    layer_keys: IndexMap<String, Formula>,
    /// Absent if it has no rotary embedding.
    rotary: Option<Vec<rotary::Ability>>,
    /// The `rope_parameters` of a config that states none.
    #[serde(default)]
    usual_rotary: IndexMap<String, serde_json::Value>,
    /// Of so many layers, llama.cpp gives all but the last a sliding window.
    window_period: Option<usize>,
    /// The size of a sliding window that only transformers has, or 0.
    ignored_window: Option<Formula>,
    /// For each setting that llama.cpp does not read, what must hold for it to compute the same.
    #[serde(default)]
    requires: IndexMap<String, Formula>,
    /// Likewise, what must hold for each `layer`.
    #[serde(default)]
    each_layer_requires: IndexMap<String, Formula>,
    /// The settings that a config's `per_layer_config` may have.
    #[serde(default)]
    per_layer_settings: Vec<String>,
    /// The texts of special tokens, by their roles, for a tokenizer and a config that name none.
    #[serde(default)]
    tokens: IndexMap<String, String>,
    /// The roles whose weights llama.cpp uses without looking for a LoRA's factors.
    #[serde(default)]
    without_lora: Vec<String>,
    #[serde(default)]
    back: back::Recipe,
}

fn yes() -> bool {
    true
}

/// The key that names a GGUF's family.
pub const ARCHITECTURE: &str = "general.architecture";
pub const FILE_TYPE: &str = "general.file_type";
/// The key, and the version of ggml's blocks that are written.
pub const QUANTIZATION_VERSION: (&str, u64) = ("general.quantization_version", 2);
const LAYERS: &str = "blk";
/// What follows the module's name when it has all the experts of a layer, along its first axis.
const STACKED: &str = "_exps";

/// Each role's module. An expert's is that of the same role in a dense layer.
const MODULES: &[(&str, &str)] = &[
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
const FROM_THE_CONFIG: &[&str] = &["rope_freqs", "rope_factors_long", "rope_factors_short"];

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

/// The `general.file_type` of a model whose matrices are floats of `dtype`.
pub fn file_type_of(dtype: DType) -> Option<u64> {
    [(DType::F32, 0), (DType::F16, 1), (DType::BF16, 32)]
        .into_iter()
        .find(|row| row.0 == dtype)
        .map(|row| row.1)
}

/// Whether `entries` have llama.cpp's names.
pub fn is_naming_of(entries: &[Entry]) -> bool {
    entries.iter().any(|entry| key::under(&entry.name, LAYERS).is_some())
}

/// What a GGUF's name says.
pub(super) struct Spelled {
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

/// The family of a GGUF that states these sizes.
pub fn family_of(sizes: &Architecture) -> Option<&'static Family> {
    let is_its = |family: &&Family| {
        let counterpart = family.llama_cpp.as_ref().filter(|counterpart| counterpart.is_namesake);
        counterpart.is_some_and(|it| sizes.family.as_deref() == Some(&it.architecture))
    };
    let has_experts = sizes.experts.is_some();
    Family::all()
        .filter(is_its)
        .max_by_key(|family| family.slots.contains_key("router") == has_experts)
}
