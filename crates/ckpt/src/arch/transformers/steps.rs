//! What transformers does to tensors between the disk and memory. Each step has an inverse.

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::model::Tensor;

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    /// Each list of tensors, one for each expert, becomes one with a new first axis.
    Stack,
    Unstack,
    Concatenate(usize),
    Chunk(usize),
    /// Alternating positions along an axis become its two halves.
    Deinterleave(usize),
    Interleave(usize),
    Transpose([usize; 2]),
    /// It is stored transposed or not, and only a model's shapes tell which.
    EitherWay,
    /// An operation of transformers' that is not followed here, by its name.
    Unknown(String),
}

/// The tensors of each pattern of a rule.
pub type Lists = Vec<Vec<Tensor>>;

/// Applies `steps`, which end with the tensors of `outputs` patterns.
pub fn apply(steps: &[Operation], lists: Lists, outputs: usize) -> Result<Lists> {
    steps.iter().try_fold(lists, |lists, step| step.apply(lists, outputs))
}

pub fn inverse(steps: &[Operation]) -> Vec<Operation> {
    let inverse = |step: &Operation| match *step {
        Operation::Stack => Operation::Unstack,
        Operation::Unstack => Operation::Stack,
        Operation::Concatenate(axis) => Operation::Chunk(axis),
        Operation::Chunk(axis) => Operation::Concatenate(axis),
        Operation::Deinterleave(axis) => Operation::Interleave(axis),
        Operation::Interleave(axis) => Operation::Deinterleave(axis),
        Operation::Transpose(_) | Operation::EitherWay | Operation::Unknown(_) => step.clone(),
    };
    steps.iter().rev().map(inverse).collect()
}

impl Operation {
    pub(in crate::arch) fn apply(&self, lists: Lists, outputs: usize) -> Result<Lists> {
        let each = |change: &dyn Fn(&Tensor) -> Result<Tensor>| {
            lists.iter().map(|list| list.iter().map(change).collect()).collect()
        };
        match *self {
            Self::Stack => lists.iter().map(|list| Ok(vec![stack(list)?])).collect(),
            Self::Unstack => lists.iter().flatten().map(unstack).collect(),
            Self::Concatenate(axis) => Ok(vec![vec![Tensor::concat(&lists.concat(), axis)?]]),
            Self::Chunk(axis) => {
                let whole = lists.concat();
                let part =
                    |at| whole.iter().map(|tensor| chunk(tensor, axis, at, outputs)).collect();
                (0..outputs).map(part).collect()
            }
            Self::Deinterleave(axis) => each(&|tensor| regrouped(tensor, axis, |half| [half, 2])),
            Self::Interleave(axis) => each(&|tensor| regrouped(tensor, axis, |half| [2, half])),
            Self::Transpose([a, b]) => each(&|tensor| swapped(tensor, a, b)),
            Self::EitherWay => Ok(lists),
            Self::Unknown(ref name) => Err(Error::unsupported(format!(
                "transformers changes it with {name} as it loads it, which ckpt cannot follow"
            ))),
        }
    }
}

pub fn stack(tensors: &[Tensor]) -> Result<Tensor> {
    let layer = |tensor: &Tensor| tensor.cut(0, &[&[1], tensor.shape()].concat());
    Tensor::concat(&tensors.iter().map(layer).collect::<Result<Vec<_>>>()?, 0)
}

pub fn unstack(tensor: &Tensor) -> Result<Vec<Tensor>> {
    const MAX_EXPERTS: u64 = 1 << 16;
    match tensor.shape() {
        [count @ 1..=MAX_EXPERTS, shape @ ..] => {
            let len = tensor.element_count() / count;
            (0..*count).map(|at| tensor.cut(at * len, shape)).collect()
        }
        _ => Err(Error::invalid(format!("{tensor} is not a stack of experts"))),
    }
}

/// The size of an axis that is `parts` equal parts.
fn divisible(tensor: &Tensor, axis: usize, parts: u64) -> Result<u64> {
    let size = tensor.shape().get(axis).copied().filter(|size| size.is_multiple_of(parts));
    size.ok_or_else(|| {
        Error::invalid(format!("{tensor} is not {parts} equal parts along axis {axis}"))
    })
}

fn chunk(tensor: &Tensor, axis: usize, at: usize, parts: usize) -> Result<Tensor> {
    let len = divisible(tensor, axis, parts as u64)? / parts as u64;
    tensor.narrow(axis, at as u64 * len, len)
}

fn swapped(tensor: &Tensor, a: usize, b: usize) -> Result<Tensor> {
    let mut axes = Vec::from_iter(0..tensor.shape().len().max(a.max(b) + 1) as u64);
    axes.swap(a, b);
    tensor.permuted(&axes)
}

/// Takes an axis as two, whose sizes `split` gives from its half, and swaps those.
fn regrouped(tensor: &Tensor, axis: usize, split: fn(u64) -> [u64; 2]) -> Result<Tensor> {
    let half = divisible(tensor, axis, 2)? / 2;
    let shape = tensor.shape();
    let apart = tensor.cut(0, &[&shape[..axis], &split(half), &shape[axis + 1..]].concat())?;
    swapped(&apart, axis, axis + 1)?.cut(0, shape)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::tensor;

    #[test]
    fn the_inverse_gives_back_what_went_in() {
        let matrix = |first: u32| tensor(&[4, 2], &Vec::from_iter(first..first + 8));
        let values = |lists: &Lists| {
            let all = |tensor: &Tensor| tensor.values(0..tensor.element_count()).unwrap();
            Vec::from_iter(lists.iter().flatten().map(|it| (it.shape().to_vec(), all(it))))
        };
        let experts = vec![vec![matrix(0), matrix(8)], vec![matrix(16), matrix(24)]];
        for (steps, stored, outputs) in [
            (
                vec![Operation::Stack, Operation::Concatenate(1), Operation::Transpose([1, 2])],
                experts,
                1,
            ),
            (vec![Operation::Deinterleave(0), Operation::Chunk(0)], vec![vec![matrix(0)]], 2),
        ] {
            let loaded = apply(&steps, stored.clone(), outputs).unwrap();
            assert_ne!(values(&loaded), values(&stored));
            let again = apply(&inverse(&steps), loaded, stored.len()).unwrap();
            assert_eq!(values(&again), values(&stored));
        }
    }
}
