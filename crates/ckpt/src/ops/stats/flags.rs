//! What a practitioner looks for in a table of statistics.

use ckpt_numeric::{Class, DType, median};
use foldhash::HashMap;
use serde::Serialize;

use super::Stats;
use crate::model::key;

/// The least magnitude that rounds to infinity in F16.
const F16_LIMIT: f64 = 65520.0;
/// With fewer, there is no telling which is the odd one.
const MIN_SIBLINGS: usize = 3;
/// Sound layers differ by a few times, and drift further with depth.
const MIN_FACTOR: f64 = 5.0;
const MIN_DEVIATIONS: f64 = 8.0;

/// Something that stands out in a tensor.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Flag {
    /// What it is.
    pub kind: FlagKind,
    /// The same in a few words, with its numbers.
    pub message: String,
}

/// What a [`Flag`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum FlagKind {
    /// It has NaN or infinite values.
    NonFinite,
    /// Every value is zero.
    AllZero,
    /// A cast to F16 would make a finite value infinite.
    #[serde(rename = "overflows-f16")]
    OverflowsF16,
    /// Its root mean square is far from that of the same tensor in the other layers.
    Outlier,
}

pub fn raise(tensors: &mut [Stats]) {
    let mut siblings = HashMap::<String, Vec<(usize, f64)>>::default();
    for (at, stats) in tensors.iter_mut().enumerate() {
        let dtype = stats.tensor.as_ref().map_or(DType::Unknown, |tensor| tensor.dtype());
        let is_real = matches!(dtype.class(), Class::Float | Class::Minifloat | Class::Block);
        let overflows = is_real && stats.max_abs().is_some_and(|max| max >= F16_LIMIT);
        let mut flag = |kind, message: String| stats.flags.push(Flag { kind, message });
        if stats.nan + stats.inf > 0 {
            let counts = [(stats.nan, "NaN"), (stats.inf, "Inf")]
                .into_iter()
                .filter(|(count, _)| *count > 0);
            flag(
                FlagKind::NonFinite,
                counts
                    .map(|(count, what)| format!("{count} {what}"))
                    .collect::<Vec<_>>()
                    .join(", "),
            );
        }
        let is_an_index = ["g_idx", "zero_point"].iter().any(|end| stats.name.ends_with(end));
        if stats.zeros == stats.count
            && !is_an_index
            && (stats.count > 1 || is_real && stats.count == 1)
        {
            flag(FlagKind::AllZero, "all zero".to_owned());
        }
        if overflows {
            flag(FlagKind::OverflowsF16, "would overflow F16".to_owned());
        }
        if let Some(rms) = stats.rms().filter(|rms| is_real && rms.is_normal()) {
            siblings.entry(key::kind(&stats.name)).or_default().push((at, rms.ln()));
        }
    }
    for logs in siblings.values().filter(|logs| logs.len() >= MIN_SIBLINGS) {
        let middle = median(logs.iter().map(|(_, log)| *log)).unwrap_or_default();
        let deviation = median(logs.iter().map(|(_, log)| (log - middle).abs()));
        let limit = (MIN_DEVIATIONS * deviation.unwrap_or_default()).max(MIN_FACTOR.ln());
        for &(at, log) in logs.iter().filter(|(_, log)| (log - middle).abs() > limit) {
            let factor = (log - middle).abs().exp();
            let side = if log > middle { "larger" } else { "smaller" };
            let factor =
                if factor < 1e6 { format!("{factor:.0}") } else { format!("{factor:.0e}") };
            tensors[at].flags.push(Flag {
                kind: FlagKind::Outlier,
                message: format!("{factor}× {side} than in other layers"),
            });
        }
    }
}
