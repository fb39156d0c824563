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
mod names;
pub mod older_files;
mod pre_tokenizer;
mod purpose;
mod resize;
mod rotary;
mod sentencepiece;
mod settings;
mod special_tokens;
mod tensors;
pub(super) mod tokenizer_keys;
mod vocabulary;

use indexmap::IndexMap;
use serde::Deserialize;

pub use self::adapter::{GgufAdapter, from_peft};
pub use self::cache::{allocates, cache};
use self::changes::WeightChange;
pub use self::estimate::Estimate;
pub use self::keys::{
    ARCHITECTURE, FILE_TYPE, Keys, architecture, file_type_of, is_an_adapter, kind,
};
pub use self::layers::rearrange_layers;
pub use self::mixes::{Mix, may_be_quantized, sizes_for_mixes};
pub use self::model::{Converted, from_hugging_face, misfit};
pub use self::multimodal::set_within;
pub(super) use self::names::Spelled;
pub use self::names::{is_naming_of, needs_f32};
pub use self::purpose::{Stage, add_pooling, add_sampling};
pub use self::resize::resize_vocabulary;
pub use self::sentencepiece::{count_pieces, pieces};
pub(super) use self::vocabulary::kind_if_special;
pub use self::vocabulary::{VocabularyFiles as TokenizerFiles, add_tokenizer};
use super::family::Formula;
use super::{Architecture, Family};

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
    /// The modules, by their roles, that it calls otherwise than [`names::MODULES`] does.
    #[serde(default)]
    modules: IndexMap<String, String>,
    /// The roles that llama.cpp has no use for, each with when that is so.
    #[serde(default)]
    left_out: IndexMap<String, Formula>,
    /// Whether llama.cpp needs a head that is tied to be stored all the same.
    #[serde(default)]
    needs_head: bool,
    /// Absent if they are not known.
    changes: Option<Vec<WeightChange>>,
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
    back: back::WayBack,
}

fn yes() -> bool {
    true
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
