//! An open checkpoint, and the calls that take one.

use std::num::NonZero;
use std::path::PathBuf;

use ckpt::{HistoryOptions, Matching, Note, Order, OutlineOptions, Scope, Severity};
use pyo3::prelude::*;
use serde_json::json;

use crate::errors::{Result, exception, name_of};
use crate::job::Job;
use crate::keywords::WithKeywords;
use crate::options::Options;
use crate::pickle::Pickle;
use crate::tensor::Tensor;
use crate::values;

type Outcome<'py> = Result<Bound<'py, PyAny>>;
/// Whether it is a warning, and its message.
type Remark = (bool, String);

#[pyclass(frozen, module = "ckpt._native")]
pub struct Checkpoint {
    inner: ckpt::Checkpoint,
    scope: Scope,
}

fn remarks(notes: impl IntoIterator<Item = Note>) -> Vec<Remark> {
    notes
        .into_iter()
        .map(|note| (note.severity > Severity::Note, note.text().with_keywords()))
        .collect()
}

fn clean<T>(result: T) -> (T, Vec<ckpt::Error>) {
    (result, Vec::new())
}

fn worded<T: WithKeywords>(result: T) -> (T, Vec<ckpt::Error>) {
    clean(result.with_keywords())
}

impl Checkpoint {
    /// The tensors that match, in natural order. A pattern that matches none is an error.
    fn matching(&self, patterns: &ckpt::Patterns) -> ckpt::Result<ckpt::Tensors> {
        let mut tensors = self.inner.tensors(self.scope.clone())?;
        tensors.keep(patterns)?.into_iter().next().map_or(Ok(()), Err)?;
        tensors.sort(Order::Name);
        Ok(tensors)
    }
}

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, options: Options<'_>) -> Result<Self> {
        let (mut opening, scope) = (options.open()?, options.scope()?);
        let inner = Job::default().run(py, |engine| {
            opening.engine = engine.clone();
            opening.open(path)
        })?;
        Ok(Self { inner, scope })
    }

    #[getter]
    fn format(&self) -> String {
        name_of(self.inner.format())
    }

    #[getter]
    fn layout(&self) -> String {
        name_of(self.inner.layout())
    }

    #[getter]
    fn tag(&self) -> Option<&str> {
        self.inner.distribution().tag.as_deref()
    }

    #[getter]
    fn pinned_url(&self) -> Option<String> {
        self.inner.pinned_url()
    }

    fn pickle(&self, py: Python<'_>) -> Result<Option<Pickle>> {
        let [only] = self.inner.files() else { return Ok(None) };
        Ok(py.detach(|| only.pickled())?.map(Pickle))
    }

    fn notes(&self) -> Vec<Remark> {
        remarks(self.inner.notes())
    }

    fn problems<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.inner.problems().iter().map(|problem| exception(py, problem)).collect()
    }

    /// In the checkpoint's own order.
    fn tensors(&self, py: Python<'_>) -> Result<(Vec<Tensor>, Vec<Remark>)> {
        let tensors = py.detach(|| self.inner.tensors(self.scope.clone()))?;
        Ok((tensors.entries.into_iter().map(Tensor).collect(), remarks(tensors.notes)))
    }

    fn ls(&self, py: Python<'_>, options: Options<'_>) -> Result<Vec<Tensor>> {
        let patterns = options.patterns("patterns", Matching::Substring)?;
        Ok(py.detach(|| self.matching(&patterns))?.entries.into_iter().map(Tensor).collect())
    }

    /// Each value that `key` stands for, with what tells it from the others.
    fn get<'py>(
        &self,
        key: &str,
        tensor: &Bound<'py, PyAny>,
    ) -> Result<Vec<(Option<String>, Bound<'py, PyAny>)>> {
        let found = tensor.py().detach(|| self.inner.get(key, self.scope.clone()))?;
        let label = |found: &ckpt::Found| match (&found.file, &found.key) {
            (Some(file), Some(key)) => Some(format!("{file}: {key}")),
            (file, key) => key.clone().or(file.as_deref().map(str::to_owned)),
        };
        found
            .iter()
            .map(|found| Ok((label(found), values::to_python(&found.value, tensor)?)))
            .collect()
    }

    fn summary<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        Job::default().outcome(py, |_| self.inner.summary(self.scope.clone()).map(worded))
    }

    fn summary_with_memory<'py>(&self, py: Python<'py>, options: Options<'py>) -> Outcome<'py> {
        let options = options.memory()?;
        let summary = || self.inner.summary_with_memory(self.scope.clone(), &options);
        Job::default().outcome(py, |_| summary().map(worded))
    }

    fn outline<'py>(&self, py: Python<'py>, key: &str, options: Options<'py>) -> Outcome<'py> {
        let (mut outline, scope) = (OutlineOptions::default(), options.scope()?);
        (outline.fold, outline.depth) = (options.get("fold")?, options.get("depth")?);
        Job::default().outcome(py, |_| Ok(clean(self.inner.outline(key, scope, &outline)?.0)))
    }

    fn stats<'py>(&self, py: Python<'py>, options: Options<'py>, job: Job) -> Outcome<'py> {
        let (patterns, options) =
            (options.patterns("patterns", Matching::Substring)?, options.stats()?);
        job.outcome(py, |engine| {
            let all = engine.stats(&self.matching(&patterns)?.entries, &options)?;
            Ok((if options.group_by.is_some() { all.groups } else { all.tensors }, all.errors))
        })
    }

    fn diff<'py>(
        &self,
        py: Python<'py>,
        other: &Self,
        options: Options<'py>,
        job: Job,
    ) -> Outcome<'py> {
        let options = options.diff(&self.scope)?;
        job.outcome(py, |engine| {
            let mut diff = self.inner.diff(&other.inner, &options, engine)?;
            let errors = std::mem::take(&mut diff.errors);
            Ok((diff.with_keywords(), errors))
        })
    }

    fn diff_each<'py>(
        &self,
        py: Python<'py>,
        others: Vec<PyRef<'py, Self>>,
        options: Options<'py>,
        job: Job,
    ) -> Outcome<'py> {
        let options = options.diff(&self.scope)?;
        let others: Vec<&ckpt::Checkpoint> = others.iter().map(|other| &other.inner).collect();
        job.outcome(py, |engine| {
            let mut candidates = self.inner.diff_each(&others, &options, engine)?;
            let mut errors = Vec::new();
            for candidate in &mut candidates {
                errors.append(&mut candidate.diff.errors);
                candidate.diff = candidate.diff.clone().with_keywords();
            }
            Ok((candidates, errors))
        })
    }

    fn convert<'py>(
        &self,
        py: Python<'py>,
        to: PathBuf,
        options: Options<'py>,
        job: Job,
    ) -> Outcome<'py> {
        let options = options.convert(&self.scope)?;
        job.outcome(py, |engine| self.inner.convert(to, &options, engine).map(worded))
    }

    fn edit<'py>(&self, py: Python<'py>, options: Options<'py>, job: Job) -> Outcome<'py> {
        let options = options.edit(&self.scope)?;
        job.outcome(py, |engine| self.inner.edit(&options, engine).map(worded))
    }

    fn reshard<'py>(
        &self,
        py: Python<'py>,
        to: PathBuf,
        options: Options<'py>,
        job: Job,
    ) -> Outcome<'py> {
        let (ranks, options): (NonZero<u32>, _) = (options.get("world_size")?, options.reshard()?);
        job.outcome(py, |engine| self.inner.reshard(to, ranks, &options, engine).map(worded))
    }
}

#[pyfunction]
pub fn check<'py>(py: Python<'py>, path: PathBuf, options: Options<'py>, job: Job) -> Outcome<'py> {
    let options = options.check()?;
    job.outcome(py, |engine| {
        let report = ckpt::check(path, &options, engine)?.with_keywords();
        let findings = Vec::from_iter(report.checkpoints.iter().map(|checked| &checked.findings));
        Ok(clean(json!([report, findings])))
    })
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
    job.outcome(py, |engine| ckpt::history(&paths, &reading, engine).map(clean))
}

#[pyfunction]
pub fn scan(py: Python<'_>, path: PathBuf, duplicates: bool, job: Job) -> Outcome<'_> {
    let mut options = ckpt::ScanOptions::default();
    options.duplicates = duplicates;
    job.outcome(py, |engine| ckpt::scan(path, &options, engine).map(worded))
}

#[pyfunction]
pub fn recover(py: Python<'_>, path: PathBuf) -> Outcome<'_> {
    Job::default().outcome(py, |_| ckpt::recover(path).map(clean))
}
