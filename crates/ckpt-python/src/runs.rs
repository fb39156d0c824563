//! The calls on a folder of saves.

use std::path::PathBuf;

use ckpt::{HistoryOptions, PruneOptions};
use pyo3::prelude::*;

use crate::job::{Job, Outcome};
use crate::options::Options;

#[pyfunction]
pub fn saves<'py>(py: Python<'py>, path: PathBuf, options: Options<'py>, job: Job) -> Outcome<'py> {
    let opening = options.open()?;
    job.outcome(py, |engine| ckpt::saves(path, &opening, engine))
}

#[pyfunction]
pub fn history<'py>(
    py: Python<'py>,
    paths: Vec<PathBuf>,
    options: Options<'py>,
    job: Job,
) -> Outcome<'py> {
    let mut reading = HistoryOptions::default();
    reading.open = options.open()?;
    reading.scope = options.scope()?;
    job.outcome(py, |engine| ckpt::history(&paths, &reading, engine))
}

#[pyfunction]
pub fn prune<'py>(py: Python<'py>, path: PathBuf, options: Options<'py>, job: Job) -> Outcome<'py> {
    let mut pruning = PruneOptions::default();
    pruning.keep = options.rules("keep")?;
    pruning.strip_optimizer = options.get("strip_optimizer")?;
    let is_confirmed: bool = options.get("yes")?;
    job.outcome(py, |engine| {
        let mut plan = ckpt::prune(path, &pruning, engine)?;
        if is_confirmed {
            plan.apply(engine)?;
        }
        Ok(plan)
    })
}
