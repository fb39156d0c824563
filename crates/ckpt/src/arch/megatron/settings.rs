//! A save's settings, under whichever name its writer had for each.

use crate::error::{Error, Result};
use crate::model::Value;
use crate::wording::{Setting, text};

/// Each setting that has several names. The first is the one to ask for.
const SYNONYMS: &[&[&str]] = &[
    &["layernorm_epsilon", "norm_epsilon"],
    &["layernorm_zero_centered_gamma", "apply_layernorm_1p"],
    &["num_experts", "num_moe_experts"],
    &["add_bias_linear", "bias"],
    &["add_qkv_bias", "qkv_bias"],
    &["rotary_percent", "rotary_percentage"],
    &["use_rope_scaling", "rope_scaling", "scale_positional_embedding"],
    &["seq_len_interpolation_factor", "rotary_seq_len_interpolation_factor"],
    &["max_position_embeddings", "seq_length", "encoder_seq_length"],
    &["vocab_size", "override_vocab_size"],
];

#[derive(Clone, Copy, PartialEq)]
pub enum SettingsSource {
    /// Megatron-LM's `args`.
    Arguments,
    /// `run_config.yaml`, from Megatron-Bridge or from Megatron-LM 0.21.
    RunConfig,
    /// NeMo's `model_config.yaml`.
    Nemo,
}

pub struct MegatronSettings<'a> {
    pub dialect: SettingsSource,
    /// Where to look, in order, each with its key in the checkpoint.
    sections: Vec<(&'static str, &'a Value)>,
}

/// A setting that is stated, and is not null.
pub struct StatedValue<'a> {
    section: &'static str,
    name: &'a str,
    pub value: &'a Value,
}

impl StatedValue<'_> {
    /// What `get` and `set` know it as.
    pub fn key(&self) -> String {
        format!("{}.{}", self.section, self.name)
    }

    /// Whether it is anything but false, zero or empty.
    pub fn is_on(&self) -> bool {
        is_on(self.value)
    }

    fn is_not(&self, what: &str) -> Error {
        Error::invalid(format!("it is {}, and should be {what}", self.value)).at_key(&self.key())
    }
}

pub fn is_on(value: &Value) -> bool {
    match value {
        Value::None | Value::Bool(false) => false,
        Value::Str(text) => !text.is_empty(),
        Value::List(items) => items.iter().any(is_on),
        Value::Map(map) => map.class().is_some() || !map.entries().is_empty(),
        _ => value.number() != Some(0.0),
    }
}

impl<'a> MegatronSettings<'a> {
    /// `root` is the `args`, or all of the YAML file.
    pub fn new(dialect: SettingsSource, root: &'a Value) -> Self {
        let sections: &[(&str, Option<&Value>)] = match dialect {
            SettingsSource::Arguments => &[("args", Some(root))],
            SettingsSource::Nemo => &[("model_config", Some(root))],
            SettingsSource::RunConfig => &[
                ("run_config.model", root.child("model")),
                ("run_config.model.transformer", root.at("model.transformer")),
                ("run_config.optimizer", root.child("optimizer")),
            ],
        };
        let sections = sections.iter().filter_map(|&(key, section)| Some((key, section?)));
        Self { dialect, sections: sections.collect() }
    }

    pub(super) fn get(&self, name: &'static str) -> Option<StatedValue<'a>> {
        let own = [name];
        let names = SYNONYMS.iter().copied().find(|names| names[0] == name).unwrap_or(&own);
        names.iter().find_map(|&name| {
            self.sections.iter().find_map(|&(section, root)| {
                let value = root.at(name).filter(|value| !matches!(value, Value::None))?;
                Some(StatedValue { section, name, value })
            })
        })
    }

    pub(super) fn require(&self, name: &'static str) -> Result<StatedValue<'a>> {
        self.get(name).ok_or_else(|| {
            Error::invalid(format!("the save's settings do not state {name}"))
                .with_help(text!("give the model's config with {}", Setting::Config))
        })
    }

    /// Whether its writer knew of the setting, even if it is null.
    pub(super) fn has(&self, name: &str) -> bool {
        self.sections.iter().any(|(_, root)| root.at(name).is_some())
    }

    pub fn is_on(&self, name: &'static str) -> bool {
        self.get(name).is_some_and(|stated| stated.is_on())
    }

    pub fn text(&self, name: &'static str) -> Option<&'a str> {
        self.get(name)?.value.as_str()
    }

    /// A count that is above zero, if one is stated.
    pub fn size(&self, name: &'static str) -> Option<u64> {
        self.get(name)?.value.counter().filter(|&size| size > 0)
    }

    pub(super) fn required_size(&self, name: &'static str) -> Result<u64> {
        let stated = self.require(name)?;
        self.size(name).ok_or_else(|| stated.is_not("a count"))
    }

    /// `usual` is Megatron's default.
    pub(super) fn number(&self, name: &'static str, usual: f64) -> Result<f64> {
        let Some(stated) = self.get(name) else { return Ok(usual) };
        let number = stated.value.number().filter(|number| number.is_finite() && *number > 0.0);
        number.ok_or_else(|| stated.is_not("a number above zero"))
    }

    pub fn is_tied(&self) -> bool {
        match self.dialect {
            SettingsSource::Arguments => !self.is_on("untie_embeddings_and_output_weights"),
            _ => self.get("share_embeddings_and_output_weights").is_none_or(|it| it.is_on()),
        }
    }

    /// Whether `linear_fc1` is a gate and an up projection.
    pub fn is_gated(&self) -> bool {
        ["swiglu", "quick_geglu", "gated_linear_unit"].into_iter().any(|name| self.is_on(name))
            || self.text("activation").is_some_and(|name| name.ends_with("glu"))
    }
}
