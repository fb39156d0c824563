//! What a model is for, as a GGUF's keys: how its tokens are sampled, its states pooled, or its
//! classes named.

use ckpt_numeric::DType;

use super::Keys;
use super::model::{BARE, Convertible};
use crate::arch::{Anatomy, Config};
use crate::error::{Error, Note, Result};
use crate::model::Value;

/// What `generation_config.json` calls each setting, what a GGUF does, and its type there.
pub(super) const SAMPLING: [(&str, &str, DType); 5] = [
    ("top_k", "top_k", DType::I32),
    ("top_p", "top_p", DType::F32),
    ("min_p", "min_p", DType::F32),
    ("temperature", "temp", DType::F32),
    ("repetition_penalty", "penalty_repeat", DType::F32),
];

/// sentence-transformers' name for each way to pool, its older flag, and llama.cpp's number.
pub(super) const POOLINGS: [(&str, &str, u64); 3] = [
    ("mean", "pooling_mode_mean_tokens", 1),
    ("cls", "pooling_mode_cls_token", 2),
    ("lasttoken", "pooling_mode_lasttoken", 3),
];
/// llama.cpp's number for passing the first token's state through a classifier.
const RANKING: u64 = 4;

/// One of the steps that sentence-transformers lists in `modules.json`.
pub struct Stage {
    /// Its Python class, with its module.
    pub class: String,
    pub settings: Option<Value>,
}

pub fn add_sampling(keys: &mut Keys, generation: &Value) {
    if let Some(ids) =
        generation.child("suppress_tokens").and_then(Value::as_sizes).filter(|ids| !ids.is_empty())
    {
        keys.set("tokenizer.ggml.suppress_tokens", Value::sizes(&ids), Some(DType::I32));
    }
    for (setting, name, dtype) in SAMPLING {
        let value = generation.child(setting).and_then(|stated| match dtype {
            DType::I32 => Some(Value::Int(i32::try_from(stated.counter()?).ok()?.into())),
            _ => Some(Value::Float32(stated.number()? as f32)),
        });
        if let Some(value) = value {
            keys.set(format!("general.sampling.{name}"), value, Some(dtype));
        }
    }
}

/// Says what llama.cpp is to make of the last layer's states, unless that is the next token.
pub fn add_pooling(keys: &mut Keys, config: &Config, stages: &[Stage]) -> Result<Option<Note>> {
    let Convertible { counterpart, settings, class } = Convertible::of(&Anatomy::of(config))?;
    let classifies = class == "ForSequenceClassification";
    let names = config.get("id2label");
    let is_named = names.is_some_and(|names| {
        names.entries().len() != 2 || names.child("0").and_then(Value::as_str) != Some("LABEL_0")
    });
    if classifies || is_named && !counterpart.is_causal() {
        let label = |at: u64| {
            let name = names.and_then(|names| names.child(&at.to_string())?.as_str());
            name.map_or_else(|| Value::text(&format!("LABEL_{at}")), Value::text)
        };
        let labels = (0..settings.size("labels")?).map(label).collect();
        keys.set(counterpart.key("classifier.output_labels"), Value::List(labels), None);
    }

    let mut pooling = classifies.then_some(RANKING);
    for stage in stages {
        match stage.class.rsplit('.').next().unwrap_or_default() {
            // llama.cpp normalises unless it is told not to.
            "Transformer" | "Normalize" => {}
            "Pooling" => pooling = Some(number_of_pooling(stage.settings.as_ref())?),
            other => {
                return Err(Error::unsupported(format!(
                    "llama.cpp would compute this model without the {other} stage of its modules.json"
                )));
            }
        }
    }
    match pooling {
        Some(number) => keys.count(counterpart.key("pooling_type"), number),
        None if class == BARE && counterpart.is_causal() => {
            return Err(Error::unsupported(format!(
                "it is a {}, with no head for tokens and no modules.json to say how it pools",
                config.class().unwrap_or(BARE)
            )));
        }
        None => {}
    }
    Ok(classifies.then(|| {
        Note::warning("llama.cpp gives both texts of a pair the token type of the first, so it scores pairs otherwise")
    }))
}

fn number_of_pooling(settings: Option<&Value>) -> Result<u64> {
    let settings =
        settings.ok_or_else(|| Error::missing_file("the config.json of its pooling is missing"))?;
    let flags = settings.entries().iter().filter(|(_, value)| matches!(value, Value::Bool(true)));
    let flags = flags.filter_map(|(name, _)| name.as_str());
    let mut modes = Vec::from_iter(flags.filter(|name| name.starts_with("pooling_mode_")));
    if let Some(named) = settings.child("pooling_mode") {
        modes.extend(named.one_or_more().iter().filter_map(Value::as_str));
    }
    let known = POOLINGS.iter().find(|(name, flag, _)| modes == [*name] || modes == [*flag]);
    match known {
        Some(_) if settings.flag("include_prompt") == Some(false) => {
            Err(Error::unsupported("llama.cpp pools the prompt too, and include_prompt is false"))
        }
        Some((.., number)) => Ok(*number),
        None => Err(Error::unsupported(format!(
            "llama.cpp pools by the mean, the first token or the last, and not by {modes:?}"
        ))),
    }
}
