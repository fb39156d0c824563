//! How a GGUF's weights differ from transformers', in both directions.

use ckpt_numeric::DType;
use serde::Deserialize;

use crate::arch::slots::Variables;
use crate::error::{Error, Result};
use crate::model::Tensor;
use crate::transform::elementwise::{cast, mapped};

/// What llama.cpp's converter does to a family's weights.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(super) enum WeightChange {
    /// Neighbouring rows of queries and keys are rotated together, where transformers pairs a head's two halves.
    PairedRows,
    /// A fused weight has all the queries, then the keys, then the values, where transformers goes by heads of keys.
    QueriesFirst,
    /// A norm has the 1 that transformers adds when it runs.
    NormsPlusOne,
    /// The matrices of the layers are [outputs, inputs], where transformers has them the other way.
    Transposed,
    /// Linear attention has the first head of values of each head of keys, then the second of each, and so on.
    ValuesInTurn,
    /// Linear attention's decay is a negative rate, where transformers has the rate's logarithm.
    DecayAsRate,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    ToGguf,
    Back,
}

/// A count is 0 where the family has no such heads.
#[derive(Clone, Copy, Default)]
pub(super) struct Heads {
    pub of_queries: u64,
    pub of_keys: u64,
    pub of_linear_keys: u64,
    pub of_linear_values: u64,
    pub linear_value_size: u64,
    /// The size of the part of a key that comes from the latent.
    pub latent_key_size: u64,
}

impl Heads {
    pub fn of(settings: &Variables) -> Result<Self> {
        let of_queries = settings.size("heads")?;
        let size = |name| settings.size(name).unwrap_or(0);
        Ok(Self {
            of_queries,
            of_keys: settings.size("kv_heads").unwrap_or(of_queries),
            of_linear_keys: size("linear_num_key_heads"),
            of_linear_values: size("linear_num_value_heads"),
            linear_value_size: size("linear_value_head_dim"),
            latent_key_size: size("qk_nope_head_dim"),
        })
    }
}

impl WeightChange {
    /// `tensor` is a weight or a bias in the role `role`.
    pub fn make(
        self,
        tensor: Tensor,
        role: &str,
        heads: Heads,
        direction: Direction,
    ) -> Result<Tensor> {
        let is_forward = direction == Direction::ToGguf;
        let in_order = |[outer, first, second]: [u64; 3]| match direction {
            Direction::ToGguf => [outer, first, second],
            Direction::Back => [outer, second, first],
        };
        let paired = |heads: u64| {
            swap_row_axes(&tensor, in_order([heads, 2, tensor.row_count() / heads.max(1) / 2]))
        };
        let values_to_a_key = heads.of_linear_values / heads.of_linear_keys.max(1);
        let turns = in_order([1, heads.of_linear_keys, values_to_a_key]);
        match (self, role) {
            (Self::PairedRows, "query") => paired(heads.of_queries),
            (Self::PairedRows, "key") => paired(heads.of_keys),
            (Self::QueriesFirst, "query_key_value") => {
                let queries_to_a_key = heads.of_queries / heads.of_keys.max(1);
                kind_by_kind(&tensor, heads.of_keys, &[queries_to_a_key, 1, 1], direction)
            }
            // The gates come after the values.
            (Self::QueriesFirst, "linear_inputs") => {
                let counts = [1, 1, values_to_a_key, values_to_a_key];
                kind_by_kind(&tensor, heads.of_linear_keys, &counts, direction)
            }
            (Self::NormsPlusOne, _) if role.ends_with("_norm") => {
                let one = if is_forward { 1.0 } else { -1.0 };
                mapped(&tensor, move |gain| gain + one)
            }
            (Self::Transposed, "query_key_value" | "attention_output" | "up" | "down")
                if tensor.shape().len() == 2 =>
            {
                unblocked(&tensor)?.permuted(&[1, 0])
            }
            (
                Self::ValuesInTurn,
                "linear_gate" | "linear_strength" | "linear_step" | "linear_step_bias"
                | "linear_decay",
            ) => swap_row_axes(&tensor, turns),
            (Self::ValuesInTurn, "linear_query_key_value" | "linear_convolution") => {
                let values = heads.of_linear_values.saturating_mul(heads.linear_value_size);
                swap_last_rows(&tensor, values, turns)
            }
            (Self::ValuesInTurn, "linear_output") => {
                let apart = [tensor.row_count(), turns[1], turns[2], heads.linear_value_size];
                let apart = unblocked(&tensor)?.cut(0, &apart)?;
                apart.permuted(&[0, 2, 1, 3])?.cut(0, tensor.shape())
            }
            (Self::DecayAsRate, "linear_decay") if is_forward => {
                mapped(&tensor, |logarithm| -f64::from(logarithm).exp() as f32)
            }
            (Self::DecayAsRate, "linear_decay") => {
                mapped(&tensor, |rate| f64::from(-rate).ln() as f32)
            }
            _ => Ok(tensor),
        }
    }
}

/// Decodes ggml's blocks, whose elements cannot be moved one by one.
pub(super) fn unblocked(tensor: &Tensor) -> Result<Tensor> {
    if tensor.dtype().block_elements() > 1 { cast(tensor, DType::F32) } else { Ok(tensor.clone()) }
}

/// The rows as an array of `groups`, each a run of rows. Its last axis is the bytes of a run, so
/// that runs can move and their blocks stay as they are.
fn runs_of_rows(tensor: &Tensor, groups: &[u64]) -> Result<Tensor> {
    let rows = tensor.row_count();
    let runs = groups.iter().copied().fold(1, u64::saturating_mul);
    if rows == 0 || !rows.is_multiple_of(runs) {
        return Err(Error::invalid(format!("{tensor} does not divide among the model's heads")));
    }
    let shape = [groups, &[tensor.byte_len() / runs]].concat();
    match tensor.fault() {
        Some(fault) => Tensor::absent(DType::U8, &shape, fault.clone()),
        None => Tensor::stored(DType::U8, &shape, &tensor.bytes(), 0),
    }
}

/// Takes the rows as an array of `groups`, each a run of rows, and swaps its last two axes.
pub(super) fn swap_row_axes(tensor: &Tensor, groups: [u64; 3]) -> Result<Tensor> {
    let swapped = runs_of_rows(tensor, &groups)?.permuted(&[0, 2, 1, 3])?;
    swapped.window(tensor.dtype(), tensor.shape(), 0)
}

/// As [`swap_row_axes`], within the last `count` rows.
fn swap_last_rows(tensor: &Tensor, count: u64, groups: [u64; 3]) -> Result<Tensor> {
    let row = tensor.element_count() / tensor.row_count().max(1);
    let start = tensor.row_count().saturating_sub(count) * row;
    let last = swap_row_axes(&tensor.cut(start, &[count, row])?, groups)?;
    Tensor::chain(&[tensor.cut(0, &[start])?, last])?.cut(0, tensor.shape())
}

/// transformers has the rows in `groups`, each with so many heads of each kind as `counts` says.
/// A GGUF has all the heads of the first kind, then all of the second, and so on.
fn kind_by_kind(
    tensor: &Tensor,
    groups: u64,
    counts: &[u64],
    direction: Direction,
) -> Result<Tensor> {
    let runs = runs_of_rows(tensor, &[groups, counts.iter().sum()])?;
    let head_bytes = runs.shape()[2];
    let mut parts = Vec::new();
    let mut start = 0;
    for &count in counts {
        parts.push(match direction {
            Direction::ToGguf => runs.narrow(1, start, count)?,
            Direction::Back => {
                runs.cut(groups * start * head_bytes, &[groups, count, head_bytes])?
            }
        });
        start += count;
    }
    let moved = match direction {
        Direction::ToGguf => Tensor::chain(&parts)?,
        Direction::Back => Tensor::concat(&parts, 1)?,
    };
    moved.window(tensor.dtype(), tensor.shape(), 0)
}
