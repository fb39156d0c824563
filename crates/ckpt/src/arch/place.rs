//! The one parser of the numbers in a tensor's name.

use crate::model::key;

/// Where a tensor's name puts it in a model, by its first number.
///
/// ```
/// let place = ckpt::Place::of("model.layers.3.experts.7.w1.weight").unwrap();
/// assert_eq!((place.stack, place.layer, &*place.kind), ("model.layers", 3, "experts.*.w1.weight"));
/// assert!(ckpt::Place::of("lm_head.weight").is_none());
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Place<'a> {
    /// The key of the numbered list of modules that it is in.
    pub stack: &'a str,
    /// Its module's number there.
    pub layer: u64,
    /// The rest of the name, with a `*` for each further number, such as an expert's.
    pub kind: String,
}

/// What lists of a transformer's layers are called.
const STACKS: &[&str] = &["layers", "layer", "h", "blk", "blocks", "block"];
/// Flax and TensorFlow number a module as `layer_3`, and many LoRAs have `_` for every dot.
const JOINTS: [char; 3] = ['.', '_', '/'];

impl<'a> Place<'a> {
    /// The place of `name`, if one of its parts is a number, or else if it has such as `blocks_3`.
    pub fn of(name: &'a str) -> Option<Self> {
        let (stack, layer, rest) = Self::split(name)?;
        let is_dotted = name.split('.').any(key::is_number);
        let joints: &[char] = if is_dotted { &['.'] } else { &JOINTS };
        let kind =
            rest.split_inclusive(joints).flat_map(|part| match part.trim_end_matches(joints) {
                number if key::is_number(number) => ["*", &part[number.len()..]],
                _ => [part, ""],
            });
        Some(Self { stack, layer, kind: kind.collect() })
    }

    /// The stack, the layer and the rest of `name` as it is.
    pub(crate) fn split(name: &'a str) -> Option<(&'a str, u64, &'a str)> {
        first_number(name, &['.'], |_| true).or_else(|| first_number(name, &JOINTS, is_a_stack))
    }

    /// As [`Self::split`], only for a tensor inside a module of a transformer's layer. Other lists
    /// may have holes: a `Sequential` has no tensors at its activations.
    pub(crate) fn in_a_layer(name: &'a str) -> Option<(&'a str, u64, &'a str)> {
        let found = first_number(name, &['.'], |_| true);
        found.filter(|(stack, _, rest)| is_a_stack(stack) && rest.contains('.'))
    }

    /// The start of `name`, up to the end of its layer's number.
    pub(crate) fn layer_name(name: &'a str) -> Option<&'a str> {
        let (_, _, rest) = Self::split(name)?;
        Some(name[..name.len() - rest.len()].trim_end_matches(JOINTS))
    }

    /// The number of the expert that `name` is in, if each expert has tensors of its own.
    pub(crate) fn expert(name: &str) -> Option<u64> {
        let (_, _, rest) = Place::split(name)?;
        // Early GGUFs numbered the experts as in `blk.0.ffn_up.3.weight`.
        let has_experts = |list: &str| key::ends_with(list, "experts") || list.starts_with("ffn_");
        first_number(rest, &['.'], has_experts).map(|(_, expert, _)| expert)
    }
}

fn is_a_stack(name: &str) -> bool {
    name.rsplit(JOINTS).next().is_some_and(|word| STACKS.contains(&word))
}

/// What is before the first number whose list `accepts` takes, the number, and what is after it.
fn first_number<'a>(
    name: &'a str,
    joints: &[char],
    accepts: impl Fn(&str) -> bool,
) -> Option<(&'a str, u64, &'a str)> {
    let mut start = 0usize;
    for part in name.split(joints) {
        let list = &name[..start.saturating_sub(1)];
        let end = start + part.len();
        if let Ok(number) = part.parse()
            && accepts(list)
        {
            return Some((list, number, name.get(end + 1..).unwrap_or("")));
        }
        start = end + 1;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_counts_as_a_whole_part_or_after_a_word_for_layers() {
        let parts = |name| Place::of(name).map(|place| (place.stack, place.layer, place.kind));
        assert_eq!(parts("0.weight"), Some(("", 0, "weight".to_owned())));
        assert_eq!(parts("gates.12"), Some(("gates", 12, String::new())));
        assert_eq!(
            parts("unet_2_blocks_3_ff_0.down"),
            Some(("unet_2_blocks", 3, "ff_*.down".to_owned()))
        );
        assert_eq!(parts("layer_1.h.2.ln_1.bias"), Some(("layer_1.h", 2, "ln_1.bias".to_owned())));
        for name in ["", "ln_1.bias", "conv1.weight", "a..b", "h.99999999999999999999.weight"] {
            assert_eq!(parts(name), None, "{name}");
        }
    }

    #[test]
    fn an_expert_is_numbered_within_its_layer() {
        assert_eq!(Place::expert("model.layers.3.mlp.experts.7.up_proj.weight"), Some(7));
        assert_eq!(Place::expert("blk.0.ffn_up.3.weight"), Some(3));
        assert_eq!(Place::expert("encoder.block.0.layer.1.wi.weight"), None);
    }
}
