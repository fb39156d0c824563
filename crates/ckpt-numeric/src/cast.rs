//! Casts between float types, rounding to nearest with ties to even.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::minifloat::Minifloat;
use crate::{Class, DType};

/// Elements in one pass through the stack, few enough to stay in the first-level cache.
const BATCH: usize = 1024;

/// Casts `source` into `target`, and returns how many finite values became infinite.
///
/// # Panics
/// Unless `from` is a float or a minifloat, `to` is a float, and both slices hold as many elements.
pub fn cast(from: DType, source: &[u8], to: DType, target: &mut [u8]) -> u64 {
    assert!(matches!(from.class(), Class::Float | Class::Minifloat) && to.class() == Class::Float);
    let width = to.block_bytes() as usize;
    assert_eq!(from.byte_len((target.len() / width) as u64), Some(source.len() as u64));
    if from == to {
        target.copy_from_slice(source);
        return 0;
    }
    let source_batch = BATCH / from.block_elements() as usize * from.block_bytes() as usize;
    let (mut floats, mut overflows) = ([0.0; BATCH], 0);
    for (source, target) in source.chunks(source_batch).zip(target.chunks_mut(BATCH * width)) {
        let floats = &mut floats[..target.len() / width];
        overflows += load(from, source, to, floats);
        overflows += store(floats, to, target);
    }
    overflows
}

/// Reads `source` as F32. Only F64 can overflow here.
fn load(from: DType, source: &[u8], to: DType, floats: &mut [f32]) -> u64 {
    match from {
        DType::F32 => fill(floats, source, f32::from_le_bytes),
        DType::BF16 => {
            fill(floats, source, |b| f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16))
        }
        DType::F16 => {
            let halves = &mut [f16::ZERO; BATCH][..floats.len()];
            fill(halves, source, f16::from_le_bytes);
            halves.convert_to_f32_slice(floats);
        }
        DType::F64 if to == DType::F32 => {
            fill(floats, source, |bytes| f64::from_le_bytes(bytes) as f32);
            let wide = source.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes));
            return wide.zip(floats).filter(|(a, b)| a.is_finite() && b.is_infinite()).count()
                as u64;
        }
        DType::F64 => fill(floats, source, |bytes| round_to_odd(f64::from_le_bytes(bytes))),
        _ => {
            let values = Minifloat::of(from).into_iter().flat_map(|format| format.values(source));
            floats.iter_mut().zip(values).for_each(|(float, value)| *float = value);
        }
    }
    0
}

fn store(floats: &[f32], to: DType, target: &mut [u8]) -> u64 {
    // The smallest magnitudes that round to infinity.
    const F16_LIMIT: f32 = 65520.0;
    const BF16_LIMIT: f32 = f32::from_bits(0x7F7F_8000);
    match to {
        DType::F16 => {
            let halves = &mut [f16::ZERO; BATCH][..floats.len()];
            halves.convert_from_f32_slice(floats);
            spill(halves, target, f16::to_le_bytes);
            return count_finite_from(floats, F16_LIMIT);
        }
        DType::BF16 => {
            spill(floats, target, |float| bf16::from_f32(float).to_le_bytes());
            return count_finite_from(floats, BF16_LIMIT);
        }
        DType::F32 => spill(floats, target, f32::to_le_bytes),
        _ => spill(floats, target, |float| f64::from(float).to_le_bytes()),
    }
    0
}

fn count_finite_from(floats: &[f32], limit: f32) -> u64 {
    // Summed in 32 bits and with no branch, so that it vectorizes.
    let beyond = |float: &f32| u32::from((float.abs() >= limit) & (float.abs() < f32::INFINITY));
    floats.iter().map(beyond).sum::<u32>().into()
}

/// Narrows so that a second rounding, to 16 bits, gives what a single one would have.
///
/// Rounding to nearest twice can turn a value just past a tie into the tie itself. Truncating,
/// and setting the last bit if anything was lost, keeps the side that it was on.
fn round_to_odd(wide: f64) -> f32 {
    let nearest = wide as f32;
    if !wide.is_finite() || f64::from(nearest) == wide {
        return nearest;
    }
    let truncated = nearest.to_bits() - u32::from(f64::from(nearest).abs() > wide.abs());
    f32::from_bits(truncated | 1)
}

fn fill<T, const N: usize>(values: &mut [T], bytes: &[u8], read: impl Fn([u8; N]) -> T) {
    values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, &bytes)| *value = read(bytes));
}

fn spill<T: Copy, const N: usize>(values: &[T], bytes: &mut [u8], write: impl Fn(T) -> [u8; N]) {
    bytes
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(values)
        .for_each(|(bytes, &value)| *bytes = write(value));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn narrow(value: f64, to: DType) -> (u16, u64) {
        let mut bytes = [0; 2];
        let overflows = cast(DType::F64, &value.to_le_bytes(), to, &mut bytes);
        (u16::from_le_bytes(bytes), overflows)
    }

    #[test]
    fn ties_go_to_even() {
        let step = 2f64.powi(-10);
        assert_eq!(narrow(1.0 + step / 2.0, DType::F16).0, 0x3C00);
        assert_eq!(narrow(1.0 + step * 1.5, DType::F16).0, 0x3C02);
    }

    #[test]
    fn a_double_is_rounded_once() {
        let nudge = 2f64.powi(-40);
        assert_eq!(narrow(1.0 + 2f64.powi(-11) + nudge, DType::F16).0, 0x3C01);
        assert_eq!(narrow(1.0 + 3.0 * 2f64.powi(-8) - nudge, DType::BF16).0, 0x3F81);
    }

    #[test]
    fn only_finite_values_count_as_overflows() {
        assert_eq!(narrow(65519.999, DType::F16), (0x7BFF, 0));
        assert_eq!(narrow(-65520.0, DType::F16), (0xFC00, 1));
        assert_eq!(narrow(1e300, DType::BF16), (0x7F80, 1));
        assert_eq!(narrow(f64::INFINITY, DType::F16), (0x7C00, 0));
        assert_eq!(cast(DType::F64, &1e300f64.to_le_bytes(), DType::F32, &mut [0; 4]), 1);
    }

    #[test]
    fn every_half_survives_widening_and_narrowing() {
        for (dtype, infinity) in [(DType::F16, 0x7C00), (DType::BF16, 0x7F80)] {
            let numbers = (0..=u16::MAX).filter(|bits| bits & 0x7FFF <= infinity);
            let source: Vec<u8> = numbers.flat_map(u16::to_le_bytes).collect();
            let (mut wide, mut back) = (vec![0; source.len() * 4], vec![0; source.len()]);
            cast(dtype, &source, DType::F64, &mut wide);
            assert_eq!(cast(DType::F64, &wide, dtype, &mut back), 0);
            assert_eq!(back, source);
        }
    }
}
