//! All that an edit is going to do, gathered request by request.

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use super::find::{Finder, Spot};
use super::{Change, ChangeKind};
use crate::error::{Error, Note, Result};
use crate::model::edit::{Action, Edit};
use crate::model::{Budget, Entry, Key, Tensor, Value, key};
use crate::source::Write;
use crate::wording::{Setting, text};

pub struct Plan<'a> {
    pub finder: &'a Finder<'a>,
    /// For each of the finder's files.
    pub edits: Vec<Vec<Edit>>,
    pub writes: Vec<Write>,
    /// The tensors that `writes` are for, each with its key in its file, if it has one.
    pub overwritten: Vec<(Entry, String)>,
    pub changes: Vec<Change>,
    pub notes: Vec<Note>,
    removed: Vec<HashSet<Vec<usize>>>,
    /// For each file's tensors, and under `None` for those of the view.
    budgets: HashMap<Option<usize>, Budget>,
    /// The stored values that are set, with their new values.
    pub assigned: IndexMap<(usize, Vec<usize>), (Spot, Value)>,
}

impl<'a> Plan<'a> {
    pub fn new(finder: &'a Finder<'a>) -> Self {
        let edits = vec![Vec::new(); finder.files.len()];
        Self {
            finder,
            removed: vec![HashSet::default(); edits.len()],
            budgets: HashMap::default(),
            edits,
            writes: Vec::new(),
            overwritten: Vec::new(),
            changes: Vec::new(),
            notes: Vec::new(),
            assigned: IndexMap::new(),
        }
    }

    pub fn edit(&mut self, spot: &Spot, action: Action) {
        if matches!(action, Action::Remove) {
            self.removed[spot.file].insert(spot.path.clone());
        }
        self.edits[spot.file].push(Edit { path: spot.path.clone(), action });
    }

    /// Fails if `tensor` is too large to set for the bytes that hold it, as a conversion would.
    /// `file` is the one that stores it, unless it is put together.
    pub fn admit(&mut self, file: Option<usize>, tensor: &Tensor) -> Result<()> {
        if tensor.fault().is_some() {
            return Ok(());
        }
        let finder = self.finder;
        let budget = self.budgets.entry(file).or_insert_with(|| match file {
            Some(file) => {
                let spots = finder.tensors_in(file).values().flatten();
                Budget::of(spots.filter_map(|spot| spot.value.as_tensor()))
            }
            None => Budget::of(finder.view().iter().map(|entry| &entry.tensor)),
        });
        budget.admit(tensor)
    }

    /// Whether the value at `path`, or one that it is in, is deleted.
    pub fn is_removed(&self, file: usize, path: &[usize]) -> bool {
        (1..=path.len()).any(|len| self.removed[file].contains(&path[..len]))
    }

    pub fn assign(&mut self, spot: &Spot, new: Value) {
        self.assigned.insert((spot.file, spot.path.clone()), (spot.clone(), new));
    }

    pub fn is_assigned(&self, spot: &Spot) -> bool {
        self.assigned.contains_key(&(spot.file, spot.path.clone()))
    }

    /// `file` is an index among the finder's.
    pub fn report(
        &mut self,
        kind: ChangeKind,
        key: &str,
        file: Option<usize>,
        old: Option<&Value>,
        new: Option<&Value>,
    ) {
        // Read now, since the file is about to change.
        let first = |value: &Value, count: u64| {
            let tensor = value.as_tensor()?;
            let values = tensor.values(0..count.min(tensor.element_count())).ok()?;
            let shown = |value| match Value::from(value) {
                Value::Float(float) => Value::Float(ckpt_numeric::shortest(tensor.dtype(), float)),
                other => other,
            };
            Some(Value::List(values.into_iter().map(shown).collect()))
        };
        let is_bulky =
            |value: &&Value| value.as_tensor().is_some_and(|tensor| tensor.element_count() != 1);
        let settled = |value: &Value| match first(value, 1) {
            Some(only) if !is_bulky(&value) => only.nth_child(0).cloned().unwrap_or(Value::None),
            _ if value.is_container() && value.holds_tensors() => Value::Symbol(
                format!("<{}>", crate::text::count(key::tensors(value).len(), "tensor")).into(),
            ),
            _ => value.clone(),
        };
        let first_values = old
            .filter(is_bulky)
            .zip(new)
            .and_then(|(old, new)| Some([first(old, 3)?, first(new, 3)?]));
        let file = file
            .map(|at| self.finder.files[at])
            .filter(|file| !file.describes_others)
            .map(|file| file.name().to_owned());
        self.changes.push(Change {
            kind,
            key: key.to_owned(),
            file,
            old: old.map(settled),
            new: new.map(settled),
            first_values,
        });
    }

    /// Fails if requests contradict each other, or would give two values one key.
    pub fn require_consistent(&self) -> Result<()> {
        for (at, (file, edits)) in self.finder.files.iter().zip(&self.edits).enumerate() {
            if edits.is_empty() {
                continue;
            }
            let assigned =
                self.assigned.keys().filter(|(file, _)| *file == at).map(|(_, path)| path);
            let inserted = edits
                .iter()
                .filter(|edit| matches!(edit.action, Action::Insert(..)))
                .map(|edit| &edit.path);
            if let Some(path) = assigned.chain(inserted).find(|path| self.is_removed(at, path)) {
                return Err(Error::invalid("it is both set and deleted")
                    .at_key(&key::at(file.root(), path)));
            }

            let mut maps = HashMap::<&[usize], (HashMap<usize, &Key>, Vec<&Key>)>::default();
            for edit in edits {
                match (&edit.action, edit.path.split_last()) {
                    (Action::Rename(key), Some((&position, parent))) => {
                        maps.entry(parent).or_default().0.insert(position, key);
                    }
                    (Action::Insert(key, ..), _) => maps.entry(&edit.path).or_default().1.push(key),
                    _ => {}
                }
            }
            for (path, (renamed, inserted)) in maps {
                let entries = file
                    .root()
                    .follow(path)
                    .map(Value::entries)
                    .unwrap_or_default()
                    .iter()
                    .enumerate();
                let kept = entries
                    .filter(|(position, _)| !self.is_removed(at, &[path, &[*position]].concat()));
                let keys = kept.map(|(position, (key, _))| *renamed.get(&position).unwrap_or(&key));
                let mut seen = HashSet::default();
                if let Some(twice) = keys
                    .chain(inserted)
                    .find(|key| !seen.insert((key.as_str().is_some(), key.as_key())))
                {
                    let name = key::join(&key::at(file.root(), path), &twice.as_key());
                    return Err(Error::invalid(format!(
                        "names collide: two values would both be named {name:?}"
                    ))
                    .with_help(text!("{} one of them", Setting::Delete)));
                }
            }
        }
        Ok(())
    }
}

/// A key for `map`. An optimizer's state, for one, is keyed by numbers.
pub fn key_in(map: &Value, text: &str) -> Key {
    let is_numbered = map.class().is_none()
        && !map.entries().is_empty()
        && map.entries().iter().all(|(key, _)| matches!(key, Value::Int(_)));
    match text.parse() {
        Ok(number) if is_numbered => Value::Int(number),
        _ => Value::text(text),
    }
}
