//! Which modules a save has, and how its ranks cut their tensors.

use super::{FIRST_LAYER, Settings};
use crate::model::key;
use crate::transform::merge::MergeRule;

impl Settings {
    /// The numbers of the modules that have weights of their own.
    pub fn modules(&self) -> impl Iterator<Item = u64> + use<> {
        let layers = self.count("num_layers").map(|layers| layers.min(u32::MAX.into()));
        let has_head = self.0.is_on("no_weight_tying");
        layers.into_iter().flat_map(move |layers| {
            let last = [layers + 3].into_iter().chain(has_head.then_some(layers + 4));
            [0].into_iter().chain(FIRST_LAYER..FIRST_LAYER + layers).chain(last)
        })
    }

    /// How the ranks' pieces of `name`, of the shape `piece`, make the whole, if that is known.
    pub fn rule(&self, name: &str, piece: &[u64]) -> Option<MergeRule> {
        if !self.are_complete() {
            return None;
        }
        // An optimizer's moments are named after their parameter, and cut like it.
        let mut parts = name.rsplit('.').skip_while(|part| !matches!(*part, "weight" | "bias"));
        let (Some(leaf), Some(module)) = (parts.next(), parts.next()) else {
            return key::ends_with(name, "inv_freq").then_some(MergeRule::Replicated);
        };
        let is_gated =
            self.0.text("activation").is_some_and(|it| it.ends_with("glu") || it == "bilinear");
        let has_key_groups = self
            .count("num_kv_heads")
            .is_some_and(|heads| Some(heads) != self.count("num_attention_heads"));
        let is_narrow =
            piece.get(1).zip(self.count("hidden_size")).is_some_and(|(&own, whole)| own < whole);
        match (module, leaf) {
            ("linear1" | "dense_h_to_4h", _) if is_gated => None,
            ("query_key_value", _) if has_key_groups => None,
            // The default of `output_layer_parallelism` has changed, so only the shape tells.
            ("final_linear", "weight") if is_narrow => Some(MergeRule::Axis(1)),
            (
                "word_embeddings" | "final_linear" | "query_key_value" | "linear1"
                | "dense_h_to_4h" | "qk_layernorm",
                _,
            ) => Some(MergeRule::Axis(0)),
            ("dense" | "linear2" | "dense_4h_to_h", "weight") => Some(MergeRule::Axis(1)),
            // With a parallel residual, each rank adds its bias before the ranks' results are summed.
            ("dense" | "linear2" | "dense_4h_to_h", _) if self.0.is_on("gpt_j_residual") => {
                Some(MergeRule::Summed)
            }
            ("dense" | "linear2" | "dense_4h_to_h" | "position_embeddings", _) => {
                Some(MergeRule::Replicated)
            }
            _ => module.ends_with("norm").then_some(MergeRule::Replicated),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Value;

    #[test]
    fn the_shape_says_how_the_head_is_cut() {
        let sizes = ["hidden_size", "seq_length"].map(|name| (Value::text(name), Value::Int(32)));
        let settings = Settings::of(&[Value::map(sizes)]);
        let rule = |piece: [u64; 2]| settings.rule("6.final_linear.weight", &piece);
        assert_eq!(rule([256, 32]), Some(MergeRule::Axis(0)));
        assert_eq!(rule([512, 16]), Some(MergeRule::Axis(1)));
    }
}
