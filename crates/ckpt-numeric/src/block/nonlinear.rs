//! Blocks of 4-bit codes for 16 unevenly spaced levels.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u8x16};

use super::fields::{f16_at, field, rows};
use crate::minifloat::E4M3;
use crate::simd::signed_lanes;

pub const IQ4_LEVELS: &[u8; 16] = include_bytes!("../../tables/iq4.bin");

/// Twice the values of E2M1, so that they are integers. Code 8 is therefore +0.
const FP4_LEVELS: &[u8; 16] = &[0, 1, 2, 3, 4, 6, 8, 12, 0, 255, 254, 253, 252, 250, 248, 244];

/// d, codes in planes of 16. The value is d level.
#[inline(always)]
pub fn iq4_nl<S: Simd>(simd: S, block: &[u8; 18], out: &mut [f32; 32]) {
    scale_codes(simd, IQ4_LEVELS, &block[2..], f16_at(block, 0), out);
}

/// d, the top 2 bits of 8 s, their low 4 bits, codes in planes of 16.
/// The value is (d (s - 32)) level.
#[inline(always)]
pub fn iq4_xs<S: Simd>(simd: S, block: &[u8; 136], out: &mut [f32; 256]) {
    let d = f16_at(block, 0);
    for (run, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
        let s = field(&block[4..], 4, run) | (field(&block[2..], 2, run) << 4);
        scale_codes(simd, IQ4_LEVELS, &block[8 + 16 * run..], d * (f32::from(s) - 32.0), out);
    }
}

/// A byte e, codes in planes of 16. The value is 2^(e - 128) level, even for an e of 255.
#[inline(always)]
pub fn mxfp4<S: Simd>(simd: S, block: &[u8; 17], out: &mut [f32; 32]) {
    let e = u32::from(block[0]);
    let scale = f32::from_bits(if e < 2 { 1 << (21 + e) } else { (e - 1) << 23 });
    scale_codes(simd, FP4_LEVELS, &block[1..], scale, out);
}

/// 4 E4M3 scales s, codes in planes of 8. The value is (|s| / 2) level.
#[inline(always)]
pub fn nvfp4<S: Simd>(simd: S, block: &[u8; 36], out: &mut [f32; 64]) {
    for (row, out) in rows(out) {
        // ggml has no NaN here: it takes one as zero, and the other as the step after 448.
        let s = match block[row] {
            0x7F => 0.0,
            0xFF => 480.0,
            code => E4M3[usize::from(code & 0x7F)],
        };
        let mut packed = [0; 16];
        packed[..8].copy_from_slice(&block[4 + 8 * row..][..8]);
        let packed = u8x16::load_array(simd, packed);
        let codes = (packed & 15) | (packed >> 4).rotate_elements_left::<8>();
        (look_up(FP4_LEVELS, codes) * (s * 0.5)).store_array(out);
    }
}

#[inline(always)]
fn scale_codes<S: Simd>(simd: S, levels: &[u8; 16], bytes: &[u8], scale: f32, out: &mut [f32; 32]) {
    let packed = u8x16::from_slice(simd, &bytes[..16]);
    (look_up(levels, packed & 15) * scale).store_slice(&mut out[..16]);
    (look_up(levels, packed >> 4) * scale).store_slice(&mut out[16..]);
}

#[inline(always)]
fn look_up<S: Simd>(levels: &[u8; 16], codes: u8x16<S>) -> f32x16<S> {
    let found = u8x16::load_array_ref(codes.simd, levels).swizzle_dyn(codes);
    signed_lanes(codes.simd, found.as_slice())
}
