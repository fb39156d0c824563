//! The lists that transformers works out from a layer's number, where a config leaves them out.
//!
//! The rules are those of each `configuration_*.py` in transformers 5.27. Newer models' configs
//! have the lists.

use super::Sheet;
use crate::model::Value;

pub const KINDS: &str = "layer_types";
pub const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";
const LINEAR: &str = "linear_attention";

/// Families whose every nth layer has full attention: the setting for n, its default, and what
/// the other layers have.
const PERIODIC: &[(&[&str], &str, u64, &str)] = &[
    (&["gemma2", "gpt_oss", "vaultgemma"], "", 2, SLIDING),
    (&["gemma3_text"], "sliding_window_pattern", 6, SLIDING),
    (&["gemma3n_text"], "", 5, SLIDING),
    (&["gemma4_text", "gemma4_unified_text"], "", 6, SLIDING),
    (&["cohere2", "exaone4", "exaone_moe"], "sliding_window_pattern", 4, SLIDING),
    (&["olmo3"], "", 4, SLIDING),
    (&["afmoe"], "global_attn_every_n_layers", 4, SLIDING),
    (&["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], "full_attention_interval", 4, LINEAR),
];

/// Families whose last layer gets full attention, whatever the config says.
pub const ENDING_IN_FULL: &[&str] = &["gemma4_text", "gemma4_unified_text"];

pub fn spell_out(sheet: &mut Sheet) {
    let period = |sheet: &Sheet, name, usual| sheet.whole(name).filter(|n| *n > 0).unwrap_or(usual);
    let is_llama_4 = sheet.family == "llama4_text";
    if (is_llama_4 || sheet.family == "smollm3") && sheet.list("no_rope_layers").is_none() {
        let period = period(sheet, "no_rope_layer_interval", 4);
        let rotates = |layer: u64| !(layer + 1).is_multiple_of(period);
        sheet.set_each("no_rope_layers", |_, layer| Value::Int(rotates(layer).into()));
    }
    if is_llama_4 && !sheet.settings.contains_key("moe_layers") {
        let step = period(sheet, "interleave_moe_layer_step", 1);
        let sparse = Vec::from_iter((step - 1..sheet.count).step_by(step as usize));
        sheet.settings.insert("moe_layers".to_owned(), Value::sizes(&sparse));
    }
    if let step @ 2.. = period(sheet, "decoder_sparse_step", 1) {
        let stated = sheet.settings.get("mlp_only_layers").and_then(Value::as_sizes);
        let stated = stated.unwrap_or_default();
        let is_dense = |layer: &u64| stated.contains(layer) || !(layer + 1).is_multiple_of(step);
        let dense = Vec::from_iter((0..sheet.count).filter(is_dense));
        sheet.settings.insert("mlp_only_layers".to_owned(), Value::sizes(&dense));
        sheet.settings.insert("decoder_sparse_step".to_owned(), Value::Int(1));
    }
    if let Some(cycle) = sheet.list("block_types").map(<[_]>::to_vec) {
        sheet.set_each("block_types", |_, layer| cycle[layer as usize % cycle.len()].clone());
    }
    if sheet.list(KINDS).is_none() {
        spell_out_kinds(sheet);
    }
    if ENDING_IN_FULL.contains(&&*sheet.family) {
        sheet.set_each(KINDS, |sheet, layer| match sheet.in_layer(KINDS, layer) {
            Some(kind) if layer + 1 < sheet.count => kind.clone(),
            _ => Value::text(FULL),
        });
    }
}

fn spell_out_kinds(sheet: &mut Sheet) {
    let family = sheet.family.clone();
    let kind = |is_full: bool, other: &str| Value::text(if is_full { FULL } else { other });
    let rotates = |sheet: &Sheet, layer| {
        sheet.in_layer("no_rope_layers", layer).and_then(Value::as_u64) != Some(0)
    };
    let slides = sheet.is_on("use_sliding_window") && sheet.is_on("sliding_window");
    if let Some((_, name, usual, other)) = PERIODIC.iter().find(|row| row.0.contains(&&*family)) {
        // EXAONE writes the period as a pattern, `LLLG`.
        let pattern = sheet.settings.get(*name).and_then(Value::as_str).map(|it| it.len() as u64);
        let period = sheet.whole(name).or(pattern).unwrap_or(*usual).max(1);
        sheet.set_each(KINDS, |_, layer| kind((layer + 1).is_multiple_of(period), other));
    } else if family.starts_with("modernbert") {
        let period = sheet.whole("global_attn_every_n_layers").unwrap_or(3).max(1);
        sheet.set_each(KINDS, |_, layer| kind(layer.is_multiple_of(period), SLIDING));
    } else if family == "llama4_text" {
        sheet.set_each(KINDS, |sheet, layer| kind(!rotates(sheet, layer), "chunked_attention"));
    } else if slides && family == "smollm3" {
        sheet.set_each(KINDS, |sheet, layer| kind(rotates(sheet, layer), SLIDING));
    } else if slides && let Some(limit) = sheet.whole("max_window_layers") {
        match &*family {
            "qwen3_moe" => {}
            "qwen2_moe" => {
                sheet.set_each(KINDS, |_, layer| kind(layer % 2 == 1 || layer >= limit, SLIDING))
            }
            _ => sheet.set_each(KINDS, |_, layer| kind(layer < limit, SLIDING)),
        }
    }
}
