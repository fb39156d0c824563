//! A model for torchtitan 0.4, whose `models/llama3/flavors.py` and `models/qwen3/flavors.py` have
//! the sizes below.

use super::naming;
use crate::arch::Config;
use crate::arch::framework::{Decoder, no_counterpart, take_llama3_band};
use crate::arch::names::HEAD;
use crate::error::Result;
use crate::model::Entry;

const FRAMEWORK: &str = "torchtitan";

/// The module, the flavor, and its layers, width, heads, key heads and feed-forward size.
const FLAVORS: &[(&str, &str, [u64; 5])] = &[
    ("llama3", "1B", [16, 2048, 32, 8, 8192]),
    ("llama3", "3B", [28, 3072, 24, 8, 8192]),
    ("llama3", "8B", [32, 4096, 32, 8, 14336]),
    ("llama3", "70B", [80, 8192, 64, 8, 28672]),
    ("llama3", "405B", [126, 16384, 128, 8, 53248]),
    ("qwen3", "0.6B", [28, 1024, 16, 8, 3072]),
    ("qwen3", "1.7B", [28, 2048, 16, 8, 6144]),
    ("qwen3", "4B", [36, 2560, 32, 8, 9728]),
    ("qwen3", "8B", [36, 4096, 32, 8, 12288]),
    ("qwen3", "14B", [40, 5120, 40, 8, 17408]),
    ("qwen3", "32B", [64, 5120, 64, 8, 25600]),
    ("qwen3", "30B-A3B", [48, 2048, 32, 4, 768]),
    ("qwen3", "235B-A22B", [94, 4096, 64, 4, 1536]),
];

pub struct ForTorchtitan {
    pub entries: Vec<Entry>,
    /// What a recipe must say to build this model, in torchtitan's words.
    pub settings: String,
}

/// `entries` are as `save_pretrained` has them.
pub fn from_hugging_face(config: &Config, entries: &[Entry]) -> Result<ForTorchtitan> {
    let mut rest = config.clone();
    let band = take_llama3_band(&mut rest);
    let model = Decoder::of(&rest, FRAMEWORK)?;
    let module = module_for(&model, config)?;
    let mut entries = entries.to_vec();
    // torchtitan loads a tied weight under each of its names.
    if model.is_tied && entries.iter().all(|entry| entry.name != HEAD) {
        let embedding = entries.iter().find(|entry| entry.name.ends_with("embed_tokens.weight"));
        entries.extend(embedding.map(|embedding| embedding.renamed(HEAD)));
    }
    let entries = naming(config, FRAMEWORK)?.write(config, &entries)?;
    Ok(ForTorchtitan { entries, settings: settings(&model, module, &band) })
}

/// The module of `torchtitan.models` that computes the same.
fn module_for(model: &Decoder, config: &Config) -> Result<&'static str> {
    let is_listed = |name| config.get(name).is_some_and(|list| list.children().next().is_some());
    let sparse_step = config.get("decoder_sparse_step").and_then(|step| step.counter());
    let obstacle = match model.model_type {
        _ if model.window.is_some() => "sliding_window".to_owned(),
        "llama" | "mistral" if model.heads.saturating_mul(model.head_dim) != model.width => {
            "a head_dim other than hidden_size / num_attention_heads".to_owned()
        }
        "llama" | "mistral" => return Ok("llama3"),
        "qwen3" | "qwen3_moe" if model.llama3_factor.is_some() => "llama3 scaling".to_owned(),
        "qwen3_moe" if is_listed("mlp_only_layers") => "mlp_only_layers".to_owned(),
        "qwen3_moe" if sparse_step.is_some_and(|step| step != 1) => {
            "decoder_sparse_step".to_owned()
        }
        "qwen3" | "qwen3_moe" => return Ok("qwen3"),
        other => format!("the model_type {other}"),
    };
    Err(no_counterpart(obstacle, FRAMEWORK))
}

fn settings(model: &Decoder, module: &str, band: &[(&str, f64)]) -> String {
    let python = |flag: bool| if flag { "True" } else { "False" };
    let mut all = vec![
        format!("n_layers={}", model.layers),
        format!("dim={}", model.width),
        format!("n_heads={}", model.heads),
        format!("n_kv_heads={}", model.kv_heads),
        format!("head_dim={}", model.head_dim),
    ];
    match model.experts {
        None => all.push(format!("hidden_dim={}", model.feed_forward)),
        Some(experts) => all.extend([
            format!("moe_hidden_dim={}", experts.feed_forward),
            format!("num_experts={}", experts.count),
            format!("top_k={}", experts.used),
            format!("route_norm={}", python(experts.renormalizes)),
        ]),
    }
    all.extend([
        format!("vocab_size={}", model.vocabulary),
        format!("enable_weight_tying={}", python(model.is_tied)),
        format!("eps={:e}", model.norm_eps),
        format!("theta={}", model.rope_theta),
    ]);
    match model.llama3_factor {
        Some(factor) => all.push(format!("scaling=\"llama\", scaling_factor={factor}")),
        None if module == "llama3" => all.push("scaling=\"none\"".to_owned()),
        None => {}
    }
    all.extend(band.iter().map(|(name, number)| format!("{name}={number}")));
    let feed_forward = model.experts.map_or(model.feed_forward, |experts| experts.feed_forward);
    let sizes = [model.layers, model.width, model.heads, model.kv_heads, feed_forward];
    let flavor = FLAVORS.iter().find(|flavor| (flavor.0, flavor.2) == (module, sizes));
    let start = flavor.map(|flavor| format!(", starting from the flavor {}", flavor.1));
    format!("torchtitan.models.{module}{}, with {}", start.unwrap_or_default(), all.join(", "))
}
