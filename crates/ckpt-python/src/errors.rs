//! The library's errors as the exceptions of `ckpt._errors`.

use pyo3::prelude::*;

/// What lets `?` raise a library error.
pub enum Failure {
    Library(ckpt::Error),
    Python(PyErr),
}

pub type Result<T> = std::result::Result<T, Failure>;

impl From<ckpt::Error> for Failure {
    fn from(error: ckpt::Error) -> Self {
        Self::Library(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Python(error) => error,
            Failure::Library(error) => {
                Python::attach(|py| exception(py, &error).map_or_else(|e| e, Self::from_value))
            }
        }
    }
}

pub fn exception<'py>(py: Python<'py>, error: &ckpt::Error) -> PyResult<Bound<'py, PyAny>> {
    let message = error.text().with_keywords();
    let help = error.help_text().map(ckpt::Text::with_keywords);
    let parts = (name_of(error.kind()), message, error.file(), error.key(), help);
    py.import("ckpt._errors")?.call_method1("make", parts)
}

/// A variant of an enum, as JSON spells it.
pub fn name_of(variant: impl serde::Serialize) -> String {
    let name = serde_json::to_value(variant).unwrap_or_default();
    name.as_str().unwrap_or_default().to_owned()
}
