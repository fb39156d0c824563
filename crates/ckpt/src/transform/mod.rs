//! Lazy changes to tensors and their names, written once for every format.

pub mod alike;
pub mod combine;
pub mod dedup;
pub mod elementwise;
pub mod encode;
pub mod factored;
mod field;
pub mod fit;
pub mod low_rank;
pub mod magnitude;
pub mod merge;
pub mod mxfp4;
pub mod quantized;
pub mod rename;
pub mod replicas;
pub mod rows;
pub mod sparse;
