//! The models under a folder.

use std::path::PathBuf;

use ckpt::ScanOptions;
use pyo3::prelude::*;

use crate::job::{Job, Outcome};
use crate::keywords::WithKeywords;

#[pyfunction]
pub fn scan(py: Python<'_>, path: PathBuf, duplicates: bool, job: Job) -> Outcome<'_> {
    let mut options = ScanOptions::default();
    options.duplicates = duplicates;
    job.outcome(py, |engine| Ok(ckpt::scan(path, &options, engine)?.with_keywords()))
}
