//! A layer that stands out at some save.

use std::cmp::Ordering;

use serde::Serialize;

/// A layer that stands out at one save of a [`History`](super::History).
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Alarm {
    /// The save's step.
    pub step: u64,
    /// The layer's name.
    pub layer: String,
    /// The tensor that has most to do with it.
    pub tensor: String,
    /// How it stands out.
    pub kind: AlarmKind,
    /// How many times the usual update it moved. `None` for NaN or Inf.
    pub factor: Option<f64>,
}

/// What an [`Alarm`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum AlarmKind {
    /// It has NaN, or Inf that is not a mask's.
    NonFinite,
    /// It moved much further than it used to.
    LayerJump,
    /// It has not moved before, and moved much further than the other layers.
    LayerOutlier,
    /// One tensor moved much further than it used to, though the layer as a whole did not.
    TensorJump,
}

impl Alarm {
    /// The graver comes first: by kind, as they are declared, and then by factor.
    pub(super) fn by_gravity(a: &Self, b: &Self) -> Ordering {
        let by_factor = b.factor.partial_cmp(&a.factor).unwrap_or(Ordering::Equal);
        (a.kind as u8).cmp(&(b.kind as u8)).then(by_factor)
    }
}
