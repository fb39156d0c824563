//! The tensors that a class makes of a config, for the families that have no file of their own.
//!
//! `scripts/tables/transformers_tensors.py` traces each class as it is built from its default config.
//! Where the code branched on a setting, the row has a guard. A config that would branch the other
//! way voids what was seen after that branch, and nothing is then claimed of those tensors.

use fancy_regex::Regex;
use indexmap::{IndexMap, IndexSet};
use serde::Deserialize;
use serde_json::Value as Json;

use super::tables::Class;
use crate::arch::formula::Formula;
use crate::arch::slots::MAX_LAYERS;
use crate::arch::table::look_up;
use crate::arch::{Anatomy, Config};
use crate::model::{Value, key};

const TENSORS: &str = include_str!("tables/tensors.jsonl");
/// A config can nest models as deep as it likes.
const MAX_DEPTH: usize = 8;
/// If these are null, transformers works them out. Any other size that is null leaves its module out.
const DERIVED: [&str; 2] = ["head_dim", "num_key_value_heads"];

/// What one model makes itself. Names are those in memory, with a `*` for a layer's number.
#[derive(Default, Deserialize)]
#[serde(default)]
struct TracedRow {
    /// In the order that they are made in.
    tensors: IndexMap<String, TracedTensor>,
    /// The formula for the length of each list of layers.
    lists: IndexMap<String, String>,
    /// Modules that every layer has, though their tensors differ from one to the next.
    filled: Vec<String>,
    /// Modules of which nothing is known.
    open: Vec<String>,
    guards: Vec<Guard>,
    /// What must hold of the config, or the class raises an error.
    requires: Vec<String>,
    /// Patterns of the names that transformers passes over in silence.
    ignores: Vec<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum TracedTensor {
    /// Its axes' formulas with commas between, then perhaps ` if FORMULA` or ` with GROUP`.
    Tensor(String),
    Model {
        row: String,
        #[serde(default)]
        section: String,
        model_type: Option<String>,
    },
}

/// Either `holds`, or the setting `key` is `among` these values or a list of them.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Guard {
    within: String,
    /// The position in `tensors` of the first that it bears on.
    first: usize,
    holds: Option<String>,
    key: String,
    among: Vec<Json>,
}

#[derive(Clone, PartialEq)]
pub enum Need {
    Always,
    Unsure,
    Never,
    /// In the layers that have any other tensor of this group.
    With(String),
}

pub struct TracedNeed {
    pub need: Need,
    /// Each axis, if its size is known.
    pub shape: Option<Vec<Option<u64>>>,
}

#[derive(Default)]
pub struct Trace {
    /// By their names in memory, with a `*` for a layer's number.
    pub tensors: IndexMap<String, TracedNeed>,
    /// Each list of layers, with its length if the config gives that.
    pub lists: IndexMap<String, Option<u64>>,
    /// The modules of a layer that must have some tensor.
    pub filled: Vec<String>,
    /// The modules that may have other tensors than those listed.
    open: Vec<String>,
    ignores: Vec<Regex>,
    /// The settings that take the class where it was not traced.
    pub untraced: IndexSet<String>,
    /// What the class requires of the config, and the config does not meet.
    pub unmet: Vec<Unmet>,
}

pub struct Unmet {
    pub section: String,
    pub formula: String,
}

/// Where one model is in the whole.
struct Position<'a> {
    anatomy: &'a Anatomy,
    path: String,
    section: String,
    depth: usize,
}

impl Trace {
    pub fn of(anatomy: &Anatomy) -> Option<Self> {
        let mut trace = Self::default();
        let position = Position { anatomy, path: String::new(), section: String::new(), depth: 0 };
        trace.add(&TracedRow::named(anatomy.class_name()?)?, &position);
        Some(trace)
    }

    /// `name` with a `*` for its layer's number, and that number.
    pub fn pattern_of(&self, name: &str) -> (String, Option<u64>) {
        let in_list = |list: &String| {
            let (number, rest) = key::under(name, list)?.split_once('.')?;
            Some((format!("{list}.*.{rest}"), Some(number.parse().ok()?)))
        };
        self.lists.keys().find_map(in_list).unwrap_or_else(|| (name.to_owned(), None))
    }

    /// The length of the list that a pattern is in.
    pub fn layers_of(&self, pattern: &str) -> Option<u64> {
        *self.lists.get(pattern.split_once(".*")?.0)?
    }

    /// Whether the class may have a tensor of this pattern that is not listed.
    pub fn is_open(&self, pattern: &str) -> bool {
        self.open.iter().any(|module| is_within(pattern, module))
    }

    pub fn ignores(&self, name: &str) -> bool {
        self.ignores.iter().any(|pattern| pattern.is_match(name).unwrap_or(false))
    }

    fn add(&mut self, row: &TracedRow, position: &Position<'_>) {
        let whole = |name: &str| {
            if name.is_empty() { position.path.clone() } else { key::join(&position.path, name) }
        };
        let lookup = |name: &str| position.setting(name);
        let failed: Vec<&Guard> =
            row.guards.iter().filter(|guard| !guard.is_met(position)).collect();
        for guard in &failed {
            self.open.push(whole(&guard.within));
            let stated = guard.keys().filter(|name| position.setting(name).is_some());
            self.untraced.extend(stated.map(|name| key::join(&position.section, name)));
        }
        let is_void = |at: usize, name: &str| {
            failed.iter().any(|guard| at >= guard.first && is_within(name, &guard.within))
        };
        // From the first tensor of a module, or from its last.
        let is_void_from = |module: &str, is_last: bool| {
            let mut inside =
                row.tensors.keys().enumerate().filter(|(_, name)| is_within(name, module));
            let found = if is_last { inside.next_back() } else { inside.next() };
            is_void(found.map_or(usize::MAX, |(at, _)| at), module)
        };
        for (list, length) in &row.lists {
            let length =
                if is_void_from(list, false) { None } else { Formula(length).size(&lookup) };
            self.lists.insert(whole(list), length.map(|length| length.min(MAX_LAYERS)));
        }
        let filled = row.filled.iter().filter(|module| !is_void_from(module, true));
        self.filled.extend(filled.map(|module| whole(module)));
        self.open.extend(row.open.iter().map(|module| whole(module)));
        self.ignores.extend(row.ignores.iter().filter_map(|pattern| Regex::new(pattern).ok()));
        for formula in row.requires.iter().filter(|it| Formula(it).holds(&lookup) == Some(false)) {
            self.unmet.push(Unmet { section: position.section.clone(), formula: formula.clone() });
        }

        for (at, (name, item)) in row.tensors.iter().enumerate() {
            match item {
                TracedTensor::Tensor(_) if is_void(at, name) => {}
                TracedTensor::Tensor(text) => self.add_tensor(whole(name), text, position),
                TracedTensor::Model { .. } if is_void(at, name) || position.depth == MAX_DEPTH => {
                    self.open.push(whole(name));
                }
                TracedTensor::Model { row, section, model_type } => {
                    let section = match section.is_empty() {
                        true => position.section.clone(),
                        false => key::join(&position.section, section),
                    };
                    let inner = Position {
                        path: whole(name),
                        section,
                        depth: position.depth + 1,
                        ..*position
                    };
                    match inner.row(row, model_type.as_deref()) {
                        Some(row) => self.add(&row, &inner),
                        None => self.open.push(inner.path),
                    }
                }
            }
        }
    }

    fn add_tensor(&mut self, name: String, text: &str, position: &Position<'_>) {
        let lookup = |name: &str| position.setting(name);
        let (axes, condition) = text.split_once(' ').unwrap_or((text, ""));
        let mut need = match condition.split_once(' ') {
            Some(("with", group)) => Need::With(key::join(&position.path, group)),
            Some((_, formula)) => match Formula(formula).holds(&lookup) {
                Some(true) => Need::Always,
                Some(false) => Need::Never,
                None => Need::Unsure,
            },
            None => Need::Always,
        };
        let is_switched_off = |size: &&str| {
            !DERIVED.contains(size) && matches!(lookup(size), Some(Value::None | Value::Int(0)))
        };
        if let Some(size) = Formula(axes).names().find(is_switched_off) {
            need = Need::Unsure;
            self.open.push(position.path.clone());
            self.untraced.insert(key::join(&position.section, size));
        }
        let shape = axes.split_terminator(',').map(|axis| Formula(axis).size(&lookup));
        let shape = (!self.open.contains(&name)).then(|| shape.collect());
        self.tensors.insert(name, TracedNeed { need, shape });
    }
}

impl TracedRow {
    fn named(name: &str) -> Option<Self> {
        match look_up(TENSORS, name)? {
            Json::String(other) => Self::named(&other),
            row => Some(Self::deserialize(row).expect("the tables are valid")),
        }
    }
}

impl Position<'_> {
    fn config(&self) -> &Config {
        &self.anatomy.config
    }

    /// What the config states, which may be null.
    fn setting(&self, name: &str) -> Option<Value> {
        let section = self.config().get(&self.section)?;
        match (name, section.child("id2label")) {
            ("num_labels", Some(Value::Map(labels))) if section.child(name).is_none() => {
                Some(Value::Int(labels.entries().len() as i64))
            }
            _ => section.at(name).cloned(),
        }
    }

    /// A section of the config may name another `model_type` than the one that was traced here.
    fn row(&self, traced: &str, model_type: Option<&str>) -> Option<TracedRow> {
        self.config().get(&self.section)?;
        let stated = self.config().text(&key::join(&self.section, "model_type"));
        match stated.filter(|stated| model_type.is_some_and(|usual| usual != *stated)) {
            None => TracedRow::named(traced),
            Some(stated) => {
                let class: &Class = self.anatomy.class_at(&self.path)?;
                (class.model_type == stated).then(|| TracedRow::named(&class.name))?
            }
        }
    }
}

impl Guard {
    fn keys(&self) -> impl Iterator<Item = &str> {
        Formula(self.holds.as_deref().unwrap_or(&self.key)).names()
    }

    /// What a config leaves out has its default, as it had in the trace.
    fn is_met(&self, position: &Position<'_>) -> bool {
        if self.keys().next().is_none() {
            return false;
        } else if self.keys().all(|name| position.setting(name).is_none()) {
            return true;
        } else if let Some(formula) = &self.holds {
            return Formula(formula).holds(&|name| position.setting(name)) == Some(true);
        }
        let stated = serde_json::to_value(position.setting(&self.key)).unwrap_or_default();
        let is_among = |value: &Json| self.among.contains(value);
        is_among(&stated)
            || stated
                .as_array()
                .is_some_and(|items| !items.is_empty() && items.iter().all(is_among))
    }
}

fn is_within(name: &str, module: &str) -> bool {
    module.is_empty() || name == module || key::under(name, module).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_parses() {
        for line in TENSORS.lines().skip(1) {
            let (name, row): (String, Json) = serde_json::from_str(line).unwrap();
            assert!(row.is_string() || TracedRow::deserialize(row).is_ok(), "{name}");
        }
    }
}
