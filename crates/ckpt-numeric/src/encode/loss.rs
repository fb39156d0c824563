//! What quantizing lost.

use std::ops::AddAssign;

use crate::DType;
use crate::block::dequantize;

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
    /// The slow way, for when a sum in F32 or a scale is not finite: decodes the blocks to see why.
    #[cold]
    pub(super) fn by_decoding(dtype: DType, floats: &[f32], blocks: &[u8]) -> Self {
        let mut decoded = vec![0.0; floats.len()];
        dequantize(dtype, blocks, &mut decoded);
        let block_len = dtype.block_elements() as usize;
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
