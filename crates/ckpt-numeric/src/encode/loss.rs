//! What quantizing lost, measured on the bytes that were written.

use std::ops::AddAssign;

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use crate::DType;
use crate::block::dequantize;
use crate::simd::vectorized;

/// How far quantized values are from their source. Add up those of a tensor's pieces with `+=`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Loss {
    /// The sum of the squared differences, with no regard to importance.
    pub squared_error: f64,
    /// The sum of the squares of the source.
    pub squared_values: f64,
    /// The source has a NaN or an infinity.
    pub non_finite: bool,
    /// The source has finite values that need a scale or an offset too large for an F16.
    pub overflow: bool,
}

impl AddAssign for Loss {
    fn add_assign(&mut self, other: Self) {
        self.squared_error += other.squared_error;
        self.squared_values += other.squared_values;
        self.non_finite |= other.non_finite;
        self.overflow |= other.overflow;
    }
}

impl Loss {
    pub(super) fn measure(dtype: DType, floats: &[f32], blocks: &[u8], spare: &mut [f32]) -> Self {
        let decoded = &mut spare[..floats.len()];
        dequantize(dtype, blocks, decoded);
        let (error, squares) = vectorized!(simd => sums(simd, floats, decoded));
        if (error + squares).is_finite() {
            Self { squared_error: error.into(), squared_values: squares.into(), ..Self::default() }
        } else {
            Self::beyond_f32(floats, decoded, dtype.block_elements() as usize)
        }
    }

    /// Finds out why a sum in F32 is not finite.
    #[cold]
    fn beyond_f32(floats: &[f32], decoded: &[f32], block_len: usize) -> Self {
        let finite = |values: &[f32]| values.iter().all(|value| value.is_finite());
        let mut loss = Self::default();
        for (floats, decoded) in floats.chunks(block_len).zip(decoded.chunks(block_len)) {
            if !finite(floats) {
                loss.non_finite = true;
            } else if !finite(decoded) {
                loss.overflow = true;
            } else {
                for (&value, &decoded) in floats.iter().zip(decoded) {
                    let difference = f64::from(decoded) - f64::from(value);
                    loss.squared_error += difference * difference;
                    loss.squared_values += f64::from(value) * f64::from(value);
                }
            }
        }
        loss
    }
}

#[inline(always)]
fn sums<S: Simd>(simd: S, floats: &[f32], decoded: &[f32]) -> (f32, f32) {
    let mut error = f32x16::splat(simd, 0.0);
    let mut squares = error;
    for (values, decoded) in floats.as_chunks().0.iter().zip(decoded.as_chunks().0) {
        let values = f32x16::load_array_ref(simd, values);
        let difference = f32x16::load_array_ref(simd, decoded) - values;
        error += difference * difference;
        squares += values * values;
    }
    (error.reduce_sum(), squares.reduce_sum())
}
