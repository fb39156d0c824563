//! PEFT's naming of a LoRA adapter: its `adapter_config.json`, and its tensors.
//!
//! The rules are those of PEFT 0.22.

mod settings;
mod tensors;

pub use self::settings::{CONFIG, Settings};
pub use self::tensors::{Factors, Piece, Spelled, Tensors};

/// What the file of its tensors is called.
pub const STEM: &str = "adapter_model";
