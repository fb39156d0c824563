//! Telling sources which of their bytes a read is about to need, so that distant ones can fetch
//! them side by side. It is only advice: what is awkward to work out is left unsaid.

use std::ops::Range;

use super::{Recipe, Tensor, links};

/// More runs than this are left for the source to join as it sees fit.
const MAX_RUNS: u64 = 1024;

impl Tensor {
    /// Says that `range` of the row-major bytes is about to be read.
    pub(crate) fn expect(&self, range: Range<u64>) {
        let range = range.start..range.end.min(self.byte_len());
        match &self.0.recipe {
            _ if range.is_empty() => {}
            Recipe::Stored(span) => span.expect(range.start, range.end - range.start),
            Recipe::Window { base, offset } => {
                base.expect(offset + range.start..offset + range.end)
            }
            Recipe::Strided(strided) => strided.expect(self.elements_in(range)),
            Recipe::Chain(parts) => {
                links(parts, range).for_each(|(part, range, _)| part.expect(range))
            }
            Recipe::Grid(grid) => grid.expect(self.elements_in(range)),
            Recipe::Computed(computed) => {
                for input in self.elementwise(computed.inputs()) {
                    input.expect_elements(self.elements_in(range.clone()));
                }
            }
            Recipe::Absent(_) => {}
        }
    }

    /// About how many bytes are fetched for each of its own, and at least 1. Quantizing takes several.
    pub(crate) fn fetch_factor(&self) -> u64 {
        self.fetched_len().div_ceil(self.byte_len().max(1)).max(1)
    }

    fn fetched_len(&self) -> u64 {
        let Recipe::Computed(computed) = &self.0.recipe else { return self.byte_len() };
        self.elementwise(computed.inputs()).map(Self::fetched_len).fold(0, u64::saturating_add)
    }

    fn elementwise<'a>(&self, inputs: &'a [Self]) -> impl Iterator<Item = &'a Self> {
        inputs.iter().filter(|input| input.shape() == self.shape())
    }

    pub(crate) fn expect_elements(&self, range: Range<u64>) {
        let (elements, bytes) = (self.dtype().block_elements().max(1), self.dtype().block_bytes());
        self.expect(range.start / elements * bytes..range.end.div_ceil(elements) * bytes);
    }

    /// As [`Self::expect`], for a box that starts at element `from`. `axes` are sizes and strides.
    pub(super) fn expect_box(&self, from: u64, axes: &[(u64, u64)]) {
        let dense_len = |axes: &[(u64, u64)]| {
            let len = 1 + axes.iter().map(|(size, stride)| (size - 1) * stride).sum::<u64>();
            (len / 2 <= axes.iter().map(|(size, _)| size).product()).then_some(len)
        };
        match (dense_len(axes), axes) {
            (Some(len), _) => self.expect_elements(from..from + len),
            (None, [(size, stride), inner @ ..])
                if *size == 1 || *size <= MAX_RUNS && dense_len(inner).is_some() =>
            {
                (0..*size).for_each(|at| self.expect_box(from + at * stride, inner));
            }
            _ => {}
        }
    }

    fn elements_in(&self, range: Range<u64>) -> Range<u64> {
        let (elements, bytes) = (self.dtype().block_elements(), self.dtype().block_bytes().max(1));
        range.start / bytes * elements..range.end.div_ceil(bytes) * elements
    }
}
