//! The `ckpt` command, as the wheel installs it.

use std::error::Error;
use std::ffi::OsString;
use std::num::NonZero;
use std::sync::Arc;

use ckpt::{Engine, Executor};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::errors::Result;
use crate::job::call_executor;

struct Callback(Py<PyAny>);

impl Executor for Callback {
    fn run(&self, task: &[u8]) -> std::result::Result<Vec<Vec<u8>>, Box<dyn Error + Send + Sync>> {
        let words = |error: PyErr| Python::attach(|py| error.value(py).to_string());
        Ok(call_executor(&self.0, task).map_err(words)?)
    }
}

#[pyfunction]
pub fn run(py: Python<'_>, args: Vec<OsString>, executor: Py<PyAny>) -> u8 {
    py.detach(|| ckpt_cli::run_with(args, Some(Arc::new(Callback(executor)))))
}

#[pyfunction]
pub fn perform(
    py: Python<'_>,
    args: Vec<OsString>,
    task: &[u8],
    part: &str,
    threads: NonZero<usize>,
) -> Result<Vec<u8>> {
    let part = part.parse()?;
    let engine = Engine::default().threads(threads);
    let answer = py.detach(|| ckpt_cli::perform(args, task, part, &engine));
    Ok(answer.map_err(|error| PyRuntimeError::new_err(error.to_string()))?)
}
