//! A checkpoint's plain values as Python's, and back.

use std::sync::Arc;

use ckpt::Value;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::errors::Result;
use crate::tensor::Tensor;

/// `tensor` is called with each tensor, and gives what stands for it.
pub fn to_python<'py>(value: &Value, tensor: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
    let py = tensor.py();
    let class = |name: &str| py.import("ckpt._values")?.getattr(name);
    Ok(match value {
        Value::Bool(value) => value.into_bound_py_any(py)?,
        Value::Int(value) => value.into_bound_py_any(py)?,
        Value::BigInt(digits) => py.get_type::<PyInt>().call1((&**digits,))?,
        Value::Float(value) => value.into_bound_py_any(py)?,
        Value::Float32(value) => value.into_bound_py_any(py)?,
        Value::Str(text) => PyString::new(py, text).into_any(),
        Value::Bytes(bytes) => PyBytes::new(py, &bytes.to_vec()?).into_any(),
        Value::Symbol(name) => class("Symbol")?.call1((&**name,))?,
        Value::List(items) => {
            let items = items.iter().map(|item| to_python(item, tensor));
            PyList::new(py, items.collect::<Result<Vec<_>>>()?)?.into_any()
        }
        Value::Map(map) => {
            let dict = match map.class() {
                Some(name) => class("Object")?.call1((name,))?,
                None => PyDict::new(py).into_any(),
            };
            for (key, value) in map.entries() {
                dict.set_item(to_key(key, tensor)?, to_python(value, tensor)?)?;
            }
            dict
        }
        Value::Tensor(inner) => tensor.call1((Tensor::unnamed(inner),))?,
        Value::Cycle => py.Ellipsis().into_bound(py),
        _ => py.None().into_bound(py),
    })
}

/// A list can be a key only if it was a tuple.
fn to_key<'py>(key: &Value, tensor: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
    let Some(items) = key.as_list() else { return to_python(key, tensor) };
    let items: Result<Vec<_>> = items.iter().map(|item| to_key(item, tensor)).collect();
    Ok(PyTuple::new(tensor.py(), items?)?.into_any())
}

/// `object` has been through `ckpt._edit._plain`, whose recursion Python has bounded.
pub fn from_python(object: &Bound<'_, PyAny>) -> PyResult<Value> {
    Ok(if object.is_none() {
        Value::None
    } else if object.is_instance_of::<PyBool>() {
        Value::Bool(object.extract()?)
    } else if object.is_instance_of::<PyInt>() {
        object.extract().map_or_else(|_| Value::BigInt(object.to_string().into()), Value::Int)
    } else if object.is_instance_of::<PyFloat>() {
        Value::Float(object.extract()?)
    } else if let Ok(text) = object.cast::<PyString>() {
        Value::Str(text.to_str()?.into())
    } else if let Ok(bytes) = object.cast::<PyBytes>() {
        Value::Bytes(bytes.as_bytes().to_vec().into())
    } else if let Ok(list) = object.cast::<PyList>() {
        Value::List(list.iter().map(|item| from_python(&item)).collect::<PyResult<_>>()?)
    } else if let Ok(dict) = object.cast::<PyDict>() {
        let entries =
            dict.iter().map(|(key, value)| Ok((from_python(&key)?, from_python(&value)?)));
        Value::Map(Arc::new(entries.collect::<PyResult<_>>()?))
    } else if let Ok(tensor) = object.cast::<Tensor>() {
        Value::Tensor(tensor.get().0.tensor.clone())
    } else {
        let kind = object.get_type().name()?;
        return Err(PyTypeError::new_err(format!("a checkpoint cannot be given a {kind}")));
    })
}
