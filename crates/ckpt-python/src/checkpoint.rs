//! An open checkpoint, and the calls that take one.

use std::num::NonZero;
use std::path::PathBuf;

use ckpt::{Matching, Note, Order, OutlineOptions, Scope, Severity};
use pyo3::prelude::*;

use crate::errors::{Result, exception, name_of};
use crate::job::{Job, Outcome};
use crate::keywords::WithKeywords;
use crate::options::Options;
use crate::pickle::Pickle;
use crate::tensor::Tensor;
use crate::values;

/// Whether it is a warning, and its message.
type Remark = (bool, String);

#[pyclass(frozen, module = "ckpt._native")]
pub struct Checkpoint {
    pub inner: ckpt::Checkpoint,
    pub scope: Scope,
}

fn remarks(notes: impl IntoIterator<Item = Note>) -> Vec<Remark> {
    notes
        .into_iter()
        .map(|note| (note.severity > Severity::Note, note.text().with_keywords()))
        .collect()
}

impl Checkpoint {
    /// The tensors that match, in natural order. A pattern that matches none is an error.
    fn matching(&self, patterns: &ckpt::Patterns) -> ckpt::Result<ckpt::Tensors> {
        let mut tensors = self.inner.tensors(self.scope.clone())?;
        if let Some(miss) = tensors.keep(patterns)?.into_iter().next() {
            return Err(miss);
        }
        tensors.sort(Order::Name);
        Ok(tensors)
    }
}

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, options: Options<'_>) -> Result<Self> {
        let scope = options.scope()?;
        let mut opening = options.open()?;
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

    fn is_stale(&self, py: Python<'_>) -> bool {
        py.detach(|| self.inner.is_stale())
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

    /// `memory` has the options for working out what it takes to run, if that is wanted.
    fn summary<'py>(&self, py: Python<'py>, memory: Option<Options<'py>>) -> Outcome<'py> {
        let memory = memory.map(|options| options.memory()).transpose()?;
        Job::default().outcome(py, |_| {
            let summary = match &memory {
                Some(memory) => self.inner.summary_with_memory(self.scope.clone(), memory),
                None => self.inner.summary(self.scope.clone()),
            };
            Ok(summary?.with_keywords())
        })
    }

    fn outline<'py>(&self, py: Python<'py>, key: &str, options: Options<'py>) -> Outcome<'py> {
        let scope = options.scope()?;
        let mut outline = OutlineOptions::default();
        outline.fold = options.get("fold")?;
        outline.depth = options.get("depth")?;
        Job::default().outcome(py, |_| Ok(self.inner.outline(key, scope, &outline)?.0))
    }

    fn stats<'py>(&self, py: Python<'py>, options: Options<'py>, job: Job) -> Outcome<'py> {
        let patterns = options.patterns("patterns", Matching::Substring)?;
        let options = options.stats()?;
        job.outcome_with_errors(py, |engine| {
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
        job.outcome_with_errors(py, |engine| {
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
        job.outcome_with_errors(py, |engine| {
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
        job.outcome(py, |engine| {
            self.inner.convert(to, &options, engine).map(WithKeywords::with_keywords)
        })
    }

    fn edit<'py>(&self, py: Python<'py>, options: Options<'py>, job: Job) -> Outcome<'py> {
        let options = options.edit(&self.scope)?;
        job.outcome(py, |engine| self.inner.edit(&options, engine).map(WithKeywords::with_keywords))
    }

    fn reshard<'py>(
        &self,
        py: Python<'py>,
        to: PathBuf,
        options: Options<'py>,
        job: Job,
    ) -> Outcome<'py> {
        let ranks: NonZero<u32> = options.get("world_size")?;
        let options = options.reshard()?;
        job.outcome(py, |engine| {
            self.inner.reshard(to, ranks, &options, engine).map(WithKeywords::with_keywords)
        })
    }
}
