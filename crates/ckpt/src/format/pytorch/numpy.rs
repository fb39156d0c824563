//! NumPy's arrays, scalars and dtypes, as they are pickled.

use std::sync::Arc;

use super::lower::Call;
use crate::error::Result;
use crate::format::numpy::Descr;
use crate::model::{Map, Tensor, Value};
use crate::source::Span;

const DTYPE: &str = "numpy.dtype";

pub fn rebuild(call: &Call, file: &Arc<str>) -> Option<Value> {
    let name = call.class.strip_prefix("numpy.")?;
    let name = name.strip_prefix("core.").or(name.strip_prefix("_core.")).unwrap_or(name);
    let state = call.states.last().and_then(Value::as_list).unwrap_or_default();
    let made = match (name, &call.args[..], state) {
        ("dtype", [code, ..], [_, Value::Str(order), ..]) => {
            // A type from ml_dtypes is given as its class.
            let code = code.as_key();
            let descr = Value::text(&format!("{order}{}", code.rsplit('.').next()?));
            Ok(Value::Map(Arc::new(Map {
                class: Some(DTYPE.into()),
                entries: vec![(Value::Int(0), descr)],
            })))
        }
        ("multiarray._reconstruct", _, [.., shape, dtype, Value::Bool(fortran), data]) => {
            match (data, shape.as_sizes()?) {
                // An array of objects keeps them in a list.
                (Value::List(items), shape) if shape.is_empty() => Ok(items.first()?.clone()),
                (Value::List(_), _) => Ok(data.clone()),
                (_, shape) => descr(dtype)?.array(&shape, *fortran, &bytes(data, file)?, 0),
            }
        }
        ("numeric._frombuffer", [data, dtype, shape, order, rest @ ..], _) => {
            let axis_order = rest.first().and_then(Value::as_sizes);
            let array = descr(dtype)?.array(
                &shape.as_sizes()?,
                order.as_str() == Some("F"),
                &bytes(data, file)?,
                0,
            );
            array.and_then(|array| match (array.as_tensor(), axis_order) {
                (Some(tensor), Some(axes)) => tensor.permuted(&axes).map(Value::Tensor),
                _ => Ok(array),
            })
        }
        ("multiarray.scalar", [dtype, data], _) => {
            let array = descr(dtype)?.array(&[], false, &bytes(data, file)?, 0).ok()?;
            return array.as_tensor().map_or(Some(array.clone()), |tensor| scalar(tensor).ok());
        }
        _ => return None,
    };
    Some(made.unwrap_or_else(|error| Value::Tensor(Tensor::undescribed(error.in_file(file)))))
}

pub fn descr(dtype: &Value) -> Option<Descr<'_>> {
    if dtype.class() != Some(DTYPE) {
        return None;
    }
    dtype.child("0")?.as_str().map(Descr::parse)
}

fn bytes(data: &Value, file: &Arc<str>) -> Option<Span> {
    match data {
        Value::Bytes(bytes) => Some(bytes.0.clone()),
        // Python 2's bytes, which happened to be valid UTF-8.
        Value::Str(text) => Some(Span::memory(file, text.as_bytes())),
        _ => None,
    }
}

fn scalar(tensor: &Tensor) -> Result<Value> {
    Ok(match Value::from(tensor.values(0..1)?[0]) {
        Value::Float(value) if tensor.dtype().block_bytes() < 8 => Value::Float32(value as f32),
        other => other,
    })
}
