//! A checkpoint as a flat list, and an outline that leads back to it: what a browser needs.

use super::trie::{Trie, fits_a_line};
use super::{Outline, OutlineOptions, fold};
use crate::error::{Note, Result};
use crate::layout::{Checkpoint, Scope, View};
use crate::model::{Entry, Value, key};
use crate::ops::get::Found;

impl Checkpoint {
    /// Each thing that has a line in the unfolded [`Self::outline`], with its key.
    ///
    /// The stored view has plain values as well as tensors. A list of plain values is one leaf, and
    /// an object is a [`Value::Symbol`] of its class, followed by its fields.
    #[doc(hidden)]
    pub fn leaves(&self, scope: impl Into<Scope>) -> Result<(Vec<Found>, Vec<Note>)> {
        let scope = scope.into();
        if scope.view != View::Stored || scope.dequantize {
            let files_apart = scope.view == View::Stored && self.assembly.files_apart();
            let leaf = |entry: Entry| Found {
                key: Some(entry.name),
                file: if files_apart { entry.file } else { None },
                value: Value::Tensor(entry.tensor),
            };
            let tensors = self.tensors(scope)?;
            return Ok((tensors.entries.into_iter().map(leaf).collect(), tensors.notes));
        }
        let mut leaves = Vec::new();
        for Found { file, value, .. } in
            self.stored_or_viewed(scope.root.as_deref().unwrap_or(""))?
        {
            key::walk(&value, &mut |key, value| {
                let is_leaf = fits_a_line(value);
                let class = || value.class().map(|class| Value::Symbol(class.into()));
                let value = is_leaf.then(|| value.clone()).or_else(class);
                let found = |value| Found { key: Some(key.to_owned()), file: file.clone(), value };
                leaves.extend(value.map(found));
                !is_leaf
            });
        }
        Ok((leaves, Vec::new()))
    }
}

impl Outline {
    /// The structure of some of [`Checkpoint::leaves`]. Only numbered siblings are folded, and each
    /// leaf is in the [`Self::leaves`] of one line, unless [`OutlineOptions::depth`] cuts it off.
    #[doc(hidden)]
    pub fn of_leaves<'a>(
        leaves: impl IntoIterator<Item = &'a Found>,
        options: &OutlineOptions,
    ) -> Self {
        fold::outline(&Trie::of_leaves(leaves.into_iter()), options)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn positions(line: &Outline) -> Vec<usize> {
        line.leaves.iter().copied().chain(line.children.iter().flat_map(positions)).collect()
    }

    #[test]
    fn every_leaf_is_on_one_line() {
        let run = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/tiny-llama-zero2");
        let run = crate::open(run).unwrap();
        for view in [View::Model, View::Optimizer, View::Stored] {
            let (leaves, _) = run.leaves(view).unwrap();
            let tensors = leaves.iter().filter(|leaf| leaf.value.as_tensor().is_some());
            assert_eq!(tensors.count(), run.tensors(view).unwrap().entries.len());
            for fold in [true, false] {
                let outline = Outline::of_leaves(&leaves, &OutlineOptions { fold, depth: None });
                let mut found = positions(&outline);
                found.sort_unstable();
                assert_eq!(found, Vec::from_iter(0..leaves.len()), "{view:?}");
            }
        }
    }
}
