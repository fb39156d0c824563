//! The figures of one save's weights, from one pass over them and their baselines.

use ckpt_numeric::{Class, DType, Difference, Moments};

use crate::engine::Engine;
use crate::error::{Result, Severity};
use crate::layout::{Checkpoint, Scope};
use crate::model::{Entry, Tensor};
use crate::ops::check::{Checked, Finding, FindingKind};
use crate::ops::list::Order;

/// What is known of a save before its weights are read.
pub struct Condition<'a> {
    /// Whether a file is missing or cut short.
    pub has_problems: bool,
    checked: &'a Checked,
}

pub struct Figures {
    pub moments: Moments,
    /// `‖w - w_before‖ / ‖w_before‖`, if it has a baseline of the same shape.
    pub update: Option<f64>,
}

impl<'a> Condition<'a> {
    pub fn of(checkpoint: &Checkpoint, checked: &'a Checked) -> Self {
        Self { has_problems: !checkpoint.problems().is_empty(), checked }
    }

    /// Whether a tensor that is absent may have been lost, and not taken out of the model.
    pub fn is_damaged(&self) -> bool {
        self.has_problems || !self.checked.sound
    }

    /// Whether a file has its full size, and zeros where its last tensors should be.
    pub fn ends_in_zeros(&self) -> bool {
        self.findings(FindingKind::Truncated, Severity::Warning).next().is_some()
    }

    /// A mask has Inf by design, so Inf counts only where the check holds it against the save.
    pub fn has_diverged(&self, entry: &Entry, moments: &Moments) -> bool {
        let has_inf = moments.positive_infinite() + moments.negative_infinite() > 0;
        let non_finite = |severity| self.findings(FindingKind::NonFinite, severity);
        let is_excused = || {
            non_finite(Severity::Error).next().is_none()
                || non_finite(Severity::Note).any(|note| note.key.as_ref() == Some(&entry.name))
        };
        moments.nan() > 0 || has_inf && !is_excused()
    }

    fn findings(&self, kind: FindingKind, severity: Severity) -> impl Iterator<Item = &Finding> {
        let all = self.checked.findings.iter();
        all.filter(move |finding| finding.kind == kind && finding.severity == severity)
    }
}

/// The tensors that have a norm, a tied one once. One whose file is missing may well have had one.
pub fn weights(checkpoint: &Checkpoint, scope: &Scope) -> Result<Vec<Entry>> {
    let mut tensors = checkpoint.tensors(scope.clone())?;
    tensors.sort(Order::Name);
    let ties = tensors.ties();
    let untied = tensors.entries.into_iter().zip(ties).filter(|(_, tie)| tie.is_none());
    let untied = untied.map(|(entry, _)| entry);
    Ok(untied.filter(|entry| entry.tensor.has_a_norm() || !entry.tensor.has_shape()).collect())
}

/// Reads each weight, beside its baseline if it has one. The results are in the same order.
pub fn read(weights: &[(&Entry, Option<&Entry>)], engine: &Engine) -> Result<Vec<Result<Figures>>> {
    let mut paired = Vec::new();
    let mut single = Vec::new();
    let mut is_paired = Vec::new();
    for &(entry, baseline) in weights {
        let baseline = baseline.filter(|before| before.tensor.shape() == entry.tensor.shape());
        is_paired.push(baseline.is_some());
        match baseline {
            Some(baseline) => paired.push([entry, baseline]),
            None => single.push(entry.clone()),
        }
    }

    type Sums = (Moments, Difference);
    let add = |_, (moments, difference): &mut Sums, [now, before]: [(DType, &[u8]); 2]| {
        moments.add(now.0, now.1);
        difference.add(before, now, 0.0, 0.0);
    };
    let merge = |sums: &mut Sums, other: &Sums| {
        sums.0.merge(&other.0);
        sums.1.merge(&other.1);
    };
    let mut paired = engine.fold("comparing", &paired, add, merge)?.into_iter().map(|sums| {
        sums.map(|(moments, difference)| Figures { moments, update: Some(difference.rel_l2()) })
    });
    let single = engine.moments(&single)?.into_iter();
    let mut single = single.map(|sums| sums.map(|moments| Figures { moments, update: None }));
    let next = |is_paired| if is_paired { paired.next() } else { single.next() };
    Ok(is_paired.into_iter().filter_map(next).collect())
}

impl Tensor {
    /// Whether it counts towards a layer's norm. Counters, indices and packed codes would swamp the
    /// weights beside them.
    #[doc(hidden)]
    pub fn has_a_norm(&self) -> bool {
        let class = self.dtype().class();
        matches!(class, Class::Float | Class::Minifloat | Class::Block | Class::Complex)
    }
}
