//! The differences of tensors, summed up by layer or by kind.

use ckpt_numeric::Difference;
use indexmap::IndexMap;
use serde::Serialize;

use super::Compared;
use crate::model::serialize_float;
use crate::ops::stats::Grouping;
use crate::text::natural_order;

/// How a group of tensors that both checkpoints have differs. The figures are as a
/// [`TensorChange`](super::TensorChange)'s, of all the values that were compared.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GroupChange {
    /// Such as `model.layers.3`.
    pub name: String,
    /// How many tensors it has.
    pub tensor_count: usize,
    /// How many of them differ.
    pub changed: usize,
    /// How many have the same values, whatever their dtypes.
    pub unchanged: usize,
    /// The greatest `|a - b|`.
    #[serde(serialize_with = "serialize_float")]
    pub max_abs: Option<f64>,
    /// `‖a - b‖ / ‖a‖`.
    #[serde(serialize_with = "serialize_float")]
    pub rel_l2: Option<f64>,
    /// The cosine of the angle between the two sides, unless one is all zero.
    pub cosine: Option<f64>,
    /// The share of values that differ by more than the tolerance, from 0 to 1.
    pub share_changed: Option<f64>,
    /// How many values are NaN or infinite on one side, and something else on the other.
    pub non_finite: Option<u64>,
}

/// The groups, in the order of their names.
pub(super) fn sum(compared: &[Compared<'_>], grouping: Grouping) -> Vec<GroupChange> {
    let mut members = IndexMap::<String, Vec<_>>::new();
    for one in compared {
        members.entry(grouping.of(&one.pair[0].name)).or_default().push(one);
    }
    members.sort_by(|a, _, b, _| natural_order(a, b));
    let group = |(name, members): (String, Vec<&Compared<'_>>)| {
        let values = super::total(members.iter().copied());
        GroupChange {
            name,
            tensor_count: members.len(),
            changed: members.iter().filter(|one| one.is_changed).count(),
            unchanged: members.iter().filter(|one| one.has_the_same_values()).count(),
            max_abs: values.as_ref().map(Difference::max_abs),
            rel_l2: values.as_ref().map(Difference::rel_l2),
            cosine: values.as_ref().and_then(Difference::cosine),
            share_changed: values.as_ref().map(super::share_changed),
            non_finite: values.as_ref().map(Difference::non_finite),
        }
    };
    members.into_iter().map(group).collect()
}
