//! Whether two tensors have the same values, found by reading no more than it takes to tell.

use ckpt_numeric::Difference;

use crate::engine::Engine;
use crate::error::Result;
use crate::model::Tensor;

/// A multiple of every block size.
const ELEMENTS_AT_ONCE: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Equality {
    Exact,
    /// As alike as one tensor is after rounding to BF16 in two ways.
    ButForRounding,
}

pub fn are_alike(a: &Tensor, b: &Tensor, likeness: Equality, engine: &Engine) -> Result<bool> {
    if a.is_tied_to(b) {
        return Ok(true);
    } else if a.shape() != b.shape() {
        return Ok(false);
    }
    a.require_bounded()?;
    let (atol, rtol) = match likeness {
        Equality::Exact => (0.0, 0.0),
        Equality::ButForRounding => (1e-6, 1.0 / 128.0),
    };
    for first in (0..a.element_count()).step_by(ELEMENTS_AT_ONCE as usize) {
        engine.require_running()?;
        let count = ELEMENTS_AT_ONCE.min(a.element_count() - first);
        let read = |tensor: &Tensor| {
            let run = tensor.cut(first, &[count])?;
            let mut bytes = vec![0; run.byte_len() as usize];
            run.read(0, &mut bytes).map(|()| bytes)
        };
        let mut difference = Difference::default();
        difference.add((a.dtype(), &read(a)?), (b.dtype(), &read(b)?), atol, rtol);
        if difference.beyond() > 0 {
            return Ok(false);
        }
    }
    Ok(true)
}
