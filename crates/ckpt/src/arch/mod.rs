//! What a model is. No other part of the library knows a family.
//!
//! A [`Family`] says which slots a [`Config`] implies, and their shapes. A naming spells those slots
//! for one ecosystem: `transformers` on disk and in memory, `llama_cpp`, `meta`. An [`Anatomy`] is
//! all that one config says, and a [`Fit`] holds tensors against it.

pub mod adapter;
pub mod agreement;
pub mod amend;
mod anatomy;
mod architecture;
pub mod cache;
pub mod chat_template;
pub mod config;
pub mod diffusion;
mod draft;
mod family;
pub mod file_names;
mod fit;
mod formula;
pub mod framework;
pub mod json;
pub mod layers;
pub mod linears;
pub mod llama_cpp;
pub mod loose;
pub mod megatron;
pub mod meta;
pub mod names;
pub mod neox;
pub mod optimizer;
pub mod pairing;
pub mod peft;
mod place;
pub mod review;
mod sharding;
pub mod sizes;
mod slots;
mod table;
pub mod text_model;
pub mod tokenizer;
mod traced_fit;
pub mod transformers;
pub mod vocabulary;

pub use self::anatomy::{Anatomy, Tie, Tying};
pub use self::architecture::{Architecture, LayerStack};
pub use self::config::Config;
pub use self::family::Family;
pub use self::fit::{Fit, Misfit};
pub use self::place::Place;
pub use self::sharding::Sharding;
