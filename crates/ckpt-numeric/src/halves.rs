//! F16 and BF16 to and from F32, sixteen values at a time.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};
use half::f16;
use half::slice::HalfFloatSliceExt;

#[inline(always)]
pub fn widen_bf16<S: Simd>(simd: S, bytes: &[u8; 32]) -> f32x16<S> {
    (bit_lanes(simd, bytes) << 16).bitcast()
}

#[inline(always)]
pub fn widen_f16<S: Simd>(simd: S, bytes: &[u8; 32]) -> f32x16<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = simd.level().as_avx2() {
        return f16c::widen(avx2, bytes).simd_into(simd);
    }
    const REBIAS: u32 = (127 - 15) << 23;
    const QUIET_NAN: u32 = 0x7FC0_0000;
    const SUBNORMAL_STEP: f32 = 1.0 / (1 << 24) as f32;
    let bits = bit_lanes(simd, bytes);
    let magnitude = bits & 0x7FFF;
    let subnormal = magnitude.cast_signed().to_float::<f32x16<S>>() * SUBNORMAL_STEP;
    let wide = magnitude.simd_lt(0x400).select(subnormal.bitcast(), (magnitude << 13) + REBIAS);
    let wide = magnitude.simd_eq(0x7C00).select(wide + REBIAS, wide);
    let wide = magnitude.simd_gt(0x7C00).select(wide | QUIET_NAN, wide);
    (wide | ((bits & 0x8000) << 16)).bitcast()
}

#[inline(always)]
pub fn narrow_bf16<S: Simd>(values: f32x16<S>) -> [u8; 32] {
    let bits: u32x16<S> = values.bitcast();
    // Just under half a step, or exactly half if the last kept bit is odd: ties go to even.
    let rounded = bits + 0x7FFF + ((bits >> 16) & 1);
    let narrow = values.is_nan().select(bits | 0x40_0000, rounded) >> 16;
    let mut bytes = [[0; 2]; 16];
    for (bytes, lane) in bytes.iter_mut().zip(narrow.to_array()) {
        *bytes = (lane as u16).to_le_bytes();
    }
    flatten(bytes)
}

#[inline(always)]
pub fn narrow_f16<S: Simd>(values: f32x16<S>) -> [u8; 32] {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = values.simd.level().as_avx2() {
        return f16c::narrow(avx2, values.to_array());
    }
    let mut halves = [f16::ZERO; 16];
    halves.convert_from_f32_slice(values.as_slice());
    flatten(halves.map(f16::to_le_bytes))
}

#[inline(always)]
fn bit_lanes<S: Simd>(simd: S, bytes: &[u8; 32]) -> u32x16<S> {
    let mut lanes = [0; 16];
    for (lane, &bytes) in lanes.iter_mut().zip(bytes.as_chunks().0) {
        *lane = u16::from_le_bytes(bytes).into();
    }
    lanes.simd_into(simd)
}

#[inline(always)]
fn flatten(pairs: [[u8; 2]; 16]) -> [u8; 32] {
    let mut bytes = [0; 32];
    bytes.copy_from_slice(pairs.as_flattened());
    bytes
}

/// The portable vectors have no F16 lanes, and every processor with AVX2 has instructions for them.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use fearless_simd::prelude::*;
    use fearless_simd::{f32x8, f32x16, kernel, u8x16, u8x32};

    kernel!(
        #[inline(always)]
        pub fn widen(avx2: Avx2, bytes: &[u8; 32]) -> [f32; 16] {
            let low = _mm256_cvtph_ps(u8x16::from_slice(avx2, &bytes[..16]).into());
            let high = _mm256_cvtph_ps(u8x16::from_slice(avx2, &bytes[16..]).into());
            f32x8::simd_from(avx2, low).combine(f32x8::simd_from(avx2, high)).to_array()
        }
    );

    kernel!(
        #[inline(always)]
        pub fn narrow(avx2: Avx2, values: [f32; 16]) -> [u8; 32] {
            let (low, high) = f32x16::load_array(avx2, values).split();
            let low = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(low.into());
            let high = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(high.into());
            let both: u8x32<_> = u8x16::simd_from(avx2, low).combine(u8x16::simd_from(avx2, high));
            both.to_array()
        }
    );
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use crate::testing::{Random, bytes_of, floats_of, on_every_level};
    use crate::{DType, cast};

    #[test]
    fn every_half_widens_as_the_half_crate_has_it() {
        let bytes: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
        on_every_level(|| {
            for (bits, value) in (0..=u16::MAX).zip(floats_of(DType::F16, &bytes)) {
                assert_eq!(value.to_bits(), f16::from_bits(bits).to_f32_const().to_bits());
            }
            for (bits, value) in (0..).zip(floats_of(DType::BF16, &bytes)) {
                assert_eq!(value.to_bits(), bits << 16);
            }
        });
    }

    #[test]
    fn floats_narrow_as_the_half_crate_has_it() {
        let mut random = Random(1);
        // Clearing the low bits makes many of them ties.
        let masks = [!0, !0xFFF, !0x7FFF].into_iter().cycle().take(30_001);
        let values: Vec<f32> =
            masks.map(|mask| f32::from_bits(random.bits() as u32 & mask)).collect();
        let source = bytes_of(&values, f32::to_le_bytes);
        on_every_level(|| {
            let mut target = vec![0; values.len() * 2];
            cast(DType::F32, &source, DType::F16, &mut target);
            assert!(target == bytes_of(&values, |value| f16::from_f32_const(value).to_le_bytes()));
            cast(DType::F32, &source, DType::BF16, &mut target);
            assert!(target == bytes_of(&values, |value| bf16::from_f32_const(value).to_le_bytes()));
        });
    }
}
