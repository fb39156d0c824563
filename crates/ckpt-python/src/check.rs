//! Checking what is at a path.

use std::path::PathBuf;

use pyo3::prelude::*;
use serde_json::json;

use crate::job::{Job, Outcome};
use crate::keywords::WithKeywords;
use crate::options::Options;

/// The report, and then each checkpoint's findings, which the report's own JSON leaves out.
#[pyfunction]
pub fn check<'py>(py: Python<'py>, path: PathBuf, options: Options<'py>, job: Job) -> Outcome<'py> {
    let options = options.check()?;
    job.outcome(py, |engine| {
        let report = ckpt::check(path, &options, engine)?.with_keywords();
        let findings = Vec::from_iter(report.checkpoints.iter().map(|checked| &checked.findings));
        Ok(json!([report, findings]))
    })
}
