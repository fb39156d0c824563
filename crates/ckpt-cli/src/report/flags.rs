//! Which tensors the top of a page names. `check` finds damage, and passes any finite value.

use std::collections::HashMap;

use ckpt::{Checked, Class, FindingKind, FlagKind, Place, Statistics, Stats};
use ckpt_numeric::median;

/// A sound model's norms and biases can be ten times off those of its other layers.
const GRAVE_AMONG_LAYERS: f64 = 50.0;
/// Its matrices are seldom that much larger.
const GRAVE_FOR_A_LARGER_MATRIX: f64 = 10.0;
/// Weights of different kinds lie further apart than those of one kind.
const GRAVE_AMONG_WEIGHTS: f64 = 1000.0;
const MIN_WEIGHTS: usize = 3;

pub struct Flagged<'a> {
    pub name: &'a str,
    pub concern: Concern,
    pub message: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Concern {
    NonFinite,
    Magnitude,
    AllZero,
    /// It stands out no more than some do in sound models.
    Slight,
}

/// The root mean square that is usual for each group of tensors.
struct Usual<K>(HashMap<K, f64>);

impl<K: Eq + std::hash::Hash> Usual<K> {
    /// Groups of fewer than `min` have none. Tensors that are all zero do not count.
    fn of<'a>(tensors: &'a [Stats], min: usize, group: impl Fn(&'a Stats) -> Option<K>) -> Self {
        let mut groups = HashMap::<K, Vec<f64>>::new();
        for stats in tensors {
            if let Some((key, rms)) = group(stats).zip(stats.rms().filter(|rms| *rms > 0.0)) {
                groups.entry(key).or_default().push(rms);
            }
        }
        let enough = groups.into_iter().filter(|(_, all)| all.len() >= min);
        Self(enough.filter_map(|(key, all)| Some((key, median(all)?))).collect())
    }

    /// How many times the usual `stats` is.
    fn factor(&self, key: Option<K>, stats: &Stats) -> Option<f64> {
        Some(stats.rms()? / self.0.get(&key?)?)
    }
}

/// The same tensor in each layer.
fn kind(stats: &Stats) -> Option<(&str, String)> {
    Place::of(&stats.name).map(|place| (place.stack, place.kind))
}

fn is_a_matrix(stats: &Stats) -> bool {
    stats.tensor.as_ref().is_some_and(|tensor| tensor.shape().len() > 1)
}

/// Matrices are held against matrices, and vectors against vectors. Eight-bit floats are left out,
/// since their scales are elsewhere.
fn rank_of_weight(stats: &Stats) -> Option<bool> {
    let is_plain = matches!(stats.tensor.as_ref()?.dtype().class(), Class::Float | Class::Block);
    (is_plain && stats.name.ends_with("weight")).then(|| is_a_matrix(stats))
}

/// Each tensor that stands out, once, in the order of `statistics`.
pub fn flagged<'a>(statistics: &'a Statistics, checked: &Checked) -> Vec<Flagged<'a>> {
    let by_kind = Usual::of(&statistics.tensors, 1, kind);
    let by_rank = Usual::of(&statistics.tensors, MIN_WEIGHTS, rank_of_weight);
    // The check tells a mask from a weight, so its word on NaN and Inf stands, where it has one.
    let is_judged = checked.findings.iter().any(|finding| finding.kind == FindingKind::NonFinite);
    let concern = |stats: &Stats| {
        let flag = |kind| Some(stats.flags.iter().find(|flag| flag.kind == kind)?.message.clone());
        let among_layers = by_kind.factor(kind(stats), stats);
        if let Some(message) = flag(FlagKind::NonFinite) {
            return (!is_judged).then_some((Concern::NonFinite, message));
        }
        if let Some(message) = flag(FlagKind::AllZero) {
            // A bias may be zero, if it is so in every layer.
            let is_a_weight = is_a_matrix(stats) || stats.name.ends_with("weight");
            return (is_a_weight || among_layers.is_some()).then_some((Concern::AllZero, message));
        }
        let outlier = flag(FlagKind::Outlier);
        let most = if is_a_matrix(stats) { GRAVE_FOR_A_LARGER_MATRIX } else { GRAVE_AMONG_LAYERS };
        let is_far = among_layers.is_some_and(|it| it >= most || it <= 1.0 / GRAVE_AMONG_LAYERS);
        // A tensor outside the layers has none of its kind to be an outlier among.
        let oversized = by_rank.factor(rank_of_weight(stats), stats);
        let oversized = oversized.filter(|factor| *factor >= GRAVE_AMONG_WEIGHTS);
        let oversized = oversized.map(|it| format!("{} larger than the median weight", times(it)));
        let grave = if is_far { outlier.clone() } else { None };
        match grave.or(oversized).or_else(|| flag(FlagKind::OverflowsF16)) {
            Some(message) => Some((Concern::Magnitude, message)),
            None => outlier.map(|message| (Concern::Slight, message)),
        }
    };
    let flagged = |stats: &'a Stats| {
        concern(stats).map(|(concern, message)| Flagged { name: &stats.name, concern, message })
    };
    statistics.tensors.iter().filter_map(flagged).collect()
}

/// `41×`, or `3e7×`.
pub fn times(factor: f64) -> String {
    if factor < 1e6 { format!("{factor:.0}×") } else { format!("{factor:.0e}×") }
}
