//! The plain values of a checkpoint, as a flat list.

use foldhash::HashSet;
use indexmap::IndexMap;

use crate::layout::{Checkpoint, View};
use crate::model::{Entry, Value, key};

pub type Values = IndexMap<String, Value>;

impl Checkpoint {
    /// Every plain value under its key: the config's, which start with `config.`, then those in the
    /// files. A list of plain values is one value.
    pub fn metadata(&self) -> Vec<(String, Value)> {
        // A config that cannot be read is among a summary's notes.
        let config = self.config().ok().flatten().map(leaves).unwrap_or_default();
        let config = config.into_iter().map(|(key, value)| (key::join("config", &key), value));
        let model = self.tensors(View::Model).map(|model| model.entries).unwrap_or_default();
        config.chain(stored(self, &model)).collect()
    }
}

/// One rank's file speaks for the others. A tensor counts if it is a number outside the view.
pub fn stored(checkpoint: &Checkpoint, view: &[Entry]) -> Values {
    let mut values = Values::new();
    let in_view: HashSet<usize> = view.iter().map(|entry| entry.tensor.identity()).collect();
    let view_names: HashSet<&str> = view.iter().map(|entry| &*entry.name).collect();
    for file in checkpoint.one_file_of_each_kind() {
        for (key, value) in leaves(file.root()) {
            let key = key::join(&file.prefix, &key);
            let value = match value.as_tensor() {
                None => Some(value),
                Some(tensor)
                    if in_view.contains(&tensor.identity()) || view_names.contains(&*key) =>
                {
                    None
                }
                Some(tensor) if tensor.shape().is_empty() => value.number().map(Value::Float),
                Some(_) => None,
            };
            if let Some(value) = value {
                values.entry(key).or_insert(value);
            }
        }
    }
    values
}

pub fn leaves(root: &Value) -> Vec<(String, Value)> {
    let mut leaves = Vec::new();
    key::walk(root, &mut |key, value| {
        let is_a_leaf = !value.is_container() || value.is_array() && !value.holds_tensors();
        if is_a_leaf {
            leaves.push((key.to_owned(), value.clone()));
        }
        !is_a_leaf
    });
    leaves
}
