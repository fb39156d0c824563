//! Megatron-Core's `GPTModel`, as Megatron-LM, Megatron-Bridge and NeMo save it.
//!
//! The settings and names are those of megatron-core 0.13 to 0.21, Megatron-Bridge 0.8 and NeMo's
//! `MegatronGPTModel` at 2.1.

mod config;
mod flags;
mod names;
mod pieces;
mod settings;
mod unsupported;

pub use self::config::sizes;
pub use self::flags::flags;
pub use self::names::{extra_states, from_hugging_face, is_in_its_naming, to_hugging_face};
pub use self::pieces::{EMBEDDING, HEAD, Local, cut, is_extra_state, ungrouped};
pub use self::settings::{MegatronSettings, SettingsSource};
