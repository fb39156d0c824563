//! A Hugging Face model as llama.cpp's converter writes it: its settings and its tensors.

use ckpt_numeric::{Class, DType};
use foldhash::{HashMap, HashSet};
use minijinja::value::ValueKind;

use super::changes::Direction;
use super::rotary::Rotary;
use super::tensors::{Link, Links};
use super::{ARCHITECTURE, Counterpart, Keys};
use crate::arch::draft::Drafts;
use crate::arch::slots::{Settings, Slot};
use crate::arch::{Anatomy, Config, Family, Fit};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Tensor, Value, key};
use crate::text::some_of;
use crate::transform::mxfp4;

/// The end of the name of a class that has no head.
pub(super) const BARE: &str = "Model";

pub struct Converted {
    pub keys: Keys,
    pub entries: Vec<Entry>,
    pub vocabulary: u64,
    pub notes: Vec<Note>,
}

/// What a config alone gives a GGUF.
pub(super) struct Described {
    pub keys: Keys,
    /// The rotary factors.
    pub entries: Vec<Entry>,
    pub note: Option<Note>,
}

/// A model of a family and a class that can be written.
pub(super) struct Subject {
    pub counterpart: &'static Counterpart,
    pub settings: Settings,
    /// The end of the class's name.
    pub class: &'static str,
}

impl Subject {
    pub fn of(anatomy: &Anatomy) -> Result<Self> {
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
        let classes = match &counterpart.classes {
            Some(listed) => Vec::from_iter(listed.iter().map(String::as_str)),
            None => vec![causal_class(family), BARE],
        };
        let name = anatomy.class_name().unwrap_or("model");
        let is_it = |end: &&str| name.strip_prefix(&family.class_prefix) == Some(*end);
        let class = classes.into_iter().find(is_it).ok_or_else(|| {
            Error::unsupported(format!("it is a {name}, whose head llama.cpp does not have"))
        })?;
        Ok(Self { counterpart, settings: family.settings(anatomy.config.root(), class)?, class })
    }
}

/// The end of the name of the family's causal language model, which is the first class with a head.
pub(super) fn causal_class(family: &Family) -> &str {
    let classes = family.heads.get("head").and_then(|head| head.classes.as_ref()?.first());
    classes.map_or("", String::as_str)
}

/// `saved` are the model's tensors as `save_pretrained` writes them. What they lack is passed over,
/// so ask [`misfit`] first.
pub fn from_hugging_face(config: &Config, saved: &[Entry]) -> Result<Converted> {
    let anatomy = Anatomy::of(config);
    let Subject { counterpart, mut settings, .. } = Subject::of(&anatomy)?;
    counterpart.require_the_same_computation(config, &mut settings)?;
    let mut notes = counterpart.compare_windows(config, &settings)?;

    let Described { mut keys, mut entries, note } = counterpart.describe(config, &mut settings)?;
    // The architecture is another family's. llama.cpp does not read this key, as it does the name.
    if let Some(family) = anatomy.family().filter(|_| !counterpart.is_namesake) {
        keys.text("general.basename", &family.class_prefix);
    }
    notes.extend(note);
    let links = Links::of(&anatomy)?;
    entries.extend(tensors(&links, saved, counterpart.needs_head)?);
    notes.extend(note_of_what_is_left_out(&links, saved));
    Ok(Converted { keys, entries, vocabulary: settings.size("vocabulary")?, notes })
}

/// Why `saved` are not the tensors that llama.cpp needs for the config, unless they are.
pub fn misfit(config: &Config, saved: &[Entry]) -> Result<Option<Error>> {
    let anatomy = Anatomy::of(config);
    let links = Links::of(&anatomy)?;
    let fit = Fit::of(&anatomy, saved)?;
    let is_needed = |name: &&String| links.left_out.iter().all(|slot| slot.name != **name);
    let missing = fit.missing.iter().find(is_needed).map(|name| (name, "it is missing"));
    let extra = fit.extra.first().map(|&at| (&saved[at].name, "llama.cpp has no place for it"));
    let misshapen = fit.misshapen.first().map(|misfit| (&saved[misfit.at].name, &*misfit.reason));
    // The shapes of integers are not held against the config, since they may be packed.
    let is_packed = |entry: &Entry| mxfp4::ENDS.iter().any(|end| entry.name.ends_with(end));
    let integers = saved.iter().find(|it| {
        matches!(it.tensor.dtype().class(), Class::Signed | Class::Unsigned) && !is_packed(it)
    });
    let integers =
        integers.map(|entry| (&entry.name, "it has integers, and no scheme that decodes them"));
    Ok(missing
        .or(extra)
        .or(misshapen)
        .or(integers)
        .map(|(name, reason)| Error::invalid(reason).at_key(name)))
}

pub(super) fn cannot_carry(setting: &str) -> Error {
    Error::unsupported(format!("llama.cpp would compute this model without the config's {setting}"))
}

impl Counterpart {
    pub(super) fn require_the_same_computation(
        &self,
        config: &Config,
        settings: &mut Settings,
    ) -> Result<()> {
        if let Some(name) = self.unmet_requirement(settings)? {
            let stated = config.get(name).map(|value| format!(" of {value}"));
            return Err(cannot_carry(&format!("{name}{}", stated.unwrap_or_default())));
        }
        // transformers reads these two in any family.
        if config.flag("is_causal") == Some(false) && self.is_causal() {
            return Err(cannot_carry("is_causal of false"));
        }
        let layers = config.get("per_layer_config").map(Value::entries).unwrap_or_default();
        let mut own =
            layers.iter().flat_map(|(_, own)| own.entries()).map(|(name, _)| name.as_key());
        if let Some(name) = own.find(|name| !self.per_layer_settings.iter().any(|it| it == name)) {
            return Err(cannot_carry(&format!("{name} in per_layer_config")));
        }
        Ok(())
    }

    /// The first setting that llama.cpp would not compute as it is.
    pub(super) fn unmet_requirement(&self, settings: &mut Settings) -> Result<Option<&str>> {
        for (name, formula) in &self.requires {
            if !settings.work_out(formula)?.is_true() {
                return Ok(Some(name));
            }
        }
        for (name, formula) in &self.each_layer_requires {
            if settings.holds_in_each_layer(formula)?.contains(&false) {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    pub(super) fn describe(&self, config: &Config, settings: &mut Settings) -> Result<Described> {
        let mut keys = self.work_out_keys(settings)?;
        let Some(abilities) = &self.rotary else {
            return Ok(Described { keys, entries: Vec::new(), note: None });
        };
        let config = &self.with_usual_rotary(config);
        let rotary = Rotary { config, settings, architecture: &self.architecture, abilities };
        let entries = rotary.add_to(&mut keys)?;
        Ok(Described { keys, entries, note: rotary.note() })
    }

    pub(super) fn is_causal(&self) -> bool {
        self.keys.as_ref().is_none_or(|keys| !keys.contains_key("attention.causal"))
    }

    /// The whole key, of which a family's file leaves out the architecture.
    pub(super) fn key(&self, name: &str) -> String {
        match key::under(name, "tokenizer") {
            Some(_) => name.to_owned(),
            None => key::join(&self.architecture, name),
        }
    }

    fn work_out_keys(&self, settings: &mut Settings) -> Result<Keys> {
        let mut keys = Keys::default();
        keys.text(ARCHITECTURE, &self.architecture);
        keys.text("general.type", "model");
        for (name, formula) in self.keys.iter().flatten() {
            let term = settings.work_out(formula)?;
            match term.kind() {
                ValueKind::Undefined | ValueKind::None => {}
                ValueKind::Bool => keys.flag(self.key(name), term.is_true()),
                ValueKind::String => keys.text(self.key(name), term.as_str().unwrap_or_default()),
                _ => keys.count(self.key(name), settings.size(formula)?),
            }
        }
        for (name, formula) in &self.float_keys {
            if !settings.work_out(formula)?.is_undefined() {
                keys.float(self.key(name), settings.float(formula)?);
            }
        }
        for (name, formula) in &self.layer_keys {
            let terms = settings.work_out_for_each_layer(formula)?;
            if terms.iter().all(|term| term.kind() == ValueKind::Bool) {
                keys.flags(self.key(name), terms.iter().map(|term| term.is_true()).collect());
            } else if terms.iter().any(|term| *term != terms[0]) {
                let counts = terms.iter().map(|term| Value::Int(term.as_i64().unwrap_or(0)));
                keys.set(self.key(name), Value::List(counts.collect()), Some(DType::I32));
            }
        }
        Ok(keys)
    }

    /// The config, with the family's own rotary scaling if it states none.
    fn with_usual_rotary(&self, config: &Config) -> Config {
        let mut config = config.clone();
        let is_stated =
            ["rope_parameters", "rope_scaling"].iter().any(|it| config.get(it).is_some());
        if !is_stated && !self.usual_rotary.is_empty() {
            let setting = |(name, value): (&String, &serde_json::Value)| {
                let plain = value.as_bool().map(Value::Bool).or(value.as_f64().map(Value::Float));
                (
                    Value::text(name),
                    plain.unwrap_or(Value::text(value.as_str().unwrap_or_default())),
                )
            };
            config.set("rope_parameters", Value::map(self.usual_rotary.iter().map(setting)));
        }
        config
    }

    /// Refuses other layers with a sliding window than llama.cpp's, and warns if it has none.
    pub(super) fn compare_windows(
        &self,
        config: &Config,
        settings: &Settings,
    ) -> Result<Vec<Note>> {
        if let Some(period) = self.window_period {
            let kinds = config.get("layer_types").and_then(Value::as_list).unwrap_or_default();
            let agrees = |(layer, kind): (usize, &Value)| {
                (kind.as_str() == Some("full_attention")) == (layer + 1).is_multiple_of(period)
            };
            if !kinds.iter().enumerate().all(agrees) {
                return Err(cannot_carry("layer_types").with_help(format!(
                    "it gives the last of every {period} layers full attention, so drop or repeat whole groups of {period} layers"
                )));
            }
            let has_no_full_layer = settings.size("layers")? < period as u64;
            return Ok(Vec::from_iter(has_no_full_layer.then(|| {
                Note::warning(format!(
                    "no layer has full attention, and builds of llama.cpp such as b9222 abort on that; it takes at least {period} layers"
                ))
            })));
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

fn tensors(links: &Links, saved: &[Entry], needs_head: bool) -> Result<Vec<Entry>> {
    let by_name: HashMap<&str, &Tensor> =
        saved.iter().map(|entry| (&*entry.name, &entry.tensor)).collect();
    let get = |name: &str| by_name.get(name).map(|tensor| (*tensor).clone());
    let stored_or_packed = |Slot { name, shape, .. }: &Slot| {
        let packed = || {
            let [codes, scales] = mxfp4::ENDS.map(|end| get(&format!("{name}{end}")));
            let blocks = mxfp4::as_ggml_blocks(&codes?, &scales?, shape);
            Some(blocks.map_err(|error| error.at_key(name)))
        };
        get(name).map(Ok).or_else(packed)
    };
    let mut entries = Vec::new();
    for link @ Link { slots, names, .. } in &links.all {
        let given = slots.iter().map(stored_or_packed);
        let Some(given) = given.collect::<Option<Result<Vec<_>>>>() else { continue };
        let made = links.make(link, &given?, Direction::ToGguf)?;
        entries.extend(names.iter().zip(made).map(|(name, tensor)| Entry::new(name, tensor)));
    }
    // A tied head is absent. In most families, llama.cpp then takes the embedding.
    let named = |name: &str| entries.iter().find(|entry| entry.name == name);
    if needs_head && named("output.weight").is_none() {
        let head = named("token_embd.weight").map(|embedding| embedding.renamed("output.weight"));
        entries.extend(head);
    }
    Ok(entries)
}

fn note_of_what_is_left_out(links: &Links, saved: &[Entry]) -> Option<Note> {
    let unused: HashSet<&str> = links.left_out.iter().map(|slot| &*slot.name).collect();
    let drafts = Drafts::among(saved);
    let names = saved.iter().map(|entry| &*entry.name);
    let names = Vec::from_iter(names.filter(|name| unused.contains(name) || drafts.have(name)));
    (!names.is_empty())
        .then(|| Note::new(format!("left out what llama.cpp does not need: {}", some_of(names, 3))))
}
