//! How many bytes may be gone through, for the bytes that hold them.
//!
//! Strides of zero, sparse tensors and overlapping views let a few stored bytes stand for any number.

use foldhash::HashMap;

use super::Tensor;
use crate::error::{Error, Result};

const ALLOWANCE: u64 = 4 << 30;
const MAX_EXPANSION: u64 = 1 << 12;

/// What one pass over some tensors may still read.
pub struct Budget {
    limit: u64,
    /// `None` if all of the tensors fit.
    left: Option<u64>,
}

impl Budget {
    /// For a pass over all of `tensors`, in which a tied one counts each time that it is named.
    pub fn of<'a>(tensors: impl Iterator<Item = &'a Tensor> + Clone) -> Self {
        Self::with_allowance(tensors, ALLOWANCE)
    }

    /// For a pass that may read `allowance` bytes, however few hold them.
    pub fn with_allowance<'a>(
        tensors: impl Iterator<Item = &'a Tensor> + Clone,
        allowance: u64,
    ) -> Self {
        let readable = tensors.filter(|tensor| tensor.fault().is_none());
        let wanted = readable.clone().map(Tensor::byte_len).fold(0, u64::saturating_add);
        let mut sources = HashMap::<usize, u64>::default();
        let mut limit = allowance;
        let mut stored = 0u64;
        for tensor in readable {
            if wanted <= limit {
                break;
            }
            tensor.for_each_span(&mut |span| {
                let len = if span.is_sequential() { span.stored_len() } else { span.source_len() };
                let known = sources.entry(span.place().0).or_default();
                stored = stored.saturating_add(len.saturating_sub(*known));
                *known = len.max(*known);
            });
            limit = allowance.max(stored.saturating_mul(MAX_EXPANSION));
        }
        Self { limit, left: (wanted > limit).then_some(limit) }
    }

    /// Fails unless the values of `tensor` are there and may be read. Where not all fit, those that
    /// are blown up give way first, and the others are taken in turn.
    pub fn admit(&mut self, tensor: &Tensor) -> Result<()> {
        tensor.require_data()?;
        let Some(left) = self.left else { return Ok(()) };
        let stored: u64 = tensor.bytes_by_file().values().sum();
        let cause = if tensor.byte_len() / MAX_EXPANSION > stored {
            format!("it is made from only {stored} stored bytes")
        } else if tensor.byte_len() > left {
            "it shows the same stored bytes as many others".to_owned()
        } else {
            self.left = Some(left - tensor.byte_len());
            return Ok(());
        };
        let error = Error::unsupported(format!(
            "{cause}, and is too large to go through: the limit is {} bytes for all the tensors",
            self.limit
        ));
        Err(error.with_help("a slice of it can be read with `ckpt get`"))
    }
}

impl Tensor {
    /// Fails unless its values are there, and are not absurdly many for the bytes that hold them.
    pub(crate) fn require_bounded(&self) -> Result<()> {
        Budget::of([self].into_iter()).admit(self)
    }
}
