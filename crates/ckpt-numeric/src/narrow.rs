//! Rounding to floats of 8 bits and fewer, with no branch, so that loops over it are vectorized.

use crate::DType;
use crate::simd::vectorized;

const F32_MANTISSA_BITS: u32 = 23;
const F32_BIAS: u32 = 127;

/// A signed minifloat, as its encoder sees it.
#[derive(Clone, Copy)]
pub struct Narrow {
    mantissa_bits: u32,
    bias: u32,
    pub sign: u8,
    pub largest: f32,
}

pub const E4M3: Narrow = Narrow { mantissa_bits: 3, bias: 7, sign: 0x80, largest: 448.0 };
pub const E2M1: Narrow = Narrow { mantissa_bits: 1, bias: 1, sign: 0x08, largest: 6.0 };
const E5M2: Narrow = Narrow { mantissa_bits: 2, bias: 15, sign: 0x80, largest: 57344.0 };

impl Narrow {
    /// The code nearest to `magnitude`, or the even one of two, and its value. Beyond the range
    /// that is the largest.
    #[inline(always)]
    pub fn nearest(self, magnitude: f32) -> (u8, f32) {
        let magnitude = if magnitude < self.largest { magnitude } else { self.largest };
        let dropped = F32_MANTISSA_BITS - self.mantissa_bits;
        let bits = magnitude.to_bits();
        let normal = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
        // Adding a number whose last place is the subnormals' step rounds to that step.
        let smallest_normal = F32_BIAS + 1 - self.bias;
        let anchor = f32::from_bits((smallest_normal + dropped) << F32_MANTISSA_BITS);
        let anchored = magnitude + anchor;
        let (code, value) = if bits >> F32_MANTISSA_BITS < smallest_normal {
            (anchored.to_bits() - anchor.to_bits(), anchored - anchor)
        } else {
            let rebias = (F32_BIAS - self.bias) << self.mantissa_bits;
            (normal.wrapping_sub(rebias), f32::from_bits(normal << dropped))
        };
        (code as u8, value)
    }
}

/// An 8-bit float, with the codes of what is not a finite number.
#[derive(Clone, Copy)]
pub struct Fp8 {
    narrow: Narrow,
    nan: u8,
    infinity: u8,
}

impl Fp8 {
    pub fn of(dtype: DType) -> Option<Self> {
        let unsigned_zero = |narrow| Self { narrow, nan: 0x80, infinity: 0x80 };
        Some(match dtype {
            DType::F8_E4M3 => Self { narrow: E4M3, nan: 0x7F, infinity: 0x7F },
            DType::F8_E5M2 => Self { narrow: E5M2, nan: 0x7F, infinity: 0x7C },
            DType::F8_E4M3FNUZ => unsigned_zero(Narrow { bias: 8, largest: 240.0, ..E4M3 }),
            DType::F8_E5M2FNUZ => unsigned_zero(Narrow { bias: 16, ..E5M2 }),
            _ => return None,
        })
    }

    /// Returns how many finite values were beyond the range.
    pub fn store(self, floats: &[f32], codes: &mut [u8]) -> u64 {
        let Self { narrow, nan, infinity } = self;
        // Where NaN has the code of negative zero, zero has no sign.
        let signed_from = u8::from(nan == narrow.sign);
        vectorized!(_ => {
            let mut overflows = 0u32;
            for (code, &float) in codes.iter_mut().zip(floats) {
                let magnitude = float.abs();
                let special = if float.is_nan() { nan } else { infinity };
                let unsigned =
                    if float.is_finite() { narrow.nearest(magnitude).0 } else { special };
                let is_negative = float.is_sign_negative() & (unsigned >= signed_from);
                *code = unsigned | if is_negative { narrow.sign } else { 0 };
                overflows += u32::from((magnitude > narrow.largest) & float.is_finite());
            }
            overflows.into()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::minifloat::levels;
    use crate::testing::{floats_of, on_every_level};

    const ALL: [DType; 4] =
        [DType::F8_E4M3, DType::F8_E5M2, DType::F8_E4M3FNUZ, DType::F8_E5M2FNUZ];

    fn stored(dtype: DType, floats: &[f32]) -> (Vec<u8>, u64) {
        on_every_level(|| {
            let mut codes = vec![0; floats.len()];
            let overflows = Fp8::of(dtype).unwrap().store(floats, &mut codes);
            (codes, overflows)
        })
    }

    #[test]
    fn each_value_gets_the_nearest_level_and_a_tie_the_even_code() {
        for dtype in ALL {
            let finite = levels(dtype).unwrap()[..128].iter().take_while(|it| it.is_finite());
            let levels: Vec<f32> = finite.copied().collect();
            for (low, pair) in (0..).zip(levels.windows(2)) {
                let tie = pair[0].midpoint(pair[1]);
                let floats = [pair[0], tie.next_down(), tie, tie.next_up(), -pair[1]];
                let wanted = vec![low, low, low + low % 2, low + 1, (low + 1) | 0x80];
                assert_eq!(stored(dtype, &floats), (wanted, 0), "{dtype} at {tie}");
            }
        }
    }

    #[test]
    fn what_is_finite_stays_so_and_what_is_not_shows() {
        for (dtype, largest) in ALL.into_iter().zip([448.0, 57344.0, 240.0, 57344.0]) {
            let floats = [1e9, -f32::MAX, -1e-30, f32::NAN, f32::NEG_INFINITY];
            let (codes, overflows) = stored(dtype, &floats);
            let found = floats_of(dtype, &codes);
            assert_eq!((&found[..3], overflows), (&[largest, -largest, 0.0][..], 2));
            assert!(found[3].is_nan());
            assert!(if dtype == DType::F8_E5M2 {
                found[4] == floats[4]
            } else {
                found[4].is_nan()
            });
        }
    }
}
