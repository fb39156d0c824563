//! PEFT's naming of a LoRA adapter: its `adapter_config.json`, and its tensors.
//!
//! The rules are those of PEFT 0.22.

pub mod extracted;
mod settings;
mod tensors;

pub use self::settings::{CONFIG, PeftSettings, TASKS};
pub use self::tensors::{AdapterTensor, AdapterTensors, Factors, ParsedName};

/// What the file of its tensors is called.
pub const STEM: &str = "adapter_model";

/// Whether `ensure_weight_tying` has any effect on this weight: PEFT knows an embedding by one name alone.
pub fn is_known_as_an_embedding(name: &str) -> bool {
    crate::model::key::ends_with(name, "embed_tokens.weight")
}
