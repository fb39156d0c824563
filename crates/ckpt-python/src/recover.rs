//! Settling edits that were cut short.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::job::{Job, Outcome};

#[pyfunction]
pub fn recover(py: Python<'_>, path: PathBuf, dry_run: bool) -> Outcome<'_> {
    Job::default()
        .outcome(py, |_| if dry_run { ckpt::plan_recovery(&path) } else { ckpt::recover(&path) })
}
