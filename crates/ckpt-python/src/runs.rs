//! The calls on a folder of saves.

use std::path::PathBuf;

use ckpt::PruneOptions;
use pyo3::prelude::*;

use crate::errors::Result;
use crate::job::Job;
use crate::options::Options;

#[pyfunction]
pub fn saves<'py>(
    py: Python<'py>,
    path: PathBuf,
    options: Options<'py>,
    job: Job,
) -> Result<Bound<'py, PyAny>> {
    let opening = options.open()?;
    job.outcome(py, |engine| Ok((ckpt::saves(path, &opening, engine)?, Vec::new())))
}

#[pyfunction]
pub fn prune<'py>(
    py: Python<'py>,
    path: PathBuf,
    options: Options<'py>,
    job: Job,
) -> Result<Bound<'py, PyAny>> {
    let mut pruning = PruneOptions::default();
    let rules: Vec<String> = options.get("keep")?;
    pruning.keep = rules.iter().map(|rule| rule.parse()).collect::<ckpt::Result<_>>()?;
    pruning.strip_optimizer = options.get("strip_optimizer")?;
    let is_confirmed: bool = options.get("yes")?;
    job.outcome(py, |engine| {
        let mut plan = ckpt::prune(path, &pruning, engine)?;
        if is_confirmed {
            plan.apply(engine)?;
        }
        Ok((plan, Vec::new()))
    })
}
