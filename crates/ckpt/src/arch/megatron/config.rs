//! A Hugging Face config from Megatron's settings. They name no family, so their traits decide it.

use super::settings::{MegatronSettings, SettingsSource, is_on};
use super::unsupported;
use crate::arch::Config;
use crate::arch::framework::{Decoder, Experts};
use crate::arch::json::object;
use crate::error::{Error, Note, Result};
use crate::model::Value;
use crate::wording::{Setting, text};

const SHARED_EXPERT: &str = "moe_shared_expert_intermediate_size";
/// Far beyond any model, and a bound on the lists that a config spells out for its layers.
const MAX_LAYERS: u64 = 1 << 16;

pub fn needs_a_config(reason: String) -> Error {
    Error::invalid(reason).with_help(text!("give the model's config with {}", Setting::Config))
}

/// `rows` are those of the embedding, with any padding.
pub fn of(settings: &MegatronSettings<'_>, rows: u64) -> Result<Config> {
    unsupported::require_none(settings)?;
    let decoder = decoder(settings, rows)?;
    let mut config = decoder.config()?;
    if settings.is_on("add_bias_linear") {
        config.set("attention_bias", Value::Bool(true));
        config.set("mlp_bias", Value::Bool(true));
    }
    if decoder.model_type == "qwen2_moe" {
        config.set("qkv_bias", Value::Bool(settings.is_on("add_qkv_bias")));
        let size = settings.required_size(SHARED_EXPERT)?;
        config.set("shared_expert_intermediate_size", Value::integer(size.into()));
    }
    let dense = dense_layers(settings, &decoder)?;
    if !dense.is_empty() {
        config.set("mlp_only_layers", Value::sizes(&dense));
    }
    let factor = settings.number("seq_len_interpolation_factor", 1.0)?;
    if factor != 1.0 {
        if decoder.llama3_factor.is_some() {
            let stated = settings.require("seq_len_interpolation_factor")?;
            return Err(stated.refused_in("a model that also has Llama 3's scaling"));
        }
        let scaling = [("rope_type", Value::text("linear")), ("factor", Value::Float(factor))];
        config.set("rope_scaling", object(scaling));
    }
    Ok(config)
}

fn decoder(settings: &MegatronSettings<'_>, rows: u64) -> Result<Decoder> {
    let width = settings.required_size("hidden_size")?;
    let heads = settings.required_size("num_attention_heads")?;
    let feed_forward = settings.required_size("ffn_hidden_size")?;
    let head_dim = settings.size("kv_channels").unwrap_or(width / heads);
    if let Some(scale) = settings.get("softmax_scale")
        && !scale
            .value
            .number()
            .is_some_and(|it| (it * (head_dim as f64).sqrt() - 1.0).abs() < 1e-6)
    {
        return Err(scale.refused());
    }
    let experts = settings.size("num_experts").map(|count| Experts {
        count,
        used: settings.size("moe_router_topk").unwrap_or(2),
        feed_forward: settings.size("moe_ffn_hidden_size").unwrap_or(feed_forward),
        renormalizes: !settings.is_on("moe_router_pre_softmax"),
    });
    let llama3_factor = match settings.is_on("use_rope_scaling") {
        true => {
            Some(settings.number("rope_scaling_factor", settings.number("scale_factor", 8.0)?)?)
        }
        false => None,
    };
    Ok(Decoder {
        model_type: model_type(settings)?,
        layers: settings.required_size("num_layers")?,
        width,
        heads,
        kv_heads: kv_heads(settings).unwrap_or(heads),
        head_dim,
        feed_forward,
        vocabulary: vocabulary(settings, rows).unwrap_or(rows),
        context: settings.size("max_position_embeddings"),
        norm_eps: settings.number("layernorm_epsilon", 1e-5)?,
        rope_theta: settings.number("rotary_base", 10_000.0)?,
        llama3_factor,
        is_tied: settings.is_tied(),
        window: window(settings)?,
        experts,
    })
}

/// Without the switch, the arguments have a stray 1 for the groups.
fn kv_heads(settings: &MegatronSettings<'_>) -> Option<u64> {
    let has_groups =
        settings.dialect != SettingsSource::Arguments || settings.is_on("group_query_attention");
    if has_groups { settings.size("num_query_groups") } else { None }
}

/// The sizes that any model has, under a config's keys.
pub fn sizes(settings: &MegatronSettings<'_>) -> Config {
    let heads = settings.size("num_attention_heads");
    let experts = settings.size("num_experts");
    let mut config = Config::derived(None);
    for (key, size) in [
        ("num_hidden_layers", settings.size("num_layers")),
        ("hidden_size", settings.size("hidden_size")),
        ("num_attention_heads", heads),
        ("num_key_value_heads", kv_heads(settings).or(heads)),
        ("intermediate_size", settings.size("ffn_hidden_size")),
        ("vocab_size", settings.size("vocab_size").or(settings.size("padded_vocab_size"))),
        ("max_position_embeddings", settings.size("max_position_embeddings")),
        ("num_experts", experts),
        ("num_experts_per_tok", experts.and(settings.size("moe_router_topk"))),
    ] {
        if let Some(size) = size {
            config.set(key, Value::integer(size.into()));
        }
    }
    config
}

/// The family that has the model's main traits. It must allow the others.
fn model_type(settings: &MegatronSettings<'_>) -> Result<&'static str> {
    let has_experts = settings.is_on("num_experts");
    let has_norms = settings.is_on("qk_layernorm");
    let (model_type, lacks): (_, &[&str]) = match (has_experts, has_norms) {
        (true, true) => {
            ("qwen3_moe", &["add_bias_linear", "add_qkv_bias", "window_size", SHARED_EXPERT])
        }
        (true, false) if settings.is_on(SHARED_EXPERT) => {
            if !settings.is_on("moe_shared_expert_gate") {
                return Err(settings
                    .require(SHARED_EXPERT)?
                    .refused_in("qwen2_moe without its gate"));
            }
            ("qwen2_moe", &["add_bias_linear", "window_size"])
        }
        (true, false) => {
            ("mixtral", &["add_bias_linear", "add_qkv_bias", "moe_router_pre_softmax"])
        }
        (false, true) => ("qwen3", &["add_bias_linear", "add_qkv_bias", "window_size"]),
        _ if settings.is_on("add_bias_linear") => ("llama", &["window_size"]),
        _ if settings.is_on("add_qkv_bias") => ("qwen2", &["window_size"]),
        _ if settings.is_on("window_size") => ("mistral", &[]),
        _ => ("llama", &[]),
    };
    match lacks.iter().filter_map(|name| settings.get(name)).find(|stated| stated.is_on()) {
        Some(stated) => {
            Err(stated.refused_in(&format!("{model_type}, which is the nearest model")))
        }
        None => Ok(model_type),
    }
}

/// Megatron counts the tokens before and after one. transformers counts those before, and itself.
fn window(settings: &MegatronSettings<'_>) -> Result<Option<u64>> {
    let Some(stated) = settings.get("window_size") else { return Ok(None) };
    match stated.value.as_sizes().as_deref() {
        Some(&[before, 0]) => Ok(Some(before + 1)),
        _ => Err(stated.refused()),
    }
}

/// In a mixture of experts, the layers that have none.
fn dense_layers(settings: &MegatronSettings<'_>, decoder: &Decoder) -> Result<Vec<u64>> {
    let (Some(stated), Some(_)) = (settings.get("moe_layer_freq"), decoder.experts) else {
        return Ok(Vec::new());
    };
    let layers = 0..decoder.layers.min(MAX_LAYERS);
    let dense: Vec<u64> = match (stated.value.as_list(), stated.value.as_u64()) {
        (Some(pattern), _) if pattern.len() as u64 == decoder.layers => {
            layers.filter(|&layer| !is_on(&pattern[layer as usize])).collect()
        }
        (_, Some(every @ 1..)) => layers.filter(|layer| !layer.is_multiple_of(every)).collect(),
        _ => return Err(stated.refused()),
    };
    if decoder.model_type == "mixtral" && !dense.is_empty() {
        return Err(stated.refused_in("mixtral, which is the nearest model"));
    }
    Ok(dense)
}

/// The number of tokens, if the settings have it. A real tokenizer overrules the argument.
fn vocabulary(settings: &MegatronSettings<'_>, rows: u64) -> Option<u64> {
    let stated =
        settings.size("vocab_size")?.saturating_add(settings.size("vocab_extra_ids").unwrap_or(0));
    match settings.text("tokenizer_type") {
        // Until 0.18 brought that argument, it added a token for the end of a document.
        Some("NullTokenizer") if stated < rows && !settings.has("null_tokenizer_eod_id") => {
            Some(stated + 1)
        }
        Some(kind) if !kind.starts_with("Null") => None,
        _ => Some(stated),
    }
}

/// What the user should know of the config that [`of`] makes.
pub fn notes(settings: &MegatronSettings<'_>, rows: u64) -> Vec<Note> {
    let mut notes = Vec::new();
    if vocabulary(settings, rows).is_none() {
        notes.push(Note::new(text!(
            "the save does not say how many of the embedding's {rows} rows are padding, so all are kept ({} cuts them to its vocab_size)",
            Setting::Config
        )));
    }
    if settings.is_on("num_experts")
        && let Some(capacity) = settings.get("moe_expert_capacity_factor")
    {
        notes.push(Note::warning(format!(
            "{} made Megatron drop the tokens that overfill an expert, and transformers drops none",
            capacity.key()
        )));
    }
    // 0.21 passes the factor on, and is the first whose arguments have no `iteration`.
    if let (SettingsSource::Arguments, Some(factor)) =
        (settings.dialect, settings.get("rope_scaling_factor"))
        && settings.is_on("use_rope_scaling")
        && settings.get("iteration").is_some()
        && factor.value.number() != Some(8.0)
    {
        notes.push(Note::warning(format!(
            "the config takes {} = {}, but through Megatron 0.18 the stock pretrain_gpt.py ignores that and scales by 8",
            factor.key(),
            factor.value
        )));
    }
    notes
}
