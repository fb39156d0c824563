//! Tensors whose every element comes from the element at the same place in another.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ckpt_numeric::{Class, DType};

use crate::error::{Error, Result};
use crate::model::{Computed, PIECE_BYTES, Slice, Take, Tensor, in_one_piece, with_scratch};
use crate::source::{Span, Write};

/// Applies `change`, which must undo itself, to the bytes as they are read: a byte swap, a
/// negation, a conjugation.
pub fn in_place(
    input: &Tensor,
    change: impl Fn(DType, &mut [u8]) + Clone + Send + Sync + 'static,
) -> Result<Tensor> {
    Tensor::computed(input.dtype(), input.shape(), InPlace { input: [input.clone()], change })
}

/// The little-endian form of a tensor that is stored big-endian.
pub fn swap_bytes(input: &Tensor) -> Result<Tensor> {
    match input.dtype().block_bytes() {
        1 => Ok(input.clone()),
        _ => in_place(input, ckpt_numeric::swap_bytes),
    }
}

/// Casts floats of any width, and ggml's blocks, to a float.
pub fn cast(input: &Tensor, dtype: DType) -> Result<Tensor> {
    cast_counting(input, dtype, Arc::default())
}

/// As [`cast`], adding to `overflows` whenever a finite value is beyond the range.
pub fn cast_counting(input: &Tensor, dtype: DType, overflows: Arc<AtomicU64>) -> Result<Tensor> {
    match (input.dtype().class(), ckpt_numeric::can_cast_to(dtype)) {
        _ if input.dtype() == dtype => Ok(input.clone()),
        (Class::Float | Class::Minifloat | Class::Block, true) => Tensor::computed(
            dtype,
            input.shape(),
            CastTensor { input: [input.clone()], dtype, overflows },
        ),
        _ => Err(Error::unsupported(format!("{} cannot be cast to {dtype}", input.dtype()))),
    }
}

/// The tensor as `F32`, with `change` made to each element.
pub fn mapped(
    input: &Tensor,
    change: impl Fn(f32) -> f32 + Send + Sync + 'static,
) -> Result<Tensor> {
    Tensor::computed(
        DType::F32,
        input.shape(),
        Mapped { input: [cast(input, DType::F32)?], change },
    )
}

impl Tensor {
    /// A part of the tensor, which reads only the bytes that it needs.
    ///
    /// Floats narrower than a byte, and ggml's blocks, cannot be cut apart, and come out as `F32`.
    /// Integers of 4 bits come out as `I8` or `U8`.
    pub fn slice(&self, slice: &Slice) -> Result<Self> {
        self.require_data()?;
        self.sliceable()?.select(slice)
    }

    /// The same values, with one element to a block.
    pub(crate) fn sliceable(&self) -> Result<Self> {
        match (self.dtype().block_elements(), self.dtype().class()) {
            (1, _) => Ok(self.clone()),
            (_, Class::Signed | Class::Unsigned) => self.widened(),
            _ => cast(self, DType::F32),
        }
    }
}

struct InPlace<F> {
    input: [Tensor; 1],
    change: F,
}

impl<F: Fn(DType, &mut [u8]) + Clone + Send + Sync + 'static> Computed for InPlace<F> {
    fn inputs(&self) -> &[Tensor] {
        &self.input
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let [input] = &self.input;
        input.read(offset, out).map(|()| (self.change)(input.dtype(), out))
    }

    fn overwrite(&self, offset: u64, bytes: &Span) -> Result<Vec<Write>> {
        let [input] = &self.input;
        let stored = in_place(&Tensor::flat(input.dtype(), bytes)?, self.change.clone())?;
        input.overwrite(offset, &stored.bytes())
    }
}

struct Mapped<F> {
    input: [Tensor; 1],
    change: F,
}

impl<F: Fn(f32) -> f32 + Send + Sync> Computed for Mapped<F> {
    fn inputs(&self) -> &[Tensor] {
        &self.input
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.input[0].read(offset, out)?;
        for element in out.as_chunks_mut().0 {
            *element = (self.change)(f32::from_le_bytes(*element)).to_le_bytes();
        }
        Ok(())
    }
}

struct CastTensor {
    input: [Tensor; 1],
    dtype: DType,
    overflows: Arc<AtomicU64>,
}

impl CastTensor {
    /// The bytes that one block of the input becomes.
    fn block_bytes(&self) -> u64 {
        self.input[0].dtype().block_elements() * self.dtype.block_bytes()
    }

    /// Casts whole blocks of the input into the start of `out`, and returns how much that fills.
    fn cast(&self, source: &[u8], out: &mut [u8]) -> usize {
        let from = self.input[0].dtype();
        let len = source.len() / from.block_bytes() as usize * self.block_bytes() as usize;
        let overflows = match bytemuck::try_cast_slice(source) {
            Ok(floats) if from == DType::F32 && cfg!(target_endian = "little") => {
                ckpt_numeric::from_f32(floats, self.dtype, &mut out[..len])
            }
            _ => ckpt_numeric::cast(from, source, self.dtype, &mut out[..len]),
        };
        self.overflows.fetch_add(overflows, Ordering::Relaxed);
        len
    }

    /// Reads the input's blocks that make `range` of the result.
    fn read_input(&self, range: Range<u64>, take: Take<'_>) -> Result<()> {
        let [input] = &self.input;
        let in_input = |offset: u64| offset / self.block_bytes() * input.dtype().block_bytes();
        input.read_in_pieces(in_input(range.start)..in_input(range.end), take)
    }

    /// As [`Computed::read`], for what whole blocks of the input make.
    fn read_blocks(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let mut filled = 0;
        self.read_input(offset..offset + out.len() as u64, &mut |source| {
            filled += self.cast(source, &mut out[filled..]);
            Ok(())
        })
    }
}

impl Computed for CastTensor {
    fn inputs(&self) -> &[Tensor] {
        &self.input
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let block = self.block_bytes();
        let skip = (offset % block) as usize;
        let padded = (skip + out.len()).next_multiple_of(block as usize);
        if padded == out.len() {
            return self.read_blocks(offset, out);
        }
        with_scratch(padded, |whole| {
            self.read_blocks(offset - skip as u64, whole)
                .map(|()| out.copy_from_slice(&whole[skip..][..out.len()]))
        })
    }

    fn read_in_pieces(&self, range: Range<u64>, take: Take<'_>) -> Result<()> {
        let from = self.input[0].dtype();
        if from.block_elements() != 1 || range.end - range.start <= PIECE_BYTES as u64 {
            return in_one_piece(range, take, |offset, out| self.read(offset, out));
        }
        let step = PIECE_BYTES / self.block_bytes() as usize * from.block_bytes() as usize;
        // The input's pieces may be smaller, and a write costs less for each byte when it is large.
        with_scratch(2 * PIECE_BYTES, |out| {
            let mut filled = 0;
            self.read_input(range, &mut |source| {
                source.chunks(step).try_for_each(|source| {
                    filled += self.cast(source, &mut out[filled..]);
                    match filled {
                        ..PIECE_BYTES => Ok(()),
                        _ => take(&out[..std::mem::take(&mut filled)]),
                    }
                })
            })?;
            if filled > 0 { take(&out[..filled]) } else { Ok(()) }
        })
    }

    fn overwrite(&self, offset: u64, bytes: &Span) -> Result<Vec<Write>> {
        let [input] = &self.input;
        let stored = super::fit::tensor(&Tensor::flat(self.dtype, bytes)?, input.dtype())?;
        let offset = Tensor::size_of(input.dtype(), &[offset / self.dtype.block_bytes()])?;
        input.overwrite(offset, &stored.bytes())
    }
}

#[cfg(test)]
mod tests {
    use ckpt_numeric::Scalar;

    use super::*;

    #[test]
    fn a_slice_can_start_inside_a_byte() {
        let nibbles =
            crate::testing::tensor(&[1], &[0x65_43_21]).window(DType::F4, &[6], 0).unwrap();
        let part = nibbles.slice(&"1:4".parse().unwrap()).unwrap();
        assert_eq!(part.values(0..3).unwrap(), [1.0, 1.5, 2.0].map(Scalar::Float));
    }
}
