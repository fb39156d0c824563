//! Lazy changes to tensors and their names, written once for every format.

pub mod dedup;
pub mod elementwise;
pub mod fit;
pub mod quantization;
pub mod rename;
pub mod replicas;
pub mod sparse;
