//! A matrix with some of its rows replaced.

use std::collections::BTreeMap;

use ckpt_numeric::DType;

use super::elementwise::cast;
use crate::error::{Error, Result};
use crate::model::Tensor;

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
    let (mut pieces, mut next) = (Vec::new(), 0);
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
