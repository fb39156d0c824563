//! Quantizing by rounding to nearest, with a scale for each group of values.

use crate::Loss;
use crate::narrow::{E2M1, E4M3, Narrow};
use crate::simd::vectorized;

const LANES: usize = 16;
/// Adding it rounds a small number to an integer, which is then in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// What the quotient of a value and its scale is rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codes {
    /// An 8-bit float.
    E4M3,
    /// A 4-bit float.
    E2M1,
    /// An integer from -128, stored plus 128.
    Int8,
    /// An integer from -8, stored plus 8.
    Int4,
}

impl Codes {
    /// How many bits a code takes.
    pub fn bits(self) -> u64 {
        match self {
            Self::E4M3 | Self::Int8 => 8,
            Self::E2M1 | Self::Int4 => 4,
        }
    }

    /// Half the width of their range.
    pub fn reach(self) -> f32 {
        match self {
            Self::E4M3 => E4M3.largest,
            Self::E2M1 => E2M1.largest,
            Self::Int8 => 127.5,
            Self::Int4 => 7.5,
        }
    }

    /// Rounds a row, whose groups of `group` values each have one of `scales`. Codes of 4 bits are
    /// packed from the low half of a byte, and need groups of an even length.
    pub fn round(self, row: &[f32], group: usize, scales: &[f32], out: &mut [u8]) -> Loss {
        let row = Row { values: row, group, scales };
        vectorized!(_ => match self {
            Self::E4M3 => row.round::<1>(out, #[inline(always)] |it| float(E4M3, it)),
            Self::E2M1 => row.round::<2>(out, #[inline(always)] |it| float(E2M1, it)),
            Self::Int8 => row.round::<1>(out, #[inline(always)] |it| integer(128.0, it)),
            Self::Int4 => row.round::<2>(out, #[inline(always)] |it| integer(8.0, it)),
        })
    }
}

/// Raises each of `peaks` to the largest magnitude in its group of `row`. NaN is the largest of all.
pub fn raise_peaks(row: &[f32], group: usize, peaks: &mut [f32]) {
    vectorized!(_ => for (peak, values) in peaks.iter_mut().zip(row.chunks(group)) {
        let magnitudes = values.iter().map(|value| value.abs().to_bits());
        *peak = f32::from_bits(magnitudes.fold(peak.to_bits(), u32::max));
    })
}

#[inline(always)]
fn float(narrow: Narrow, quotient: f32) -> (u8, f32) {
    let (code, magnitude) = narrow.nearest(quotient.abs());
    let sign = if quotient < 0.0 { narrow.sign } else { 0 };
    (code | sign, magnitude.copysign(quotient))
}

#[inline(always)]
fn integer(offset: f32, quotient: f32) -> (u8, f32) {
    let shifted = quotient.clamp(-offset, offset - 1.0) + (ROUNDER + offset);
    (shifted.to_bits() as u8, shifted - (ROUNDER + offset))
}

#[derive(Clone, Copy)]
struct Row<'a> {
    values: &'a [f32],
    group: usize,
    scales: &'a [f32],
}

impl Row<'_> {
    #[inline(always)]
    fn round<const IN_A_BYTE: usize>(
        self,
        out: &mut [u8],
        nearest: impl Fn(f32) -> (u8, f32),
    ) -> Loss {
        let (mut errors, mut squares) = ([0.0f32; LANES], [0.0f32; LANES]);
        let groups = self.values.chunks(self.group).zip(out.chunks_mut(self.group / IN_A_BYTE));
        for ((values, out), &scale) in groups.zip(self.scales) {
            for (values, out) in values.chunks(LANES).zip(out.chunks_mut(LANES / IN_A_BYTE)) {
                let lanes: [f32; LANES] = values.try_into().unwrap_or_else(|_| padded(values));
                let mut codes = [0; LANES];
                for (lane, value) in lanes.into_iter().enumerate() {
                    let (code, level) = nearest(value / scale);
                    let error = level * scale - value;
                    codes[lane] = code;
                    errors[lane] += error * error;
                    squares[lane] += value * value;
                }
                for (byte, codes) in out.iter_mut().zip(codes.as_chunks::<IN_A_BYTE>().0) {
                    *byte = if IN_A_BYTE == 1 { codes[0] } else { codes[0] | codes[1] << 4 };
                }
            }
        }
        let sum = |lanes: [f32; LANES]| lanes.into_iter().map(f64::from).sum();
        Loss { squared_error: sum(errors), squared_values: sum(squares), ..Loss::default() }
    }
}

#[cold]
fn padded(values: &[f32]) -> [f32; LANES] {
    std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(0.0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::minifloat::levels;
    use crate::testing::{Random, on_every_level};

    fn levels_of(codes: Codes) -> Vec<f32> {
        match codes {
            Codes::E4M3 => levels(DType::F8_E4M3).unwrap().to_vec(),
            Codes::E2M1 => levels(DType::F4).unwrap().to_vec(),
            Codes::Int8 => (-128i16..128).map(f32::from).collect(),
            Codes::Int4 => (-8i16..8).map(f32::from).collect(),
        }
    }

    #[test]
    fn no_level_is_nearer_than_the_one_chosen() {
        let row = Random(3).around(0.0, 1.0, 90).into_iter().map(|value| value as f32);
        let row: Vec<f32> = row.collect();
        for codes in [Codes::E4M3, Codes::E2M1, Codes::Int8, Codes::Int4] {
            let group = 30;
            let bits = codes.bits() as usize;
            let levels = levels_of(codes);
            let scales = [0.5, 1.0, 3.0].map(|peak| peak / codes.reach());
            let (out, loss) = on_every_level(|| {
                let mut out = vec![0; row.len() * bits / 8];
                let loss = codes.round(&row, group, &scales, &mut out);
                (out, loss)
            });
            let mut squared_error = 0.0;
            for (at, value) in row.iter().enumerate() {
                let code = usize::from(out[at * bits / 8] >> (at * bits % 8)) % levels.len();
                let distance = |level: &f32| (level - value / scales[at / group]).abs();
                let least = levels.iter().map(distance).fold(f32::INFINITY, f32::min);
                assert_eq!(distance(&levels[code]), least, "{codes:?} of {value}");
                squared_error += f64::from(least * scales[at / group]).powi(2);
            }
            assert!((loss.squared_error / squared_error - 1.0).abs() < 1e-4);
        }
    }

    #[test]
    fn a_peak_keeps_nan() {
        let mut peaks = [0.0, 5.0, 0.0];
        raise_peaks(&[1.0, -2.0, 3.0, 4.0, f32::NAN, f32::INFINITY], 2, &mut peaks);
        assert_eq!(peaks[..2], [2.0, 5.0]);
        assert!(peaks[2].is_nan());
    }
}
