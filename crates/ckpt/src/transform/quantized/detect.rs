//! Telling which tensors are quantized, from names and dtypes alone, so that it costs no read.
//!
//! Casts, exports, shape checks and notes ask this, and the schemes decode only what it finds.

use ckpt_numeric::Class;
use foldhash::HashSet;

use super::bitsandbytes;
use crate::model::{Entry, Tensor, key};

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

/// The ends of the names of the codes and scales of a tensor that has all the experts of a layer.
const FUSED_ENDS: &[&str] = &["_scale_inv", "_proj_scale", "_proj_blocks", "_proj_scales"];

pub struct Detection<'a> {
    entries: &'a [Entry],
    /// Those whose weight is quantized.
    modules: HashSet<&'a str>,
    /// Whether there is a bitsandbytes state anywhere. Looking for one by each tensor is slow.
    pub(super) has_state: bool,
}

impl<'a> Detection<'a> {
    pub fn of(entries: &'a [Entry]) -> Self {
        Self {
            entries,
            modules: entries.iter().filter_map(quantized_module).collect(),
            has_state: entries.iter().any(|entry| bitsandbytes::is_state(&entry.name)),
        }
    }

    /// For each entry, whether it is a quantized weight or one of the tensors that decode it.
    pub fn members(&self) -> Vec<bool> {
        self.entries.iter().map(|entry| self.is_member(entry)).collect()
    }

    /// Whether any entry's stored values are codes or scales, and not the numbers of a weight.
    pub fn has_codes(&self) -> bool {
        let has_codes =
            |entry: &Entry| self.is_member(entry) || entry.tensor.dequantized().is_some();
        self.entries.iter().any(has_codes)
    }

    /// Whether a scheme may take a tensor for a weight's codes, if it finds the scales for them.
    pub(super) fn may_be_codes(&self, leaf: &str, tensor: &Tensor) -> bool {
        is_narrow(tensor) || tensor.dequantized().is_some() || self.has_state || leaf == "qweight"
    }

    /// A module's `bias` is added after decoding, so it is an ordinary tensor.
    fn is_member(&self, entry: &Entry) -> bool {
        let decodes = |leaf: &str| {
            leaf == "biases"
                || WEIGHTS.contains(&leaf)
                || ["weight_", "scale", "zero", "g_idx"].iter().any(|part| leaf.contains(part))
        };
        let (module, leaf) = key::split_leaf(&entry.name);
        // bitsandbytes keeps its state under the weight: `weight.absmax`.
        let under_weight = entry
            .name
            .rsplit_once(".weight.")
            .is_some_and(|(module, _)| self.modules.contains(module));
        let fused = FUSED_ENDS.iter().any(|end| leaf.ends_with(end));
        decodes(leaf) && self.modules.contains(module)
            || under_weight
            || fused
            || SCALES.contains(&leaf)
    }
}

/// The module whose weight `entry` shows to be quantized.
fn quantized_module(entry: &Entry) -> Option<&str> {
    // A 4-bit bitsandbytes weight can be labelled BF16, and only its state gives it away.
    if let Some((module, _)) = entry.name.split_once(".weight.quant_state.") {
        return Some(module);
    }
    let (module, leaf) = key::split_leaf(&entry.name);
    is_narrow_weight(leaf, &entry.tensor).then_some(module)
}

pub(super) fn is_narrow_weight(leaf: &str, tensor: &Tensor) -> bool {
    is_narrow(tensor) && WEIGHTS.contains(&leaf)
}

fn is_narrow(tensor: &Tensor) -> bool {
    let dtype = tensor.dtype();
    matches!(dtype.class(), Class::Signed | Class::Unsigned | Class::Minifloat)
        && dtype.block_bytes() <= 4
}
