//! Reading the tensors of a compressed stream in its own order. To go back is to decode it again.

use indexmap::IndexMap;

use crate::model::{Access, Entry};
use crate::source::Span;

/// Tensors, by their indices.
pub struct ByStream {
    /// For each stream, those that are copied straight from it, in its order.
    pub streams: Vec<Vec<usize>>,
    pub others: Vec<usize>,
}

impl ByStream {
    pub fn of(entries: &[Entry]) -> Self {
        let mut streams: IndexMap<usize, Vec<(u64, usize)>> = IndexMap::new();
        let mut others = Vec::new();
        for (index, Entry { tensor, .. }) in entries.iter().enumerate() {
            match tensor.stored_bytes().filter(Span::is_sequential).map(|bytes| bytes.place()) {
                Some((stream, offset)) => streams.entry(stream).or_default().push((offset, index)),
                // What is worked out from a stream is worth several threads, or keeps its own order.
                None if tensor.access() == Access::Sequential => {
                    return Self { streams: Vec::new(), others: (0..entries.len()).collect() };
                }
                None => others.push(index),
            }
        }
        let in_order = |mut tensors: Vec<(u64, usize)>| {
            tensors.sort_unstable();
            tensors.into_iter().map(|(_, index)| index).collect()
        };
        Self { streams: streams.into_values().map(in_order).collect(), others }
    }
}
