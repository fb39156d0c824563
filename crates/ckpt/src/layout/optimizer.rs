//! The optimizer view of an ordinary `torch.optim` state dict: `{"state": …, "param_groups": …}`.
//!
//! Its state is keyed by name, or by a number that only `param_names` or the order can explain.

use foldhash::{HashMap, HashSet};

use super::Tensors;
use crate::arch::names;
use crate::error::Note;
use crate::model::{Entry, Role, Value, key};

/// An optimizer is never further down than this.
const MAX_DEPTH: usize = 4;

/// The state of every optimizer in `roots`, or `None` if there is none.
///
/// Each root comes with a label, for when there are several. `model` is the state dict, if it is
/// known to be in the order of the model's parameters.
pub fn view<'a>(
    roots: impl Iterator<Item = (&'a str, &'a Value)>,
    model: Option<&[Entry]>,
) -> Option<Tensors> {
    let mut found = Vec::new();
    roots.for_each(|(label, root)| find(root, label, 0, &mut found));
    let (mut tensors, mut each, is_alone) = (Tensors::default(), Vec::new(), found.len() == 1);
    for (path, optimizer, state) in &found {
        let mut entries = key::tensors(state);
        entries.retain(|entry| !key::ends_with(&entry.name, "step"));
        let numbered = entries.iter().all(|entry| {
            entry.name.split('.').next().is_some_and(|first| first.parse::<u64>().is_ok())
        });
        // `0.weight.exp_avg` is a name, and `0.exp_avg` a number.
        let is_by_name =
            !numbered || entries.iter().any(|entry| entry.name.matches('.').count() > 1);
        let names = match is_by_name {
            true => Some(HashMap::default()),
            false => stated_names(optimizer).or_else(|| {
                let names = names_by_order(optimizer, state, model.filter(|_| is_alone)?)?;
                tensors.notes.push(Note::new("the optimizer's state is numbered; it is matched to names by order, as their count and shapes agree"));
                Some(names)
            }),
        };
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
    is_one(value)
        || value.children().next().is_some() && value.children().all(|(_, child)| is_one(child))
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

fn groups(optimizer: &Value) -> impl Iterator<Item = &Value> {
    optimizer.child("param_groups").into_iter().flat_map(Value::children).map(|(_, group)| group)
}

fn stated_names(optimizer: &Value) -> Option<HashMap<String, String>> {
    let mut names = HashMap::default();
    for group in groups(optimizer) {
        let pairs =
            group.child("params")?.as_list()?.iter().zip(group.child("param_names")?.as_list()?);
        names.extend(
            pairs.map(|(number, name)| (number.as_key().into_owned(), name.as_key().into_owned())),
        );
    }
    Some(names).filter(|names| !names.is_empty())
}

/// One group holds `model.parameters()`, which is the state dict less buffers and second names.
fn names_by_order(
    optimizer: &Value,
    state: &Value,
    model: &[Entry],
) -> Option<HashMap<String, String>> {
    let [group] = groups(optimizer).collect::<Vec<_>>()[..] else { return None };
    let numbers = group.child("params")?.as_list()?;
    let mut seen = HashSet::default();
    let is_parameter = |entry: &&Entry| {
        let can_learn = matches!(
            entry.tensor.dtype().class(),
            ckpt_numeric::Class::Float | ckpt_numeric::Class::Complex
        );
        can_learn
            && entry.role != Some(Role::Buffer)
            && !names::is_buffer(entry)
            && seen.insert(entry.tensor.identity())
    };
    let parameters: Vec<&Entry> = model.iter().filter(is_parameter).collect();
    let states: HashMap<_, &Value> =
        state.entries().iter().map(|(number, state)| (number.as_key(), state)).collect();
    let fits = |(number, parameter): (&Value, &&Entry)| {
        let fields = states.get(&number.as_key()).map(|state| state.entries()).unwrap_or_default();
        let mut shapes = fields
            .iter()
            .filter(|(field, _)| field.as_key() != "step")
            .filter_map(|(_, value)| Some(value.as_tensor()?.shape()))
            .peekable();
        shapes.peek().is_none() || shapes.any(|shape| shape == parameter.tensor.shape())
    };
    let pairs = || numbers.iter().zip(&parameters);
    (numbers.len() == parameters.len() && pairs().all(fits)).then(|| {
        pairs()
            .map(|(number, parameter)| (number.as_key().into_owned(), parameter.name.clone()))
            .collect()
    })
}
