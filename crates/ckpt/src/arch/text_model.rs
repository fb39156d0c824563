//! The language model inside a model that also sees or hears.

use super::config::{DTYPE_KEYS, TIE_SETTING};
use super::names::Wrappers;
use super::transformers::Class;
use super::{Anatomy, Config, Family, Tying};
use crate::error::{Error, Result};
use crate::model::{Entry, Tensor, Value, key};
use crate::wording::{Setting, text};

/// What it is called, whichever naming the whole has.
pub const ROOT: &str = "language_model";

/// Settings that the top of a config may state for its language model, beside the dtype.
const INHERITED: &[&str] = &[
    "quantization_config",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "transformers_version",
];
/// What only a model with three rotary axes takes.
const MULTIMODAL_ROTARY: &[&str] = &["mrope_section", "mrope_interleaved"];

pub struct TextModel {
    pub config: Config,
    /// As the causal language model has them in memory, or as they are under [`ROOT`].
    pub entries: Vec<Entry>,
}

/// Whether `config` is of a model that has a language model and more.
pub fn is_within(config: &Config) -> bool {
    config.text_section().is_some() || Anatomy::of(config).text_model().is_some()
}

/// The config of the language model by itself, with no class, if `whole` has one and more.
pub fn config_within(whole: &Config) -> Option<Config> {
    let anatomy = Anatomy::of(whole);
    is_within(whole).then(|| config_of(whole, anatomy.text_model().map(|(_, usual)| usual)))
}

/// The language model among `entries`, if the config has one that is a model by itself.
pub fn take(whole: &Config, entries: &[Entry]) -> Result<Option<TextModel>> {
    let wrappers = Wrappers::of(entries.iter().map(|entry| &*entry.name));
    let entries =
        &Vec::from_iter(entries.iter().map(|entry| entry.renamed(wrappers.strip(&entry.name))));
    let anatomy = Anatomy::of(whole);
    let Some((path, usual_type)) = anatomy.text_model() else {
        // A class with code of its own keeps a whole causal model under the root.
        let inside = |entry: &Entry| Some(entry.renamed(key::under(&entry.name, ROOT)?));
        let entries: Vec<Entry> = entries.iter().filter_map(inside).collect();
        let is_one = whole.text_section().is_some() && !entries.is_empty();
        return Ok(is_one.then(|| TextModel { config: config_of(whole, None), entries }));
    };
    let mut config = config_of(whole, Some(usual_type));
    let model_type = config.model_type().unwrap_or_default().to_owned();
    let causal = Class::for_task(&model_type, Class::CAUSAL).and_then(|name| Class::named(&name));
    // `Auto` classes may build the whole model again from the text model's type.
    let own = Class::each_of(&model_type);
    let mut with_heads = causal.into_iter().chain(own).filter(|class| class.head.is_some());
    let class = with_heads.find(|class| class.model_type == model_type).ok_or_else(|| {
        Error::unsupported(format!(
            "transformers has no causal language model of the type {model_type}"
        ))
        .with_help(text!(
            "export the whole model, with {} and no {}",
            Setting::As.to("hf"),
            Setting::Root
        ))
    })?;
    config.set_class(&class.name);

    let names: Vec<&str> = entries.iter().map(|entry| &*entry.name).collect();
    let links = anatomy.naming.links(names.iter().copied())?;
    let loaded = links.iter().flat_map(|link| &link.loaded).map(String::as_str);
    let head = anatomy.head().unwrap_or_default();
    if let Some(tie) = anatomy.ties(loaded.clone()).iter().find(|tie| tie.copy == head) {
        let has_head = loaded.clone().any(|name| name == head);
        let is_tied = tie.tying == Tying::Tied || tie.tying != Tying::Untied && !has_head;
        config.set(TIE_SETTING, Value::Bool(is_tied));
    }

    let is_causal_inside =
        loaded.clone().filter_map(|name| key::under(name, path)).all(|name| class.has_module(name));
    let head_module = head.trim_end_matches(".weight");
    let own_name = |name: &str| match key::under(name, path) {
        Some(inside) if is_causal_inside => Some(inside.to_owned()),
        Some(inside) => Some(key::join(&class.submodels.first()?.path, inside)),
        None => Some(key::join(class.head.as_deref()?, key::under(name, head_module)?)),
    };
    let by_name: foldhash::HashMap<&str, &Entry> = names.iter().copied().zip(entries).collect();
    let mut taken = Vec::new();
    for link in links.iter().filter(|link| own_name(&link.loaded[0]).is_some()) {
        let tensors = link.load(|name| Ok(by_name[name].tensor.clone()))?;
        let first = link.stored().next().map(|name| by_name[&**name]);
        for (name, tensor) in link.loaded.iter().zip(tensors) {
            let tensor =
                if link.is_either_way() { outputs_first(name, tensor, &config)? } else { tensor };
            taken.extend(
                first
                    .zip(own_name(name))
                    .map(|(first, name)| Entry { tensor, ..first.renamed(name) }),
            );
        }
    }
    let saved = Anatomy::of(&config).naming.saved(&taken)?;
    let entries: Vec<Entry> = saved.into_iter().map(|(_, entry)| entry).collect();
    Ok((!entries.is_empty()).then_some(TextModel { config, entries }))
}

/// Fused experts as transformers has them in memory. Where the shape is square, it takes them as they are.
fn outputs_first(name: &str, experts: Tensor, config: &Config) -> Result<Tensor> {
    let width = config.get("hidden_size").and_then(Value::as_u64);
    let axis_of_width = if name.ends_with("down_proj") { 1 } else { 2 };
    match experts.shape().get(axis_of_width).copied() == width {
        true => Ok(experts),
        false => experts.permuted(&[0, 2, 1]),
    }
}

/// The language model's section as a config of its own. Older configs have it all at the top.
fn config_of(whole: &Config, usual_type: Option<&str>) -> Config {
    let mut config = Config::derived(whole.get(whole.text_section().unwrap_or("")));
    if whole.text_section().is_none() {
        for key in ["vision_config", "audio_config", "model_type"] {
            config.remove(key);
        }
    }
    for key in DTYPE_KEYS.iter().chain(INHERITED) {
        if let (None, Some(value)) = (config.get(key), whole.get(key)) {
            config.set(key, value.clone());
        }
    }
    if let (None, Some(model_type)) = (config.model_type(), usual_type) {
        config.set("model_type", Value::text(model_type));
    }
    if let Some(family) =
        config.model_type().and_then(Family::named).filter(|it| !it.alone.is_empty())
    {
        with_one_rotary_axis(&mut config);
        for (name, value) in &family.alone {
            let text = || Value::text(value.as_str().unwrap_or_default());
            config.set(name, value.as_bool().map_or_else(text, Value::Bool));
        }
    }
    config
}

fn with_one_rotary_axis(config: &mut Config) {
    for section in ["rope_parameters", "rope_scaling"] {
        for name in MULTIMODAL_ROTARY {
            config.remove(&key::join(section, name));
        }
        for path in ["type", "rope_type"].map(|name| key::join(section, name)) {
            if config.text(&path) == Some("mrope") {
                config.set(&path, Value::text("default"));
            }
        }
    }
}
