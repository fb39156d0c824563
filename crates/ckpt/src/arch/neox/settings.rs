//! A run's settings, and the Hugging Face config that they stand for.

use super::MODEL_TYPE;
use crate::arch::Config;
use crate::arch::config::TIE_SETTING;
use crate::arch::framework::no_counterpart;
use crate::arch::sizes::whole_number;
use crate::error::{Error, Result};
use crate::model::{Entry, Value, key};
use crate::wording::{Setting, text};

/// Settings that transformers' model has only one value for, each with the values that mean that
/// one. The first is GPT-NeoX's default.
const FIXED: &[(&str, &[&str])] = &[
    ("norm", &["layernorm", "te_layernorm"]),
    ("mlp_type", &["regular"]),
    ("use_qk_layernorm", &["False"]),
    ("use_bias_in_norms", &["True"]),
    ("use_bias_in_mlp", &["True"]),
    ("use_mup", &["False"]),
    ("sliding_window_width", &["None"]),
    ("moe_num_experts", &["1"]),
    ("num_experts", &["1"]),
];

/// What a run was started with.
pub struct Settings(pub(super) Config);

impl Settings {
    /// The settings of several files together. Old files have `-` for `_`.
    pub fn of(files: &[Value]) -> Self {
        let entries = files.iter().flat_map(Value::entries);
        let respelled = entries
            .map(|(name, value)| (Value::text(&name.as_key().replace('-', "_")), value.clone()));
        Self(Config::new(Value::map(respelled)))
    }

    pub fn count(&self, name: &str) -> Option<u64> {
        self.0.get(name).and_then(whole_number)
    }

    /// YAML 1.1 takes `1e-5` for text.
    fn number(&self, name: &str) -> Option<f64> {
        let value = self.0.get(name)?;
        value.number().or_else(|| value.as_str()?.parse().ok())
    }

    /// Whether these are the settings of a run, and not only the few sizes that a save repeats.
    pub(super) fn are_complete(&self) -> bool {
        ["train_iters", "train_epochs", "pos_emb", "seq_length"]
            .iter()
            .any(|it| self.0.get(it).is_some())
    }

    /// Fails for a setting that transformers' model cannot follow.
    pub fn require_counterpart(&self) -> Result<()> {
        let refuse = |name: &str, value: &dyn std::fmt::Display| {
            Err(no_counterpart(format!("{name} of {value}"), "transformers' GPT-NeoX"))
        };
        if !self.are_complete() {
            return Ok(());
        }
        for (name, allowed) in FIXED {
            if let Some(value) = self.0.get(name).filter(|it| !allowed.contains(&&*it.as_key())) {
                return refuse(name, value);
            }
        }
        let soft_prompt = self.0.get("soft_prompt_tuning").and_then(|it| it.child("enabled"));
        if matches!(soft_prompt, Some(Value::Bool(true))) {
            return refuse("soft_prompt_tuning", &"enabled");
        } else if self.0.is_on("gpt_j_residual") && self.0.is_on("gpt_j_tied") {
            return refuse("gpt_j_tied", &"True");
        }
        let positions = self.0.text("pos_emb").unwrap_or("learned");
        if positions != "rotary" {
            return refuse("pos_emb", &positions);
        } else if self.activation().is_none() {
            return refuse("activation", &self.0.text("activation").unwrap_or_default());
        }
        if let Some(heads) = self.count("num_kv_heads")
            && Some(heads) != self.count("num_attention_heads")
        {
            return refuse("num_kv_heads", &heads);
        }
        let mut kinds = Vec::new();
        if let Some(attention) = self.0.get("attention_config") {
            collect_text(attention, &mut kinds);
        }
        match kinds.iter().find(|kind| !matches!(**kind, "global" | "flash" | "ring" | "all")) {
            Some(kind) => refuse("attention_config", kind),
            None => Ok(()),
        }
    }

    fn activation(&self) -> Option<&'static str> {
        match self.0.text("activation").unwrap_or("gelu") {
            // The fused kernel has the approximation by tanh.
            "gelu" if self.0.is_on("bias_gelu_fusion") => Some("gelu_fast"),
            "gelu" => Some("gelu"),
            "relu" => Some("relu"),
            "silu" | "swish" => Some("silu"),
            "mish" => Some("mish"),
            _ => None,
        }
    }

    /// The config. The vocabulary is padded, so its size is taken from `entries`, as is the MLP's.
    pub fn config(&self, entries: &[Entry]) -> Result<Config> {
        let lacks = |what: &str| {
            Error::invalid(format!("the save has no {what}"))
                .with_help(text!("name the model's Hugging Face config with {}", Setting::Config))
        };
        if !self.are_complete() {
            return Err(lacks("configs/*.yml, with the settings of its run"));
        }
        let rows = |ends: &[&str]| {
            let is_it = |entry: &&Entry| ends.iter().any(|end| key::ends_with(&entry.name, end));
            entries.iter().find(is_it)?.tensor.shape().first().copied()
        };
        let mut config = Config::derived(None);
        config.set_class("GPTNeoXForCausalLM");
        config.set("model_type", Value::text(MODEL_TYPE));
        for (name, size) in [
            ("num_hidden_layers", self.count("num_layers")),
            ("hidden_size", self.count("hidden_size")),
            ("num_attention_heads", self.count("num_attention_heads")),
            ("intermediate_size", rows(&["mlp.linear1.weight", "mlp.dense_h_to_4h.weight"])),
            ("vocab_size", rows(&["word_embeddings.weight"])),
            (
                "max_position_embeddings",
                self.count("max_position_embeddings").or(self.count("seq_length")),
            ),
        ] {
            let size = size.filter(|&size| size > 0).ok_or_else(|| lacks(name))?;
            config.set(name, Value::integer(size.into()));
        }
        for (name, own, usual) in [
            ("layer_norm_eps", "layernorm_epsilon", 1e-5),
            ("rotary_pct", "rotary_pct", 1.0),
            ("rotary_emb_base", "rotary_emb_base", 1e4),
        ] {
            config.set(name, Value::Float(self.number(own).unwrap_or(usual)));
        }
        config.set("hidden_act", self.activation().map_or(Value::None, Value::text));
        for (name, flag) in [
            ("attention_bias", self.0.flag("use_bias_in_attn_linear") != Some(false)),
            ("use_parallel_residual", self.0.is_on("gpt_j_residual")),
            (TIE_SETTING, !self.0.is_on("no_weight_tying")),
        ] {
            config.set(name, Value::Bool(flag));
        }
        config.set("bos_token_id", Value::None);
        config.set("eos_token_id", Value::None);
        Ok(config)
    }
}

fn collect_text<'a>(value: &'a Value, found: &mut Vec<&'a str>) {
    found.extend(value.as_str());
    value.children().for_each(|(_, child)| collect_text(child, found));
}
