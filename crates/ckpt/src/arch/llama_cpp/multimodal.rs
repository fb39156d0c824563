//! The architectures that llama.cpp has for the text model of a vision-language model, so that its
//! vision tower can be put before it.

use ckpt_numeric::DType;

use super::rotary::{SECTIONS_KEY, four_sections};
use super::{ARCHITECTURE, Keys};
use crate::arch::Config;
use crate::model::{Value, key};

/// The `model_type` of the whole, the text model's architecture by itself, and that within the whole.
const ARCHITECTURES: &[(&str, &str, &str)] = &[
    ("mistral3", "llama", "mistral3"),
    ("qwen2_vl", "qwen2", "qwen2vl"),
    ("qwen2_5_vl", "qwen2", "qwen2vl"),
    ("qwen3_vl", "qwen3", "qwen3vl"),
    ("qwen3_vl_moe", "qwen3moe", "qwen3vlmoe"),
];

/// Makes `keys`, which are those of a text model by itself, those of the text model of `whole`.
pub fn set_within(keys: &mut Keys, whole: &Config) {
    let is_it = |(model_type, alone, _): &&(&str, &str, &str)| {
        whole.model_type() == Some(model_type)
            && keys.get(ARCHITECTURE).and_then(Value::as_str) == Some(alone)
    };
    let Some(&(_, alone, within)) = ARCHITECTURES.iter().find(is_it) else { return };
    if alone.starts_with("qwen") {
        let stated = ["rope_scaling.mrope_section", "rope_parameters.mrope_section"];
        let stated = stated.iter().find_map(|path| whole.get_for_text(path)?.as_sizes());
        // llama.cpp has no default for them, and on text the plain architecture computes the same.
        let Some(sections) = stated else { return };
        keys.set(key::join(alone, SECTIONS_KEY), four_sections(&sections), Some(DType::I32));
    }
    if alone.starts_with("qwen3") {
        let layers = whole.get("vision_config.deepstack_visual_indexes").and_then(Value::as_list);
        // transformers' default is three layers.
        keys.count(key::join(alone, "n_deepstack_layers"), layers.map_or(3, <[_]>::len) as u64);
    }
    keys.move_section(alone, within);
    keys.text(ARCHITECTURE, within);
}

/// Whether the architecture `stated` is `alone`, by itself or within a vision-language model.
pub(super) fn is_or_holds(stated: &str, alone: &str) -> bool {
    stated == alone || ARCHITECTURES.iter().any(|row| (row.1, row.2) == (alone, stated))
}
