//! Lazy changes to tensors and their names, written once for every format.

pub mod dedup;
pub mod elementwise;
mod field;
pub mod fit;
pub mod llama_cpp;
pub mod lora;
mod low_rank;
pub mod quantized;
pub mod rename;
pub mod replicas;
pub mod sparse;
