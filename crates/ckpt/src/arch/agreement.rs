//! Whether two models' settings are so alike that their weights mean the same.

use std::fmt;

use indexmap::IndexMap;

use super::llama_cpp;
use super::llama_cpp::tokenizer_keys::TOKENS;
use super::sizes::config_keys;
use crate::model::{Value, key};

/// Parts of the names of settings that say how a model was saved, is trained or generates.
const IRRELEVANT: &[&str] = &[
    "_version",
    "name_or_path",
    "model_name",
    "dtype",
    "use_cache",
    "_token_id",
    "drop",
    "initializer",
    "init_",
    "_implementation",
    "gradient_checkpointing",
    "pretraining_tp",
    "output_",
    "return_dict",
    "loss",
    "task_specific_params",
    "transformers.js_config",
    "unsloth",
    "auto_map",
    "inference_mode",
    "target_modules",
    "revision",
    // These show in the tensors, which are held against each other too.
    "vocab_size",
    "architectures",
];
/// Settings in which fine-tunes of one model differ, and still fit together.
const HARMLESS: &[&str] =
    &["max_position_embeddings", "context_length", "max_window_layers", "max_length"];

pub struct Disagreement {
    name: String,
    ours: String,
    theirs: String,
    pub is_harmless: bool,
}

impl fmt::Display for Disagreement {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} is {} and not {}", self.name, self.theirs, self.ours)
    }
}

type SettingsByKey<'a> = IndexMap<String, &'a Value>;

/// With `any_depth`, the count of layers and the lists for each are passed over.
pub fn of_configs(ours: &Value, theirs: &Value, any_depth: bool) -> Vec<Disagreement> {
    let unscaled = Value::text("default");
    let [mut ours, mut theirs] = [ours, theirs].map(|root| {
        let mut settings = SettingsByKey::new();
        flatten("", root, &mut settings);
        settings
    });
    // A setting that only one states has mostly come with a later release, at its default. Scaled
    // positions are never that.
    let scalings = ours.keys().chain(theirs.keys()).filter(|name| name.ends_with("rope_type"));
    for name in Vec::from_iter(scalings.cloned()) {
        ours.entry(name.clone()).or_insert(&unscaled);
        theirs.entry(name).or_insert(&unscaled);
    }
    let mut found = between(&ours, &theirs, any_depth);
    // A window that is switched off is still written down.
    let is_off =
        |it: &SettingsByKey<'_>| matches!(it.get("use_sliding_window"), Some(Value::Bool(false)));
    found.retain(|it| !(it.name == "sliding_window" && is_off(&ours) && is_off(&theirs)));
    found
}

/// The same of two GGUFs, whose tokens are among their keys.
pub fn of_keys(ours: &Value, theirs: &Value, any_depth: bool) -> Vec<Disagreement> {
    fn settings(keys: &Value) -> SettingsByKey<'_> {
        let architecture = llama_cpp::architecture(keys).unwrap_or("");
        let counts = |(name, _): &(String, &Value)| {
            [llama_cpp::ARCHITECTURE, TOKENS].contains(&&**name)
                || key::under(name, architecture).is_some()
        };
        keys.entries()
            .iter()
            .map(|(name, value)| (name.as_key().into_owned(), value))
            .filter(counts)
            .collect()
    }
    between(&settings(ours), &settings(theirs), any_depth)
}

/// transformers 4 and 5 spell the rotary settings differently, and here they get one spelling.
fn flatten<'a>(section: &str, value: &'a Value, settings: &mut SettingsByKey<'a>) {
    for (name, value) in value.entries() {
        let name = name.as_key();
        let is_rotary = ["rope_scaling", "rope_parameters"].contains(&&*name);
        match value {
            Value::None => {}
            Value::Map(_) if is_rotary => {
                flatten(section, value, settings);
                let kind = settings.shift_remove(&key::join(section, "type"));
                settings.extend(kind.map(|kind| (key::join(section, "rope_type"), kind)));
            }
            Value::Map(_) => flatten(&key::join(section, &name), value, settings),
            _ => drop(settings.insert(key::join(section, &name), value)),
        }
    }
}

fn between(
    ours: &SettingsByKey<'_>,
    theirs: &SettingsByKey<'_>,
    any_depth: bool,
) -> Vec<Disagreement> {
    let depths = config_keys("layers");
    let disagreement = |(name, ours): (&String, &&Value)| {
        let last = key::split_leaf(name).1;
        let is_of_depth = depths.contains(&last) || ours.as_list().is_some();
        if IRRELEVANT.iter().any(|part| name.contains(part)) || any_depth && is_of_depth {
            return None;
        }
        let (place, ours, theirs) = first_difference(name.clone(), ours, theirs.get(name)?)?;
        Some(Disagreement { name: place, ours, theirs, is_harmless: HARMLESS.contains(&last) })
    };
    ours.iter().filter_map(disagreement).collect()
}

fn first_difference(
    name: String,
    ours: &Value,
    theirs: &Value,
) -> Option<(String, String, String)> {
    if let (Some(ours), Some(theirs)) = (ours.as_list(), theirs.as_list()) {
        let mut pairs = ours.iter().zip(theirs).enumerate();
        let within = pairs.find_map(|(at, (a, b))| first_difference(format!("{name}.{at}"), a, b));
        let [ours, theirs] = [ours, theirs].map(|list| format!("{} long", list.len()));
        return within.or((ours != theirs).then_some((name, ours, theirs)));
    }
    let is_same = match (ours.number(), theirs.number()) {
        // A GGUF has its numbers in 32 bits.
        (Some(a), Some(b)) => (a as f32).to_bits() == (b as f32).to_bits(),
        _ => ours.to_string() == theirs.to_string(),
    };
    (!is_same).then(|| (name, ours.to_string(), theirs.to_string()))
}
