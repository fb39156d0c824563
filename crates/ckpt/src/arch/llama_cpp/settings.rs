//! A config as a GGUF's keys, and the settings that llama.cpp would not follow.

use ckpt_numeric::DType;
use minijinja::value::ValueKind;

use super::keys::KIND;
use super::rotary::Rotary;
use super::{ARCHITECTURE, Counterpart, Keys};
use crate::arch::Config;
use crate::arch::slots::Variables;
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Value, key};

/// What a config alone gives a GGUF.
pub(super) struct Described {
    pub keys: Keys,
    /// The rotary factors.
    pub entries: Vec<Entry>,
    pub note: Option<Note>,
}

pub(super) fn cannot_carry(setting: &str) -> Error {
    Error::unsupported(format!("llama.cpp would compute this model without the config's {setting}"))
}

impl Counterpart {
    pub(super) fn require_the_same_computation(
        &self,
        config: &Config,
        settings: &mut Variables,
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
    pub(super) fn unmet_requirement(&self, settings: &mut Variables) -> Result<Option<&str>> {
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

    pub(super) fn describe(&self, config: &Config, settings: &mut Variables) -> Result<Described> {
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

    fn work_out_keys(&self, settings: &mut Variables) -> Result<Keys> {
        let mut keys = Keys::default();
        keys.text(ARCHITECTURE, &self.architecture);
        keys.text(KIND, "model");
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
        settings: &Variables,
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
            return Ok(Vec::new());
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
