//! Elements that are narrower than a byte.

use std::sync::Arc;

use ckpt_numeric::DType;

use super::{Computed, Inner, Tensor, element_count, with_scratch};
use crate::error::{Error, Result};

impl Tensor {
    /// This flat tensor under `shape`, which may leave a part of the last block unused.
    pub(crate) fn without_padding(&self, shape: &[u64]) -> Result<Self> {
        let element_count = element_count(shape)?;
        if element_count.next_multiple_of(self.dtype().block_elements()) != self.element_count() {
            return Err(Error::damaged(format!("{self} cannot have the shape {shape:?}")));
        }
        let shape = Some(shape.into());
        let recipe = self.0.recipe.clone();
        Ok(Self(Arc::new(Inner { shape, recipe, dequantized: None, ..*self.0 })))
    }

    /// This tensor's bytes as integers of `bits` each, the lowest first, widened to `I8` or `U8`.
    pub(crate) fn unpacked_integers(&self, bits: u8, dtype: DType, shape: &[u64]) -> Result<Self> {
        let is_signed = dtype == DType::I8;
        let widen = move |code: u8| match is_signed {
            true => ((code << (8 - bits)).cast_signed() >> (8 - bits)).cast_unsigned(),
            false => code,
        };
        self.looked_up(dtype, shape, (0..1 << bits).map(widen).collect())
    }

    /// The same values with a byte for each, if they are integers of 4 bits, which few formats and
    /// no kernels take, or if the last byte is half empty. Any other tensor is as it is.
    pub(crate) fn widened(&self) -> Result<Self> {
        /// The FP8 codes of the values that F4 has.
        const F4_AS_E4M3: [u8; 8] = [0x00, 0x30, 0x38, 0x3C, 0x40, 0x44, 0x48, 0x4C];
        match self.dtype() {
            DType::I4 => self.unpacked_integers(4, DType::I8, self.shape()),
            DType::U4 => self.unpacked_integers(4, DType::U8, self.shape()),
            DType::F4 if self.element_count() % 2 == 1 => {
                let codes = [F4_AS_E4M3, F4_AS_E4M3.map(|code| code | 0x80)].concat();
                self.looked_up(DType::F8_E4M3, self.shape(), codes)
            }
            _ => Ok(self.clone()),
        }
    }

    /// The low halves of this tensor's bytes, two to a byte, as a `dtype` of 4 bits.
    pub(crate) fn packed_in_pairs(&self, dtype: DType) -> Result<Self> {
        let padded = [self.element_count().next_multiple_of(2)];
        Self::computed(dtype, &padded, Paired([self.clone()]))?.without_padding(self.shape())
    }

    fn looked_up(&self, dtype: DType, shape: &[u64], table: Vec<u8>) -> Result<Self> {
        Self::computed(dtype, shape, LookedUp { input: [self.clone()], table })
    }
}

/// A byte from `table` for each code, which has as many bits as the table needs.
struct LookedUp {
    input: [Tensor; 1],
    table: Vec<u8>,
}

impl Computed for LookedUp {
    fn inputs(&self) -> &[Tensor] {
        &self.input
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let bits = self.table.len().ilog2() as usize;
        let per_byte = 8 / bits;
        let skipped = (offset % per_byte as u64) as usize;
        with_scratch((skipped + out.len()).div_ceil(per_byte), |packed| {
            self.input[0].read(offset / per_byte as u64, packed)?;
            for (at, element) in out.iter_mut().enumerate() {
                let bit = (skipped + at) * bits;
                let code = usize::from(packed[bit / 8] >> (bit % 8)) & (self.table.len() - 1);
                *element = self.table[code];
            }
            Ok(())
        })
    }
}

struct Paired([Tensor; 1]);

impl Computed for Paired {
    fn inputs(&self) -> &[Tensor] {
        &self.0
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let [input] = &self.0;
        let len = (2 * out.len() as u64).min(input.byte_len() - 2 * offset);
        with_scratch(len as usize, |codes| {
            input.read(2 * offset, codes)?;
            for (byte, pair) in out.iter_mut().zip(codes.chunks(2)) {
                *byte = (pair[0] & 15) | pair.get(1).map_or(0, |high| high << 4);
            }
            Ok(())
        })
    }
}
