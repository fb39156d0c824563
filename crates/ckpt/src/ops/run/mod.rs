//! A folder of saves: how far each had come, how well it did, and whether it resumes.

mod guards;
mod keep;
mod prune;
mod row;
mod strip;

use std::path::Path;

use serde::Serialize;

pub use self::keep::Keep;
pub use self::prune::{Fate, PruneOptions, Pruned, Pruning, prune};
use self::row::SaveRow;
use crate::engine::Engine;
use crate::error::Result;
use crate::layout::{OpenOptions, Tracker, archive};
use crate::ops::check::resume::TRAINER;
use crate::source::Location;

/// The saves of one training run.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Run {
    /// The folder.
    pub path: String,
    /// What saved them, such as `Trainer`, if that shows.
    pub trainer: Option<String>,
    /// The name of the evaluation that they are judged by, such as `eval_loss`.
    pub metric: Option<String>,
    /// The saves, the oldest first.
    pub saves: Vec<RunSave>,
    /// The path of the best: the trainer's choice, or else that with the best `metric`.
    pub best: Option<String>,
    /// The path of the one that a file such as `latest` names, if that resumes, or else of the newest that does.
    pub resume_from: Option<String>,
}

/// One save of a [`Run`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RunSave {
    /// Where it is.
    pub path: String,
    /// The step that it records, or else the number in its name.
    pub step: Option<u64>,
    /// The training loss that was last logged before it.
    pub loss: Option<f64>,
    /// The run's metric at this step.
    pub metric: Option<f64>,
    /// The learning rate of the first parameter group.
    pub learning_rate: Option<f64>,
    /// The size of all its files.
    pub bytes: u64,
    /// Whether its weights are whole.
    pub loads: bool,
    /// Whether training can go on from it.
    pub resumes: bool,
    /// If not, why.
    pub reason: Option<String>,
    /// What the script must do, if the trainer does not restore all of it by itself.
    pub condition: Option<String>,
    /// Whether it is the run's best.
    pub best: bool,
}

/// Lists the saves in a run's folder. Only headers and small files are read, so `loads` and `resumes`
/// are what a quick [`check`](crate::check) finds.
pub fn saves(path: impl AsRef<Path>, options: &OpenOptions, engine: &Engine) -> Result<Run> {
    let folder = archive::entered(Location::parse(path.as_ref())?)?;
    let mut rows = folder.unless_cut_off(|| SaveRow::all(&folder, options, engine))?;
    let tracker = folder.unless_cut_off(|| Tracker::in_force(&folder))?;
    let resume_from = resume_from(&mut rows, tracker);
    let best = best(&rows);
    let path_of = |at: Option<usize>| at.map(|at| rows[at].save.path.clone());
    let shown =
        |(at, row): (usize, &SaveRow)| RunSave { best: best == Some(at), ..row.save.clone() };
    Ok(Run {
        path: folder.to_string(),
        trainer: rows.iter().rev().find_map(|row| row.trainer.clone()),
        metric: rows.iter().rev().find_map(|row| Some(row.progress.metric.as_ref()?.name.clone())),
        saves: rows.iter().enumerate().map(shown).collect(),
        best: path_of(best),
        resume_from: path_of(resume_from),
    })
}

/// The save that the run's tracker names, if that resumes, and else the newest that does. A trainer
/// goes by its tracker, so a later save resumes only once the tracker names it. If it names none
/// that resumes, that holds for all.
fn resume_from(rows: &mut [SaveRow], tracker: Option<Tracker>) -> Option<usize> {
    let newest = rows.iter().rposition(|row| row.save.resumes)?;
    // Trainer takes the highest step or the path that it is given, whatever a script's tracker says.
    if rows[newest].trainer.as_deref() == Some(TRAINER) {
        return Some(newest);
    }
    let Some(tracker) = tracker else { return Some(newest) };
    let is_named = |row: &SaveRow| tracker.names(&row.location, row.number);
    let named = rows.iter().position(|row| row.save.resumes && is_named(row));
    for row in
        rows[named.unwrap_or(0)..].iter_mut().filter(|row| row.save.resumes && !is_named(row))
    {
        row.save.condition.get_or_insert_with(|| format!("{} is changed to name it", tracker.name));
    }
    named.or(Some(newest))
}

/// The trainer's own choice, as its newest save has it. If that one is gone or damaged, it is the
/// best by the metric of those that load.
fn best(rows: &[SaveRow]) -> Option<usize> {
    let candidates = || rows.iter().enumerate().filter(|(_, row)| row.save.loads);
    let chosen = rows.iter().rev().find_map(|row| row.progress.best.as_ref());
    if let Some((at, _)) = candidates().find(|(_, row)| Some(&row.location.name()) == chosen) {
        return Some(at);
    }
    let metric = rows.iter().rev().find_map(|row| row.progress.metric.as_ref())?;
    let badness = |(at, row): (usize, &SaveRow)| {
        let own = row.progress.metric.as_ref().filter(|own| own.name == metric.name)?;
        let value = own.value.filter(|value| !value.is_nan())?;
        Some((if metric.is_higher_better { -value } else { value }, at))
    };
    candidates().filter_map(badness).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, at)| at)
}
