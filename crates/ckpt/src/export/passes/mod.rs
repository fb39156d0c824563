//! The passes. `ops/convert/steps.rs` puts them in order.

mod agree;
mod as_adapter;
mod as_llama_cpp;
mod as_megatron;
mod as_saved;
mod as_torchtitan;
mod cast;
mod compress;
mod filter;
mod quantize;
mod rename;
mod surgery;
mod ties;
mod tokenizer;
mod unpack;

pub use self::agree::Agree;
pub use self::as_adapter::AsAdapter;
pub use self::as_llama_cpp::{AsLlamaCpp, SavedTextModel, add_tokenizer_keys};
pub use self::as_megatron::AsMegatron;
pub use self::as_saved::AsSaved;
pub use self::as_torchtitan::AsTorchtitan;
pub use self::cast::{Cast, StateDtype, Widen, is_computed_with};
pub use self::compress::Compress;
pub use self::filter::Filter;
pub use self::quantize::Quantize;
pub use self::rename::Renames;
pub use self::surgery::{Layers, VocabSize};
pub use self::ties::Aliases;
pub use self::tokenizer::TakeTokenizer;
pub use self::unpack::Unpack;
