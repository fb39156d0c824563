//! A Hugging Face model as llama.cpp's converter writes it: its settings and its tensors.

use foldhash::HashMap;
use indexmap::IndexMap;
use minijinja::value::ValueKind;

use super::changes::{Change, Direction, Heads};
use super::rotary::Rotary;
use super::{ARCHITECTURE, Counterpart, Keys, LAYERS, MODULES};
use crate::arch::slots::{Settings, Slot};
use crate::arch::transformers::stack;
use crate::arch::{Anatomy, Config, Family};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Tensor, Value, key};
use crate::transform::elementwise::cast;

pub struct Converted {
    pub keys: Keys,
    pub entries: Vec<Entry>,
    pub vocabulary: u64,
    pub notes: Vec<Note>,
}

/// `saved` are the model's tensors as `save_pretrained` writes them, and have been held against its slots.
pub fn from_hugging_face(config: &Config, saved: &[Entry]) -> Result<Converted> {
    let anatomy = Anatomy::of(config);
    let (family, counterpart) = convertible(&anatomy)?;
    let settings = family.settings(config.root(), causal_class(family))?;
    for (name, formula) in &counterpart.requires {
        if !settings.work_out(formula)?.is_true() {
            let stated = config.get(name).map(|value| format!(" of {value}")).unwrap_or_default();
            return Err(cannot_carry(&format!("{name}{stated}")));
        }
    }
    if config.flag("is_causal") == Some(false) {
        return Err(cannot_carry("is_causal of false"));
    }
    let notes = counterpart.compare_windows(config, &settings)?;

    let mut keys = counterpart.work_out_keys(&settings)?;
    let mut entries = Vec::new();
    if let Some(abilities) = &counterpart.rotary {
        let architecture = &counterpart.architecture;
        entries =
            Rotary { config, settings: &settings, architecture, abilities }.add_to(&mut keys)?;
    }
    let of_queries = settings.size("heads")?;
    let heads = Heads { of_queries, of_keys: settings.size("kv_heads").unwrap_or(of_queries) };
    let changes = counterpart.changes.as_deref().unwrap_or_default();
    entries.extend(tensors(&anatomy.slots()?.unwrap_or_default(), saved, changes, heads)?);
    Ok(Converted { keys, entries, vocabulary: settings.size("vocabulary")?, notes })
}

fn convertible(anatomy: &Anatomy) -> Result<(&'static Family, &'static Counterpart)> {
    let with_keys = |family: &'static Family| {
        Some((family, family.llama_cpp.as_ref().filter(|it| it.keys.is_some())?))
    };
    let (family, counterpart) = anatomy.family().and_then(with_keys).ok_or_else(|| {
        let known = Family::all().filter_map(with_keys).map(|(family, _)| family.model_type);
        Error::unsupported(format!(
            "this version cannot write {} for llama.cpp, only {}",
            anatomy.config.model_type().unwrap_or("a model with no model_type"),
            Vec::from_iter(known).join(", ")
        ))
        .with_help("use llama.cpp's convert_hf_to_gguf.py")
    })?;
    let class = anatomy.class_name().unwrap_or("model");
    if class != format!("{}{}", family.class_prefix, causal_class(family)) {
        return Err(Error::unsupported(format!(
            "it is a {class}, and not a causal language model"
        )));
    }
    Ok((family, counterpart))
}

/// The end of the name of the family's causal language model, which is the first class with a head.
fn causal_class(family: &Family) -> &str {
    let classes = family.heads.get("head").and_then(|head| head.classes.as_ref()?.first());
    classes.map_or("", String::as_str)
}

pub(super) fn cannot_carry(setting: &str) -> Error {
    Error::unsupported(format!("llama.cpp would compute this model without the config's {setting}"))
}

impl Counterpart {
    fn work_out_keys(&self, settings: &Settings) -> Result<Keys> {
        let mut keys = Keys::default();
        keys.text(ARCHITECTURE, &self.architecture);
        keys.text("general.type", "model");
        for (name, formula) in self.keys.iter().flatten() {
            let (key, term) = (key::join(&self.architecture, name), settings.work_out(formula)?);
            match term.kind() {
                ValueKind::Bool => keys.flag(key, term.is_true()),
                _ => keys.count(key, settings.size(formula)?),
            }
        }
        for (name, formula) in &self.float_keys {
            if !settings.work_out(formula)?.is_undefined() {
                keys.float(key::join(&self.architecture, name), settings.float(formula)?);
            }
        }
        Ok(keys)
    }

    /// Refuses other layers with a sliding window than llama.cpp's, and warns if it has none.
    fn compare_windows(&self, config: &Config, settings: &Settings) -> Result<Vec<Note>> {
        if let Some(period) = self.window_period {
            let kinds = config.get("layer_types").and_then(Value::as_list).unwrap_or_default();
            let agrees = |(layer, kind): (usize, &Value)| {
                (kind.as_str() == Some("full_attention")) == (layer + 1).is_multiple_of(period)
            };
            let is_usual = kinds.iter().enumerate().all(agrees);
            return if is_usual { Ok(Vec::new()) } else { Err(cannot_carry("layer_types")) };
        }
        let window = self.ignored_window.as_ref().map(|it| settings.size(it)).transpose()?;
        let lengths = 1..settings.size("context")?;
        Ok(Vec::from_iter(window.filter(|window| lengths.contains(window)).map(|window| {
            Note::warning(format!(
                "llama.cpp has no sliding_window for this family, so it computes the same only for the first {window} tokens"
            ))
        })))
    }
}

fn tensors(
    slots: &[Slot],
    saved: &[Entry],
    changes: &[Change],
    heads: Heads,
) -> Result<Vec<Entry>> {
    let by_name: HashMap<&str, &Tensor> =
        saved.iter().map(|entry| (&*entry.name, &entry.tensor)).collect();
    let mut by_gguf_name = IndexMap::<String, (&str, Vec<&Tensor>)>::new();
    for slot in slots {
        // Only a tied head is absent, and llama.cpp then takes the embedding.
        let Some(tensor) = by_name.get(&*slot.name) else { continue };
        let (_, module) = MODULES
            .iter()
            .find(|(role, _)| *role == slot.role)
            .expect("a convertible family's role");
        let layer = slot.layer.map(|layer| format!("{LAYERS}.{layer}")).unwrap_or_default();
        let leaf = slot.name.rsplit('.').next().unwrap_or_default();
        let name = key::join(&layer, &key::join(module, leaf));
        by_gguf_name.entry(name).or_insert((slot.role, Vec::new())).1.push(tensor);
    }
    let mut entries = Vec::new();
    for (name, (role, tensors)) in by_gguf_name {
        let first = tensors[0];
        let tensor = if role.starts_with("expert_") {
            let alike = tensors.iter().map(|expert| cast(expert, first.dtype()));
            stack(&alike.collect::<Result<Vec<_>>>()?)?
        } else {
            first.clone()
        };
        let make = |tensor, change: &Change| change.make(tensor, role, heads, Direction::ToGguf);
        let tensor = changes.iter().try_fold(tensor, make).map_err(|error| error.at_key(&name))?;
        entries.push(Entry::new(name, tensor));
    }
    Ok(entries)
}
