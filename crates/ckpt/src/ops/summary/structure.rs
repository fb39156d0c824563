//! What the names show: subtrees that mirror each other.

use std::cmp::Reverse;
use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use indexmap::IndexMap;
use serde::Serialize;

use crate::model::{Entry, key};

/// Subtrees that have the same names and shapes. Their values have not been compared.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Mirror {
    /// Their keys.
    pub prefixes: Vec<String>,
    /// How many tensors each has.
    pub tensor_count: usize,
}

/// Each prefix of `name` that ends before its first number, with what follows the prefix.
fn unnumbered_prefixes(name: &str) -> impl Iterator<Item = (&str, &str)> {
    let splits = name.match_indices('.').map(|(at, _)| (&name[..at], &name[at + 1..]));
    splits.take_while(|(prefix, _)| {
        prefix.rsplit('.').next().is_some_and(|last| !key::is_number(last))
    })
}

pub fn mirrors(entries: &[Entry]) -> Vec<Mirror> {
    // A sum of hashes, so that the order of the tensors does not matter.
    let mut subtrees = IndexMap::<&str, (usize, u64), FixedState>::default();
    for entry in entries {
        for (prefix, rest) in unnumbered_prefixes(&entry.name) {
            let (count, sum) = subtrees.entry(prefix).or_default();
            *count += 1;
            *sum = sum.wrapping_add(FixedState::default().hash_one((rest, entry.tensor.shape())));
        }
    }
    let mut alike = IndexMap::<(usize, u64), Vec<&str>>::new();
    // Any two small layers are alike; only a good share of the model is worth a mention.
    for (prefix, signature) in
        subtrees.into_iter().filter(|(_, (count, _))| *count > 2 && count * 5 >= entries.len())
    {
        alike.entry(signature).or_default().push(prefix);
    }
    alike.sort_by_cached_key(|(count, _), _| Reverse(*count));
    let mut mirrors: Vec<Mirror> = Vec::new();
    for ((tensor_count, _), prefixes) in
        alike.into_iter().filter(|(_, prefixes)| prefixes.len() > 1)
    {
        let is_inside = |prefix: &&str| {
            mirrors
                .iter()
                .flat_map(|outer| &outer.prefixes)
                .any(|outer| key::under(prefix, outer).is_some())
        };
        if !prefixes.iter().all(is_inside) {
            mirrors.push(Mirror {
                prefixes: prefixes.into_iter().map(str::to_owned).collect(),
                tensor_count,
            });
        }
    }
    mirrors
}
