//! The description of a checkpoint: values, tensors and their recipes, keys and patterns.

pub mod edit;
mod entry;
mod json;
pub mod key;
pub mod packed_list;
mod pattern;
mod share;
mod slice;
mod tensor;
mod value;

pub use entry::{Entry, Role, totals, untied};
pub use json::serialize_float;
pub use pattern::{Matching, Pattern, Patterns};
pub use slice::Slice;
pub use tensor::{
    Access, Axis, Block, Budget, Computed, Encoding, PIECE_BYTES, Take, Tensor, blocks,
    element_count, gather, in_one_piece, row_major_strides, with_scratch,
};
pub use value::{Bytes, Key, Map, Value};

/// How deep values may nest. It bounds every recursion over them.
pub const MAX_DEPTH: usize = 512;
