//! A tensor as ggml's quantized blocks.

use std::sync::{Arc, Mutex};

use ckpt_numeric::{DType, Loss};

use super::field::{Field, rows};
use crate::error::{Error, Result};
use crate::model::{Computed, Tensor};
use crate::source::lock;

/// Few enough to stay in the cache between their widening and their encoding.
pub const FLOATS_AT_ONCE: u64 = 1 << 16;

/// `input`, whose rows are whole blocks of `dtype`, as those. What is lost is added to `loss` as it
/// is read. `importance` has a weight for each column, of each matrix in a stack.
pub fn encoded(
    input: &Tensor,
    dtype: DType,
    importance: Option<&Tensor>,
    loss: Arc<Mutex<Loss>>,
) -> Result<Tensor> {
    let columns = input.shape().last().copied().unwrap_or(0);
    let matrix_len = input.shape().iter().rev().take(2).product::<u64>();
    let wanted = input.element_count().checked_div(matrix_len).unwrap_or(0) * columns;
    if let Some(importance) = importance.filter(|it| it.element_count() != wanted) {
        let error = Error::invalid(format!(
            "it is {input}, and the importance matrix has {importance} for it"
        ));
        return Err(error.with_help("the importance matrix is for another model"));
    }
    let encoded = Encoded {
        input: [input.clone()],
        values: Field::plain(input)?,
        importance: importance.map(Field::plain).transpose()?,
        dtype,
        columns,
        matrix_len,
        loss,
    };
    Tensor::computed(dtype, input.shape(), encoded)
}

pub fn not_finite() -> Error {
    Error::invalid("it has NaN or Inf, which no quantized type can hold")
        .with_help("the run has diverged; use an earlier save")
}

struct Encoded {
    input: [Tensor; 1],
    values: Field,
    importance: Option<Field>,
    dtype: DType,
    columns: u64,
    matrix_len: u64,
    loss: Arc<Mutex<Loss>>,
}

impl Encoded {
    fn bytes_of(&self, values: usize) -> usize {
        values / self.dtype.block_elements() as usize * self.dtype.block_bytes() as usize
    }

    /// `values` start at position `first` of the tensor.
    fn encode(&self, first: u64, values: &mut [f32], mut out: &mut [u8]) -> Result<Loss> {
        let Some(importance) = &self.importance else {
            return Ok(ckpt_numeric::encode(self.dtype, values, None, out));
        };
        let mut loss = Loss::default();
        for (start, in_one_matrix) in rows(first, self.matrix_len, values) {
            let own = start / self.matrix_len * self.columns;
            let weights = importance.to_vec(own..own + self.columns)?;
            if !weights.iter().all(|weight| weight.is_finite()) {
                return Err(Error::invalid("the importance matrix has NaN or Inf for it"));
            }
            for (position, row) in rows(start, self.columns, in_one_matrix) {
                let (blocks, rest) = out.split_at_mut(self.bytes_of(row.len()));
                let weights = &weights[(position % self.columns) as usize..];
                loss += ckpt_numeric::encode(self.dtype, row, Some(weights), blocks);
                out = rest;
            }
        }
        Ok(loss)
    }
}

impl Computed for Encoded {
    fn inputs(&self) -> &[Tensor] {
        &self.input
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let values_in = |bytes: u64| bytes / self.dtype.block_bytes() * self.dtype.block_elements();
        let mut first = values_in(offset);
        let mut values = vec![0.0; values_in(out.len() as u64).min(FLOATS_AT_ONCE) as usize];
        let mut loss = Loss::default();
        for piece in out.chunks_mut(self.bytes_of(FLOATS_AT_ONCE as usize)) {
            let values = &mut values[..values_in(piece.len() as u64) as usize];
            self.values.fill(first, values)?;
            loss += self.encode(first, values, piece)?;
            first += values.len() as u64;
        }
        if loss.non_finite {
            return Err(not_finite());
        } else if loss.overflow {
            return Err(Error::invalid(format!("its values are too large for {}", self.dtype)));
        }
        *lock(&self.loss) += loss;
        Ok(())
    }
}
