//! One kind of a framework's tensors: the slots that it holds, and how they lie in it.

use crate::error::Result;
use crate::model::Tensor;

#[derive(Clone, Copy)]
pub struct Row {
    pub(super) roles: &'static [&'static str],
    /// Templates with `{layer}`, `{expert}` and `{leaf}`, which is `weight` or `bias`. A name with
    /// no `{leaf}` is the weight alone. One that lacks a number is stacked over it, layers first.
    pub(super) names: &'static [&'static str],
    pub(super) join: Join,
    role: &'static str,
}

/// How several slots make one tensor.
#[derive(Clone, Copy, PartialEq)]
pub enum Join {
    /// All the rows of the first, then all those of the next.
    Rows,
    /// The same, with a new first axis that counts them.
    Stacked,
    /// For each key head: its query heads, itself and its value head.
    Grouped,
}

impl Row {
    pub const fn plain(role: &'static str, names: &'static [&'static str]) -> Self {
        Self { role, roles: &[], names, join: Join::Rows }
    }

    pub const fn fused(
        join: Join,
        roles: &'static [&'static str],
        names: &'static [&'static str],
    ) -> Self {
        Self { role: roles[0], roles, names, join }
    }

    pub(super) fn roles(&self) -> &[&'static str] {
        if self.roles.is_empty() { std::slice::from_ref(&self.role) } else { self.roles }
    }
}

impl Join {
    /// The shape that parts of these shapes make.
    pub(super) fn shape(self, parts: &[&[u64]]) -> Vec<u64> {
        match self {
            Self::Stacked => [&[parts.len() as u64], parts[0]].concat(),
            Self::Rows | Self::Grouped => {
                let rows = parts.iter().map(|shape| shape[0]).fold(0, u64::saturating_add);
                [&[rows], &parts[0][1..]].concat()
            }
        }
    }

    /// How many times the parts take turns.
    fn turns(self, key_heads: u64) -> u64 {
        if self == Self::Grouped { key_heads } else { 1 }
    }

    /// The runs of `parts`, in the order that the whole has them.
    pub(super) fn runs(self, parts: &[Tensor], key_heads: u64) -> Result<Vec<Tensor>> {
        let turns = self.turns(key_heads);
        let run = |turn: u64, part: &Tensor| {
            let len = part.element_count() / turns;
            part.cut(turn * len, &[len])
        };
        (0..turns).flat_map(|turn| parts.iter().map(move |part| run(turn, part))).collect()
    }

    /// The parts of `whole`, which has the [`Self::shape`] that they make.
    pub(super) fn split(
        self,
        whole: &Tensor,
        parts: &[&[u64]],
        key_heads: u64,
    ) -> Result<Vec<Tensor>> {
        let turns = self.turns(key_heads);
        let stride = whole.element_count() / turns;
        let mut start = 0;
        let part = |shape: &&[u64]| {
            let len = shape.iter().product::<u64>() / turns;
            let runs = (0..turns).map(|turn| whole.cut(turn * stride + start, &[len]));
            let part = end_to_end(&runs.collect::<Result<Vec<_>>>()?, shape);
            start += len;
            part
        };
        parts.iter().map(part).collect()
    }
}

/// The elements of `runs` as one tensor of `shape`.
pub(super) fn end_to_end(runs: &[Tensor], shape: &[u64]) -> Result<Tensor> {
    match runs {
        [only] => only.cut(0, shape),
        _ => Tensor::chain(runs)?.cut(0, shape),
    }
}
