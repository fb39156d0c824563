//! Elements that are stored as protobuf's varints.

use std::sync::OnceLock;

use ckpt_numeric::DType;

use crate::error::{Error, Result};
use crate::format::protobuf::take_varint;
use crate::model::{Computed, Tensor, with_scratch};
use crate::source::Span;

/// One pass notes where every so many numbers start, and any range can be read after that.
const STRIDE: u64 = 1 << 14;

/// A flat tensor of `count` blocks of `dtype`, each the low bytes of one of the numbers in `bytes`.
pub fn tensor(dtype: DType, count: u64, bytes: &Span) -> Result<Tensor> {
    if count > bytes.len() {
        return Err(Error::damaged(format!("its shape needs {count} numbers, and it has fewer")));
    }
    let varints = Varints {
        input: [Tensor::stored(DType::U8, &[bytes.len()], bytes, 0)?],
        bytes: bytes.clone(),
        width: dtype.block_bytes() as usize,
        count,
        starts: OnceLock::new(),
    };
    Tensor::computed(dtype, &[count * dtype.block_elements()], varints)
}

/// How many numbers end in `bytes`.
pub fn count(bytes: &Span) -> Result<u64> {
    Ok(survey(bytes)?.0)
}

/// The count of numbers, and the offset of every [`STRIDE`]th.
fn survey(bytes: &Span) -> Result<(u64, Vec<u64>)> {
    let mut count = 0u64;
    let mut starts = vec![0];
    bytes.for_each_part(|offset, part| {
        for (at, &byte) in part.iter().enumerate() {
            count += u64::from(byte < 0x80);
            if count.is_multiple_of(STRIDE) && byte < 0x80 {
                starts.push(offset + at as u64 + 1);
            }
        }
        Ok(())
    })?;
    Ok((count, starts))
}

struct Varints {
    input: [Tensor; 1],
    bytes: Span,
    width: usize,
    count: u64,
    starts: OnceLock<Vec<u64>>,
}

impl Varints {
    fn starts(&self) -> Result<&[u64]> {
        if let Some(starts) = self.starts.get() {
            return Ok(starts);
        }
        let (count, starts) = survey(&self.bytes)?;
        if count != self.count {
            return Err(
                self.damaged(format!("its shape needs {} numbers, and it has {count}", self.count))
            );
        }
        Ok(self.starts.get_or_init(|| starts))
    }

    fn damaged(&self, message: String) -> Error {
        Error::damaged(message).in_file(self.bytes.file())
    }
}

impl Computed for Varints {
    fn inputs(&self) -> &[Tensor] {
        &self.input
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let starts = self.starts()?;
        let first = offset / self.width as u64;
        let mut run = (first / STRIDE) as usize;
        let mut skipped = first % STRIDE;
        let mut elements = out.chunks_exact_mut(self.width);
        while elements.len() > 0 {
            let end = starts.get(run + 1).copied().unwrap_or(self.bytes.len());
            with_scratch((end - starts[run]) as usize, |stored| {
                self.bytes.read_at(starts[run], stored)?;
                let mut rest = &*stored;
                for at in 0..STRIDE.min(skipped + elements.len() as u64) {
                    let too_long = || self.damaged("a number in it is too long".to_owned());
                    let number = take_varint(&mut rest).ok_or_else(too_long)?;
                    if at >= skipped
                        && let Some(element) = elements.next()
                    {
                        element.copy_from_slice(&number.to_le_bytes()[..self.width]);
                    }
                }
                Ok::<_, Error>(())
            })?;
            (run, skipped) = (run + 1, 0);
        }
        Ok(())
    }
}
