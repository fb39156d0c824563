//! Making one tensor of the pieces that model-parallel ranks hold.

use serde::Deserialize;

use super::replicas;
use crate::error::{Error, Result};
use crate::model::Tensor;
use crate::wording::{Setting, text};

/// How the pieces of a tensor make the whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MergeRule {
    /// Side by side along an axis.
    Axis(usize),
    /// Each piece is this many equal parts along the axis, such as its q, k and v. The whole is
    /// all first parts, then all second parts, and so on.
    Fused { axis: usize, parts: u64 },
    /// A fused weight whose heads have this many rows. Whole or in pieces, it is four
    /// groups of a q, a v and a k, but it was cut with each head's three side by side.
    GroupedHeads { head_size: u64 },
    /// Every piece is the whole, and they must agree.
    Replicated,
    /// The pieces add up to the whole.
    Summed,
    /// The first piece is taken for the whole, whatever the others are.
    First,
}

impl MergeRule {
    pub fn apply(self, pieces: &[Tensor]) -> Result<Tensor> {
        // An index alone gives only names.
        if let Some(undescribed) = pieces.iter().find(|piece| !piece.has_shape()) {
            return Ok(undescribed.clone());
        }
        match self {
            Self::Axis(axis) => Tensor::concat(pieces, axis),
            Self::Fused { axis, parts } => {
                let part = |number: u64, piece: &Tensor| match piece.shape().get(axis) {
                    Some(size) if size % parts == 0 => {
                        piece.narrow(axis, number * (size / parts), size / parts)
                    }
                    _ => Err(Error::unsupported(format!(
                        "{piece} is not {parts} equal parts along axis {axis}"
                    ))
                    .with_help(text!(
                        "its merge rule does not fit; give another with {}",
                        Setting::MergeRules
                    ))),
                };
                let in_order = (0..parts)
                    .flat_map(|number| pieces.iter().map(move |piece| part(number, piece)));
                Tensor::concat(&in_order.collect::<Result<Vec<_>>>()?, axis)
            }
            Self::GroupedHeads { head_size } => {
                let width = pieces[0].shape().last().copied().unwrap_or(0);
                let head = head_size.saturating_mul(width).max(1);
                let swap = |tensor: &Tensor, a: u64, b: u64| {
                    tensor.cut(0, &[4, a, b, head])?.permuted(&[0, 2, 1, 3])
                };
                let heads = |tensor: &Tensor| tensor.element_count() / head / 12;
                let by_head = Tensor::chain(
                    &pieces
                        .iter()
                        .map(|piece| swap(piece, 3, heads(piece)))
                        .collect::<Result<Vec<_>>>()?,
                )?;
                swap(&by_head, heads(&by_head), 3)?.cut(0, Tensor::concat(pieces, 0)?.shape())
            }
            Self::Replicated => replicas::agreed(pieces),
            Self::Summed => replicas::summed(pieces),
            Self::First => replicas::agreed(&pieces[..1]),
        }
    }
}
