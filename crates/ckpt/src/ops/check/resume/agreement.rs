//! Whether an optimizer's state is of this model, and of this step. torch checks neither.

use foldhash::HashMap;

use super::Assessment;
use crate::error::{Error, Severity};
use crate::layout::optimizer::{self, OptimizerState};
use crate::layout::{Checkpoint, File, View};
use crate::model::{Entry, Value};
use crate::text::{count, some_of};

const MIXED: &str = "files of different saves may have been mixed; resume from another";
/// What `GradScaler` starts at, in `torch/amp/grad_scaler.py` of torch 2.16. It halves the scale at
/// each step that it skips.
const FIRST_LOSS_SCALE: f64 = 65536.0;

/// The most steps that a gradient scaler with this state can have skipped in so many.
pub fn most_skipped(scaler: Option<&Value>, steps: u64) -> u64 {
    let Some(scaler) = scaler else { return 0 };
    let number = |key: &str| scaler.child(key)?.number().filter(|number| *number > 0.0);
    let Some((scale, interval)) = number("scale").zip(number("growth_interval")) else {
        return steps;
    };
    ((FIRST_LOSS_SCALE / scale).log2().ceil() + (steps as f64 / interval).floor()) as u64
}

impl Assessment {
    /// The optimizer that `file` is, or else an obstacle.
    pub(super) fn optimizer_in<'a>(&mut self, file: &'a File) -> Option<OptimizerState<'a>> {
        let state = OptimizerState::of(file.root());
        if state.is_none() {
            let error = Error::damaged("it is not an optimizer's state: it has no param_groups");
            self.misfit(Severity::Error, error.in_file(&file.location));
        }
        state
    }

    /// `what` counts steps, and is at `own`. It may have `skipped` some of the run's `step`.
    pub(super) fn require_step(
        &mut self,
        file: &File,
        (what, own): (&str, u64),
        step: u64,
        skipped: u64,
    ) {
        let error = Error::invalid(format!("{what} is at step {own}, and the run at {step}"));
        let error = error.in_file(&file.location);
        if own > step {
            self.misfit(Severity::Error, error.with_help(MIXED));
        } else if own.saturating_add(skipped) < step {
            let help = format!("unless it was reset on purpose, {MIXED}");
            self.misfit(Severity::Warning, error.with_help(help));
        }
    }

    pub(super) fn require_optimizer_step(
        &mut self,
        file: &File,
        state: OptimizerState<'_>,
        step: u64,
        skipped: u64,
    ) {
        let untouched = (state.is_blank() && state.keeps_moments()).then_some(0);
        if let Some(own) = state.step().or(untouched) {
            self.require_step(file, ("the optimizer", own), step, skipped);
        }
    }

    /// A scheduler writes each rate both to the optimizer and to itself. Where the counters have
    /// not shown that the two are of one step, that is the only sign.
    pub(super) fn require_one_rate(
        &mut self,
        file: &File,
        scheduler: &Value,
        state: OptimizerState<'_>,
        are_in_step: bool,
    ) {
        let last = scheduler.at("_last_lr.0").and_then(Value::number);
        let Some((own, last)) = state.learning_rate().zip(last).filter(|(own, last)| own != last)
        else {
            return;
        };
        let error = Error::invalid(format!(
            "the scheduler's learning rate is {last}, and the optimizer's is {own}"
        ));
        let error = error.in_file(&file.location);
        if are_in_step {
            let help = "the optimizer's holds for one step; `ckpt set --lr` changes both";
            self.caveats.push((Severity::Warning, error.with_help(help)));
        } else if self.obstacles.is_empty() {
            self.misfit(Severity::Warning, error.with_help(MIXED));
        }
    }

    /// Each parameter that has state must be a weight. A weight with no state may be frozen.
    pub(super) fn require_model(
        &mut self,
        file: &File,
        state: OptimizerState<'_>,
        model: &Checkpoint,
    ) {
        let Ok(stored) = model.tensors(View::Model).map(|model| model.entries) else { return };
        let members = state.members().into_iter().flatten();
        let shapes: Vec<Vec<u64>> = members.filter_map(|member| member.shape).collect();
        let mut strays = without_a_weight(&shapes, &stored);
        // Experts are parted on disk, and fused in memory.
        if !strays.is_empty()
            && let Some((in_memory, _)) = model.in_memory()
        {
            let others = without_a_weight(&shapes, &in_memory);
            strays = std::cmp::min_by_key(strays, others, Vec::len);
        }
        // A wrapper may have flattened or fused the parameters in a way of its own.
        let elements = |shape: &[u64]| shape.iter().fold(1u64, |all, n| all.saturating_mul(*n));
        let of_state = shapes.iter().map(|shape| elements(shape)).fold(0, u64::saturating_add);
        let weights = optimizer::parameters(&stored);
        let of_model = weights.iter().map(|entry| elements(entry.tensor.shape()));
        let is_regrouped =
            shapes.len() < weights.len() && of_state == of_model.fold(0, u64::saturating_add);
        if strays.is_empty() || is_regrouped {
            return;
        }
        let error = Error::invalid(format!(
            "it has state for {} that the model does not have, in the shape of {}",
            count(strays.len(), "parameter"),
            some_of(strays.iter().map(|shape| format!("{shape:?}")), 3)
        ));
        let help = "the optimizer is another model's, or weights were left out of the save";
        self.misfit(Severity::Warning, error.in_file(&file.location).with_help(help));
    }
}

/// Those of `shapes` that are left when each weight has taken one of its own.
fn without_a_weight<'a>(shapes: &'a [Vec<u64>], weights: &[Entry]) -> Vec<&'a [u64]> {
    let mut free = HashMap::<&[u64], usize>::default();
    weights.iter().for_each(|entry| *free.entry(entry.tensor.shape()).or_default() += 1);
    let mut strays = Vec::new();
    for shape in shapes {
        match free.get_mut(&shape[..]) {
            Some(left @ 1..) => *left -= 1,
            _ => strays.push(&shape[..]),
        }
    }
    strays
}
