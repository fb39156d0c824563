//! Picking and ordering the tensors of a view.

use std::cmp::Reverse;

use crate::error::{Error, Result};
use crate::layout::Tensors;
use crate::model::Patterns;
use crate::text::natural_order;

/// An order for tensors. Ties fall back to the name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// By name, with `layers.2` before `layers.10`.
    #[default]
    Name,
    /// The largest first.
    Size,
    /// By element type.
    DType,
    /// By the file that holds them.
    File,
}

impl Tensors {
    /// Keeps what `patterns` match, or everything if there are none, and returns an error for
    /// each pattern that matches nothing.
    pub fn keep(&mut self, patterns: &Patterns) -> Result<Vec<Error>> {
        self.filter(patterns, true)
    }

    pub(crate) fn filter(&mut self, patterns: &Patterns, keep_matches: bool) -> Result<Vec<Error>> {
        if patterns.is_empty() {
            return Ok(Vec::new());
        }
        let names: Vec<&str> = self.entries.iter().map(|entry| &*entry.name).collect();
        let (selected, misses) = patterns.select(&names)?;
        let mut selected = selected.into_iter();
        self.entries.retain(|_| selected.next() == Some(keep_matches));
        Ok(misses)
    }

    /// For each entry that is tied to an earlier one, the index of the first.
    pub fn ties(&self) -> Vec<Option<usize>> {
        let firsts = crate::transform::dedup::ties(&self.entries, &vec![0; self.entries.len()]);
        firsts
            .into_iter()
            .enumerate()
            .map(|(at, first)| {
                (first != at && !self.entries[at].tensor.shape().contains(&0)).then_some(first)
            })
            .collect()
    }

    /// Puts them in `order`.
    pub fn sort(&mut self, order: Order) {
        let entries = &mut self.entries;
        entries.sort_by(|a, b| natural_order(&a.name, &b.name));
        match order {
            Order::Name => {}
            Order::Size => entries.sort_by_key(|entry| Reverse(entry.tensor.byte_len())),
            Order::DType => entries.sort_by_key(|entry| entry.tensor.dtype().name()),
            Order::File => entries.sort_by(|a, b| {
                natural_order(a.file.as_deref().unwrap_or(""), b.file.as_deref().unwrap_or(""))
            }),
        }
    }
}
