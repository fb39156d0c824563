//! A change to one value of a file, in terms that every format understands.

use ckpt_numeric::DType;
use foldhash::HashMap;

use super::{Key, Tensor, Value, key};

#[derive(Clone)]
pub struct Edit {
    /// The positions that lead to the value in the file as it was, whatever other edits do.
    pub path: Vec<usize>,
    pub action: Action,
}

#[derive(Clone)]
pub enum Action {
    Put(Value, Typing),
    /// Adds an entry to the end of the map at the path.
    Insert(Key, Value, Typing),
    Rename(Key),
    Remove,
}

/// How a new value is stored. A [`Value`] alone does not tell a `u32` from NumPy's `int64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Typing {
    /// As the value that it replaces.
    Kept,
    /// As the format usually stores such a value.
    Usual,
    Number(DType),
}

impl Edit {
    pub fn put(path: Vec<usize>, value: Value, typing: Typing) -> Self {
        Self { path, action: Action::Put(value, typing) }
    }

    /// The keys along the path from `root`, as text.
    pub fn keys(&self, root: &Value) -> Vec<String> {
        key::along(root, &self.path).iter().map(|key| key.as_key().into_owned()).collect()
    }

    /// The key that it is about, for a message.
    pub fn name(&self, root: &Value) -> String {
        match &self.action {
            Action::Insert(name, ..) => key::join(&key::at(root, &self.path), &name.as_key()),
            _ => key::at(root, &self.path),
        }
    }
}

/// The tensors that `root` has after `edits`: the key that each had, its new key, and itself.
pub fn tensors_after(root: &Value, edits: &[Edit]) -> Vec<(Option<String>, String, Tensor)> {
    let mut actions = HashMap::<&[usize], Vec<&Action>>::default();
    edits.iter().for_each(|edit| actions.entry(&edit.path).or_default().push(&edit.action));
    let mut found = Vec::new();
    collect(root, &mut Vec::new(), ("", ""), &actions, &mut found);
    found
}

fn collect(
    value: &Value,
    path: &mut Vec<usize>,
    (old_key, new_key): (&str, &str),
    actions: &HashMap<&[usize], Vec<&Action>>,
    found: &mut Vec<(Option<String>, String, Tensor)>,
) {
    found.extend(
        value
            .as_tensor()
            .map(|tensor| (Some(old_key.to_owned()), new_key.to_owned(), tensor.clone())),
    );
    let children = (!value.is_array()).then(|| value.children());
    for (at, (name, mut child)) in children.into_iter().flatten().enumerate() {
        path.push(at);
        let mut new_name = Some(&*name);
        for action in actions.get(&path[..]).into_iter().flatten() {
            match action {
                Action::Put(new, _) => child = new,
                Action::Rename(key) => new_name = new_name.and(Some(key)),
                Action::Remove => new_name = None,
                Action::Insert(..) => {}
            }
        }
        if let Some(new_name) = new_name {
            let keys = (key::join(old_key, &name.as_key()), key::join(new_key, &new_name.as_key()));
            collect(child, path, (&keys.0, &keys.1), actions, found);
        }
        path.pop();
    }
    for action in actions.get(&path[..]).into_iter().flatten() {
        if let Action::Insert(name, Value::Tensor(tensor), _) = action {
            found.push((None, key::join(new_key, &name.as_key()), tensor.clone()));
        }
    }
}
