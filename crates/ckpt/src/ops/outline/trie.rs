//! Values as a tree of names, in which every dot of a key is a level.

use std::hash::BuildHasher;

use ckpt_numeric::Class;
use foldhash::fast::FixedState;
use indexmap::IndexMap;

use crate::model::{Tensor, Value};
use crate::ops::get::Found;

/// More dots than this in one key stay in its last part, which bounds the tree's depth.
const MAX_PARTS: usize = 16;

#[derive(Default)]
pub struct Trie {
    pub class: Option<String>,
    /// More than one only where keys collide.
    pub leaves: Vec<Leaf>,
    pub children: IndexMap<Box<str>, Trie, FixedState>,
    /// Whether the children are files, whose like names show that they belong together.
    pub holds_files: bool,
}

pub struct Leaf {
    pub text: String,
    /// A tensor's size, and `None` for any other value.
    pub bytes: Option<u64>,
    /// What must agree for two leaves to be the same kind of thing: a tensor's shape.
    pub kind: u64,
}

impl Trie {
    pub fn of(value: &Value) -> Self {
        let mut trie = Self::default();
        trie.insert(value, "");
        trie
    }

    pub fn of_found(found: &[Found]) -> Self {
        let mut trie = Self::default();
        for Found { key, file, value } in found {
            trie.holds_files = file.is_some();
            let in_file = match file {
                Some(file) => trie.child(file),
                None => &mut trie,
            };
            match key {
                Some(key) => in_file.descend(key).insert(value, key),
                None => in_file.insert(value, ""),
            }
        }
        trie
    }

    fn child(&mut self, name: &str) -> &mut Self {
        let known = self.children.get_index_of(name);
        let index =
            known.unwrap_or_else(|| self.children.insert_full(name.into(), Self::default()).0);
        &mut self.children[index]
    }

    fn descend(&mut self, key: &str) -> &mut Self {
        key.splitn(MAX_PARTS, '.').fold(self, Self::child)
    }

    fn insert(&mut self, value: &Value, key: &str) {
        if let Value::Tensor(tensor) = value {
            let kind = FixedState::default().hash_one(tensor.shape());
            return self.leaves.push(Leaf {
                text: describe(tensor, key),
                bytes: Some(tensor.byte_len()),
                kind,
            });
        }
        if fits_a_line(value) {
            return self.leaves.push(Leaf { text: value.to_string(), bytes: None, kind: 0 });
        }
        self.class = value.class().map(str::to_owned);
        for (key, child) in value.children() {
            let name = key.as_key();
            if key.as_str().is_some() { self.descend(&name) } else { self.child(&name) }
                .insert(child, &name);
        }
    }

    /// Calls `visit` with every leaf here and below.
    pub fn for_each_leaf(&self, visit: &mut impl FnMut(&Leaf)) {
        self.leaves.iter().for_each(&mut *visit);
        self.children.values().for_each(|child| child.for_each_leaf(visit));
    }
}

/// Scalars, and containers of them that have no names to show: a vocabulary, a shape, an enum.
fn fits_a_line(value: &Value) -> bool {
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
