//! What one rank calls its piece of a tensor, and how the pieces make the whole.

use crate::error::{Error, Result};
use crate::model::{Entry, key};
use crate::transform::merge::MergeRule;

pub const EMBEDDING: &str = "embedding.word_embeddings.weight";
pub const HEAD: &str = "output_layer.weight";
pub(super) const LAYERS: &str = "decoder.layers.";
const EXPERTS: &str = "mlp.experts.";

/// Transformer Engine's scales and histories for FP8, which are no weights.
pub fn is_extra_state(name: &str) -> bool {
    name.contains("._extra_state")
}

/// A name in a rank's state dict. Layers and experts count from 0 on each rank.
pub struct Local<'a> {
    pub layer: Option<u64>,
    pub expert: Option<u64>,
    /// The name within the layer or the expert, or else all of it.
    rest: &'a str,
}

impl<'a> Local<'a> {
    pub fn of(name: &'a str) -> Self {
        let Some((layer, rest)) = name.strip_prefix(LAYERS).and_then(numbered) else {
            return Self { layer: None, expert: None, rest: name };
        };
        let of_expert = rest.strip_prefix(EXPERTS).and_then(|rest| {
            if let Some(sequential) = rest.strip_prefix("local_experts.") {
                return numbered(sequential);
            }
            // Transformer Engine's grouped layers have `linear_fc1.weight0`.
            let plain = rest.trim_end_matches(|letter: char| letter.is_ascii_digit());
            Some((rest[plain.len()..].parse::<u32>().ok()?.into(), plain))
        });
        let (expert, rest) = of_expert.map_or((None, rest), |(expert, rest)| (Some(expert), rest));
        Self { layer: Some(layer), expert, rest }
    }

    /// Whether it is in a list of layers or experts whose order over the ranks is not known.
    pub fn is_in_another_list(&self) -> bool {
        let is_listed = self.rest.split('.').any(|part| matches!(part, "layers" | "experts"));
        is_listed && (!self.rest.starts_with("mtp.") || self.rest.contains(EXPERTS))
    }

    /// The name in the whole model, given the numbers that the rank's first layer and expert have there.
    pub fn in_model(&self, first_layer: u64, first_expert: u64) -> String {
        let Self { layer, expert, rest } = self;
        match (layer.map(|it| it + first_layer), expert.map(|it| it.saturating_add(first_expert))) {
            (Some(layer), Some(expert)) => {
                format!("{LAYERS}{layer}.{EXPERTS}experts.{expert}.{rest}")
            }
            (Some(layer), None) => format!("{LAYERS}{layer}.{rest}"),
            _ => (*rest).to_owned(),
        }
    }
}

fn numbered(name: &str) -> Option<(u64, &str)> {
    let (number, rest) = name.split_once('.')?;
    Some((number.parse::<u32>().ok()?.into(), rest))
}

/// Each expert's weight in `entry`, if that is of the old `GroupedMLP`, and else `entry` itself.
///
/// That module keeps a rank's `experts` end to end and transposed, whatever shape it gives them.
pub fn ungrouped(entry: Entry, experts: u64) -> Result<Vec<Entry>> {
    let grouped = entry.name.rsplit_once("mlp.experts.weight");
    let (Some((layer, number @ ("1" | "2"))), &[rows, columns]) = (grouped, entry.tensor.shape())
    else {
        return Ok(vec![entry]);
    };
    let divided = if number == "1" { columns } else { rows };
    if experts == 0 || divided == 0 || !divided.is_multiple_of(experts) || experts > u16::MAX.into()
    {
        let message = format!("{} does not divide among {experts} experts", entry.tensor);
        return Err(Error::damaged(message).at_key(&entry.name));
    }
    let shape = if number == "1" { [rows, columns / experts] } else { [rows / experts, columns] };
    let own = |expert: u64| {
        let tensor = entry.tensor.cut(expert * shape[0] * shape[1], &shape)?.permuted(&[1, 0])?;
        Ok(Entry::new(format!("{layer}{EXPERTS}linear_fc{number}.weight{expert}"), tensor))
    };
    (0..experts).map(own).collect()
}

/// How tensor parallelism cuts the tensor of this name, if that is known.
pub fn cut(name: &str, is_gated: bool) -> Option<MergeRule> {
    let is_one_of = |ends: &[&str]| ends.iter().any(|end| key::ends_with(name, end));
    if is_one_of(&[EMBEDDING, HEAD, "linear_qkv.weight", "linear_qkv.bias"]) {
        Some(MergeRule::Axis(0))
    } else if is_one_of(&["linear_fc1.weight", "linear_fc1.bias"]) {
        // Each rank has its own gate rows, and then its own up rows.
        Some(if is_gated { MergeRule::Fused { axis: 0, parts: 2 } } else { MergeRule::Axis(0) })
    } else if is_one_of(&["linear_proj.weight", "linear_fc2.weight"]) {
        Some(MergeRule::Axis(1))
    } else {
        let whole =
            ["linear_proj.bias", "linear_fc2.bias", "position_embeddings.weight", "gate_weight"];
        let is_whole = is_one_of(&whole)
            || ["layernorm.", ".layer_norm_", ".router."].iter().any(|part| name.contains(part));
        is_whole.then_some(MergeRule::Replicated)
    }
}
