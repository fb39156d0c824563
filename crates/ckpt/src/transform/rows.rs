//! A matrix with some of its rows replaced, or with more or fewer of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use ckpt_numeric::{Class, DType};

use super::elementwise::cast;
use super::encode::encoded;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::model::{Entry, Tensor};
use crate::wording::{Setting, text};

/// F32 zeros, which take no memory.
pub fn zeros(shape: &[u64]) -> Result<Tensor> {
    Tensor::from_bytes(DType::F32, &[1], vec![0; 4])?.strided(shape, 0, &vec![0; shape.len()])
}

/// `matrix` as F32, with row `indices[i]` taken from row `i` of `rows`. It grows to hold them, if
/// they leave no hole.
pub fn replaced(matrix: &Tensor, indices: &[u64], rows: &Tensor) -> Result<Tensor> {
    let &[height, width] = matrix.shape() else {
        return Err(Error::invalid(format!("{matrix} is not a matrix")));
    };
    if rows.shape() != [indices.len() as u64, width] {
        let message = format!("{rows} is not {} rows of {matrix}", indices.len());
        return Err(Error::invalid(message));
    }
    let (matrix, rows) = (cast(matrix, DType::F32)?, cast(rows, DType::F32)?);
    let sources: BTreeMap<u64, u64> = indices.iter().copied().zip(0..).collect();
    let mut pieces = Vec::new();
    let mut next = 0;
    for (index, source) in sources {
        if index > next.max(height) {
            let message =
                format!("it sets row {index}, but nothing gives row {}", next.max(height));
            return Err(Error::invalid(message));
        } else if index > next {
            pieces.push(matrix.narrow(0, next, index - next)?);
        }
        pieces.push(rows.narrow(0, source, 1)?);
        next = index + 1;
    }
    if next < height {
        pieces.push(matrix.narrow(0, next, height - next)?);
    }
    Tensor::concat(&pieces, 0)
}

/// The first `rows` rows of `tensor`. Any beyond its own are the mean of those, in its dtype.
pub fn resized(tensor: &Tensor, rows: u64, engine: &Engine) -> Result<Tensor> {
    let &[height, ref row_shape @ ..] = tensor.shape() else {
        return Err(Error::invalid(format!("{tensor} has no rows")));
    };
    let dtype = tensor.dtype();
    let shape = [&[rows], row_shape].concat();
    if rows <= height {
        return tensor.cut(0, &shape);
    }
    let mean = mean_row(tensor, engine)?;
    let mean = match dtype.class() {
        Class::Float => cast(&mean, dtype)?,
        _ if ckpt_numeric::can_encode(dtype) => encoded(&mean, dtype, None, Arc::default())?,
        _ => {
            return Err(Error::unsupported(format!("new rows cannot be written as {dtype}"))
                .with_help(text!("add {}", Setting::Dequantize)));
        }
    };
    let row_len = mean.byte_len();
    let mut row = vec![0; row_len as usize];
    mean.read(0, &mut row)?;
    // As bytes, since blocks cannot be strided.
    let row = Tensor::from_bytes(DType::U8, &[row_len], row)?;
    let repeated = row.strided(&[rows - height, row_len], 0, &[0, 1])?;
    let added = repeated.window(dtype, &[&[rows - height], row_shape].concat(), 0)?;
    Tensor::chain(&[tensor.clone(), added])?.cut(0, &shape)
}

/// As one row of F32. It is summed in order, so that it is the same on any number of threads.
fn mean_row(tensor: &Tensor, engine: &Engine) -> Result<Tensor> {
    if tensor.element_count() == 0 {
        return Err(Error::invalid(format!("{tensor} has no rows to take the mean of")));
    }
    let height = tensor.shape()[0];
    let width = tensor.element_count() / height;
    let values = Entry::new("", cast(tensor, DType::F32)?);
    let mut sums = vec![0.0; width as usize];
    let mut column = 0;
    engine.stream(&values, &engine.meter("averaging", [&values]), |bytes| {
        let mut rest = bytes.as_chunks::<4>().0;
        while !rest.is_empty() {
            let (run, after) = rest.split_at(rest.len().min(sums.len() - column));
            for (sum, value) in sums[column..].iter_mut().zip(run) {
                *sum += f64::from(f32::from_le_bytes(*value));
            }
            column = (column + run.len()) % sums.len();
            rest = after;
        }
    })?;
    let means = sums.iter().flat_map(|sum| ((sum / height as f64) as f32).to_le_bytes());
    Tensor::from_bytes(DType::F32, &[1, width], means.collect())
}
