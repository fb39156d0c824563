//! Telling whether the files of a save belong together.
//!
//! No file holds a checksum, its own rank or the name of its save. But counters must be the same
//! everywhere, and in stages 1 and 2 the 16-bit weights are the masters, rounded.

use std::cmp::Reverse;

use ckpt_numeric::Scalar;
use indexmap::IndexMap;

use super::RankFiles;
use super::model::{Masters, ModelState};
use super::names::FileKind;
use super::partitions::{Partitions, Start};
use super::ranks::Rank;
use crate::error::{Error, Note, Result};
use crate::layout::File;
use crate::model::{Tensor, Value};
use crate::text::some_of;
use crate::transform::elementwise;
use crate::wording::{Setting, text};

const SAMPLE: u64 = 256;

/// A file's step, and in words, all that moves on with each step and is the same on every rank.
type StepMarks = (Option<u64>, String);

fn moment_of_model(file: &File) -> StepMarks {
    let step = file.root().child("global_steps").and_then(Value::counter);
    (step, some_of(step.map(|step| format!("global_steps {step}")), 1))
}

fn moment_of_optimizer(rank: &Rank<'_>) -> StepMarks {
    let others = [
        ("loss-scaler step", rank.fields.at("loss_scaler.cur_iter")),
        ("learning rate", rank.learning_rate()),
    ];
    let others =
        others.into_iter().filter_map(|(name, value)| Some(format!("{name} {}", value?.number()?)));
    (
        rank.step(),
        some_of(rank.step().map(|step| format!("step {step}")).into_iter().chain(others), 3),
    )
}

/// The model files of all ranks, stages and slices must be of one step.
pub fn require_one_model_step(files: &RankFiles<'_>) -> Result<()> {
    let models = files.picked(|kind| matches!(kind, FileKind::Model { .. }).then_some(()))?;
    require_one_moment(models.into_iter().map(|((), file)| (file, moment_of_model(file))), None)
}

/// So must the optimizer files. A pipeline's stage with no parameters has no step to compare.
pub fn require_one_optimizer_step(files: &RankFiles<'_>, global_steps: Option<u64>) -> Result<()> {
    let opened = files
        .names
        .files
        .iter()
        .zip(&files.opened)
        .filter(|((kind, _), _)| matches!(kind, FileKind::Optimizer { .. }));
    let ranks = opened.filter_map(|(_, file)| Rank::of(file.as_ref().ok()?).ok());
    let (counted, uncounted): (Vec<_>, Vec<_>) = ranks
        .map(|rank| (rank.file, moment_of_optimizer(&rank)))
        .partition(|(_, (step, _))| step.is_some());
    require_one_moment(counted.into_iter(), global_steps)?;
    require_one_moment(uncounted.into_iter(), global_steps)
}

fn require_one_moment<'a>(
    files: impl Iterator<Item = (&'a File, StepMarks)>,
    global_steps: Option<u64>,
) -> Result<()> {
    let mut by_moment = IndexMap::<StepMarks, Vec<&File>>::new();
    files.for_each(|(file, moment)| by_moment.entry(moment).or_default().push(file));
    // Most ranks are right; in a tie, those that are nearest to the model file.
    let distance =
        |step: &Option<u64>| step.zip(global_steps).map(|(step, global)| step.abs_diff(global));
    by_moment.sort_by_cached_key(|(step, _), files| (Reverse(files.len()), distance(step)));
    match (by_moment.first(), by_moment.get_index(1)) {
        (Some(((_, usual), most)), Some(((_, odd), few))) => {
            Err(few[0].mixed_steps(odd, most[0], usual))
        }
        _ => Ok(()),
    }
}

/// How a sample of master weights compares with the same 16-bit weights.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SampleMatch {
    Same,
    /// The same weights at another time.
    Near,
    Unrelated,
}

fn compare(master: &Tensor, half: &Tensor, start: u64, len: u64) -> Option<SampleMatch> {
    let range = Some(start..half.element_count().min(start + len.min(SAMPLE)))
        .filter(|range| !range.is_empty())?;
    if master.shape() != half.shape() {
        return Some(SampleMatch::Unrelated);
    }
    let stored = half.values(range.clone()).ok()?;
    let rounded = elementwise::cast(master, half.dtype()).ok()?.values(range).ok()?;
    let pairs = stored.iter().zip(&rounded).filter_map(|pair| match pair {
        (Scalar::Float(a), Scalar::Float(b)) if a.is_finite() && b.is_finite() => Some((a, b)),
        _ => None,
    });
    let (size, distance) = pairs
        .clone()
        .fold((0.0, 0.0), |(size, distance), (a, b)| (size + a * a, distance + (a - b) * (a - b)));
    Some(match pairs.filter(|(a, b)| a != b).count() {
        differing if differing <= stored.len() / 8 => SampleMatch::Same,
        _ if distance < size / 2.0 => SampleMatch::Near,
        _ => SampleMatch::Unrelated,
    })
}

/// Whether the first values of `half` are those of `master`, rounded, if that can be told.
pub fn rounds_to(master: &Tensor, half: &Tensor) -> Option<bool> {
    compare(master, half, 0, SAMPLE).map(|likeness| likeness == SampleMatch::Same)
}

/// Samples each rank's masters. A mismatch is an error if something else shows how it came about,
/// and otherwise, or if the user `insists`, a warning.
pub fn check_weights<'a>(
    partitions: &'a Partitions<'_>,
    masters: &Masters,
    model: &ModelState<'_>,
    insists: bool,
) -> Result<Option<Note>> {
    let sample = |start: Start<'a>| {
        let likeness =
            compare(masters.get(start.name)?, model.half_of(start.name)?, start.offset, start.len)?;
        Some((start, likeness))
    };
    let samples: Vec<_> = partitions.starts().into_iter().filter_map(sample).collect();
    let wrong: Vec<_> =
        samples.iter().filter(|(_, likeness)| *likeness != SampleMatch::Same).collect();
    let steps_taken = model
        .counter("global_steps")
        .map(|steps| steps.saturating_sub(model.counter("skipped_steps").unwrap_or(0)));
    let steps = partitions.step().zip(steps_taken);
    let telling =
        wrong.iter().find(|(start, likeness)| !start.is_listed || *likeness == SampleMatch::Near);
    let Some((start, _)) = telling.or(wrong.first()) else {
        // Some optimizers take a step of their own at the start, and none takes two.
        let ahead = steps.filter(|(own, taken)| *own > taken + 1);
        return Ok(ahead.map(|(own, taken)| Note::warning(format!("the optimizer is at step {own}, and {} at {taken}: they may be from different saves", model.file.name()))));
    };

    let file = start.file.name();
    let name = start.name;
    let is_the_model_file = wrong.len() == samples.len();
    let (culprit, other) =
        if is_the_model_file { (model.file.name(), file) } else { (file, model.file.name()) };
    let error = Error::damaged(format!(
        "it is from another step or rank than it should be: its {name} and that of {other} do not round alike"
    ));
    let error = error.in_file(model.file.location.parent().join(culprit));
    let is_explained =
        telling.is_some() || is_the_model_file && steps.is_some_and(|(own, taken)| own != taken);
    match is_explained && !insists {
        true => Err(error.with_help(text!(
            "use another save, or take the masters anyway with {}",
            Setting::Weights.to("master")
        ))),
        false => Ok(Some(Note::warning(format!(
            "the master weights of {name} in {file} do not round to the 16-bit ones: the files may be mixed"
        )))),
    }
}
