//! What a key stands for: places in files, or tensors that a view puts together.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell};

use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;

use super::sharing::Sharing;
use crate::error::{Error, ErrorKind, Note, Result};
use crate::layout::{Checkpoint, File, Scope, View};
use crate::model::{Entry, Tensor, Value, key};
use crate::text::some_of;
use crate::wording::{Setting, text};

/// After this many searches of what is stored, a list of it is worth its memory.
const SEARCHES_BEFORE_LISTING: usize = 4;
const MAX_LISTED_SPOTS: usize = 1 << 19;

/// A value in a file.
#[derive(Clone)]
pub struct Spot {
    pub file: usize,
    pub path: Vec<usize>,
    /// What the user knows it as.
    pub key: String,
    pub value: Value,
}

pub enum Referent {
    Stored(Spot),
    Assembled(Entry),
}

impl Referent {
    pub fn key(&self) -> &str {
        match self {
            Self::Stored(spot) => &spot.key,
            Self::Assembled(entry) => &entry.name,
        }
    }

    pub fn value(&self) -> Value {
        match self {
            Self::Stored(spot) => spot.value.clone(),
            Self::Assembled(entry) => Value::Tensor(entry.tensor.clone()),
        }
    }
}

pub struct Finder<'a> {
    pub checkpoint: &'a Checkpoint,
    /// The checkpoint's own, and then those that go with them.
    pub files: Vec<&'a File>,
    pub scope: &'a Scope,
    view: Result<Vec<Entry>>,
    /// The identities of the view's tensors.
    in_view: OnceCell<HashSet<usize>>,
    /// The files' indexes, by their names.
    by_name: HashMap<&'a str, usize>,
    searches: Cell<usize>,
    /// All that is stored, each value before those in it, unless that is too much.
    listed: OnceCell<Option<Vec<Spot>>>,
    /// For each file, its tensors by their identity.
    tensors: Vec<OnceCell<HashMap<usize, Vec<Spot>>>>,
    sharing: Vec<OnceCell<Result<Sharing>>>,
}

impl<'a> Finder<'a> {
    pub fn new(checkpoint: &'a Checkpoint, others: &'a [File], scope: &'a Scope) -> Self {
        let files: Vec<&File> = checkpoint.files().iter().chain(others).collect();
        let view = match scope.view {
            View::Stored => Ok(Vec::new()),
            _ => checkpoint.tensors(scope.clone()).map(|tensors| tensors.entries),
        };
        Self {
            checkpoint,
            in_view: OnceCell::new(),
            searches: Cell::new(0),
            listed: OnceCell::new(),
            by_name: files.iter().enumerate().rev().map(|(at, file)| (file.name(), at)).collect(),
            tensors: files.iter().map(|_| OnceCell::new()).collect(),
            sharing: files.iter().map(|_| OnceCell::new()).collect(),
            files,
            scope,
            view,
        }
    }

    /// Plain values can be set even in a run whose tensors cannot be put together, and may mend it.
    pub fn view(&self) -> &[Entry] {
        self.view.as_deref().unwrap_or_default()
    }

    fn root(&self) -> &str {
        self.scope.root.as_deref().unwrap_or("").trim_end_matches('.')
    }

    /// A universal checkpoint has files that are one tensor each, with no key but their paths.
    fn is_known_by_name(&self, file: &File) -> bool {
        self.files.len() > 1 && file.prefix.is_empty() && !file.root().is_container()
    }

    /// The value at `key` in each file that has one.
    pub fn stored_at(&self, key: &str) -> Vec<Spot> {
        let full = key::join(self.root(), key);
        let spot = |(at, file): (usize, &&File)| {
            let inner = if self.is_known_by_name(file) && full == file.name() {
                ""
            } else if file.prefix.is_empty() || full == file.prefix {
                &full[file.prefix.len()..]
            } else {
                key::under(&full, &file.prefix)?
            };
            let path = key::locate(file.root(), inner)?;
            Some(Spot {
                file: at,
                value: file.root().follow(&path)?.clone(),
                path,
                key: key.to_owned(),
            })
        };
        // A data file of a distributed checkpoint, or a GGUF's later part, has no root of its own.
        let speaks_for_others = |spot: &Spot| {
            spot.file == 0 || !spot.path.is_empty() || !self.files[0].describes_others
        };
        self.files.iter().enumerate().filter_map(spot).filter(speaks_for_others).collect()
    }

    /// Visits what is stored, going into a value if `visit` says so.
    pub fn walk(&self, mut visit: impl FnMut(&dyn Fn() -> Spot, &str, &Value) -> bool) {
        for (file, stored) in self.files.iter().enumerate() {
            let mut step = |key: &str, path: &[usize], value: &Value| {
                let full: Cow<'_, str> = match &*stored.prefix {
                    "" => key.into(),
                    prefix => key::join(prefix, key).into(),
                };
                match if self.root().is_empty() {
                    Some(&*full)
                } else {
                    key::under(&full, self.root())
                } {
                    Some(key) => {
                        let spot = || Spot {
                            file,
                            path: path.to_vec(),
                            key: key.to_owned(),
                            value: value.clone(),
                        };
                        visit(&spot, key, value) && !value.is_array()
                    }
                    None => !value.is_array(),
                }
            };
            if self.is_known_by_name(stored) {
                step(stored.name(), &[], stored.root());
            }
            key::walk_paths(stored.root(), &mut step);
        }
    }

    /// The outermost stored values whose keys `matches`.
    pub fn stored_matching(&self, matches: impl Fn(&str) -> bool) -> Vec<Spot> {
        let mut found: Vec<Spot> = Vec::new();
        if let Some(listed) = self.listed() {
            for spot in listed.iter().filter(|spot| matches(&spot.key)) {
                let is_around =
                    |outer: &Spot| outer.file == spot.file && spot.path.starts_with(&outer.path);
                if !found.last().is_some_and(is_around) {
                    found.push(spot.clone());
                }
            }
            return found;
        }
        self.walk(|spot, key, _| {
            let is_a_match = matches(key);
            found.extend(is_a_match.then(spot));
            !is_a_match
        });
        found
    }

    /// Counts a search, and gives a list to make it in once there have been several.
    fn listed(&self) -> Option<&[Spot]> {
        self.searches.update(|searches| searches + 1);
        if self.searches.get() <= SEARCHES_BEFORE_LISTING {
            return None;
        }
        let list = || {
            let mut spots = Vec::new();
            self.walk(|spot, _, _| {
                let has_room = spots.len() < MAX_LISTED_SPOTS;
                spots.extend(has_room.then(spot));
                has_room
            });
            (spots.len() < MAX_LISTED_SPOTS).then_some(spots)
        };
        self.listed.get_or_init(list).as_deref()
    }

    /// What a pattern matches in the view, or else in what is stored. The note names the stored
    /// tensors that it also matches, which are left alone.
    pub fn matching(&self, matches: impl Fn(&str) -> bool) -> (Vec<Referent>, Option<Note>) {
        let in_view: Vec<Referent> = self
            .view()
            .iter()
            .filter(|entry| matches(&entry.name))
            .map(|entry| self.target(entry))
            .collect();
        // A view that unwraps nothing is only a part of what is stored under the same keys.
        let is_as_stored = |target: &Referent| match target {
            Referent::Stored(spot) => self.stored_key(spot) == key::join(self.root(), &spot.key),
            Referent::Assembled(_) => false,
        };
        if in_view.iter().all(is_as_stored) {
            return (
                self.stored_matching(matches).into_iter().map(Referent::Stored).collect(),
                None,
            );
        }
        let mut left = Vec::new();
        if self.checkpoint.stores_tensors_whole() {
            let identities = || self.view().iter().map(|entry| entry.tensor.identity()).collect();
            let in_view = self.in_view.get_or_init(identities);
            let is_apart = |tensor: &Tensor| !in_view.contains(&tensor.identity());
            left = self.stored_matching(matches);
            left.retain(|spot| spot.value.as_tensor().is_some_and(is_apart));
        }
        let note = (!left.is_empty()).then(|| {
            let names = some_of(left.iter().map(|spot| &spot.key), 3);
            Note::new(text!(
                "only the model's weights are matched, not {names} ({})",
                Setting::View.to("stored")
            ))
        });
        (in_view, note)
    }

    pub fn exactly(&self, key: &str) -> Vec<Referent> {
        let key = self.checkpoint.lifted_key(key);
        match self.view().iter().find(|entry| entry.name == key) {
            Some(entry) => vec![self.target(entry)],
            None => {
                let same = self.checkpoint.layout_row().same_value;
                let keys = if same.contains(&key) { same } else { &[key] };
                keys.iter().flat_map(|key| self.stored_at(key)).map(Referent::Stored).collect()
            }
        }
    }

    pub fn target(&self, entry: &Entry) -> Referent {
        self.spot_of(entry).map_or_else(|| Referent::Assembled(entry.clone()), Referent::Stored)
    }

    fn spot_of(&self, entry: &Entry) -> Option<Spot> {
        if !self.checkpoint.stores_tensors_whole() {
            return None;
        }
        let name = entry.file.as_deref()?;
        let file = *self.by_name.get(name)?;
        let full = entry.plain_name.as_ref().unwrap_or(&entry.name);
        let own = key::under(full, &self.files[file].prefix).unwrap_or(full);
        // A pickled module keeps its state dict's names between the names of its own fields.
        let as_in_state_dict = |key: &str| {
            key.split('.')
                .filter(|part| !matches!(*part, "_modules" | "_parameters" | "_buffers"))
                .collect::<Vec<_>>()
                .join(".")
        };
        let names_it = |spot: &&Spot| {
            key::ends_with(&spot.key, own) || key::ends_with(&as_in_state_dict(&spot.key), own)
        };
        let spots = self.tensors_in(file).get(&entry.tensor.identity())?;
        let spot = spots.iter().filter(names_it).min_by_key(|spot| spot.key.len())?;
        Some(Spot { key: entry.name.clone(), ..spot.clone() })
    }

    /// Under their keys in the file.
    pub fn tensors_in(&self, file: usize) -> &HashMap<usize, Vec<Spot>> {
        self.tensors[file].get_or_init(|| {
            let mut tensors = HashMap::<usize, Vec<Spot>>::default();
            let root = self.files[file].root();
            let mut visit = |key: &str, path: &[usize], value: &Value| {
                if let Some(tensor) = value.as_tensor() {
                    let spot = Spot {
                        file,
                        path: path.to_vec(),
                        key: key.to_owned(),
                        value: value.clone(),
                    };
                    tensors.entry(tensor.identity()).or_default().push(spot);
                }
                !value.is_array()
            };
            visit("", &[], root);
            key::walk_paths(root, &mut visit);
            tensors
        })
    }

    pub fn sharing_in(&self, file: usize) -> Result<&Sharing> {
        let work_out = || Sharing::of(self.files[file], self.tensors_in(file));
        self.sharing[file].get_or_init(work_out).as_ref().map_err(Error::clone)
    }

    pub fn stored_key(&self, spot: &Spot) -> String {
        let file = self.files[spot.file];
        key::join(&file.prefix, &key::at(file.root(), &spot.path))
    }

    /// An error for a key or a pattern that stands for nothing.
    pub fn unknown(&self, text: &str, is_a_pattern: bool) -> Error {
        let mut keys: IndexSet<String> =
            self.view().iter().map(|entry| entry.name.clone()).collect();
        self.walk(|_, key, _| {
            keys.insert(key.to_owned());
            true
        });
        let in_config = self
            .checkpoint
            .config()
            .ok()
            .flatten()
            .and_then(|config| key::lookup(config, text))
            .is_some();
        match (&self.view, is_a_pattern) {
            (Err(unassembled), _) => unassembled.clone(),
            (_, true) => key::unknown(format!("nothing matches {text:?}"), text, keys)
                .with_kind(ErrorKind::NoMatch),
            _ if in_config => Error::invalid(format!("{text:?} is only in the config"))
                .with_help("name the model's folder, or the config itself"),
            (_, false) => {
                let error = key::unknown(format!("there is no key {text:?}"), text, keys);
                let help = text!("{} ({} creates a key)", error.remedy(), Setting::Add);
                error.with_help(help)
            }
        }
    }
}
