//! A config's rotary embedding, as a GGUF's keys and factors.

use std::f32::consts::TAU;

use ckpt_numeric::DType;
use serde::Deserialize;

use super::Keys;
use super::settings::cannot_carry;
use crate::arch::Config;
use crate::arch::slots::Variables;
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Tensor, Value, key};

/// Where a config may have a rotary setting. The first counts.
const SECTIONS: [&str; 4] =
    ["rope_scaling", "rope_parameters.full_attention", "rope_parameters", ""];
/// The section for the layers with a sliding window, where they have their own.
const IN_A_WINDOW: &str = "rope_parameters.sliding_attention";

/// The key, after the architecture's, that shares out a head's frequencies among time, height and width.
pub(super) const SECTIONS_KEY: &str = "rope.dimension_sections";
/// The converter's divisor for a frequency that is to be 0.
pub(super) const STOPPING: f64 = 1e30;
/// Real heads have a few hundred values.
pub(super) const MAX_HEAD_SIZE: u64 = 1 << 16;
/// transformers' default for the sections in Qwen 3.5.
const USUAL_SECTIONS: [u64; 3] = [11, 11, 10];

/// What llama.cpp can do for a family, beyond rotating whole heads from one base.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(super) enum Ability {
    Linear,
    Yarn,
    Llama3,
    Longrope,
    /// To rotate only the start of each head.
    Partial,
    /// To take another base in the layers with a sliding window.
    LocalBase,
    /// To leave out the scaling in the layers with a sliding window, whose base is that of the others.
    UnscaledWindow,
    /// To have YaRN scale the scores of attention, as DeepSeek does, and not the rotations.
    ScaledScores,
    /// To have queries grow with their position, as Ministral 3 does.
    Temperature,
    /// To come near YaRN whose ramp does not end on whole frequencies, which gpt-oss was trained with.
    Untruncated,
    /// To rotate by a position in time, height and width.
    Sections,
    /// To stop the slower frequencies of a head that has no window, as Gemma 4 does.
    Proportional,
}

pub(super) struct Rotary<'a> {
    pub config: &'a Config,
    pub settings: &'a Variables,
    pub architecture: &'a str,
    pub abilities: &'a [Ability],
}

impl Rotary<'_> {
    /// Adds the keys, and returns the tensors of factors that go with them.
    pub fn add_to(&self, keys: &mut Keys) -> Result<Vec<Entry>> {
        self.require_one_base()?;
        let base = self.or_default("rope_theta")?;
        keys.float(self.key("freq_base"), base);
        if self.can(Ability::UnscaledWindow) && self.local_base()? != base {
            return Err(cannot_carry("other rope_theta within a sliding window"));
        } else if self.can(Ability::LocalBase) || self.can(Ability::UnscaledWindow) {
            keys.float(self.key("freq_base_swa"), self.local_base()?);
        }
        let kind = self.get("rope_type").or_else(|| self.get("type")).and_then(Value::as_str);
        if self.can(Ability::Proportional) {
            return Ok(vec![self.proportional(kind)?]);
        }
        let mut rotated = self.head_size("head_dim")?;
        if self.can(Ability::Partial) {
            rotated = (rotated as f64 * self.or_default("partial_rotary_factor")?.min(1.0)) as u64;
            keys.count(self.key("dimension_count"), rotated);
        } else {
            self.require_absent_or("partial_rotary_factor", 1.0)?;
        }
        if self.can(Ability::Sections) {
            let stated = self.get("mrope_section").and_then(Value::as_sizes);
            let sections = four_sections(stated.as_deref().unwrap_or(&USUAL_SECTIONS));
            keys.set(key::join(self.architecture, SECTIONS_KEY), sections, Some(DType::I32));
        } else if self.get("mrope_section").is_some() {
            return Err(cannot_carry("mrope_section"));
        }
        if self.can(Ability::Temperature) {
            let growth = self.number("llama_4_scaling_beta").unwrap_or(0.0);
            keys.float(key::join(self.architecture, "attention.temperature_scale"), growth);
            keys.count(
                self.key("scaling.original_context_length"),
                self.original_context()? as u64,
            );
        }

        match (kind.unwrap_or("default"), self.number("factor")) {
            ("default", _) => Ok(Vec::new()),
            // Early Phi-3 configs have the other two names for it.
            ("longrope" | "su" | "yarn", _) if self.can(Ability::Longrope) => {
                self.long_rope(keys, rotated)
            }
            ("linear", Some(factor)) if self.can(Ability::Linear) => {
                keys.text(self.key("scaling.type"), "linear");
                keys.float(self.key("scaling.factor"), factor);
                Ok(Vec::new())
            }
            ("yarn", Some(factor)) if self.can(Ability::Yarn) => {
                self.add_yarn(keys, factor).map(|()| Vec::new())
            }
            ("llama3", Some(factor)) if self.can(Ability::Llama3) => {
                Ok(vec![self.llama_3(base, factor, rotated)?])
            }
            (kind, _) => Err(cannot_carry(&format!("rotary scaling of the type {kind}"))),
        }
    }

    pub fn note(&self) -> Option<Note> {
        (self.flag("truncate") == Some(false)).then(|| {
            Note::new(
                "llama.cpp ends YaRN's ramp on whole frequencies, so its results differ a little",
            )
        })
    }

    fn add_yarn(&self, keys: &mut Keys, factor: f64) -> Result<()> {
        let gain = self.add_yarn_gain(keys, factor)?;
        // llama.cpp has its own values for these, though its converter writes them.
        let fixed = [
            ("attention_factor", "attn_factor", gain),
            ("beta_fast", "beta_fast", 32.0),
            ("beta_slow", "beta_slow", 1.0),
        ];
        for (setting, name, value) in fixed {
            self.require_absent_or(setting, value)?;
            if let Some(stated) = self.number(setting) {
                keys.float(self.key(&format!("scaling.yarn_{name}")), stated);
            }
        }
        match self.flag("truncate") {
            Some(false) if !self.can(Ability::Untruncated) => {
                return Err(cannot_carry("truncate of false"));
            }
            Some(truncates) => keys.flag(self.key("scaling.yarn_truncate"), truncates),
            None => {}
        }
        keys.text(self.key("scaling.type"), "yarn");
        keys.float(self.key("scaling.factor"), factor);
        keys.count(self.key("scaling.original_context_length"), self.original_context()? as u64);
        Ok(())
    }

    /// Returns what llama.cpp then multiplies the rotations by.
    fn add_yarn_gain(&self, keys: &mut Keys, factor: f64) -> Result<f64> {
        let gain = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
        let of_all = self.number("mscale_all_dim").unwrap_or(0.0);
        // llama.cpp has no key for the mscale, and assumes one by the family.
        let (assumed, stored) = match of_all != 0.0 {
            true if self.can(Ability::ScaledScores) => (of_all, 0.1 * of_all),
            true if self.can(Ability::Temperature) => (1.0, of_all),
            true => return Err(cannot_carry("mscale_all_dim")),
            false if self.can(Ability::ScaledScores) => {
                return Err(cannot_carry("YaRN that has no mscale_all_dim"));
            }
            false => return Ok(gain(1.0)),
        };
        if self.number("mscale") != Some(assumed) {
            return Err(cannot_carry(&format!("mscale, which is not {assumed}")));
        }
        keys.float(self.key("scaling.yarn_log_multiplier"), stored);
        Ok(gain(assumed) / gain(of_all))
    }

    /// Each frequency is divided by 1, by `factor`, or by something between, by its wavelength.
    fn llama_3(&self, base: f64, factor: f64, rotated: u64) -> Result<Entry> {
        let low = self.number("low_freq_factor").unwrap_or(1.0) as f32;
        let high = self.number("high_freq_factor").unwrap_or(4.0) as f32;
        let original = self.original_context()? as f32;
        // The steps are the converter's, in F32, so that they round as its do.
        let divisor = |pair: u64| {
            let exponent = (2 * pair) as f32 / rotated as f32;
            let frequency = (base.powf(exponent.into()) as f32).recip();
            let wavelength = frequency.recip() * TAU;
            match (wavelength.recip() * original - low) / (high - low) {
                ..=0.0 => factor,
                kept @ ..1.0 => ((1.0 - kept) / factor as f32 + kept).recip().into(),
                _ => 1.0,
            }
        };
        factors("rope_freqs", (0..rotated / 2).map(divisor))
    }

    fn proportional(&self, kind: Option<&str>) -> Result<Entry> {
        if kind != Some("proportional") {
            return Err(cannot_carry(&format!("rope_type of {}", kind.unwrap_or("default"))));
        }
        let size = self.head_size("global_head_dim")?;
        let turning =
            (self.number("partial_rotary_factor").unwrap_or(1.0) * size as f64 / 2.0) as u64;
        let factor = self.number("factor").unwrap_or(1.0);
        factors(
            "rope_freqs",
            (0..size / 2).map(|pair| if pair < turning { factor } else { STOPPING }),
        )
    }

    /// Two lists of divisors: one within the original context, and one beyond it.
    fn long_rope(&self, keys: &mut Keys, rotated: u64) -> Result<Vec<Entry>> {
        let original = self.original_context()?;
        let growth = self.number("factor").unwrap_or(self.settings.float("context")? / original);
        let usual = long_rope_gain(growth, original);
        keys.count(self.key("scaling.original_context_length"), original as u64);
        keys.float(
            self.key("scaling.attn_factor"),
            self.number("attention_factor").unwrap_or(usual),
        );
        let of_length = |length: &str| {
            let setting = format!("{length}_factor");
            let listed = self.get(&setting).and_then(Value::as_list).unwrap_or_default();
            let divisors = Vec::from_iter(listed.iter().filter_map(Value::number));
            if divisors.len() as u64 != rotated / 2 {
                return Err(cannot_carry(&format!(
                    "{setting}, which is not {} numbers",
                    rotated / 2
                )));
            }
            factors(&format!("rope_factors_{length}"), divisors)
        };
        ["long", "short"].into_iter().map(of_length).collect()
    }

    /// A factor is made for each pair of a head's values, and a config can state any number.
    fn head_size(&self, name: &str) -> Result<u64> {
        let size = Some(self.settings.size(name)?).filter(|size| *size <= MAX_HEAD_SIZE);
        size.ok_or_else(|| Error::invalid(format!("a head has more than {MAX_HEAD_SIZE} values")))
    }

    fn local_base(&self) -> Result<f64> {
        let get = |name| self.config.get(&key::join(IN_A_WINDOW, name));
        if get("rope_type").and_then(Value::as_str).is_some_and(|kind| kind != "default") {
            return Err(cannot_carry("rotary scaling within a sliding window"));
        }
        let stated = get("rope_theta").and_then(Value::number);
        stated.map_or_else(|| self.settings.float("rope_local_base_freq"), Ok)
    }

    fn original_context(&self) -> Result<f64> {
        // Unlike the others, this one overrules the sections where it stands beside them, or has a default.
        let name = "original_max_position_embeddings";
        let stated = self.settings.float(name).ok().or_else(|| self.number(name));
        stated.map_or_else(|| self.settings.float("context"), Ok)
    }

    fn require_absent_or(&self, name: &str, usual: f64) -> Result<()> {
        let is_usual = |value: &Value| value.number().is_some_and(|it| (it - usual).abs() < 1e-6);
        if self.get(name).is_none_or(is_usual) { Ok(()) } else { Err(cannot_carry(name)) }
    }

    /// transformers forgets `rope_parameters` where there is a `rope_scaling`, which is seldom meant.
    fn require_one_base(&self) -> Result<()> {
        let at = |path| self.config.get(path).and_then(Value::number);
        let kept = at("rope_scaling.rope_theta").or(self.settings.float("rope_theta").ok());
        let is_lost = at("rope_parameters.rope_theta").is_some_and(|base| Some(base) != kept);
        if is_lost && self.config.get("rope_scaling").is_some() {
            let error = Error::invalid("the config has both rope_scaling and rope_parameters");
            return Err(error.with_help("move the scaling into rope_parameters"));
        }
        Ok(())
    }

    fn can(&self, ability: Ability) -> bool {
        self.abilities.contains(&ability)
    }

    fn key(&self, name: &str) -> String {
        format!("{}.rope.{name}", self.architecture)
    }

    fn get(&self, name: &str) -> Option<&Value> {
        SECTIONS.iter().find_map(|section| self.config.get(&key::join(section, name)))
    }

    fn number(&self, name: &str) -> Option<f64> {
        self.get(name).and_then(Value::number)
    }

    fn flag(&self, name: &str) -> Option<bool> {
        SECTIONS.iter().find_map(|section| self.config.flag(&key::join(section, name)))
    }

    fn or_default(&self, name: &str) -> Result<f64> {
        self.number(name).map_or_else(|| self.settings.float(name), Ok)
    }
}

/// What LongRoPE multiplies the rotations by, unless the config says.
pub(super) fn long_rope_gain(growth: f64, original_context: f64) -> f64 {
    (1.0 + growth.max(1.0).ln() / original_context.ln()).sqrt()
}

/// llama.cpp has a fourth, which no text model uses.
pub(super) fn four_sections(stated: &[u64]) -> Value {
    Value::sizes(&Vec::from_iter(stated.iter().copied().chain([0; 4]).take(4)))
}

fn factors(module: &str, numbers: impl IntoIterator<Item = f64>) -> Result<Entry> {
    let bytes = Vec::from_iter(numbers.into_iter().flat_map(|it| (it as f32).to_le_bytes()));
    let tensor = Tensor::from_bytes(DType::F32, &[bytes.len() as u64 / 4], bytes)?;
    Ok(Entry::new(key::join(module, "weight"), tensor))
}
