//! Keeping a distant source a few requests ahead of each thread.

use std::ops::Range;

use super::Engine;
use crate::model::Tensor;

/// In bytes of the source, for all threads together.
const WINDOW_BYTES: u64 = 24 << 20;
const STEP_BYTES: u64 = 2 << 20;

/// The part of a job that its source has not been told of.
pub struct Lookahead<'a> {
    tensor: &'a Tensor,
    untold: Range<u64>,
    /// Like `step`, in bytes of the tensor.
    window: u64,
    step: u64,
}

impl Engine {
    /// For a job that reads `range` of `tensor`, beside as much of `others` other tensors.
    pub(super) fn lookahead<'a>(
        &self,
        tensor: &'a Tensor,
        range: Range<u64>,
        others: usize,
    ) -> Lookahead<'a> {
        let factor = tensor.fetch_factor();
        let share = WINDOW_BYTES / (self.threads as u64).saturating_mul(1 + others as u64);
        let window = (share / factor).max(self.chunk_bytes);
        let step = STEP_BYTES.div_ceil(factor).min(window.div_ceil(2));
        Lookahead { tensor, untold: range, window, step }
    }
}

impl Lookahead<'_> {
    /// The job is about to read at `offset`.
    pub fn reach(&mut self, offset: u64) {
        while !self.untold.is_empty() && self.untold.start + self.step <= offset + self.window {
            let end = self.untold.end.min(self.untold.start + self.step);
            self.tensor.expect(std::mem::replace(&mut self.untold.start, end)..end);
        }
    }
}
