//! Finding a value by its key.

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use super::agree::agree;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::{Checkpoint, File, Scope, View};
use crate::model::{Budget, Entry, Matching, Pattern, Slice, Value, key};
use crate::text::some_of;

/// Text takes several times the bytes, and far longer to make.
const PRINTING_ALLOWANCE: u64 = 64 << 20;
const MAX_EMPTY_LISTS: u64 = 1 << 20;

/// A value that a key stands for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Found {
    /// Its own key, if it was matched by a glob or is one of [`Checkpoint::leaves`].
    pub key: Option<String>,
    /// Its file, if files disagree about it.
    pub file: Option<Arc<str>>,
    /// The value.
    pub value: Value,
}

impl Checkpoint {
    /// The value, subtree or tensor at `key`, from the view, or else from what is stored, or else
    /// from the optimizer's and other such files beside the weights.
    ///
    /// The key may end in a slice, `w[0:4, -1]`, or be a glob. There is one result, unless a glob
    /// was used or files disagree.
    pub fn get(&self, key: &str, scope: impl Into<Scope>) -> Result<Vec<Found>> {
        let scope = scope.into();
        // Plain values can be had even from a run whose tensors cannot be put together.
        let view = self.tensors(scope.clone()).map(|tensors| tensors.entries);
        if let (Err(error), true) = (&view, scope.dequantize) {
            return Err(error.clone());
        }
        let search = KeySearch {
            checkpoint: self,
            files: self.files(),
            joined: if scope.view == View::Model { self.assembly.joined() } else { None },
            view: view.as_deref().unwrap_or_default(),
            root: scope.root.as_deref().unwrap_or(""),
        };
        let found = search.find(key).map_err(|error| error.at_key(key))?;
        if !found.is_empty() {
            return Ok(found);
        }
        // What a trainer saves beside the weights is opened only if the key is nowhere else.
        let beside = self.training_files(&self.opened_with.engine);
        let beside = beside
            .or_else(|error| if error.is_circumstantial() { Err(error) } else { Ok(Vec::new()) })?;
        let search_beside = KeySearch { files: &beside, joined: None, view: &[], ..search };
        let found = search_beside.find(key).map_err(|error| error.at_key(key))?;
        if !found.is_empty() {
            return Ok(found);
        }
        let unsliced = key::split_slice(key).map_or(key, |(key, _)| key);
        let unknown = if is_glob(unsliced) {
            key::unknown(format!("nothing matches {unsliced:?}"), unsliced, search.keys())
                .with_kind(ErrorKind::NoMatch)
        } else {
            key::unknown(format!("there is no key {unsliced:?}"), unsliced, search.keys())
        };
        Err(view.err().unwrap_or(unknown).in_file(&self.location))
    }

    /// What the files have at `key`: one value where they agree or are shards of one tree.
    pub(crate) fn stored_at(&self, key: &str) -> Vec<Found> {
        self.stored_in(self.files(), key)
    }

    fn stored_in(&self, files: &[File], key: &str) -> Vec<Found> {
        let held = files.iter().filter_map(|file| Some((file, file.lookup(key)?)));
        self.reconcile(key, held.collect())
    }

    fn reconcile(&self, key: &str, held: Vec<(&File, Value)>) -> Vec<Found> {
        let Some((_, first)) = held.first() else { return Vec::new() };
        if held[1..].iter().all(|(_, value)| agree(first, value)) {
            return vec![Found::only(first.clone())];
        }
        let is_shard = |(_, value): &(&File, Value)| {
            matches!(value, Value::Map(_)) && (key.is_empty() || value.holds_tensors())
        };
        if !self.assembly.files_apart() && held.iter().all(is_shard) {
            return vec![Found::only(join(held.iter().map(|(_, value)| value)))];
        }
        held.into_iter()
            .map(|(file, value)| Found { file: Some(file.name.clone()), ..Found::only(value) })
            .collect()
    }
}

impl Found {
    /// Fails if the tensors among `found`, as nested lists, are absurdly long for what stores them.
    #[doc(hidden)]
    pub fn require_printable(found: &[Self]) -> Result<()> {
        let tensors = found.iter().filter_map(|found| found.value.as_tensor());
        let mut budget = Budget::with_allowance(tensors.clone(), PRINTING_ALLOWANCE);
        let mut empty_lists = 0u64;
        for tensor in tensors {
            budget.admit(tensor)?;
            if tensor.element_count() == 0 {
                let outer = tensor.shape().iter().take_while(|&&size| size > 0);
                empty_lists = empty_lists.saturating_add(outer.product());
            }
            if empty_lists > MAX_EMPTY_LISTS {
                let error = Error::unsupported(format!(
                    "{tensor} has no values, and is more than the limit of {MAX_EMPTY_LISTS} empty lists"
                ));
                return Err(error.with_help("`ckpt ls --json` gives its shape"));
            }
        }
        Ok(())
    }

    fn only(value: Value) -> Self {
        Self { key: None, file: None, value }
    }
}

struct KeySearch<'a> {
    checkpoint: &'a Checkpoint,
    files: &'a [File],
    view: &'a [Entry],
    joined: Option<&'a Value>,
    root: &'a str,
}

impl<'a> KeySearch<'a> {
    /// An exact name wins over the syntax of slices and globs.
    fn find(&self, key: &str) -> Result<Vec<Found>> {
        let key = self.checkpoint.lifted_key(key);
        let exact = self.exact(key);
        if !exact.is_empty() {
            return Ok(exact);
        }
        if let Some((base, slice)) = key::split_slice(key) {
            let cut =
                |found: Found| Ok(Found { value: cut(&found.value, &slice.parse()?)?, ..found });
            // `w[0][1]` slices twice.
            let whole = self.find(base)?;
            if !whole.is_empty() {
                return whole.into_iter().map(cut).collect();
            }
        }
        if is_glob(key) { self.glob(key) } else { Ok(Vec::new()) }
    }

    fn glob(&self, key: &str) -> Result<Vec<Found>> {
        let glob = Pattern::new(key, Matching::Strict, false)?;
        let matched = |key: &str, found: Found| Found { key: Some(key.to_owned()), ..found };
        let in_view = self.view.iter().filter(|entry| glob.matches(&entry.name));
        let in_view: Vec<Found> = in_view
            .map(|entry| matched(&entry.name, Found::only(Value::Tensor(entry.tensor.clone()))))
            .collect();
        if !in_view.is_empty() {
            return Ok(in_view);
        }
        let mut held = IndexMap::<String, Vec<(&File, Value)>>::new();
        self.walk(|file, key, value| {
            let is_a_match = !key.is_empty() && glob.matches(key);
            if is_a_match {
                held.entry(key.to_owned()).or_default().push((file, value.clone()));
            }
            !is_a_match
        });
        let each = |(key, held): (String, _)| {
            self.checkpoint.reconcile(&key, held).into_iter().map(move |found| matched(&key, found))
        };
        Ok(held.into_iter().flat_map(each).collect())
    }

    fn exact(&self, key: &str) -> Vec<Found> {
        if let [entry] = self.view.iter().filter(|entry| entry.name == key).collect::<Vec<_>>()[..]
        {
            return vec![Found::only(Value::Tensor(entry.tensor.clone()))];
        }
        let path = key::join(self.root, key);
        if let Some(joined) =
            self.joined.and_then(|joined| key::lookup(joined, &path)).filter(Value::holds_tensors)
        {
            return vec![Found::only(joined)];
        }
        let stored = self.checkpoint.stored_in(self.files, &path);
        if !stored.is_empty() {
            return stored;
        }
        let config = || key::lookup(self.checkpoint.config().ok()??, &path);
        subtree(self.view, key).or_else(config).map(Found::only).into_iter().collect()
    }

    /// Visits what is stored, going into a value if `visit` says so.
    fn walk(&self, mut visit: impl FnMut(&'a File, &str, &Value) -> bool) {
        for (file, root) in
            self.files.iter().filter_map(|file| Some((file, file.lookup(self.root)?)))
        {
            key::walk(&root, &mut |key, value| visit(file, key, value) && !value.is_array());
        }
    }

    fn keys(&self) -> IndexSet<String> {
        let mut keys: IndexSet<String> = self.view.iter().map(|entry| entry.name.clone()).collect();
        self.walk(|_, key, _| {
            keys.insert(key.to_owned());
            true
        });
        keys
    }
}

/// The entries under `key`, as a map.
pub(crate) fn subtree(entries: &[Entry], key: &str) -> Option<Value> {
    let inside = |entry: &Entry| {
        let name = if key.is_empty() { &entry.name } else { key::under(&entry.name, key)? };
        Some((Value::text(name), Value::Tensor(entry.tensor.clone())))
    };
    Some(Value::map(entries.iter().filter_map(inside))).filter(|map| !map.entries().is_empty())
}

pub(crate) fn is_glob(key: &str) -> bool {
    key.contains(['*', '?'])
}

fn cut(value: &Value, slice: &Slice) -> Result<Value> {
    let items = match value {
        Value::Tensor(tensor) => return tensor.slice(slice).map(Value::Tensor),
        Value::List(items) => items,
        other => {
            let error = Error::invalid("only tensors and lists can be sliced");
            let inside = some_of(other.children().map(|(name, _)| name.as_key().into_owned()), 5);
            return Err(if inside.is_empty() {
                error
            } else {
                error.with_help(format!("under this key are {inside}"))
            });
        }
    };
    let axis = slice.resolve(&[items.len() as u64])?[0];
    let item = |at: u64| items[(axis.start as i64 + at as i64 * axis.step) as usize].clone();
    Ok(axis.len.map_or_else(|| item(0), |len| Value::List((0..len).map(item).collect())))
}

/// The maps of several shards as one. What they repeat, such as their metadata, is kept once.
fn join<'a>(maps: impl Iterator<Item = &'a Value>) -> Value {
    let mut joined = IndexMap::<_, Vec<&Value>>::new();
    for (key, value) in maps.flat_map(Value::entries) {
        joined.entry(key.as_key()).or_default().push(value);
    }
    Value::map(joined.into_iter().map(|(key, values)| {
        let are_maps =
            values.len() > 1 && values.iter().all(|value| matches!(value, Value::Map(_)));
        (Value::text(&key), if are_maps { join(values.into_iter()) } else { values[0].clone() })
    }))
}
