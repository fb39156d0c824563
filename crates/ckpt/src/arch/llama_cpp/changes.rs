//! How a GGUF's weights differ from transformers', in both directions.

use ckpt_numeric::DType;
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::model::Tensor;
use crate::transform::elementwise::{cast, plus};

/// What llama.cpp's converter does to a family's weights.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Change {
    /// Neighbouring rows of queries and keys are rotated together, where transformers pairs a head's two halves.
    PairedRows,
    /// A fused weight has all the queries, then the keys, then the values, where transformers goes head by head.
    QueriesFirst,
    /// A norm has the 1 that transformers adds when it runs.
    NormsPlusOne,
    /// The matrices of the layers are [outputs, inputs], where transformers has them the other way.
    Transposed,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    ToGguf,
    Back,
}

#[derive(Clone, Copy)]
pub(super) struct Heads {
    pub of_queries: u64,
    pub of_keys: u64,
}

impl Change {
    /// `tensor` is a weight or a bias in the role `role`.
    pub fn make(
        self,
        tensor: Tensor,
        role: &str,
        heads: Heads,
        direction: Direction,
    ) -> Result<Tensor> {
        let is_forward = direction == Direction::ToGguf;
        let rows = tensor.shape().first().copied().unwrap_or(0);
        let swapped = |[outer, first, second]: [u64; 3]| match is_forward {
            true => swap_row_axes(&tensor, [outer, first, second]),
            false => swap_row_axes(&tensor, [outer, second, first]),
        };
        let paired = |heads: u64| swapped([heads, 2, rows / heads.max(1) / 2]);
        match (self, role) {
            (Self::PairedRows, "query") => paired(heads.of_queries),
            (Self::PairedRows, "key") => paired(heads.of_keys),
            (Self::QueriesFirst, "query_key_value") => swapped([1, heads.of_queries, 3]),
            (Self::NormsPlusOne, _) if role.ends_with("_norm") => {
                plus(&tensor, if is_forward { 1.0 } else { -1.0 })
            }
            (Self::Transposed, "query_key_value" | "attention_output" | "up" | "down")
                if tensor.shape().len() == 2 =>
            {
                let is_blocked = tensor.dtype().block_elements() > 1;
                if is_blocked { cast(&tensor, DType::F32)? } else { tensor }.permuted(&[1, 0])
            }
            _ => Ok(tensor),
        }
    }
}

/// Takes the rows as an array of `groups`, each a run of rows, and swaps its last two axes.
fn swap_row_axes(tensor: &Tensor, groups: [u64; 3]) -> Result<Tensor> {
    let rows = tensor.shape().first().copied().unwrap_or(0);
    let runs = groups.into_iter().fold(1, u64::saturating_mul);
    if rows == 0 || !rows.is_multiple_of(runs) {
        return Err(Error::invalid(format!("{tensor} does not divide among the model's heads")));
    }
    if tensor.fault().is_some() {
        return Ok(tensor.clone());
    }
    // Whole rows move, so they are moved as bytes, and their blocks stay as they are.
    let bytes = tensor.bytes();
    let [outer, first, second] = groups;
    let by_run = Tensor::stored(DType::U8, &[outer, first, second, bytes.len() / runs], &bytes, 0)?;
    by_run.permuted(&[0, 2, 1, 3])?.window(tensor.dtype(), tensor.shape(), 0)
}
