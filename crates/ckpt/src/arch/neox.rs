//! GPT-NeoX's own saves: how its ranks cut the tensors, its names and its settings.
//!
//! Its model is a numbered list of modules. Of L layers, 0 is the embedding, 2 the first layer,
//! L + 3 the last norm and L + 4 the head.

use super::Config;
use super::framework::{Naming, Row, no_counterpart};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Value, key};
use crate::transform::merge::Merge;
use crate::wording::{Setting, text};

pub const FRAMEWORK: &str = "GPT-NeoX";
const MODEL_TYPE: &str = "gpt_neox";
const FIRST_LAYER: u64 = 2;

const ROWS: &[Row] = &[
    Row::plain("embedding", &["first.word_embeddings.weight"]),
    Row::plain("attention_norm", &["layers.{layer}.input_layernorm.{leaf}"]),
    Row::plain("query_key_value", &["layers.{layer}.attention.query_key_value.{leaf}"]),
    Row::plain("attention_output", &["layers.{layer}.attention.dense.{leaf}"]),
    Row::plain("feed_forward_norm", &["layers.{layer}.post_attention_layernorm.{leaf}"]),
    Row::plain(
        "up",
        &["layers.{layer}.mlp.linear1.{leaf}", "layers.{layer}.mlp.dense_h_to_4h.{leaf}"],
    ),
    Row::plain(
        "down",
        &["layers.{layer}.mlp.linear2.{leaf}", "layers.{layer}.mlp.dense_4h_to_h.{leaf}"],
    ),
    Row::plain("final_norm", &["last.norm.{leaf}"]),
    Row::plain("head", &["last.final_linear.weight", "last.word_embeddings.weight"]),
];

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
pub struct Settings(Config);

impl Settings {
    /// The settings of several files together. Old files have `-` for `_`.
    pub fn of(files: &[Value]) -> Self {
        let entries = files.iter().flat_map(Value::entries);
        let respelled = entries
            .map(|(name, value)| (Value::text(&name.as_key().replace('-', "_")), value.clone()));
        Self(Config::new(Value::map(respelled)))
    }

    pub fn count(&self, name: &str) -> Option<u64> {
        self.0.get(name).and_then(super::sizes::whole_number)
    }

    /// YAML 1.1 takes `1e-5` for text.
    fn number(&self, name: &str) -> Option<f64> {
        let value = self.0.get(name)?;
        value.number().or_else(|| value.as_str()?.parse().ok())
    }

    fn is_on(&self, name: &str) -> bool {
        self.0.flag(name) == Some(true)
    }

    /// Whether these are the settings of a run, and not only the few sizes that a save repeats.
    fn are_complete(&self) -> bool {
        ["train_iters", "train_epochs", "pos_emb", "seq_length"]
            .iter()
            .any(|it| self.0.get(it).is_some())
    }

    /// The numbers of the modules that have weights of their own.
    pub fn modules(&self) -> impl Iterator<Item = u64> + use<> {
        let layers = self.count("num_layers").map(|layers| layers.min(u32::MAX.into()));
        let has_head = self.is_on("no_weight_tying");
        layers.into_iter().flat_map(move |layers| {
            let last = [layers + 3].into_iter().chain(has_head.then_some(layers + 4));
            [0].into_iter().chain(FIRST_LAYER..FIRST_LAYER + layers).chain(last)
        })
    }

    /// How the ranks' pieces of `name`, of the shape `piece`, make the whole, if that is known.
    pub fn rule(&self, name: &str, piece: &[u64]) -> Option<Merge> {
        if !self.are_complete() {
            return None;
        }
        // An optimizer's moments are named after their parameter, and cut like it.
        let mut parts = name.rsplit('.').skip_while(|part| !matches!(*part, "weight" | "bias"));
        let (Some(leaf), Some(module)) = (parts.next(), parts.next()) else {
            return key::ends_with(name, "inv_freq").then_some(Merge::Replicated);
        };
        let is_gated =
            self.0.text("activation").is_some_and(|it| it.ends_with("glu") || it == "bilinear");
        let has_key_groups = self
            .count("num_kv_heads")
            .is_some_and(|heads| Some(heads) != self.count("num_attention_heads"));
        let is_narrow =
            piece.get(1).zip(self.count("hidden_size")).is_some_and(|(&own, whole)| own < whole);
        match (module, leaf) {
            ("linear1" | "dense_h_to_4h", _) if is_gated => None,
            ("query_key_value", _) if has_key_groups => None,
            // The default of `output_layer_parallelism` has changed, so only the shape tells.
            ("final_linear", "weight") if is_narrow => Some(Merge::Axis(1)),
            (
                "word_embeddings" | "final_linear" | "query_key_value" | "linear1"
                | "dense_h_to_4h" | "qk_layernorm",
                _,
            ) => Some(Merge::Axis(0)),
            ("dense" | "linear2" | "dense_4h_to_h", "weight") => Some(Merge::Axis(1)),
            // With a parallel residual, each rank adds its bias before the ranks' results are summed.
            ("dense" | "linear2" | "dense_4h_to_h", _) if self.is_on("gpt_j_residual") => {
                Some(Merge::Summed)
            }
            ("dense" | "linear2" | "dense_4h_to_h" | "position_embeddings", _) => {
                Some(Merge::Replicated)
            }
            _ => module.ends_with("norm").then_some(Merge::Replicated),
        }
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
        } else if self.is_on("gpt_j_residual") && self.is_on("gpt_j_tied") {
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
            "gelu" if self.is_on("bias_gelu_fusion") => Some("gelu_fast"),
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
            ("use_parallel_residual", self.is_on("gpt_j_residual")),
            ("tie_word_embeddings", !self.is_on("no_weight_tying")),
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

/// A tensor's module by its number, and the rest of its name.
fn numbered(name: &str) -> Option<(u64, &str)> {
    if let Some(rest) = name.strip_prefix("tied_modules.embed.") {
        return Some((0, rest));
    }
    // With no pipeline, the list of modules is called `sequential`.
    let (number, rest) = name.strip_prefix("sequential.").unwrap_or(name).split_once('.')?;
    Some((number.parse().ok()?, rest))
}

/// Megatron-DeepSpeed numbers its modules too, but has the embedding at 1.
pub fn is_naming_of<'a>(mut names: impl Iterator<Item = &'a str>) -> bool {
    names.any(|name| numbered(name) == Some((FIRST_LAYER, "attention.query_key_value.weight")))
}

/// `entries` as `save_pretrained` has them.
pub fn read(config: &Config, entries: &[Entry]) -> Result<(Vec<Entry>, Vec<Note>)> {
    if config.model_type() != Some(MODEL_TYPE) {
        let error = Error::invalid(format!("{FRAMEWORK}'s names need a config of {MODEL_TYPE}"));
        return Err(error.with_help(text!("name one with {}", Setting::Config)));
    }
    let placed = |entry: &Entry| match numbered(&entry.name) {
        Some((0, rest)) => entry.renamed(key::join("first", rest)),
        Some((number @ FIRST_LAYER.., rest))
            if rest.contains("layernorm.")
                || rest.starts_with("attention.")
                || rest.starts_with("mlp.") =>
        {
            entry.renamed(format!("layers.{}.{rest}", number - FIRST_LAYER))
        }
        Some((_, rest)) => entry.renamed(key::join("last", rest)),
        None => entry.clone(),
    };
    let weights = entries.iter().filter(|entry| !key::ends_with(&entry.name, "inv_freq"));
    let naming = Naming {
        framework: FRAMEWORK,
        rows: ROWS,
        pairs_rotary_rows: false,
        pads_vocabulary: true,
    };
    naming.read(config, &Vec::from_iter(weights.map(placed)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shape_says_how_the_head_is_cut() {
        let sizes = ["hidden_size", "seq_length"].map(|name| (Value::text(name), Value::Int(32)));
        let settings = Settings::of(&[Value::map(sizes)]);
        let rule = |piece: [u64; 2]| settings.rule("6.final_linear.weight", &piece);
        assert_eq!(rule([256, 32]), Some(Merge::Axis(0)));
        assert_eq!(rule([512, 16]), Some(Merge::Axis(1)));
    }
}
