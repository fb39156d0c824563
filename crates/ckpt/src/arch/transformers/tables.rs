//! What the generated tables say of transformers' classes and settings.

use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::rule::Converter;
use crate::arch::table::look_up;

const CLASSES: &str = include_str!("tables/classes.jsonl");
const CONVERSIONS: &str = include_str!("tables/conversions.jsonl");
const SETTINGS: &str = include_str!("tables/settings.jsonl");
const SETTING_KINDS: &str = include_str!("tables/setting_kinds.jsonl");
const TASKS: &str = include_str!("tables/tasks.jsonl");

/// One of transformers' model classes. All names are those in memory.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Class {
    #[serde(skip)]
    pub name: String,
    pub model_type: String,
    /// Its `base_model_prefix`, which a save may have or lack.
    pub trunk: String,
    /// The first parts of its tensors' names.
    pub modules: Vec<String>,
    #[serde(rename = "parts")]
    pub submodels: Vec<Submodel>,
    /// Each tensor that `tie_word_embeddings` makes a second name of another.
    pub ties: IndexMap<String, String>,
    pub tying: Option<TieDefault>,
    pub embedding: Option<String>,
    pub head: Option<String>,
    /// The weight that has a row for each label.
    pub labels: Option<String>,
    /// The names of its layers that store a weight with its inputs first.
    pub conv1d: Vec<String>,
    /// Whether its fused experts are stored with their inputs first.
    pub transposes_experts: bool,
}

/// A model inside a model.
#[derive(Clone, Deserialize)]
pub struct Submodel {
    pub path: String,
    /// What it is by default. Its section of the config may make it another.
    pub class: String,
    pub section: Option<String>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum TieDefault {
    ByDefault,
    /// Even if the config says otherwise.
    Always,
}

impl Class {
    /// PEFT's `task_type` for a model with no head.
    pub const BARE: &str = "FEATURE_EXTRACTION";
    pub const CAUSAL: &str = "CAUSAL_LM";
    pub const SEQUENCE_TO_SEQUENCE: &str = "SEQ_2_SEQ_LM";

    pub fn named(name: &str) -> Option<Self> {
        Some(Self { name: name.to_owned(), ..look_up(CLASSES, name)? })
    }

    /// The name of the class that transformers' `Auto` class for `task` builds.
    pub fn for_task(model_type: &str, task: &str) -> Option<String> {
        look_up::<IndexMap<String, String>>(TASKS, model_type)?.swap_remove(task)
    }

    /// The names of the classes of a `model_type`, with those for PEFT's tasks first.
    pub fn all_of(model_type: &str) -> Vec<String> {
        let for_tasks = look_up::<IndexMap<String, String>>(TASKS, model_type).unwrap_or_default();
        let field = format!(r#""model_type":{}"#, serde_json::Value::from(model_type));
        let lines = CLASSES.lines().filter(|line| line.contains(&field));
        let others = lines.filter_map(|line| Some(line.split('"').nth(1)?.to_owned()));
        Vec::from_iter(indexmap::IndexSet::<_>::from_iter(for_tasks.into_values().chain(others)))
    }

    /// The classes that [`Self::all_of`] names.
    pub fn each_of(model_type: &str) -> Vec<Self> {
        Self::all_of(model_type).iter().filter_map(|name| Self::named(name)).collect()
    }

    pub fn has_module(&self, name: &str) -> bool {
        let first = name.split('.').next().unwrap_or(name);
        self.modules.iter().any(|module| module == first)
    }

    /// Whether the class has a trunk, and `name` is outside it.
    pub fn is_in_a_head(&self, name: &str) -> bool {
        self.trunk_module().is_some_and(|trunk| name.split('.').next() != Some(trunk))
    }

    /// The module that holds all but its heads, if it has one.
    pub fn trunk_module(&self) -> Option<&str> {
        Some(&*self.trunk).filter(|trunk| self.has_module(trunk))
    }
}

/// What transformers does to the names of a class or a `model_type` as it loads them.
pub fn conversions(key: &str) -> Option<Vec<Converter>> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum ConversionRow {
        Own(Vec<Converter>),
        SameAs(String),
    }
    match look_up(CONVERSIONS, key)? {
        ConversionRow::Own(rules) => Some(rules),
        ConversionRow::SameAs(other) => conversions(&other),
    }
}

/// One row of what any config may say, such as the `activations`.
pub fn known_settings<T: DeserializeOwned>(row: &str) -> T {
    look_up(SETTINGS, row).expect("the table has that row")
}

/// What the config of one `model_type` demands.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ConfigClass {
    /// The names of settings, under the kinds of value that they take. Spaces separate both.
    kinds: IndexMap<String, String>,
    /// The configs inside it, each with its `model_type` if the file states none.
    pub sections: IndexMap<String, String>,
}

impl ConfigClass {
    pub fn of(model_type: &str) -> Option<Self> {
        look_up(SETTING_KINDS, model_type)
    }

    /// The kinds of value that a setting takes, if its type is checked.
    pub fn kinds_of(&self, name: &str) -> Option<&str> {
        let found = self.kinds.iter().find(|(_, names)| names.split(' ').any(|own| own == name));
        found.map(|(kinds, _)| kinds.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::transformers::rule::Rule;

    fn keys(table: &str) -> impl Iterator<Item = &str> {
        table.lines().skip(1).map(|line| line.split('"').nth(1).unwrap())
    }

    #[test]
    fn every_row_parses_and_every_pattern_compiles() {
        for line in CLASSES.lines().skip(1) {
            let (name, class): (String, Class) = serde_json::from_str(line).unwrap();
            assert!(class.ties.keys().all(|copy| class.has_module(copy)), "{name}");
        }
        assert!(keys(SETTING_KINDS).all(|model_type| ConfigClass::of(model_type).is_some()));
        for key in keys(CONVERSIONS) {
            for conversion in conversions(key).unwrap() {
                assert!(Rule::new(conversion, Vec::new()).compiles(), "{key}");
            }
        }
    }
}
