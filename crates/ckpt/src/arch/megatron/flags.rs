//! The arguments of Megatron-LM that build the model which a Hugging Face config describes.

use std::fmt::Display;

use crate::arch::framework::{Decoder, no_counterpart, take_linear_factor};
use crate::arch::{Config, Family};
use crate::error::{Error, Result};
use crate::model::Value;

const FRAMEWORK: &str = "Megatron";

#[derive(Default)]
struct Flags(Vec<String>);

impl Flags {
    fn switch(&mut self, name: &str) {
        self.0.push(format!("--{name}"));
    }

    fn set(&mut self, name: &str, value: impl Display) {
        self.0.push(format!("--{name} {value}"));
    }
}

/// As a shell takes them. It fails for a setting that no argument stands for.
pub fn flags(config: &Config) -> Result<String> {
    let mut unscaled = config.clone();
    let linear_factor = take_linear_factor(&mut unscaled);
    let decoder = Decoder::of(&unscaled, FRAMEWORK)?;
    let mut flags = Flags::default();
    flags.set("num-layers", decoder.layers);
    flags.set("hidden-size", decoder.width);
    flags.set("ffn-hidden-size", decoder.feed_forward);
    flags.set("num-attention-heads", decoder.heads);
    if decoder.kv_heads != decoder.heads {
        flags.switch("group-query-attention");
        flags.set("num-query-groups", decoder.kv_heads);
    }
    flags.set("kv-channels", decoder.head_dim);
    flags.set("vocab-size", decoder.vocabulary);
    if !decoder.is_tied {
        flags.switch("untie-embeddings-and-output-weights");
    }
    flags.switch("swiglu");
    flags.set("normalization", "RMSNorm");
    flags.set("norm-epsilon", format!("{:e}", decoder.norm_eps));
    if decoder.model_type.starts_with("qwen3") {
        flags.switch("qk-layernorm");
    }
    biases(config, &decoder, &mut flags)?;
    positions(&decoder, &mut flags)?;
    match linear_factor {
        Some(factor) if factor.fract() != 0.0 => {
            return Err(no_counterpart("linear scaling by no whole number", FRAMEWORK));
        }
        Some(factor) => flags.set("rotary-seq-len-interpolation-factor", factor),
        None => {}
    }
    experts(config, &decoder, &mut flags)?;
    // Megatron's default for both is 0.1.
    let dropout = config.get("attention_dropout").and_then(Value::number);
    flags.set("attention-dropout", dropout.unwrap_or(0.0));
    flags.set("hidden-dropout", 0);
    Ok(flags.0.join(" "))
}

/// Megatron has a bias on every linear layer, on the queries, keys and values alone, or on none.
fn biases(config: &Config, decoder: &Decoder, flags: &mut Flags) -> Result<()> {
    let (on_attention, on_feed_forward) = match decoder.model_type {
        "llama" => (config.is_on("attention_bias"), config.is_on("mlp_bias")),
        "qwen3" | "qwen3_moe" => (config.is_on("attention_bias"), false),
        _ => (false, false),
    };
    match (on_attention, on_feed_forward) {
        (true, true) => {}
        (true, false) => return Err(no_counterpart("attention_bias without mlp_bias", FRAMEWORK)),
        (false, true) => return Err(no_counterpart("mlp_bias without attention_bias", FRAMEWORK)),
        (false, false) => flags.switch("disable-bias-linear"),
    }
    match decoder.model_type {
        "qwen2_moe" if config.flag("qkv_bias") == Some(false) => {}
        "qwen2" | "qwen2_moe" => flags.switch("add-qkv-bias"),
        _ => {}
    }
    Ok(())
}

fn positions(decoder: &Decoder, flags: &mut Flags) -> Result<()> {
    if decoder.rope_theta.fract() != 0.0 {
        return Err(no_counterpart("a rope_theta that is no whole number", FRAMEWORK));
    }
    if let Some(context) = decoder.context {
        flags.set("max-position-embeddings", context);
    }
    flags.set("position-embedding-type", "rope");
    flags.set("rotary-base", decoder.rope_theta);
    if let Some(factor) = decoder.llama3_factor {
        flags.switch("use-rope-scaling");
        flags.set("rope-scaling-factor", factor);
    }
    if let Some(window) = decoder.window {
        flags.set("window-size", format!("{},0", window.saturating_sub(1)));
    }
    Ok(())
}

fn experts(config: &Config, decoder: &Decoder, flags: &mut Flags) -> Result<()> {
    let Some(experts) = decoder.experts else { return Ok(()) };
    flags.set("num-experts", experts.count);
    flags.set("moe-ffn-hidden-size", experts.feed_forward);
    flags.set("moe-router-topk", experts.used);
    match (experts.renormalizes, experts.used) {
        (false, _) => flags.switch("moe-router-pre-softmax"),
        (true, 1) => return Err(no_counterpart("renormalizing over one expert", FRAMEWORK)),
        (true, _) => {}
    }
    if let Some(pattern) = layer_pattern(config)? {
        let digits = pattern.iter().map(|&has_experts| if has_experts { "1" } else { "0" });
        flags.set("moe-layer-freq", format!("'[{}]'", Vec::from_iter(digits).join(",")));
    }
    if decoder.model_type == "qwen2_moe" {
        let size =
            family(config)?.settings(config.root(), "")?.size("shared_expert_intermediate_size")?;
        flags.set("moe-shared-expert-intermediate-size", size);
        flags.switch("moe-shared-expert-gate");
    }
    Ok(())
}

fn family(config: &Config) -> Result<&'static Family> {
    let family = config.model_type().and_then(Family::named);
    family.ok_or_else(|| Error::unsupported("the config's model_type is not known"))
}

/// Whether each layer has experts, if only some do.
pub(super) fn layer_pattern(config: &Config) -> Result<Option<Vec<bool>>> {
    if !matches!(config.model_type(), Some("qwen2_moe" | "qwen3_moe")) {
        return Ok(None);
    }
    let layers = family(config)?.settings(config.root(), "")?.size("layers")?;
    let dense = config.get("mlp_only_layers").and_then(Value::as_sizes).unwrap_or_default();
    let step = config.get("decoder_sparse_step").and_then(Value::as_u64).unwrap_or(1);
    let has_experts = |layer: u64| !dense.contains(&layer) && (layer + 1).is_multiple_of(step);
    let pattern: Vec<bool> = (0..layers).map(has_experts).collect();
    Ok(pattern.contains(&false).then_some(pattern))
}
