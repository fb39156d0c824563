//! `config.json`, solved from the formulas that a family has for a GGUF's keys.

use std::collections::BTreeMap;

use indexmap::{IndexMap, IndexSet};
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Value as Term};
use serde::Deserialize;

use super::purpose::TOKEN_IDS;
use super::rotary::StoredRotary;
use super::stated::{Stated, as_in_a_config};
use super::vocabulary::StoredVocabulary;
use super::{Stored, joined, settings_compared};
use crate::arch::config::TIE_SETTING;
use crate::arch::family::Formula;
use crate::arch::json::one_or_more_counts;
use crate::arch::llama_cpp::model::{BARE, Convertible};
use crate::arch::llama_cpp::names::MODULES;
use crate::arch::llama_cpp::tokenizer_keys::{MODEL, PRE};
use crate::arch::llama_cpp::{Counterpart, is_an_adapter, multimodal};
use crate::arch::sizes::Size;
use crate::arch::slots::MAX_LAYERS;
use crate::arch::{Anatomy, Config, Family, Place};
use crate::error::{Error, Result};
use crate::model::{Value, key};
use crate::text::some_of;

const CLASSIFIER: &str = "ForSequenceClassification";

/// What the way back needs of a family beyond the way there.
///
/// Its formulas name a GGUF's keys without the architecture and with `_` for each dot, and also
/// `max_` before one (the largest, where it has a count for each layer), `tensors` (their names
/// within a layer), `whole_names`, `tokenizer`, `pre_tokenizer`, and `names` (the model's
/// and its bases', in lower case).
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WayBack {
    /// Whether a GGUF is of this family, and not of its architecture's namesake.
    when: Option<Formula>,
    /// The config's keys for the settings that it does not have under their commonest keys.
    spellings: IndexMap<String, String>,
    /// The settings that no key is by itself.
    settings: IndexMap<String, Formula>,
    /// The kind of each `layer`, where the family has no one pattern.
    layer_types: Option<Formula>,
}

impl WayBack {
    pub(super) fn spelled<'a>(&'a self, setting: &'a str) -> &'a str {
        self.spellings.get(setting).map_or(setting, String::as_str)
    }
}

/// A GGUF, with what formulas can ask of it.
struct Evidence<'a> {
    gguf: Stored<'a>,
    stated: Stated<'a>,
    /// By their names within a layer.
    tensors: IndexSet<&'a str>,
}

/// All but the rotary embedding and the special tokens. It has not been checked.
pub fn of_sizes(gguf: Stored<'_>) -> Result<Config> {
    if is_an_adapter(gguf.keys) {
        return Err(Error::unsupported("this version cannot read llama.cpp's adapters as PEFT's"));
    }
    let within = |name| Place::split(name).map_or(name, |(_, _, rest)| rest);
    let tensors = gguf.entries.iter().map(|entry| within(&entry.name)).collect();
    let evidence = Evidence { gguf, stated: Stated::of(gguf.keys), tensors };
    let (family, counterpart) = evidence.family()?;
    let class = evidence.class(family, counterpart);

    let mut config = Config::derived(None);
    config.set_class(&format!("{}{class}", family.class_prefix));
    config.set("model_type", Value::text(family.model_type));
    evidence.solve_keys(family, counterpart, &mut config);
    evidence.add_what_tensors_show(family, counterpart, &mut config);
    for (name, formula) in &counterpart.back.settings {
        if let Some(value) = evidence.work_out(formula) {
            config.set(name, value);
        }
    }
    if let Some(formula) = &counterpart.back.layer_types {
        let layers = evidence.stated.count("block_count").unwrap_or(0);
        let layers = 0..layers.min(MAX_LAYERS);
        let kinds = layers.filter_map(|layer| evidence.work_out_in(Some(layer), formula));
        config.set("layer_types", Value::List(kinds.collect()));
    }
    if counterpart.ignored_window.is_some() && config.get("sliding_window").is_none() {
        config.set("sliding_window", Value::None);
    }
    if class == family.causal_end() {
        config.set(TIE_SETTING, Value::Bool(!evidence.tensors.contains("output.weight")));
    } else if class == CLASSIFIER {
        evidence.add_labels(&mut config);
    }
    meet_requirements(family, counterpart, class, &mut config)?;
    Ok(config)
}

/// Adds the rest, and makes sure that transformers would compute what llama.cpp does.
pub fn completed(
    mut config: Config,
    gguf: Stored<'_>,
    vocabulary: Option<&StoredVocabulary<'_>>,
) -> Result<Config> {
    let Convertible { counterpart, mut settings, .. } = Convertible::of(&Anatomy::of(&config))?;
    let stated = Stated::of(gguf.keys);
    let rotary =
        counterpart.rotary.is_some().then_some(StoredRotary { gguf, stated: &stated, counterpart });
    if let Some(rotary) = &rotary {
        config.set("rope_parameters", rotary.parameters()?);
    }
    let refuse = |reason: String| {
        let class = config.class().unwrap_or_default();
        Error::unsupported(format!("no config of {class} gives this model: {reason}"))
    };
    if let Some(name) = counterpart.unmet_requirement(&mut settings)? {
        return Err(refuse(format!("llama.cpp and transformers would differ in {name}")));
    }
    let mismatches =
        settings_compared::mismatches(gguf, &config).map_err(|error| refuse(error.to_string()))?;
    if !mismatches.is_empty() {
        return Err(refuse(some_of(mismatches, 3)));
    }
    if let Some(rotary) = &rotary {
        rotary.add_what_only_transformers_reads(&mut config);
        rotary.spell_as_published(&mut config);
    }
    // The class's own ids, which it would otherwise take, may lie beyond this vocabulary.
    for (setting, role) in TOKEN_IDS {
        let id = vocabulary.and_then(|vocabulary| vocabulary.id(role));
        config.set(setting, id.map_or(Value::None, |id| Value::Int(id as i64)));
    }
    Ok(config)
}

pub fn generates(config: &Config) -> bool {
    let anatomy = Anatomy::of(config);
    let class = Convertible::of(&anatomy).map(|subject| subject.class);
    anatomy.family().is_some_and(|family| class == Ok(family.causal_end()))
}

/// Where llama.cpp has one value for a setting, the config gets it, unless it is the default.
fn meet_requirements(
    family: &'static Family,
    counterpart: &Counterpart,
    class: &str,
    config: &mut Config,
) -> Result<()> {
    let settings = family.settings(config.root(), class)?;
    for (name, formula) in &counterpart.requires {
        if config.get(name).is_some() || settings.work_out(formula)?.is_true() {
            continue;
        }
        match formula.strip_prefix(name) {
            Some("") if !counterpart.float_keys.values().any(|it| it == name) => {
                config.set(name, Value::Bool(true));
            }
            Some(rest) if let Some(needed) = rest.strip_prefix(" == ") => {
                config.set(name, Value::integer(settings.size(needed)?.into()));
            }
            _ => {}
        }
    }
    Ok(())
}

fn is_a_name(formula: &str) -> bool {
    formula.starts_with(|letter: char| letter.is_ascii_lowercase())
        && formula.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
        && !["true", "false"].contains(&formula)
}

impl Evidence<'_> {
    fn family(&self) -> Result<(&'static Family, &'static Counterpart)> {
        let known = || {
            Family::all().filter_map(|family| {
                Some((family, family.llama_cpp.as_ref().filter(|it| it.keys.is_some())?))
            })
        };
        let stated = self.stated.architecture;
        let has_experts = self.stated.count("expert_count") > Some(0);
        let likelihood = |(family, counterpart): &(&Family, &Counterpart)| {
            let is_shown = counterpart.back.when.as_ref().and_then(|when| self.work_out(when));
            (
                counterpart.architecture == stated,
                family.slots.contains_key("router") == has_experts,
                !counterpart.is_namesake && matches!(is_shown, Some(Value::Bool(true))),
                counterpart.is_namesake,
            )
        };
        let its = known().filter(|(_, it)| multimodal::is_or_holds(stated, &it.architecture));
        its.max_by_key(likelihood).ok_or_else(|| {
            let architectures =
                IndexSet::<&str>::from_iter(known().map(|(_, it)| &*it.architecture));
            Error::unsupported(format!(
                "the names of a {stated} GGUF are not known, only those of {}",
                Vec::from_iter(architectures).join(", ")
            ))
        })
    }

    /// The end of the class's name.
    fn class(&self, family: &'static Family, counterpart: &Counterpart) -> &'static str {
        let has = |role| self.has(counterpart, role, "weight");
        let only_embeds = self.stated.count("pooling_type") > Some(0) && !has("head");
        match family.classes.iter().any(|class| class == BARE) {
            _ if has("classifier") => CLASSIFIER,
            true if only_embeds || !counterpart.is_causal() => BARE,
            _ => family.causal_end(),
        }
    }

    fn has(&self, counterpart: &Counterpart, role: &str, leaf: &str) -> bool {
        let usual = MODULES.iter().find(|(own, _)| *own == role).map(|(_, module)| *module);
        let module = counterpart.modules.get(role).map(String::as_str).or(usual);
        let mut holders = module.into_iter().flat_map(joined::holders_of);
        holders.any(|module| self.tensors.contains(&*key::join(module, leaf)))
    }

    /// Sets each setting that a key's formula only repeats: `x`, `config.x`, `x or 0`, `y or x`.
    fn solve_keys(&self, family: &Family, counterpart: &Counterpart, config: &mut Config) {
        let mut solved = IndexSet::new();
        for (name, formula) in counterpart.keys.iter().flatten().chain(&counterpart.float_keys) {
            let optional = formula.strip_suffix(" or 0");
            let last = optional.unwrap_or(formula).rsplit(" or ").next().unwrap_or_default();
            let (setting, value) = match (last.strip_prefix("config."), self.stated.get(name)) {
                (Some(_), _) if !self.stated.has(name) => continue,
                (_, None | Some(Value::Int(0))) if optional.is_some() => (last, Value::None),
                (_, None) => continue,
                (stated, Some(value)) => (stated.unwrap_or(last), as_in_a_config(value)),
            };
            let spelled = counterpart.back.spellings.get(setting).map(String::as_str);
            let is_derived = spelled.is_none() && family.derived.contains_key(setting);
            if is_a_name(setting) && !is_derived && solved.insert(setting) {
                let usual = Size::named(setting).map_or(setting, |size| size.config_keys[0]);
                config.set(spelled.unwrap_or(usual), value);
            }
        }
    }

    /// The size of the vocabulary, and the flags that say whether modules have biases.
    fn add_what_tensors_show(
        &self,
        family: &Family,
        counterpart: &Counterpart,
        config: &mut Config,
    ) {
        let embedding = self.gguf.entries.iter().find(|entry| entry.name == "token_embd.weight");
        if let Some(&rows) = embedding.and_then(|entry| entry.tensor.shape().first()) {
            config.set("vocab_size", Value::integer(rows.into()));
        }
        for (role, module) in &family.slots {
            let Some(flag) = module.bias.as_deref().filter(|formula| is_a_name(formula)) else {
                continue;
            };
            if !family.derived.contains_key(flag) && !config.is_on(flag) {
                config.set(flag, Value::Bool(self.has(counterpart, role, "bias")));
            }
        }
    }

    fn add_labels(&self, config: &mut Config) {
        let stated = self.stated.get("classifier.output_labels");
        let labels = stated.as_ref().and_then(Value::as_list).unwrap_or_default();
        if labels.is_empty() {
            config.set("num_labels", Value::Int(1));
            return;
        }
        let numbered = || labels.iter().cloned().zip(0..);
        let by_id = numbered().map(|(label, id): (_, i64)| (Value::text(&id.to_string()), label));
        config.set("id2label", Value::map(by_id));
        let by_label = numbered().map(|(label, id)| (Value::text(&label.as_key()), Value::Int(id)));
        config.set("label2id", Value::map(by_label));
    }

    /// A flag, a count or a text. `None` if the GGUF lacks what the formula needs.
    fn work_out(&self, formula: &str) -> Option<Value> {
        self.work_out_in(None, formula)
    }

    fn work_out_in(&self, layer: Option<u64>, formula: &str) -> Option<Value> {
        let mut terms = BTreeMap::from([("layer".to_owned(), Term::from(layer))]);
        for name in self.stated.names().chain(["attention.head_count_kv", "rope.dimension_count"]) {
            let Some(value) = self.stated.get(name) else { continue };
            let name = name.replace('.', "_");
            let largest = one_or_more_counts(&value).and_then(|all| all.into_iter().max());
            terms.insert(format!("max_{name}"), largest.into());
            terms.insert(name, Term::from(Serde(&value)));
        }
        let text = |name| self.gguf.keys.child(name).and_then(Value::as_str).unwrap_or_default();
        let general = self.gguf.keys.entries().iter().filter(|(name, _)| {
            name.as_str().is_some_and(|name| name.starts_with("general.") && name.ends_with("name"))
        });
        let names = Vec::from_iter(general.filter_map(|(_, name)| name.as_str())).join(" ");
        terms.insert("names".to_owned(), names.to_lowercase().into());
        terms.insert("tokenizer".to_owned(), text(MODEL).into());
        terms.insert("pre_tokenizer".to_owned(), text(PRE).into());
        terms.insert("tensors".to_owned(), Term::from(Serde(&self.tensors)));
        let whole_names = Vec::from_iter(self.gguf.entries.iter().map(|entry| &entry.name));
        terms.insert("whole_names".to_owned(), Term::from(Serde(&whole_names)));
        let formulas = Environment::empty();
        let term = formulas
            .compile_expression(formula)
            .and_then(|it| it.eval(Term::from_pairs(terms)))
            .ok()?;
        match term.kind() {
            ValueKind::Bool => Some(Value::Bool(term.is_true())),
            ValueKind::String => term.as_str().map(Value::text),
            _ => term.as_i64().map(Value::Int),
        }
    }
}
