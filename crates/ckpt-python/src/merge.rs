//! The calls that take several models by their paths.

use std::path::PathBuf;

use ckpt::{ExtractOptions, MergeOptions};
use pyo3::prelude::*;

use crate::job::{Job, Outcome};
use crate::keywords::WithKeywords;
use crate::options::Options;

#[pyfunction]
pub fn merge<'py>(
    py: Python<'py>,
    models: Vec<PathBuf>,
    to: PathBuf,
    options: Options<'py>,
    job: Job,
) -> Outcome<'py> {
    let mut merging = MergeOptions::default();
    merging.recipe = options.get("recipe")?;
    merging.method = options.get::<Option<String>>("method")?.map(|it| it.parse()).transpose()?;
    merging.ratios = options.get("ratio")?;
    merging.base = options.get("base")?;
    merging.density = options.get("density")?;
    merging.last = options.get("last")?;
    merging.ema = options.get("ema")?;
    merging.seed = options.get("seed")?;
    merging.open = options.open()?;
    merging.output = options.convert(&options.scope()?)?;
    job.outcome(py, |engine| Ok(ckpt::merge(&models, to, &merging, engine)?.with_keywords()))
}

#[pyfunction]
pub fn extract_lora<'py>(
    py: Python<'py>,
    models: [PathBuf; 2],
    to: PathBuf,
    options: Options<'py>,
    job: Job,
) -> Outcome<'py> {
    let [base, tuned] = models;
    let rank = options.get("rank")?;
    let mut extracting = ExtractOptions::default();
    extracting.open = options.open()?;
    extracting.output = options.convert(&options.scope()?)?;
    job.outcome(py, |engine| {
        let mut extraction = ckpt::extract_lora(base, tuned, to, rank, &extracting, engine)?;
        extraction.conversion = extraction.conversion.with_keywords();
        Ok(extraction)
    })
}
