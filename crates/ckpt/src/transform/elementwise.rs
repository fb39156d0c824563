//! Tensors whose every element comes from the element at the same place in another.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ckpt_numeric::{Class, DType};

use crate::error::{Error, Result};
use crate::model::{Computed, Slice, Tensor, with_scratch};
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
            Cast { input: [input.clone()], dtype, overflows },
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

struct Cast {
    input: [Tensor; 1],
    dtype: DType,
    overflows: Arc<AtomicU64>,
}

impl Cast {
    /// Fills `out` from whole blocks of the input, starting with block number `first`.
    fn read_blocks(&self, first: u64, out: &mut [u8]) -> Result<()> {
        let ([input], width) = (&self.input, self.dtype.block_bytes());
        let from = input.dtype();
        let blocks = out.len() as u64 / width / from.block_elements();
        with_scratch((blocks * from.block_bytes()) as usize, |source| {
            input.read(first * from.block_bytes(), source)?;
            self.overflows
                .fetch_add(ckpt_numeric::cast(from, source, self.dtype, out), Ordering::Relaxed);
            Ok(())
        })
    }
}

impl Computed for Cast {
    fn inputs(&self) -> &[Tensor] {
        &self.input
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let block = self.input[0].dtype().block_elements() * self.dtype.block_bytes();
        let skip = (offset % block) as usize;
        let padded = (skip + out.len()).next_multiple_of(block as usize);
        if padded == out.len() {
            return self.read_blocks(offset / block, out);
        }
        with_scratch(padded, |whole| {
            self.read_blocks(offset / block, whole)
                .map(|()| out.copy_from_slice(&whole[skip..][..out.len()]))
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
