//! A Llama-like model's settings, in no ecosystem's spelling.

use std::fmt::Display;

use crate::arch::config::TIE_SETTING;
use crate::arch::json::object;
use crate::arch::slots::Variables;
use crate::arch::{Config, Family};
use crate::error::{Error, Result};
use crate::model::{Value, key};

/// The families that a [`Decoder`] can stand for.
pub(super) const MODEL_TYPES: [&str; 7] =
    ["llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"];
/// Where a config may have a rotary setting. The first counts.
const ROTARY_SECTIONS: [&str; 3] = ["rope_scaling", "rope_parameters", ""];
/// The part of Llama 3's rotary scaling that most frameworks have built in.
const LLAMA3_BAND: [(&str, Value); 3] = [
    ("low_freq_factor", Value::Float(1.0)),
    ("high_freq_factor", Value::Float(4.0)),
    ("original_max_position_embeddings", Value::Int(8192)),
];

#[derive(Clone, Debug, Default)]
pub struct Decoder {
    pub model_type: &'static str,
    pub layers: u64,
    pub width: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_dim: u64,
    pub feed_forward: u64,
    pub vocabulary: u64,
    pub context: Option<u64>,
    pub norm_eps: f64,
    pub rope_theta: f64,
    /// What Llama 3's scaling divides the low frequencies by.
    pub llama3_factor: Option<f64>,
    pub is_tied: bool,
    /// How far back every layer attends.
    pub window: Option<u64>,
    pub experts: Option<Experts>,
}

#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub count: u64,
    pub used: u64,
    pub feed_forward: u64,
    /// Whether the weights of the chosen experts are scaled to add up to 1.
    pub renormalizes: bool,
}

impl Decoder {
    /// In a spelling that every release of transformers reads.
    pub fn config(&self) -> Result<Config> {
        let family = family_of(self.model_type)?;
        let count = |number: u64| Value::integer(number.into());
        let mut config = Config::derived(None);
        config.set_class(&family.causal_class());
        config.set("model_type", Value::text(self.model_type));
        for (name, size) in [
            ("num_hidden_layers", self.layers),
            ("hidden_size", self.width),
            ("num_attention_heads", self.heads),
            ("num_key_value_heads", self.kv_heads),
            ("head_dim", self.head_dim),
            ("intermediate_size", self.feed_forward),
            ("vocab_size", self.vocabulary),
        ] {
            // A size of 0 would be taken for the family's default.
            if size == 0 {
                return Err(Error::invalid(format!("the model's settings give it a {name} of 0")));
            }
            config.set(name, count(size));
        }
        if let Some(context) = self.context {
            config.set("max_position_embeddings", count(context));
        }
        config.set("hidden_act", Value::text("silu"));
        config.set("rms_norm_eps", Value::Float(self.norm_eps));
        config.set("rope_theta", Value::Float(self.rope_theta));
        if let Some(factor) = self.llama3_factor {
            let own = [("rope_type", Value::text("llama3")), ("factor", Value::Float(factor))];
            config.set("rope_scaling", object(own.into_iter().chain(LLAMA3_BAND)));
        }
        config.set(TIE_SETTING, Value::Bool(self.is_tied));
        // Left out, each would be the family's default, and not nothing.
        config.set("bos_token_id", Value::None);
        config.set("eos_token_id", Value::None);
        match (self.model_type, self.window) {
            ("mistral" | "mixtral", _) => {
                config.set("sliding_window", self.window.map_or(Value::None, count));
            }
            (_, Some(_)) => return Err(no_counterpart("a sliding window", self.model_type)),
            (_, None) => {}
        }
        match (self.model_type, self.experts) {
            (_, None) => {}
            ("mixtral", Some(experts @ Experts { renormalizes: true, .. })) => {
                config.set("intermediate_size", count(experts.feed_forward));
                config.set("num_local_experts", count(experts.count));
                config.set("num_experts_per_tok", count(experts.used));
            }
            ("qwen2_moe" | "qwen3_moe", Some(experts)) => {
                config.set("moe_intermediate_size", count(experts.feed_forward));
                config.set("num_experts", count(experts.count));
                config.set("num_experts_per_tok", count(experts.used));
                config.set("norm_topk_prob", Value::Bool(experts.renormalizes));
            }
            (model_type, Some(_)) => {
                return Err(no_counterpart("a router that does not renormalize", model_type));
            }
        }
        Ok(config)
    }

    /// What `config` says, unless it has a setting that cannot be passed on to `framework`.
    pub fn of(config: &Config, framework: &str) -> Result<Self> {
        let model_type = config.model_type().unwrap_or_default();
        if !MODEL_TYPES.contains(&model_type) {
            return Err(no_counterpart(format!("the model_type {model_type}"), framework));
        }
        let family = family_of(model_type)?;
        let settings = family.settings(config.root(), "")?;
        let activation = activation(config);
        if activation != "silu" {
            return Err(no_counterpart(format!("hidden_act of {activation}"), framework));
        } else if config.is_on("use_sliding_window") {
            return Err(no_counterpart("use_sliding_window", framework));
        }
        Ok(Self {
            model_type: family.model_type,
            layers: settings.size("layers")?,
            width: settings.size("width")?,
            heads: settings.size("heads")?,
            kv_heads: settings.size("kv_heads")?,
            head_dim: settings.size("head_dim")?,
            feed_forward: settings.size("feed_forward")?,
            vocabulary: settings.size("vocabulary")?,
            context: Some(settings.size("context")?),
            norm_eps: settings.float("rms_norm_eps")?,
            rope_theta: rotary_number(config, "rope_theta")
                .map_or_else(|| settings.float("rope_theta"), Ok)?,
            llama3_factor: llama3_factor(config, framework)?,
            is_tied: config.is_on(TIE_SETTING),
            window: window(config),
            experts: Experts::of(config, &settings)?,
        })
    }
}

impl Experts {
    fn of(config: &Config, settings: &Variables) -> Result<Option<Self>> {
        let (feed_forward, renormalizes) = match config.model_type() {
            Some("mixtral") => ("feed_forward", true),
            Some("qwen2_moe" | "qwen3_moe") => {
                ("moe_intermediate_size", config.is_on("norm_topk_prob"))
            }
            _ => return Ok(None),
        };
        Ok(Some(Self {
            count: settings.size("experts")?,
            used: settings.size("experts_used")?,
            feed_forward: settings.size(feed_forward)?,
            renormalizes,
        }))
    }
}

pub(super) fn activation(config: &Config) -> &str {
    config.text("hidden_act").filter(|name| *name != "swish").unwrap_or("silu")
}

/// How far back the layers attend, if any of them have a limit.
pub(super) fn window(config: &Config) -> Option<u64> {
    let stated = config.root().child("sliding_window");
    match (config.model_type()?, stated) {
        ("mistral", None) => Some(4096),
        ("mistral" | "mixtral", _) => stated?.counter(),
        _ if config.is_on("use_sliding_window") => stated?.counter(),
        _ => None,
    }
}

fn family_of(model_type: &str) -> Result<&'static Family> {
    Family::named(model_type)
        .ok_or_else(|| Error::unsupported(format!("{model_type} is not known")))
}

fn rotary<'a>(config: &'a Config, name: &str) -> Option<&'a Value> {
    ROTARY_SECTIONS.iter().find_map(|section| config.get(&key::join(section, name)))
}

pub(super) fn rotary_number(config: &Config, name: &str) -> Option<f64> {
    rotary(config, name)?.number()
}

pub(super) fn rotary_type(config: &Config) -> &str {
    let stated = rotary(config, "rope_type").or_else(|| rotary(config, "type"));
    stated.and_then(Value::as_str).unwrap_or("default")
}

/// Takes out of `config` where Llama 3's scaling starts and ends, for a framework that can be told.
pub fn take_llama3_band(config: &mut Config) -> Vec<(&'static str, f64)> {
    if rotary_type(config) != "llama3" {
        return Vec::new();
    }
    let take = |(name, _): (&'static str, Value)| {
        let stated = rotary_number(config, name)?;
        ROTARY_SECTIONS.iter().for_each(|section| config.remove(&key::join(section, name)));
        Some((name, stated))
    };
    LLAMA3_BAND.into_iter().filter_map(take).collect()
}

/// Takes linear scaling out of `config`, for a framework that has it, and gives its factor.
pub fn take_linear_factor(config: &mut Config) -> Option<f64> {
    if rotary_type(config) != "linear" {
        return None;
    }
    let factor = rotary_number(config, "factor")?;
    for (section, name) in ROTARY_SECTIONS.iter().flat_map(|it| [(it, "rope_type"), (it, "type")]) {
        config.remove(&key::join(section, name));
    }
    Some(factor)
}

fn llama3_factor(config: &Config, framework: &str) -> Result<Option<f64>> {
    let require = |name: &str, usual: Option<f64>| match rotary_number(config, name) {
        Some(stated) if Some(stated) != usual => {
            Err(no_counterpart(format!("{name} of {stated}"), framework))
        }
        _ => Ok(()),
    };
    require("partial_rotary_factor", Some(1.0))?;
    match rotary_type(config) {
        "default" => Ok(None),
        "llama3" => {
            LLAMA3_BAND.iter().try_for_each(|(name, usual)| require(name, usual.number()))?;
            let factor = rotary_number(config, "factor");
            factor
                .map(Some)
                .ok_or_else(|| Error::invalid("the config's rotary scaling has no factor"))
        }
        other => Err(no_counterpart(format!("rotary scaling of the type {other}"), framework)),
    }
}

/// The refusal of a `setting` that changes the computation, and that `other` cannot express.
pub fn no_counterpart(setting: impl Display, other: &str) -> Error {
    Error::unsupported(format!(
        "{setting} changes what the model computes, and has no counterpart in {other}"
    ))
}
