//! Telling which tensors make up a quantized weight, from names and dtypes alone.

use ckpt_numeric::Class;
use foldhash::HashSet;

use crate::model::{Entry, Tensor};

/// What a quantized weight is called within its module.
const WEIGHTS: &[&str] = &["weight", "qweight", "weight_packed", "W_q"];
/// Names that mean a scale wherever they are. The weight may be in a shard that was not opened.
const SCALES: &[&str] = &[
    "weight_scale",
    "weight_scale_2",
    "weight_scale_inv",
    "weight_global_scale",
    "weight_zero_point",
    "scale_weight",
    "scale_input",
    "in_scale",
    "input_scale",
    "input_global_scale",
    "SCB",
];

/// For each entry, whether it is a quantized weight or one of the tensors that decode it.
///
/// A module's `bias` is added after decoding, so it is an ordinary tensor.
pub fn members(entries: &[Entry]) -> Vec<bool> {
    let modules: HashSet<&str> = entries.iter().filter_map(quantized_module).collect();
    let decodes = |leaf: &str| {
        leaf == "biases"
            || WEIGHTS.contains(&leaf)
            || ["weight_", "scale", "zero", "g_idx"].iter().any(|part| leaf.contains(part))
    };
    let is_member = |entry: &Entry| {
        let (module, leaf) = split(&entry.name);
        // bitsandbytes keeps its state under the weight: `weight.absmax`.
        let under_weight =
            entry.name.rsplit_once(".weight.").is_some_and(|(module, _)| modules.contains(module));
        let fused = leaf.ends_with("_scale_inv") || leaf.ends_with("_proj_scale");
        decodes(leaf) && modules.contains(module) || under_weight || fused || SCALES.contains(&leaf)
    };
    entries.iter().map(is_member).collect()
}

/// The module whose weight `entry` shows to be quantized.
fn quantized_module(entry: &Entry) -> Option<&str> {
    // A 4-bit bitsandbytes weight can be labelled BF16, and only its state gives it away.
    if let Some((module, _)) = entry.name.split_once(".weight.quant_state.") {
        return Some(module);
    }
    let (module, leaf) = split(&entry.name);
    is_narrow_weight(leaf, &entry.tensor).then_some(module)
}

pub fn is_narrow_weight(leaf: &str, tensor: &Tensor) -> bool {
    let is_narrow =
        matches!(tensor.dtype().class(), Class::Signed | Class::Unsigned | Class::Minifloat);
    is_narrow && tensor.dtype().block_bytes() <= 4 && WEIGHTS.contains(&leaf)
}

fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}
