//! The config and tokenizer files that go with the weights.
//!
//! A config is corrected in its text, so that everything else in it stays exactly as it was.

use ckpt_numeric::{Class, DType};
use foldhash::HashMap;

use super::destination::Destination;
use super::plan::{Content, Output};
use super::select::Item;
use crate::error::{Note, Result};
use crate::format::json;
use crate::layout::{Checkpoint, Component, ShardName};
use crate::model::{Pattern, Value};
use crate::source::{Location, Span};

const CONFIG: &str = "config.json";
const STARTS: &[&str] = &[
    "tokenizer",
    "tokenization_",
    "vocab",
    "chat_template",
    "modeling_",
    "configuration_",
    "processing_",
];
const ENDS: &[&str] = &["_config.json", ".model", ".spm", ".tiktoken"];
const NAMES: &[&str] = &[
    CONFIG,
    "params.json",
    "model_index.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "normalizer.json",
];

fn is_side_file(name: &str) -> bool {
    let is_known = NAMES.contains(&name)
        || STARTS.iter().any(|start| name.starts_with(start))
        || ENDS.iter().any(|end| name.ends_with(end));
    is_known && ShardName::parse(name).format.is_none()
}

pub fn outputs(
    checkpoint: &Checkpoint,
    component: &Component,
    items: &[&Item],
    subfolder: &str,
    destination: &Destination,
    notes: &mut Vec<Note>,
) -> Result<Vec<Output>> {
    let names = component.home.as_ref().map(Location::list).transpose()?.unwrap_or_default().files;
    if !items.is_empty() && !names.iter().any(|name| name.ends_with(CONFIG)) {
        notes.push(Note::new(format!(
            "there is no {CONFIG} to go with the weights; transformers needs one to load them"
        )));
    }
    let Some(home) = &component.home else { return Ok(Vec::new()) };
    let mut outputs = Vec::new();
    for name in names.iter().filter(|name| is_side_file(name)) {
        let (source, name_there) = (home.join(name), format!("{subfolder}{name}"));
        let file = source.open()?;
        let original = file.to_vec()?;
        let bytes = if name == CONFIG {
            corrected(&file, checkpoint, items)?.into()
        } else {
            original.clone()
        };
        if Location::local(&destination.path_of(&name_there)).canonical() != source.canonical() {
            outputs.push(Output { name: name_there, content: Content::Bytes(bytes) });
        } else if bytes != original {
            notes.push(Note::warning(format!("{source} is the input's, and is left as it is, though it does not describe the new weights")));
        }
    }
    Ok(outputs)
}

fn corrected(file: &Span, checkpoint: &Checkpoint, items: &[&Item]) -> Result<String> {
    let (config, mut text) = (json::parse(file)?, json::text(file)?);
    if let Some((wrapper, class)) = &checkpoint.assembly.class_correction {
        text = text.replace(&format!("\"{wrapper}\""), &format!("\"{class}\""));
    }
    let Some(name) = main_dtype(items).and_then(DType::torch_name) else { return Ok(text) };
    // Other sections, such as a quantization's, use `dtype` for other things.
    let stated = Pattern::regex(r#"("(?:torch_)?dtype"\s*:\s*)"(?:torch\.)?b?float(?:16|32|64)""#)?;
    let text = stated.replace_all(&text, format!("$1\"{name}\""));
    let is_stated = |key| config.child(key).is_some_and(|value| !matches!(value, Value::None));
    if name == "float32"
        || is_stated("dtype")
        || is_stated("torch_dtype")
        || !is_stated("model_type")
    {
        return Ok(text.into_owned());
    }
    // Every release of transformers reads this spelling. Of a repeated key, the last counts.
    let body = text.trim_end().trim_end_matches(|c| c != '}');
    let body = body.strip_suffix('}').unwrap_or(body).trim_end().trim_end_matches(',');
    Ok(format!("{body},\n  \"torch_dtype\": \"{name}\"\n}}\n"))
}

/// The float type that most of the unquantized elements have.
fn main_dtype(items: &[&Item]) -> Option<DType> {
    let mut elements = HashMap::<DType, u128>::default();
    let floats = items.iter().filter(|item| !item.quantized).map(|item| &item.entry.tensor);
    for tensor in floats.filter(|tensor| tensor.dtype().class() == Class::Float) {
        *elements.entry(tensor.dtype()).or_default() += u128::from(tensor.element_count());
    }
    elements.into_iter().max_by_key(|&(dtype, count)| (count, dtype)).map(|(dtype, _)| dtype)
}
