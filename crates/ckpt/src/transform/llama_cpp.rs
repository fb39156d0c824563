//! A GGUF's tensors as the Hugging Face model that llama.cpp's converter made them from.

use ckpt_numeric::DType;
use foldhash::HashMap;

use super::elementwise::cast;
use crate::error::{Error, Result};
use crate::model::{Entry, Tensor, Value};

/// Mistral and Mixtral are `llama` too.
const ARCHITECTURES: &[&str] = &["llama", "qwen2", "qwen2moe", "qwen3", "qwen3moe"];

/// What the converter works out from the config, and so has no counterpart.
const FROM_THE_CONFIG: &[&str] = &["rope_freqs", "rope_factors_long", "rope_factors_short"];

const OUTER: &[(&str, &str)] =
    &[("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];
/// Each module of a block, with the names that it has in one model or another.
const BLOCK: &[(&str, &[&str])] = &[
    ("attn_norm", &["input_layernorm"]),
    ("attn_q", &["self_attn.q_proj"]),
    ("attn_k", &["self_attn.k_proj"]),
    ("attn_v", &["self_attn.v_proj"]),
    ("attn_output", &["self_attn.o_proj"]),
    ("attn_q_norm", &["self_attn.q_norm"]),
    ("attn_k_norm", &["self_attn.k_norm"]),
    ("ffn_norm", &["post_attention_layernorm"]),
    ("ffn_gate", &["mlp.gate_proj"]),
    ("ffn_up", &["mlp.up_proj"]),
    ("ffn_down", &["mlp.down_proj"]),
    ("ffn_gate_inp", &["mlp.gate", "block_sparse_moe.gate"]),
    ("ffn_gate_inp_shexp", &["mlp.shared_expert_gate"]),
    ("ffn_gate_shexp", &["mlp.shared_expert.gate_proj"]),
    ("ffn_up_shexp", &["mlp.shared_expert.up_proj"]),
    ("ffn_down_shexp", &["mlp.shared_expert.down_proj"]),
];
/// Each matrix of an expert, with its names in Mixtral and in Qwen.
const EXPERT: &[(&str, &str, &str)] = &[
    ("ffn_gate", "w1", "gate_proj"),
    ("ffn_down", "w2", "down_proj"),
    ("ffn_up", "w3", "up_proj"),
];

/// `entries`, of a GGUF with these `keys`, under the names that `original` has for them.
pub fn as_hugging_face(entries: &[Entry], keys: &Value, original: &[Entry]) -> Result<Vec<Entry>> {
    let architecture = keys.child("general.architecture").map(Value::as_key).unwrap_or_default();
    if !ARCHITECTURES.contains(&&*architecture) {
        return Err(Error::unsupported(format!(
            "the names of a {architecture} GGUF are not known, only those of {}",
            ARCHITECTURES.join(", ")
        )));
    }
    let setting = |name: &str| {
        keys.child(&format!("{architecture}.attention.{name}")).and_then(Value::as_u64)
    };
    let (theirs, own) = (by_name(original), by_name(entries));
    let mut renamed = Vec::new();
    for entry in entries {
        let mut push = |name: String, tensor: Tensor| {
            // The converter drops axes of size 1.
            let shape = theirs
                .get(&*name)
                .map(|other| other.shape())
                .filter(|shape| shape.iter().filter(|&&size| size != 1).eq(tensor.shape()));
            let tensor = shape.map_or(Ok(tensor.clone()), |shape| tensor.cut(0, shape))?;
            renamed.push(Entry { tensor, ..entry.renamed(name) });
            Ok::<_, Error>(())
        };
        let (parts, tensor): (Vec<&str>, _) = (entry.name.split('.').collect(), &entry.tensor);
        let matrix =
            |module: &str| EXPERT.iter().find(|row| row.0 == module.trim_end_matches("_exps"));
        let expert = |layer: &str, number: &str, (_, mixtral, qwen): &(&str, &str, &str)| {
            let names = [
                format!("mlp.experts.{number}.{qwen}"),
                format!("block_sparse_moe.experts.{number}.{mixtral}"),
            ];
            known(&theirs, names.iter().map(|name| format!("model.layers.{layer}.{name}.weight")))
        };
        match parts[..] {
            [module, _] if FROM_THE_CONFIG.contains(&module) => {}
            [module, leaf] if let Some((_, name)) = OUTER.iter().find(|row| row.0 == module) => {
                push(format!("{name}.{leaf}"), tensor.clone())?
            }
            ["blk", layer, module, leaf]
                if let Some((_, names)) = BLOCK.iter().find(|row| row.0 == module) =>
            {
                let heads = match (&*architecture, module) {
                    ("llama", "attn_q") => setting("head_count"),
                    ("llama", "attn_k") => setting("head_count_kv").or(setting("head_count")),
                    _ => None,
                };
                let tensor = heads
                    .map_or(Ok(tensor.clone()), |heads| unpermuted(tensor, heads))
                    .map_err(|error| error.at_key(&entry.name))?;
                push(
                    known(
                        &theirs,
                        names.iter().map(|name| format!("model.layers.{layer}.{name}.{leaf}")),
                    ),
                    tensor,
                )?
            }
            ["blk", layer, module, number, "weight"] if let Some(row) = matrix(module) => {
                push(expert(layer, number, row), tensor.clone())?
            }
            ["blk", layer, module, "weight"]
                if let (Some(row), [count, shape @ ..]) = (matrix(module), tensor.shape()) =>
            {
                // transformers 5 can keep the experts stacked, with gate and up side by side.
                let stacked = |name: &str| {
                    Some(format!("model.layers.{layer}.mlp.experts.{name}"))
                        .filter(|name| theirs.contains_key(&**name))
                };
                match (
                    row.0,
                    stacked("down_proj"),
                    stacked("gate_up_proj"),
                    own.get(&*entry.name.replace("gate", "up")),
                ) {
                    ("ffn_down", Some(name), ..) => push(name, tensor.clone())?,
                    ("ffn_gate", _, Some(name), Some(up)) => push(
                        name,
                        Tensor::concat(&[cast(tensor, DType::F32)?, cast(up, DType::F32)?], 1)?,
                    )?,
                    ("ffn_up", _, Some(_), _) => {}
                    _ => (0..(*count).min(tensor.element_count())).try_for_each(|at| {
                        push(
                            expert(layer, &at.to_string(), row),
                            tensor.cut(at * (tensor.element_count() / count), shape)?,
                        )
                    })?,
                }
            }
            _ => renamed.push(entry.clone()),
        }
    }
    // A GGUF leaves out a head that is the embedding.
    let embedding = renamed.iter().find(|entry| entry.name == "model.embed_tokens.weight");
    let head = embedding
        .filter(|_| theirs.contains_key("lm_head.weight") && !own.contains_key("output.weight"));
    renamed.extend(head.map(|embedding| embedding.renamed("lm_head.weight")));
    Ok(renamed)
}

fn by_name(entries: &[Entry]) -> HashMap<&str, &Tensor> {
    entries.iter().map(|entry| (&*entry.name, &entry.tensor)).collect()
}

/// The one of `names` that the original has, or else the first.
fn known(
    original: &HashMap<&str, &Tensor>,
    mut names: impl Iterator<Item = String> + Clone,
) -> String {
    names
        .clone()
        .find(|name| original.contains_key(&**name))
        .or_else(|| names.next())
        .unwrap_or_default()
}

/// llama.cpp rotates neighbouring rows of a head, where transformers pairs its two halves.
fn unpermuted(tensor: &Tensor, heads: u64) -> Result<Tensor> {
    let rows = tensor
        .shape()
        .first()
        .copied()
        .filter(|rows| heads > 0 && *rows > 0 && rows.is_multiple_of(heads.saturating_mul(2)));
    let rows = rows.ok_or_else(|| Error::damaged(format!("{tensor} is not {heads} heads")))?;
    // Whole rows move, so they are moved as bytes, and their blocks stay as they are.
    let bytes = tensor.bytes();
    let by_pair =
        Tensor::stored(DType::U8, &[heads, rows / heads / 2, 2, bytes.len() / rows], &bytes, 0)?;
    match tensor.fault() {
        Some(_) => Ok(tensor.clone()),
        None => by_pair.permuted(&[0, 2, 1, 3])?.window(tensor.dtype(), tensor.shape(), 0),
    }
}
