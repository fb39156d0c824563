//! A config's rotary settings, from a GGUF's keys and factors.

use super::Stored;
use super::bands::Band;
use super::stated::{
    ORIGINAL_CONTEXT, SCALING_FACTOR, SCALING_TYPE, Stated, as_in_a_config, as_written,
};
use crate::arch::Config;
use crate::arch::json::object;
use crate::arch::llama_cpp::Counterpart;
use crate::arch::llama_cpp::rotary::{
    Ability, MAX_HEAD_SIZE, SECTIONS_KEY, STOPPING, long_rope_gain,
};
use crate::error::{Error, Result};
use crate::model::{Entry, Value, key};

pub const BANDED: &str = "rope_freqs.weight";
pub const LONG: &str = "rope_factors_long.weight";
pub const SHORT: &str = "rope_factors_short.weight";

/// The settings of YaRN that the converter writes and llama.cpp does not read, with their keys.
pub const ONLY_RECORDED: [(&str, &str); 4] = [
    ("attention_factor", "rope.scaling.yarn_attn_factor"),
    ("beta_fast", "rope.scaling.yarn_beta_fast"),
    ("beta_slow", "rope.scaling.yarn_beta_slow"),
    ("truncate", "rope.scaling.yarn_truncate"),
];

/// Only families that came after transformers 4 have these.
const NEWER: [Ability; 3] = [Ability::Proportional, Ability::Sections, Ability::Temperature];

pub struct StoredRotary<'a> {
    pub gguf: Stored<'a>,
    pub stated: &'a Stated<'a>,
    pub counterpart: &'a Counterpart,
}

impl StoredRotary<'_> {
    pub fn parameters(&self) -> Result<Value> {
        let mut section = Config::derived(None);
        section.set("rope_type", Value::text("default"));
        self.copy("rope.freq_base", "rope_theta", &mut section);
        if self.can(Ability::Partial) {
            section.set("partial_rotary_factor", Value::Float(self.rotated_share()));
        }
        if self.can(Ability::Sections)
            && let Some(sections) = self.stated.get(SECTIONS_KEY)
        {
            let three = sections.as_list().unwrap_or_default().iter().take(3).cloned();
            section.set("mrope_section", Value::List(three.collect()));
            section.set("mrope_interleaved", Value::Bool(true));
        }
        if self.can(Ability::Temperature) {
            let growth = self.stated.number("attention.temperature_scale").unwrap_or(0.0);
            section.set("llama_4_scaling_beta", Value::Float(growth));
            self.copy_original_context(&mut section);
        }
        self.add_scaling(&mut section)?;
        if !self.has_two_sections() {
            return Ok(section.root().clone());
        }
        let mut in_a_window = Config::derived(None);
        in_a_window.set("rope_type", Value::text("default"));
        self.copy("rope.freq_base_swa", "rope_theta", &mut in_a_window);
        let both = [("full_attention", section), ("sliding_attention", in_a_window)];
        Ok(object(both.map(|(name, section)| (name, section.root().clone()))))
    }

    /// These say what the model was trained with, so they come back though llama.cpp goes by its own.
    pub fn add_what_only_transformers_reads(&self, config: &mut Config) {
        let section = self.section();
        if config.text(&key::join(section, "rope_type")) != Some("yarn") {
            return;
        }
        if self.can(Ability::Untruncated) {
            config.set(&key::join(section, "truncate"), Value::Bool(false));
        }
        for (setting, name) in ONLY_RECORDED {
            self.copy(name, &key::join(section, setting), config);
        }
    }

    /// Moves `rope_parameters`, which transformers 4 would ignore, to where both it and 5 look.
    pub fn spell_as_published(&self, config: &mut Config) {
        if NEWER.into_iter().any(|ability| self.can(ability)) {
            return;
        }
        let parameters = config.get(self.section()).cloned().unwrap_or(Value::None);
        let mut scaling = Config::derived(Some(&parameters));
        for name in ["rope_theta", "partial_rotary_factor"] {
            if let Some(value) = parameters.child(name) {
                config.set(self.counterpart.back.spelled(name), value.clone());
                scaling.remove(name);
            }
        }
        if self.can(Ability::LocalBase) {
            self.copy("rope.freq_base_swa", "rope_local_base_freq", config);
        }
        let is_scaled = scaling.text("rope_type") != Some("default");
        config.set("rope_scaling", if is_scaled { scaling.root().clone() } else { Value::None });
        // Without them, transformers 5 gives OLMo 3's windows the usual base, and gpt-oss its YaRN.
        let takes_a_default = self.can(Ability::UnscaledWindow)
            || !is_scaled && !self.counterpart.usual_rotary.is_empty();
        if !takes_a_default {
            config.remove("rope_parameters");
        }
    }

    fn add_scaling(&self, section: &mut Config) -> Result<()> {
        let kind = self.stated.get(SCALING_TYPE).unwrap_or(Value::None);
        if self.can(Ability::Proportional) {
            add_proportion(section, &self.factors(BANDED)?.unwrap_or_default());
        } else if let (Some(long), Some(short)) = (self.factors(LONG)?, self.factors(SHORT)?) {
            self.add_long_rope(section, [long, short]);
        } else if let Some(divisors) =
            self.factors(BANDED)?.filter(|all| all.iter().any(|it| *it != 1.0))
        {
            self.add_band(section, &divisors)?;
        } else if kind.as_str() != Some("none") {
            section.set("rope_type", kind.clone());
            self.copy(SCALING_FACTOR, "factor", section);
            if kind.as_str() == Some("yarn") {
                self.add_yarn(section);
            }
        }
        Ok(())
    }

    fn add_band(&self, section: &mut Config, divisors: &[f64]) -> Result<()> {
        let base = self.stated.number("rope.freq_base").unwrap_or_default();
        let band = Band::that_gives(divisors, base).ok_or_else(|| {
            Error::unsupported("no rotary scaling of Llama 3's kind gives these factors")
                .at_key(BANDED)
        })?;
        section.set("rope_type", Value::text("llama3"));
        section.set("factor", Value::Float(band.factor));
        section.set("low_freq_factor", Value::Float(band.low));
        section.set("high_freq_factor", Value::Float(band.high));
        section.set("original_max_position_embeddings", Value::Int(band.original_context as i64));
        Ok(())
    }

    /// transformers 4 takes only a `type` and the two lists. The original context is beside them.
    fn add_long_rope(&self, section: &mut Config, [long, short]: [Vec<f64>; 2]) {
        section.remove("rope_type");
        section.set("type", Value::text("longrope"));
        let [context, original, gain] =
            ["context_length", ORIGINAL_CONTEXT, "rope.scaling.attn_factor"]
                .map(|it| self.stated.number(it).unwrap_or(1.0));
        let is_usual = (gain - long_rope_gain(context / original, original)).abs() < 5e-7;
        if !is_usual {
            section.set("attention_factor", Value::Float(gain));
        }
        for (name, divisors) in [("long_factor", long), ("short_factor", short)] {
            section.set(name, Value::List(divisors.into_iter().map(Value::Float).collect()));
        }
    }

    fn add_yarn(&self, section: &mut Config) {
        self.copy_original_context(section);
        let stored = self.stated.number("rope.scaling.yarn_log_multiplier");
        let Some(stored) = stored.filter(|stored| *stored != 0.0) else { return };
        let tenfold = as_written((10.0 * stored) as f32);
        let weights = if self.can(Ability::ScaledScores) { [tenfold; 2] } else { [1.0, stored] };
        section.set("mscale", Value::Float(weights[0]));
        section.set("mscale_all_dim", Value::Float(weights[1]));
    }

    /// transformers multiplies it by the size of a head, and rounds down.
    fn rotated_share(&self) -> f64 {
        let size = |name| self.stated.number(name).unwrap_or(1.0);
        let rotated = size("rope.dimension_count");
        let whole = size("attention.key_length").max(1.0);
        let share = rotated / whole;
        if share * whole < rotated { share.next_up() } else { share }
    }

    fn factors(&self, name: &str) -> Result<Option<Vec<f64>>> {
        factors_in(self.gguf.entries, name)
    }

    fn copy(&self, name: &str, setting: &str, config: &mut Config) {
        if let Some(value) = self.stated.get(name) {
            config.set(setting, as_in_a_config(value));
        }
    }

    fn copy_original_context(&self, section: &mut Config) {
        self.copy(ORIGINAL_CONTEXT, "original_max_position_embeddings", section);
    }

    /// That of the layers that have no window.
    fn section(&self) -> &'static str {
        if self.has_two_sections() { "rope_parameters.full_attention" } else { "rope_parameters" }
    }

    fn has_two_sections(&self) -> bool {
        self.can(Ability::LocalBase) || self.can(Ability::UnscaledWindow)
    }

    fn can(&self, ability: Ability) -> bool {
        self.counterpart.rotary.iter().flatten().any(|own| *own == ability)
    }
}

/// The values of the tensor `name`, if it is among `entries`.
pub fn factors_in(entries: &[Entry], name: &str) -> Result<Option<Vec<f64>>> {
    let Some(entry) = entries.iter().find(|entry| entry.name == name) else { return Ok(None) };
    let count = entry.tensor.element_count();
    if count > MAX_HEAD_SIZE {
        return Err(
            Error::invalid(format!("{count} factors are more than any head has")).at_key(name)
        );
    }
    let numbers = entry.values(0..count)?.into_iter().filter_map(|it| Value::from(it).number());
    Ok(Some(numbers.map(|number| as_written(number as f32)).collect()))
}

/// The frequencies that turn come first, and share one divisor.
fn add_proportion(section: &mut Config, divisors: &[f64]) {
    let turning = divisors.iter().take_while(|divisor| **divisor < STOPPING / 2.0).count();
    section.set("rope_type", Value::text("proportional"));
    let share = turning as f64 / divisors.len().max(1) as f64;
    section.set("partial_rotary_factor", Value::Float(share));
    if let Some(factor) = divisors[..turning].first().filter(|factor| **factor != 1.0) {
        section.set("factor", Value::Float(*factor));
    }
}
