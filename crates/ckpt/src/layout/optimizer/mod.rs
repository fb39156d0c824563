//! The optimizer view of an ordinary `torch.optim` state dict: `{"state": …, "param_groups": …}`.
//!
//! Its state is keyed by name, or by a number that only `param_names` or the order can explain.

mod numbers;
pub mod optax;
mod state;

use foldhash::{HashMap, HashSet};

pub use self::numbers::parameters;
pub use self::state::OptimizerState;
use super::{Checkpoint, File, Tensors};
use crate::arch::transformers::parameter_orders;
use crate::arch::{Anatomy, Config};
use crate::error::{Error, ErrorKind, Note, Result};
use crate::model::{Entry, Value, key};
use crate::wording::{Setting, text};

/// An optimizer is never further down than this.
const MAX_DEPTH: usize = 4;
/// What Trainer and accelerate call the optimizer's file.
const BESIDE: [&str; 2] = ["optimizer.pt", "optimizer.bin"];
const MATCHED_BY_ORDER: &str = "the optimizer's state is numbered; it is matched to names by order, as their count and shapes agree";

impl Checkpoint {
    /// The `torch.optim` state in the files, or in the one that a trainer puts beside them.
    pub(super) fn plain_optimizer(&self) -> Result<Tensors> {
        let view_of = |files: &[File]| {
            let is_numbered = files.iter().any(|file| !states(file.root()).is_empty());
            let orders = if is_numbered { self.parameter_orders() } else { Vec::new() };
            view(files.iter().map(|file| ("", file.root())), &orders)
        };
        if let Some(tensors) = view_of(self.files()) {
            return Ok(tensors);
        }
        let mut flat = Vec::from_iter(self.files().iter().flat_map(File::stored));
        if let Some(tensors) = optax::view(&flat, self.assembly.model()) {
            return Ok(tensors);
        }
        flat.retain(|entry| (self.format().row().is_training_state)(&entry.name));
        if !flat.is_empty() {
            return Ok(flat.into());
        }
        view_of(self.optimizer_beside()?.as_slice()).ok_or_else(|| {
            Error::new(ErrorKind::UnknownKey, "it has no optimizer state")
                .with_help(text!("{} lists every tensor", Setting::View.to("stored")))
        })
    }

    pub(crate) fn optimizer_beside(&self) -> Result<Option<File>> {
        let Some(home) = self.home() else { return Ok(None) };
        let name = BESIDE.into_iter().find(|name| home.join(name).is_file());
        name.map(|name| File::open(&home.join(name), name)).transpose()
    }

    /// The model's tensors as transformers has them in memory, if there is a config, and its class.
    pub(crate) fn in_memory(&self) -> Option<(Vec<Entry>, Option<String>)> {
        let stored = &self.assembly.model().as_ref().ok()?.entries;
        let anatomy = Anatomy::for_entries(&Config::new(self.config().ok()??.clone()), stored);
        Some((anatomy.in_memory(stored).ok()?, anatomy.class_name().map(str::to_owned)))
    }

    /// Sorting, sharding and DCP's planning all lose the order, and then only the class can tell it.
    fn parameter_orders(&self) -> Vec<Vec<Entry>> {
        let Ok(model) = self.assembly.model() else { return Vec::new() };
        if self.format().row().is_unpickled && self.layout_row().is_one_file {
            return vec![model.entries.clone()];
        }
        match self.in_memory() {
            Some((entries, class)) => parameter_orders(class.as_deref(), &entries),
            None => parameter_orders(None, &model.entries),
        }
    }
}

/// Each optimizer under `root`.
pub fn states(root: &Value) -> Vec<OptimizerState<'_>> {
    let mut found = Vec::new();
    find(root, "", 0, &mut found);
    found.into_iter().filter_map(|(_, whole, _)| OptimizerState::of(whole)).collect()
}

/// The state of every optimizer in `roots`, or `None` if there is none.
///
/// Each root comes with a label, for when there are several. `orders` are the state dict in each
/// order that the model's parameters may have.
pub fn view<'a>(
    roots: impl Iterator<Item = (&'a str, &'a Value)>,
    orders: &[Vec<Entry>],
) -> Option<Tensors> {
    let mut found = Vec::new();
    roots.for_each(|(label, root)| find(root, label, 0, &mut found));
    let mut tensors = Tensors::default();
    let mut each = Vec::new();
    let is_alone = found.len() == 1;
    for (path, optimizer, state) in &found {
        let mut entries = key::tensors(state);
        entries.retain(|entry| !key::ends_with(&entry.name, "step"));
        let numbered = entries.iter().all(|entry| {
            entry.name.split('.').next().is_some_and(|first| first.parse::<u64>().is_ok())
        });
        // `0.weight.exp_avg` is a name, and `0.exp_avg` a number.
        let is_by_name =
            !numbered || entries.iter().any(|entry| entry.name.matches('.').count() > 1);
        let state = OptimizerState::of(optimizer);
        let mut names = match is_by_name {
            true => Some(HashMap::default()),
            false => state.and_then(OptimizerState::stated_names),
        };
        if names.is_none() && is_alone {
            names = state.and_then(|state| numbers::names(state, orders));
            tensors.notes.extend(names.is_some().then(|| Note::new(MATCHED_BY_ORDER)));
        }
        if names.is_none() && tensors.notes.is_empty() {
            tensors.notes.push(Note::new("the optimizer's state keeps its numbers, since nothing says which parameter has which"));
        }
        let named = entries.iter().map(|entry| {
            let named = entry
                .name
                .split_once('.')
                .and_then(|(number, field)| Some(key::join(names.as_ref()?.get(number)?, field)));
            entry.renamed(named.unwrap_or_else(|| entry.name.clone()))
        });
        each.push((path, named.collect::<Vec<_>>(), names.is_some()));
    }
    // Numbers mean nothing apart from their optimizer, and two models can have the same names.
    let mut seen = HashSet::default();
    let collide =
        !each.iter().flat_map(|(_, entries, _)| entries).all(|entry| seen.insert(&entry.name));
    for (path, entries, has_names) in &each {
        let prefix = if is_alone || *has_names && !collide { "" } else { path };
        tensors
            .entries
            .extend(entries.iter().map(|entry| entry.renamed(key::join(prefix, &entry.name))));
    }
    (!tensors.entries.is_empty()).then_some(tensors)
}

pub fn is_one(value: &Value) -> bool {
    value.child("param_groups").is_some() && value.child("state").is_some()
}

/// Whether `value` is an optimizer, or a list or dict of nothing else.
pub fn is_within(value: &Value) -> bool {
    let has_children = || !value.is_array() && value.children().next().is_some();
    is_one(value) || has_children() && value.children().all(|(_, child)| is_one(child))
}

/// Collects the path, the whole and the `state` of each optimizer.
fn find<'a>(
    value: &'a Value,
    path: &str,
    depth: usize,
    found: &mut Vec<(String, &'a Value, Value)>,
) {
    // Looked up as keys, because some trainers flatten the dict: `state.NAME.exp_avg`.
    match key::lookup(value, "param_groups").and_then(|_| key::lookup(value, "state")) {
        Some(state) => found.extend(state.holds_tensors().then(|| (path.to_owned(), value, state))),
        None if depth < MAX_DEPTH => {
            for (name, child) in
                value.children().filter(|(_, child)| child.is_container() && child.holds_tensors())
            {
                find(child, &key::join(path, &name.as_key()), depth + 1, found);
            }
        }
        None => {}
    }
}
