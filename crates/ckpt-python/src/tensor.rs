//! One tensor.

use ckpt::{Entry, ErrorKind};
use pyo3::prelude::*;

use crate::errors::Result;
use crate::job::{Job, Outcome};
use crate::options::{Options, dtype};

#[pyclass(frozen, module = "ckpt._native")]
pub struct Tensor(pub Entry);

impl Tensor {
    pub fn unnamed(tensor: &ckpt::Tensor) -> Self {
        Self(Entry::new("", tensor.clone()))
    }
}

#[pymethods]
impl Tensor {
    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    #[getter]
    fn file(&self) -> Option<&str> {
        self.0.file.as_deref()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.tensor.dtype().name()
    }

    /// The name of the dtype in torch, which NumPy and ml_dtypes mostly share.
    #[getter]
    fn torch_name(&self) -> Option<&'static str> {
        self.0.tensor.dtype().torch_name()
    }

    /// Whether elements share bytes, so that an array cannot hold them as they are.
    #[getter]
    fn is_packed(&self) -> bool {
        self.0.tensor.dtype().block_elements() > 1
    }

    #[getter]
    fn shape(&self) -> Vec<u64> {
        self.0.tensor.shape().to_vec()
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.tensor.byte_len()
    }

    #[getter]
    fn identity(&self) -> usize {
        self.0.tensor.identity()
    }

    #[getter]
    fn is_unsupported(&self) -> bool {
        self.0.tensor.fault().is_some_and(|fault| fault.kind() == ErrorKind::Unsupported)
    }

    fn require_values(&self) -> Result<()> {
        Ok(self.0.fault().map_or(Ok(()), Err)?)
    }

    fn slice(&self, text: &str) -> Result<Self> {
        let part = self.0.tensor.slice(&text.parse()?).map_err(|e| e.at_key(&self.0.name))?;
        Ok(Self(Entry::new(&self.0.name, part)))
    }

    fn values(&self, py: Python<'_>, count: u64) -> Result<Vec<Py<PyAny>>> {
        let values = py.detach(|| self.0.values(0..count.min(self.0.tensor.element_count())))?;
        let none = py.None().into_bound(py);
        let values = values.into_iter().map(|value| crate::values::to_python(&value.into(), &none));
        values.map(|value| Ok(value?.unbind())).collect()
    }

    fn stats<'py>(&self, py: Python<'py>, options: Options<'py>, job: Job) -> Outcome<'py> {
        let options = options.stats()?;
        job.outcome(py, |engine| {
            let mut statistics = engine.stats(std::slice::from_ref(&self.0), &options)?;
            statistics.errors.pop().map_or(Ok(statistics.tensors.pop()), Err)
        })
    }

    fn heat_map<'py>(
        &self,
        py: Python<'py>,
        rows: usize,
        columns: usize,
        job: Job,
    ) -> Outcome<'py> {
        job.outcome(py, |engine| engine.heat_map(&self.0.tensor, rows, columns))
    }
}

/// Our name for a dtype, from any of its names.
#[pyfunction]
pub fn dtype_name(name: &str) -> PyResult<&'static str> {
    dtype(name).map(|dtype| dtype.name())
}
