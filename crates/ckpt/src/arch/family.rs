//! Families, as the files in `families/` describe them. `CONTRIBUTING.md` says how to write one.

use std::sync::OnceLock;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::Value as Json;

use super::Sharding;
use super::llama_cpp::Counterpart;

/// Each file's `model_type` and text. The build script lists them.
const FILES: &[(&str, &str)] = &include!(concat!(env!("OUT_DIR"), "/families.rs"));

/// An expression over a config's settings, in Jinja's syntax, which is close to Python's.
pub type Formula = String;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Family {
    /// transformers' `model_type`, and the name of the file.
    #[serde(skip)]
    pub model_type: &'static str,
    /// The family that this one is a difference from.
    like: Option<String>,
    /// For the text model of a vision-language model, the settings that make it another family by itself.
    pub(super) alone: IndexMap<String, Json>,
    /// Sets of parts of names, each of which only this family and its descendants have together.
    signs: Vec<Vec<String>>,
    pub(super) class_prefix: String,
    /// The ends of the names of its classes, the likeliest first.
    pub(super) classes: Vec<String>,
    /// The module that holds `slots` in a class that transformers does not have.
    pub(super) trunk: String,
    /// Worked out in order, for the settings that a config leaves out.
    pub(super) defaults: IndexMap<String, Formula>,
    /// Worked out after those, for the sizes that it does not read from their usual keys.
    pub(super) derived: IndexMap<String, Formula>,
    /// Worked out anew for each `layer`.
    pub(super) in_each_layer: IndexMap<String, Formula>,
    /// The modules of the trunk, by their roles.
    pub(super) slots: IndexMap<String, Module>,
    /// The modules beside the trunk.
    pub(super) heads: IndexMap<String, Module>,
    /// The ends of names that old saves have, and that transformers passes over.
    pub(super) obsolete: Vec<String>,
    pub(super) llama_cpp: Option<Counterpart>,
    pub tensor_parallel: Option<Sharding>,
}

/// A weight, and perhaps a bias, at each place that its name can have.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Module {
    /// As `save_pretrained` writes it, with `{layer}`, `{decoder_layer}` or `{expert}` for numbers.
    pub name: String,
    /// What the tensor is called in it, if not `weight`.
    pub leaf: Option<String>,
    /// With the outputs first.
    pub shape: Vec<Formula>,
    /// Whether the weight is stored with its inputs first.
    #[serde(default)]
    pub is_transposed: bool,
    pub bias: Option<Formula>,
    pub when: Option<Formula>,
    /// The only classes that have it.
    pub classes: Option<Vec<String>>,
}

impl Family {
    pub fn named(model_type: &str) -> Option<&'static Self> {
        static PARSED: [OnceLock<Family>; FILES.len()] = [const { OnceLock::new() }; FILES.len()];
        let at = FILES.iter().position(|(name, _)| *name == model_type)?;
        Some(PARSED[at].get_or_init(|| {
            let family = Self::deserialize(inherited(model_type));
            let family = family.unwrap_or_else(|error| panic!("{model_type}.json5: {error}"));
            Self { model_type: FILES[at].0, ..family }
        }))
    }

    pub(super) fn all() -> impl Iterator<Item = &'static Self> {
        FILES.iter().filter_map(|(model_type, _)| Self::named(model_type))
    }

    /// The family whose signs are among `names`. By its names, a descendant is its ancestor, unless
    /// it has signs of its own.
    pub fn by_signs<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Option<&'static Self> {
        let has = |part: &String| names.clone().any(|name| name.contains(part));
        let shown = Self::all().filter(|family| family.signs.iter().any(|set| set.iter().all(has)));
        shown.min_by_key(|family| family.like.is_none())
    }

    pub fn has_slots(&self) -> bool {
        !self.slots.is_empty()
    }

    /// Whether every layer has the same weights.
    pub fn is_uniform(&self) -> bool {
        let conditions = self.slots.values().filter_map(|module| module.when.as_deref());
        let varies = conditions.flat_map(str::split_whitespace).any(|word| word == "layer");
        self.has_slots() && self.in_each_layer.is_empty() && !varies
    }

    /// The end of the name of its causal language model, which is the first class with a head.
    pub(super) fn causal_end(&self) -> &str {
        let first = self.heads.get("head").and_then(|head| head.classes.as_ref()?.first());
        first.map_or("", String::as_str)
    }

    /// The whole name of that class.
    pub(super) fn causal_class(&self) -> String {
        format!("{}{}", self.class_prefix, self.causal_end())
    }

    pub(super) fn modules(&self) -> impl Iterator<Item = (&str, &Module)> {
        self.slots.iter().chain(&self.heads).map(|(role, module)| (&**role, module))
    }
}

/// A family's file, laid over those of its ancestors.
fn inherited(model_type: &str) -> Json {
    let (_, text) = FILES.iter().find(|(name, _)| *name == model_type).expect("`like` is a family");
    let own: Json =
        json5::from_str(text).unwrap_or_else(|error| panic!("{model_type}.json5: {error}"));
    let Some(ancestor) = own["like"].as_str() else { return own };
    let mut whole = inherited(ancestor);
    whole["signs"] = Json::Array(Vec::new());
    lay_over(&mut whole, own);
    whole
}

/// A JSON merge patch (RFC 7386) that keeps the order of the keys.
fn lay_over(whole: &mut Json, patch: Json) {
    match (whole, patch) {
        (Json::Object(whole), Json::Object(patch)) => {
            for (key, value) in patch {
                match value {
                    Json::Null => drop(whole.shift_remove(&key)),
                    value => lay_over(whole.entry(key).or_insert(Json::Null), value),
                }
            }
        }
        (whole, patch) => *whole = patch,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::dict;

    #[test]
    fn every_family_has_slots_for_an_empty_config_in_each_of_its_classes() {
        for family in Family::all() {
            for class in &family.classes {
                let slots = family.slots_of(&dict([]), class, "").unwrap();
                assert!(slots.len() > 5, "{} {class}", family.model_type);
            }
            let alone = family.alone.get("model_type").and_then(Json::as_str);
            assert!(alone.is_none_or(|model_type| Family::named(model_type).is_some()));
        }
    }
}
