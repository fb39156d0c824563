//! What the names show: stacks of layers, wrappers, and subtrees that mirror each other.

use std::cmp::Reverse;
use std::hash::BuildHasher;

use foldhash::HashSet;
use foldhash::fast::FixedState;
use indexmap::IndexMap;
use serde::Serialize;

use crate::model::{Entry, key};

/// What DataParallel, `torch.compile`, Lightning, FSDP, PEFT and the like put before every name.
const OUTER_WRAPPERS: &[&str] = &[
    "module.",
    "_orig_mod.",
    "_forward_module.",
    "_fsdp_wrapped_module.",
    "_module.",
    "wrapped_model.",
    "base_model.model.",
];
const INNER_WRAPPERS: &[&str] = &[
    "._orig_mod.",
    "._fsdp_wrapped_module.",
    "._checkpoint_wrapped_module.",
    ".tp_wrapped_module.",
];

/// A numbered list of modules, such as `model.layers`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerStack {
    /// The key of the list.
    pub name: String,
    /// How many modules it has.
    pub layers: u64,
}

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
        prefix.rsplit('.').next().is_some_and(|last| last.parse::<u64>().is_err())
    })
}

pub fn stacks(entries: &[Entry]) -> Vec<LayerStack> {
    let mut lists = IndexMap::<&str, (HashSet<u64>, usize), FixedState>::default();
    for (prefix, rest) in entries.iter().filter_map(|entry| unnumbered_prefixes(&entry.name).last())
    {
        if let Some(number) = rest.split_once('.').and_then(|(number, _)| number.parse().ok()) {
            let (numbers, tensors) = lists.entry(prefix).or_default();
            numbers.insert(number);
            *tensors += 1;
        }
    }
    let large = lists.into_iter().filter(|(_, (_, tensors))| tensors * 10 >= entries.len());
    large
        .map(|(name, (numbers, _))| LayerStack {
            name: name.to_owned(),
            layers: numbers.len() as u64,
        })
        .collect()
}

pub fn wrappers(entries: &[Entry]) -> Vec<String> {
    let mut outer = String::new();
    let is_next = |outer: &str, wrapper: &str| {
        !entries.is_empty()
            && entries.iter().all(|entry| entry.name[outer.len()..].starts_with(wrapper))
    };
    while let Some(wrapper) = OUTER_WRAPPERS.iter().find(|wrapper| is_next(&outer, wrapper)) {
        outer.push_str(wrapper);
    }
    let inner = INNER_WRAPPERS.iter().filter(|wrapper| {
        entries.iter().any(|entry| entry.name[outer.len()..].contains(**wrapper))
    });
    let inner: Vec<String> = inner.map(|wrapper| (*wrapper).to_owned()).collect();
    Some(outer).filter(|outer| !outer.is_empty()).into_iter().chain(inner).collect()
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
