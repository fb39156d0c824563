//! What an adapter says of itself: in PEFT's config, in a GGUF's keys, or in the metadata of
//! kohya's scripts, diffusers and Stability's model spec.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;
use indexmap::{IndexMap, IndexSet};
use serde::Serialize;
use serde_json::Value as Json;

use super::Place;
use super::diffusion::lora;
use crate::model::{Entry, Value, key};

const MAX_TRIGGER_WORDS: usize = 5;
const MAX_TAGS: usize = 10;

/// What follows a module's name in the first of its factors, and the method.
const FACTORS: &[(&str, &str)] = &[
    (".lora_A", "LoRA"),
    (".lora_a", "LoRA"),
    (".lora_down.", "LoRA"),
    (".lora.down.", "LoRA"),
    ("_lora.down.", "LoRA"),
    (".lora_linear_layer.down.", "LoRA"),
    (".lora_embedding_A", "LoRA"),
    (".hada_w1_b", "LoHa"),
    (".lokr_w1", "LoKr"),
    (".oft_", "OFT"),
    (".ia3_l", "IA3"),
];
const MAGNITUDES: &[&str] = &[".lora_magnitude_vector", ".dora_scale"];
const BASE_KEYS: &[&str] = &[
    "ss_sd_model_name",
    "general.base_model.0.repo_url",
    "general.base_model.0.name",
    "ss_base_model_version",
    "modelspec.architecture",
    "base_model",
    "general.architecture",
];
const TRIGGER_KEYS: &[&str] = &[
    "modelspec.trigger_phrase",
    "trigger_words",
    "trigger_word",
    "ss_trigger_words",
    "instance_prompt",
];

/// An adapter, such as a LoRA.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Adapter {
    /// `LoRA`, `DoRA`, `LoHa`, `LoKr`, `OFT`, `IA3`, or else PEFT's name for it.
    pub method: String,
    /// The rank of most of its modules.
    pub rank: Option<u64>,
    /// Every rank that a module has, from the lowest.
    pub ranks: Vec<u64>,
    /// Its alpha, or that of its first module.
    pub alpha: Option<f64>,
    /// The kinds of modules that it adapts.
    pub targets: Vec<String>,
    /// How many modules those are.
    pub module_count: usize,
    /// The model that it says it was trained on.
    pub base: Option<String>,
    /// The words that it names for a prompt, or else the commonest tags of each set of its images.
    pub trigger_words: Vec<String>,
    /// The commonest tags of all of its images.
    pub tags: Vec<String>,
    /// Whether the weights that it adapts are among the tensors too.
    pub includes_base: bool,
}

impl Adapter {
    /// Whether a config is worth looking for.
    pub(crate) fn may_be_among(entries: &[Entry]) -> bool {
        entries.iter().any(|entry| factor(&entry.name).is_some())
    }

    /// `metadata` has the plain values of its file, and `config` is PEFT's.
    pub(crate) fn of(
        entries: &[Entry],
        metadata: Option<&Value>,
        config: Option<&Value>,
    ) -> Option<Self> {
        let stated =
            |name: &str| metadata?.child(name)?.as_str().filter(|it| !matches!(*it, "" | "None"));
        let setting = |name: &str| config?.child(name);
        let factors = entries.iter().filter_map(|entry| Some((entry, factor(&entry.name)?)));
        let factors: Vec<(&Entry, (&str, &str))> = factors.collect();
        let has_magnitudes =
            entries.iter().any(|it| MAGNITUDES.iter().any(|end| it.name.contains(end)));
        let method = match factors.first() {
            Some((_, (_, "LoRA"))) if has_magnitudes => "DoRA",
            Some((_, (_, method))) => method,
            None => setting("peft_type")?.as_str()?,
        };

        let mut ranks = BTreeMap::<u64, usize>::new();
        for (entry, _) in
            factors.iter().filter(|(_, (_, method))| matches!(*method, "LoRA" | "LoHa"))
        {
            // MLX has the inputs first.
            let sides = entry.tensor.shape().iter().take(if entry.name.ends_with("lora_a") {
                2
            } else {
                1
            });
            if let Some(rank) = sides.min() {
                *ranks.entry(*rank).or_default() += 1;
            }
        }
        let modules: IndexSet<&str> = factors.iter().map(|(_, (module, _))| *module).collect();
        let targets: BTreeSet<&str> = modules.iter().map(|module| kind_of(module)).collect();
        let names: HashSet<&str> = entries.iter().map(|entry| &*entry.name).collect();
        let has_weight = |module: &&str| {
            let is_there = |end| names.contains(&*key::join(module, end));
            Place::split(module).is_some() && (is_there("weight") || is_there("base_layer.weight"))
        };
        let named = TRIGGER_KEYS.iter().find_map(|name| stated(name));
        let (commonest, tags) = stated("ss_tag_frequency").map(tags_of).unwrap_or_default();
        let base =
            setting("base_model_name_or_path").and_then(Value::as_str).filter(|it| !it.is_empty());
        Some(Self {
            method: method.to_owned(),
            rank: (ranks.iter().max_by_key(|(_, modules)| **modules).map(|(rank, _)| *rank))
                .or_else(|| setting("r")?.as_u64()),
            ranks: ranks.into_keys().collect(),
            alpha: setting("lora_alpha")
                .and_then(Value::number)
                .or_else(|| alpha(entries, metadata)),
            targets: targets.into_iter().map(str::to_owned).collect(),
            module_count: modules.len(),
            base: base
                .or_else(|| BASE_KEYS.iter().find_map(|name| stated(name)))
                .map(str::to_owned),
            trigger_words: named.map_or(commonest, words_of),
            tags,
            includes_base: modules.iter().any(has_weight),
        })
    }
}

/// The module that `name` is the first factor of, and the method.
fn factor(name: &str) -> Option<(&str, &'static str)> {
    FACTORS.iter().find_map(|(sign, method)| {
        let (module, after) = name.split_once(sign)?;
        let is_whole = !sign.ends_with(['a', 'A']) || after.is_empty() || after.starts_with('.');
        is_whole.then(|| (module.trim_end_matches(".weight"), *method))
    })
}

/// A module's name without its place: `q_proj`, or where `_` stands for every dot, `attn1_to_q`.
fn kind_of(module: &str) -> &str {
    let is_number = |letter: char| letter.is_ascii_digit();
    if module.contains('.') {
        return module.rsplit('.').find(|part| !key::is_number(part)).unwrap_or(module);
    }
    let is_a_list = |at: &usize| module[at + 2..].starts_with(is_number);
    let lists = module.match_indices("s_").map(|(at, _)| at).filter(is_a_list);
    let inside = lists.last().map_or(module, |at| &module[at + 2..]);
    inside.trim_start_matches(|letter| is_number(letter) || letter == '_').trim_end_matches("_0")
}

fn alpha(entries: &[Entry], metadata: Option<&Value>) -> Option<f64> {
    let stated = |name: &str| metadata?.child(name);
    let stored = entries.iter().find(|entry| entry.name.ends_with(".alpha"));
    let of_diffusers = || {
        let settings: IndexMap<String, Json> =
            serde_json::from_str(stated(lora::SETTINGS)?.as_str()?).ok()?;
        settings.iter().find(|(name, _)| key::ends_with(name, "lora_alpha"))?.1.as_f64()
    };
    (stored.and_then(|entry| Value::Tensor(entry.tensor.clone()).number()))
        .or_else(|| stated("adapter.lora.alpha")?.number())
        .or_else(|| stated("ss_network_alpha")?.as_str()?.parse().ok())
        .or_else(of_diffusers)
        .filter(|alpha| alpha.is_finite())
}

/// A list in JSON, or words with commas between.
fn words_of(text: &str) -> Vec<String> {
    let split =
        || text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(str::to_owned).collect();
    serde_json::from_str(text).unwrap_or_else(|_| split())
}

/// From kohya's count of each tag in each set of images: the commonest of each set, and of all.
fn tags_of(frequencies: &str) -> (Vec<String>, Vec<String>) {
    let sets: IndexMap<String, IndexMap<String, u64>> =
        serde_json::from_str(frequencies).unwrap_or_default();
    let mut commonest = IndexSet::new();
    let mut all = IndexMap::<&str, u64>::new();
    for set in sets.values() {
        let most = set.values().max();
        for (tag, images) in set.iter().filter(|(tag, _)| !tag.trim().is_empty()) {
            if Some(images) == most {
                commonest.insert(tag.trim());
            }
            let sum = all.entry(tag.trim()).or_default();
            *sum = sum.saturating_add(*images);
        }
    }
    all.sort_by_cached_key(|_, images| Reverse(*images));
    (
        commonest.into_iter().take(MAX_TRIGGER_WORDS).map(str::to_owned).collect(),
        all.into_keys().take(MAX_TAGS).map(str::to_owned).collect(),
    )
}
