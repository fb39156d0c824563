//! Writing a dict of tensors.

use std::path::PathBuf;

use ckpt::Entry;
use pyo3::prelude::*;

use crate::checkpoint::Checkpoint;
use crate::job::{Job, Outcome};
use crate::keywords::WithKeywords;
use crate::options::Options;
use crate::tensor::Tensor;

#[pyfunction]
pub fn save<'py>(
    py: Python<'py>,
    tensors: Vec<(String, PyRef<'py, Tensor>)>,
    sources: Vec<PyRef<'py, Checkpoint>>,
    to: PathBuf,
    options: Options<'py>,
    job: Job,
) -> Outcome<'py> {
    let entries = tensors.iter().map(|(name, tensor)| named(name, &tensor.0)).collect();
    let sources = Vec::from_iter(sources.iter().map(|source| (&source.inner, &source.scope)));
    let metadata = options.get("metadata")?;
    let options = options.convert(&options.scope()?)?;
    job.outcome(py, |engine| {
        Ok(ckpt::save(entries, &sources, metadata, &to, options, engine)?.with_keywords())
    })
}

/// Under its own name an entry stays as it is, since it knows whether that name has been quoted.
fn named(name: &str, entry: &Entry) -> Entry {
    if entry.name == name { entry.clone() } else { Entry::new(name, entry.tensor.clone()) }
}
