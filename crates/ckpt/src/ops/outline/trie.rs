//! Values as a tree of names, in which every dot of a key is a level.

use std::cell::OnceCell;
use std::hash::BuildHasher;

use ckpt_numeric::Class;
use foldhash::fast::FixedState;
use indexmap::IndexMap;

use super::ranges::all_of;
use crate::model::{Tensor, Value};
use crate::ops::get::Found;
use crate::text::skeleton;

/// More dots than this in one key stay in its last part, which bounds the tree's depth.
const MAX_PARTS: usize = 16;
/// Fewer files than this are cheap to fold one by one, which shows best how they differ.
const CROWD: usize = 32;

#[derive(Default)]
pub struct Trie {
    pub class: Option<String>,
    /// More than one only where keys collide.
    pub leaves: Vec<Leaf>,
    pub children: IndexMap<Box<str>, Trie, FixedState>,
    /// Whether the children are files, whose like names show that they belong together.
    pub holds_files: bool,
    /// Whether each leaf knows its position in a list, and must be reachable from the outline.
    pub is_indexed: bool,
    /// How many further files, exactly like it, this one stands for.
    pub repeats: u64,
    /// Every line above this one asks for them.
    totals: OnceCell<(u64, u64)>,
}

pub struct Leaf {
    pub text: String,
    /// A tensor's size, and `None` for any other value.
    pub bytes: Option<u64>,
    /// What must agree for two leaves to be the same kind of thing: a tensor's shape.
    pub kind: u64,
    /// Whether it is a plain dict or list with nothing in it.
    pub is_empty: bool,
    pub position: Option<usize>,
}

impl Leaf {
    fn new(value: &Value, text: String, position: Option<usize>) -> Self {
        let tensor = value.as_tensor();
        let kind = tensor.map_or(0, |tensor| hash(tensor.shape()));
        let is_empty = matches!(value, Value::Map(_) | Value::List(_))
            && value.class().is_none()
            && value.children().next().is_none();
        Self { text, bytes: tensor.map(Tensor::byte_len), kind, is_empty, position }
    }
}

impl Trie {
    pub fn of(value: &Value) -> Self {
        let mut trie = Self::default();
        trie.insert(value, "");
        trie
    }

    /// With `fold`, a crowd of files that would print alike is kept once from the start.
    pub fn of_found(found: &[Found], fold: bool) -> Self {
        if fold && found.len() > CROWD && found.iter().all(|found| found.key.is_none()) {
            return Self::of_crowd(found);
        }
        let mut trie = Self::default();
        for Found { key, file, value } in found {
            let in_file = trie.in_file(file.as_deref());
            match key {
                Some(key) => in_file.descend(key).insert(value, key),
                None => in_file.insert(value, ""),
            }
        }
        trie
    }

    pub fn of_leaves<'a>(leaves: impl Iterator<Item = &'a Found>) -> Self {
        let mut trie = Self { is_indexed: true, ..Self::default() };
        for (position, Found { key, file, value }) in leaves.enumerate() {
            let leaf = Leaf::new(value, value.to_string(), Some(position));
            trie.in_file(file.as_deref()).descend(key.as_deref().unwrap_or("")).hold(leaf);
        }
        trie
    }

    fn in_file(&mut self, file: Option<&str>) -> &mut Self {
        self.holds_files = file.is_some();
        file.into_iter().fold(self, Self::child)
    }

    fn of_crowd(files: &[Found]) -> Self {
        let mut kinds = IndexMap::<(String, u64), (Self, Vec<&str>)>::new();
        for Found { file, value, .. } in files {
            let name = file.as_deref().unwrap_or_default();
            let trie = Self::of(value);
            kinds
                .entry((skeleton(name).0, trie.fingerprint()))
                .or_insert((trie, Vec::new()))
                .1
                .push(name);
        }
        let named = kinds.into_values().map(|(trie, names)| {
            (all_of(&names).into(), Self { repeats: names.len() as u64 - 1, ..trie })
        });
        Self { children: named.collect(), holds_files: true, ..Self::default() }
    }

    /// Equal for tries that would print alike.
    pub fn fingerprint(&self) -> u64 {
        let leaves = self.leaves.iter().map(|leaf| hash(&leaf.text));
        let children = self.children.iter().map(|(name, child)| hash((name, child.fingerprint())));
        leaves.chain(children).fold(hash(&self.class), u64::wrapping_add)
    }

    fn child(&mut self, name: &str) -> &mut Self {
        // Most keys start as the one before them does.
        let last = self.children.last().filter(|(last, _)| ***last == *name);
        let known =
            last.map(|_| self.children.len() - 1).or_else(|| self.children.get_index_of(name));
        if self.children.is_empty() {
            // Most have one child, and the default is room for several.
            self.children.reserve_exact(1);
        }
        let index =
            known.unwrap_or_else(|| self.children.insert_full(name.into(), Self::default()).0);
        &mut self.children[index]
    }

    fn hold(&mut self, leaf: Leaf) {
        if self.leaves.is_empty() {
            self.leaves.reserve_exact(1);
        }
        self.leaves.push(leaf);
    }

    fn descend(&mut self, key: &str) -> &mut Self {
        key.splitn(MAX_PARTS, '.').fold(self, Self::child)
    }

    fn insert(&mut self, value: &Value, key: &str) {
        if let Value::Tensor(tensor) = value {
            return self.hold(Leaf::new(value, describe(tensor, key), None));
        }
        if fits_a_line(value) {
            return self.hold(Leaf::new(value, value.to_string(), None));
        }
        self.class = value.class().map(str::to_owned);
        for (key, child) in value.children() {
            let name = key.as_key();
            if key.as_str().is_some() { self.descend(&name) } else { self.child(&name) }
                .insert(child, &name);
        }
    }

    /// The number of tensors here and below, and their size.
    pub fn totals(&self) -> (u64, u64) {
        let own = self.leaves.iter().filter_map(|leaf| Some((1, leaf.bytes?)));
        let below = self.children.values().map(|child| times(child.totals(), child.repeats + 1));
        *self.totals.get_or_init(|| sum(own.chain(below)))
    }
}

pub fn times((count, bytes): (u64, u64), factor: u64) -> (u64, u64) {
    (count * factor, bytes.saturating_mul(factor))
}

pub fn sum(totals: impl Iterator<Item = (u64, u64)>) -> (u64, u64) {
    totals.fold((0, 0), |sum, more| (sum.0 + more.0, sum.1.saturating_add(more.1)))
}

pub fn hash(value: impl std::hash::Hash) -> u64 {
    FixedState::default().hash_one(value)
}

/// Scalars, and containers of them that have no names to show: a vocabulary, a shape, an enum.
pub fn fits_a_line(value: &Value) -> bool {
    let is_plain = |value: &Value| !value.is_container() && value.as_tensor().is_none();
    let is_short_list =
        |value: &Value| value.as_list().is_some_and(|items| items.iter().all(is_plain));
    let is_position = |key: &Value| key.as_str().is_none_or(|name| name.parse::<u64>().is_ok());
    let plain_items = value
        .as_list()
        .unwrap_or_default()
        .iter()
        .all(|item| is_plain(item) || is_short_list(item));
    plain_items && value.entries().iter().all(|(key, child)| is_position(key) && is_plain(child))
}

/// A counter that is kept as a tensor shows its value, as one kept as an integer does.
fn describe(tensor: &Tensor, key: &str) -> String {
    let counts =
        key.ends_with("step") || matches!(tensor.dtype().class(), Class::Signed | Class::Unsigned);
    let value = (counts && tensor.shape().is_empty())
        .then(|| Value::Tensor(tensor.clone()).number())
        .flatten();
    value.map_or_else(|| tensor.to_string(), |value| format!("{tensor} = {value}"))
}
