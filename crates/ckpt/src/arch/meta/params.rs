//! `params.json`, as `ModelArgs` reads it in llama-models 0.3 and `TransformerArgs` in
//! mistral-inference 1.6.

use super::EMBEDDING;
use crate::arch::Config;
use crate::arch::framework::{Decoder, Experts, no_counterpart};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Value};
use crate::wording::{Setting, text};

pub const PARAMS: &str = "params.json";

/// The settings that are translated, or that change nothing once the weights exist.
const UNDERSTOOD: &[&str] = &[
    "dim",
    "n_layers",
    "n_heads",
    "n_kv_heads",
    "head_dim",
    "hidden_dim",
    "vocab_size",
    "norm_eps",
    "rope_theta",
    "use_scaled_rope",
    "sliding_window",
    "_sliding_window",
    "tied_embeddings",
    "moe",
    "max_seq_len",
    "max_position_embeddings",
    "multiple_of",
    "ffn_dim_multiplier",
    "max_batch_size",
    "model_parallel_size",
    "vision_max_num_chunks",
    "model_type",
];
/// The settings that no config of these families could make up for.
const UNTRANSLATABLE: &[&str] = &[
    "lora",
    "lora_args",
    "quantization",
    "quantization_args",
    "vision_encoder",
    "vision_args",
    "moe_args",
];

/// The config that `params` stand for. Meta leaves some sizes to the shapes of `entries`.
pub fn config(params: &Value, entries: &[Entry], notes: &mut Vec<Note>) -> Result<Config> {
    let params = Config::new(params.clone());
    let stated = |name: &str| params.get(name).and_then(Value::counter);
    let required = |name: &str| stated(name).ok_or_else(|| unusable(format!("has no {name}")));
    let rows = |name: &str| {
        entries.iter().find(|entry| entry.name == name)?.tensor.shape().first().copied()
    };
    let is_mistrals = params.get("hidden_dim").is_some();
    let width = required("dim")?;
    let heads = required("n_heads")?;
    let feed_forward = stated("hidden_dim").or_else(|| rows("layers.0.feed_forward.w1.weight"));
    let feed_forward = feed_forward.ok_or_else(|| unusable("has no hidden_dim"))?;
    let experts = match params.get("moe") {
        Some(_) => Some(Experts {
            count: required("moe.num_experts")?,
            used: required("moe.num_experts_per_tok")?,
            feed_forward,
            renormalizes: true,
        }),
        None => None,
    };
    let window = window(&params)?;
    let rope_theta = params.get("rope_theta").and_then(Value::number).unwrap_or_else(|| {
        let usual = if is_mistrals { 1e6 } else { 1e4 };
        let taken = format!("{PARAMS} has no rope_theta, so it is taken as {usual}");
        notes.push(match window {
            Some(_) if is_mistrals => Note::warning(text!(
                "{taken}, as mistral-inference now does; Mistral 7B v0.1 was trained with 10000, so for it and its fine-tunes, use {}",
                Setting::Config
            )),
            _ => Note::new(taken),
        });
        usual
    });
    let is_scaled = params.is_on("use_scaled_rope");
    if is_scaled {
        notes.push(Note::new(text!(
            "use_scaled_rope is scaling by 8, as in Meta's code; for the 32 of Hugging Face's Llama 3.2, use {}",
            Setting::Config
        )));
    }
    let context = stated("max_position_embeddings").or(stated("max_seq_len"));
    let context = context.or(is_scaled.then_some(131_072));
    if context.is_none() {
        notes.push(Note::new(format!("{PARAMS} states no context, so the config has none")));
    }
    let decoder = Decoder {
        model_type: match (experts, is_mistrals) {
            (Some(_), _) => "mixtral",
            (None, true) => "mistral",
            (None, false) => "llama",
        },
        layers: required("n_layers")?,
        width,
        heads,
        kv_heads: stated("n_kv_heads").unwrap_or(heads),
        head_dim: stated("head_dim").or(width.checked_div(heads)).unwrap_or(0),
        feed_forward,
        vocabulary: stated("vocab_size").or_else(|| rows(EMBEDDING)).unwrap_or(0),
        context,
        norm_eps: params.get("norm_eps").and_then(Value::number).unwrap_or(1e-5),
        rope_theta,
        llama3_factor: is_scaled.then_some(8.0),
        is_tied: params.is_on("tied_embeddings"),
        window,
        experts,
    };
    decoder.config()
}

fn window(params: &Config) -> Result<Option<u64>> {
    let stated = params.get("sliding_window").or(params.get("_sliding_window"));
    // A list is repeated over the layers.
    match stated.and_then(Value::as_list) {
        None => Ok(stated.and_then(Value::counter)),
        Some([first, rest @ ..]) if rest.iter().all(|it| it.counter() == first.counter()) => {
            Ok(first.counter())
        }
        Some(_) => Err(no_counterpart("a sliding_window that differs by layer", "mistral")),
    }
}

/// Fails for a setting that [`config`] would lose. A config that the user gives may make up for one
/// that is not known.
pub fn require_understood(params: &Value, has_a_config: bool) -> Result<()> {
    let params = Config::new(params.clone());
    let names_in = |section: &str| {
        let entries = params.get(section).map(Value::entries).unwrap_or_default();
        let is_set =
            |value: &Value| !matches!(value, Value::None | Value::Bool(false) | Value::Int(-1));
        entries.iter().filter(move |(_, value)| is_set(value)).map(|(name, _)| name.as_key())
    };
    let of_experts = names_in("moe")
        .find(|name| !matches!(&**name, "num_experts" | "num_experts_per_tok"))
        .map(|name| format!("moe.{name}").into());
    if let Some(name) = names_in("").find(|name| UNTRANSLATABLE.contains(&&**name)).or(of_experts) {
        return Err(no_counterpart(format!("{name} in {PARAMS}"), "transformers' model"));
    }
    match names_in("").find(|name| !UNDERSTOOD.contains(&&**name)) {
        Some(name) if !has_a_config => {
            Err(unusable(format!("has {name}, which may change what the model computes")))
        }
        _ => Ok(()),
    }
}

fn unusable(reason: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{PARAMS} {reason}"))
        .with_help(text!("name the model's Hugging Face config with {}", Setting::Config))
}
