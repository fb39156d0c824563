//! A save that holds its own optimizer: a distributed one of any layout, or a script's one file.
//!
//! The layout has found whether each rank's file is there, and of the same step as the others.

use super::{Assessment, SaveFiles};
use crate::error::{Error, ErrorKind, Severity};
use crate::layout::{Checkpoint, File, FileRole, ShardName, View, optimizer};
use crate::model::Entry;
use crate::ops::summary::Training;

pub fn read(save: &SaveFiles<'_>) -> Option<Assessment> {
    let checkpoint = save.checkpoint.filter(|own| !own.is_one_shard())?;
    let is_a_part = |file: &File| {
        FileRole::of(file.name()).is_some()
            || ShardName::parse(file.name()).is_training_state()
            || optimizer::is_within(file.root())
    };
    if checkpoint.layout_row().is_one_file && checkpoint.files().iter().any(is_a_part) {
        return None;
    }
    let training = Training::of(checkpoint);
    let has_optimizer = has_optimizer(save, checkpoint, &training);
    let is_distributed = !checkpoint.layout_row().has_ordinary_files;
    if !(has_optimizer || is_distributed && training.step.is_some()) {
        return None;
    }

    let mut reading =
        Assessment { trainer: training.framework.map(str::to_owned), ..Assessment::default() };
    reading.step = training.step.or(training.optimizer_step);
    reading.is_bare = !has_optimizer;
    let beside = save.listing.files.iter().filter(|name| is_state(name));
    reading.needed.extend(beside.map(|name| save.location.join(name)));
    hold_optimizer(checkpoint, &training, &mut reading);
    // With several optimizers, the file holds several models too.
    if let [file] = checkpoint.files()
        && let [state] = optimizer::states(file.root())[..]
        && holds_one_model(file)
    {
        reading.require_model(file, state, checkpoint);
    }
    Some(reading)
}

/// Whether nothing but one model and its optimizer has tensors. A loss may have parameters too.
fn holds_one_model(file: &File) -> bool {
    file.root().branches().filter(|branch| branch.holds_tensors()).count() == 2
}

fn is_state(name: &str) -> bool {
    ShardName::parse(name).is_training_state() || FileRole::of(name) == Some(FileRole::RankState)
}

fn has_optimizer(save: &SaveFiles<'_>, checkpoint: &Checkpoint, training: &Training) -> bool {
    let is_optimizers = |name: &str| name.starts_with("optim");
    let stores = |is_wanted: &dyn Fn(&Entry) -> bool| {
        checkpoint.tensors(View::Stored).unwrap_or_default().entries.iter().any(is_wanted)
    };
    let format = checkpoint.format().row();
    // A counter is training state too, and is saved without any optimizer.
    let is_a_moment =
        |entry: &Entry| (format.is_training_state)(&entry.name) && !entry.tensor.shape().is_empty();
    checkpoint.assembly.optimizer().is_some()
        || training.learning_rate.is_some()
        || save.listing.files.iter().any(|name| is_optimizers(name) && is_state(name))
        || !checkpoint.layout_row().has_ordinary_files && stores(&|it| is_optimizers(&it.name))
        || format.is_read_only && stores(&is_a_moment)
}

/// Holds the optimizer that a layout has put together against the run's own count of steps.
pub fn hold_optimizer(checkpoint: &Checkpoint, training: &Training, reading: &mut Assessment) {
    reading.progress.learning_rate = training.learning_rate.or(reading.progress.learning_rate);
    if let Some(Err(error)) = checkpoint.assembly.optimizer()
        && !matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::InvalidRequest)
    {
        reading.damaged(error.clone().in_file(&checkpoint.location));
    }
    let Some((own, step)) = training.optimizer_step.zip(training.step) else { return };
    let skipped = training.skipped_steps.unwrap_or(0);
    let taken = step.saturating_sub(skipped);
    // Some optimizers take a step of their own at the start.
    if own.abs_diff(taken) <= 1 {
        return;
    }
    let less = if skipped > 0 { format!(", less {skipped} skipped") } else { String::new() };
    let error =
        Error::invalid(format!("the optimizer is at step {own}, and the run at {step}{less}"));
    let error = error.in_file(&checkpoint.location).with_help(
        "the optimizer was reset or loaded from elsewhere; its step drives only the bias correction",
    );
    // A script's `step` may count anything, and a run that counts no skipped steps may have had some.
    let is_an_engines = !checkpoint.layout_row().has_ordinary_files;
    if is_an_engines && (own > taken || training.skipped_steps.is_some()) {
        reading.misfit(Severity::Warning, error);
    } else {
        reading.caveats.push((Severity::Note, error));
    }
}
