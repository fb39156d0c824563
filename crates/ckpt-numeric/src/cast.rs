//! Casts to float types, rounding to nearest with ties to even.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use crate::halves::{narrow_bf16, narrow_f16};
use crate::narrow::Fp8;
use crate::simd::vectorized;
use crate::widen::{BATCH, batches, fill};
use crate::{Class, DType, to_f32};

/// Whether `dtype` is a float, or one of the four signed floats of 8 bits.
pub fn can_cast_to(dtype: DType) -> bool {
    dtype.class() == Class::Float || Fp8::of(dtype).is_some()
}

/// Casts `source` into `target`, and returns how many finite values were beyond the range. They
/// become infinite, but in a float of 8 bits the largest that it has.
///
/// # Panics
/// Unless `from` is a float, a minifloat or a block, [`can_cast_to`] takes `to`, and both slices
/// hold as many elements.
pub fn cast(from: DType, source: &[u8], to: DType, target: &mut [u8]) -> u64 {
    assert!(matches!(from.class(), Class::Float | Class::Minifloat | Class::Block));
    assert!(can_cast_to(to));
    let width = to.block_bytes() as usize;
    assert_eq!(from.byte_len((target.len() / width) as u64), Some(source.len() as u64));
    if from == to {
        target.copy_from_slice(source);
        return 0;
    }
    let mut floats = [0.0; BATCH];
    let mut overflows = 0;
    for (source, target) in batches(from, source, BATCH).zip(target.chunks_mut(BATCH * width)) {
        let floats = &mut floats[..target.len() / width];
        overflows += load(from, source, to, floats);
        overflows += store(floats, to, target);
    }
    overflows
}

/// As [`cast`], from values that are F32 already.
pub fn from_f32(floats: &[f32], to: DType, target: &mut [u8]) -> u64 {
    assert_eq!(to.byte_len(floats.len() as u64), Some(target.len() as u64));
    store(floats, to, target)
}

/// Reads `source` as F32. Only F64 can overflow here.
fn load(from: DType, source: &[u8], to: DType, floats: &mut [f32]) -> u64 {
    match from {
        DType::F64 if to == DType::F32 => {
            to_f32(from, source, floats);
            let wide = source.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes));
            return wide.zip(floats).filter(|(a, b)| a.is_finite() && b.is_infinite()).count()
                as u64;
        }
        DType::F64 => fill(floats, source, |bytes| round_to_odd(f64::from_le_bytes(bytes))),
        _ => to_f32(from, source, floats),
    }
    0
}

fn store(floats: &[f32], to: DType, target: &mut [u8]) -> u64 {
    if let Some(fp8) = Fp8::of(to) {
        return fp8.store(floats, target);
    }
    match to {
        DType::F16 => return vectorized!(simd => store_halves::<_, true>(simd, floats, target)),
        DType::BF16 => return vectorized!(simd => store_halves::<_, false>(simd, floats, target)),
        DType::F32 => spill(floats, target, f32::to_le_bytes),
        _ => spill(floats, target, |float| f64::from(float).to_le_bytes()),
    }
    0
}

#[inline(always)]
fn store_halves<S: Simd, const F16: bool>(simd: S, floats: &[f32], target: &mut [u8]) -> u64 {
    let ((rows, rest), (row_bytes, rest_bytes)) = (floats.as_chunks(), target.as_chunks_mut());
    let mut largest = f32x16::splat(simd, 0.0);
    for (row, bytes) in rows.iter().zip(row_bytes) {
        let row = f32x16::load_array_ref(simd, row);
        largest = row.abs().simd_gt(largest).select(row.abs(), largest);
        *bytes = if F16 { narrow_f16(row) } else { narrow_bf16(row) };
    }
    if !rest.is_empty() {
        let mut last = f32x16::splat(simd, 0.0);
        last.as_mut_slice()[..rest.len()].copy_from_slice(rest);
        let bytes = if F16 { narrow_f16(last) } else { narrow_bf16(last) };
        rest_bytes.copy_from_slice(&bytes[..rest_bytes.len()]);
    }
    // The smallest magnitude that rounds to infinity.
    let limit = if F16 { 65520.0 } else { f32::from_bits(0x7F7F_8000) };
    let suspects = if largest.reduce_max() < limit { rest } else { floats };
    suspects.iter().filter(|float| (limit..f32::INFINITY).contains(&float.abs())).count() as u64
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

fn spill<const N: usize>(floats: &[f32], bytes: &mut [u8], write: impl Fn(f32) -> [u8; N]) {
    vectorized!(_ => for (bytes, &float) in bytes.as_chunks_mut().0.iter_mut().zip(floats) {
        *bytes = write(float);
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::floats_of;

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
    fn blocks_are_cast_with_their_overflows() {
        // A scale of 1024, times -128 to 120 in steps of 8: 56 is the last factor that fits F16.
        let factors = (0..32).map(|step| (step * 8 - 128) as u8);
        let source = [0x00, 0x64].into_iter().chain(factors).collect::<Vec<u8>>().repeat(40);
        let mut target = vec![0; 40 * 32 * 2];
        assert_eq!(cast(DType::Q8_0, &source, DType::F16, &mut target), 40 * 17);
        assert_eq!(cast(DType::Q8_0, &source, DType::BF16, &mut target), 0);
        assert_eq!(floats_of(DType::BF16, &target), floats_of(DType::Q8_0, &source));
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
