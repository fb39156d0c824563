//! One model against several of its quantizations: size against error.

use std::cmp::Reverse;

use foldhash::HashSet;
use serde::Serialize;

use super::{Diff, DiffOptions};
use crate::engine::Engine;
use crate::error::Result;
use crate::layout::{Checkpoint, Scope};
use crate::model::{serialize_float, totals};

/// One of several checkpoints that were compared with the same reference.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Candidate {
    /// What it was opened by.
    pub path: String,
    /// The size of its files.
    pub bytes: u64,
    /// The bits that its tensors take for each weight, scales included.
    pub bits_per_weight: Option<f64>,
    /// `‖a - b‖ / ‖a‖` over all the tensors whose values were compared, if any were.
    #[serde(serialize_with = "serialize_float")]
    pub rel_l2: Option<f64>,
    /// All that differs.
    pub diff: Diff,
}

impl Checkpoint {
    /// Compares this checkpoint, as A, with each of `others`. The largest comes first, and a model
    /// that several of them are the parts of comes once.
    #[doc(hidden)]
    pub fn diff_each(
        &self,
        others: &[&Self],
        options: &DiffOptions,
        engine: &Engine,
    ) -> Result<Vec<Candidate>> {
        let mut seen = HashSet::default();
        let mut candidates = Vec::new();
        for other in others {
            let first = other.files().first().map_or(&other.location, |file| &file.location);
            if !seen.insert(first.to_string()) {
                continue;
            }
            let diff = self.diff(other, options, engine)?;
            candidates.push(Candidate {
                path: other.location.to_string(),
                bytes: other.file_bytes(),
                bits_per_weight: other.bits_for_each_weight(&options.scope),
                rel_l2: diff.rel_l2,
                diff,
            });
        }
        candidates.sort_by_key(|candidate| Reverse(candidate.bytes));
        Ok(candidates)
    }

    fn bits_for_each_weight(&self, scope: &Scope) -> Option<f64> {
        let totals = |dequantize| {
            let tensors = self.tensors(Scope { dequantize, root: None, ..scope.clone() }).ok()?;
            Some(totals(tensors.entries.iter().map(|entry| &entry.tensor)))
        };
        let [bytes, _] = totals(false)?;
        let [_, weights] = totals(scope.dequantize)?;
        (weights > 0).then(|| 8.0 * bytes as f64 / weights as f64)
    }
}
