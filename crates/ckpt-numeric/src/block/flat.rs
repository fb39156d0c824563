//! Blocks of small integers under one scale.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use super::fields::{by_bit, f16_at, float, plane, rows, u16_at, u32_at};
use crate::simd::{signed_lanes, unsigned_lanes};

/// d, 128 bits from the lowest. A set bit is d, and a clear one -d.
#[inline(always)]
pub fn q1_0<S: Simd>(simd: S, block: &[u8; 18], out: &mut [f32; 128]) {
    let d = f32x16::splat(simd, f16_at(block, 0));
    for (row, out) in rows(out) {
        by_bit(u16_at(block, 2 + 2 * row), d, -d).store_array(out);
    }
}

/// d, 64 2-bit q from the lowest bits. The value is (q - 1) d.
#[inline(always)]
pub fn q2_0<S: Simd>(simd: S, block: &[u8; 18], out: &mut [f32; 64]) {
    let d = f16_at(block, 0);
    let shifts = i32x16::from_fn(simd, |lane| 2 * lane as i32);
    for (row, out) in rows(out) {
        let q = (i32x16::splat(simd, u32_at(block, 2 + 4 * row).cast_signed()) >> shifts) & 3;
        (float(q - 1) * d).store_array(out);
    }
}

/// d, 4-bit q in planes of 16. The value is (q - 8) d.
#[inline(always)]
pub fn q4_0<S: Simd>(simd: S, block: &[u8; 18], out: &mut [f32; 32]) {
    let d = f16_at(block, 0);
    for (row, out) in rows(out) {
        (float(plane(simd, &block[2..], 4, 16, row) - 8) * d).store_array(out);
    }
}

/// d, m, 4-bit q in planes of 16. The value is q d + m.
#[inline(always)]
pub fn q4_1<S: Simd>(simd: S, block: &[u8; 20], out: &mut [f32; 32]) {
    let (d, m) = (f16_at(block, 0), f16_at(block, 2));
    for (row, out) in rows(out) {
        (float(plane(simd, &block[4..], 4, 16, row)) * d + m).store_array(out);
    }
}

/// d, the 32 top bits of q, its low 4 bits in planes of 16. The value is (q - 16) d.
#[inline(always)]
pub fn q5_0<S: Simd>(simd: S, block: &[u8; 22], out: &mut [f32; 32]) {
    let d = f16_at(block, 0);
    for (row, out) in rows(out) {
        let low = float(plane(simd, &block[6..], 4, 16, row));
        (by_bit(u16_at(block, 2 + 2 * row), low, low - 16.0) * d).store_array(out);
    }
}

/// d, m, the 32 top bits of q, its low 4 bits in planes of 16. The value is q d + m.
#[inline(always)]
pub fn q5_1<S: Simd>(simd: S, block: &[u8; 24], out: &mut [f32; 32]) {
    let (d, m) = (f16_at(block, 0), f16_at(block, 2));
    for (row, out) in rows(out) {
        let low = float(plane(simd, &block[8..], 4, 16, row));
        (by_bit(u16_at(block, 4 + 2 * row), low + 16.0, low) * d + m).store_array(out);
    }
}

/// d, 32 signed bytes q. The value is q d.
#[inline(always)]
pub fn q8_0<S: Simd>(simd: S, block: &[u8; 34], out: &mut [f32; 32]) {
    scale_bytes(simd, &block[2..], f16_at(block, 0), out);
}

/// d, an F16 sum for dot products, 32 signed bytes q. The value is q d.
#[inline(always)]
pub fn q8_1<S: Simd>(simd: S, block: &[u8; 36], out: &mut [f32; 32]) {
    scale_bytes(simd, &block[4..], f16_at(block, 0), out);
}

/// d as an F32, 256 signed bytes q, 16 I16 sums for dot products. The value is q d.
#[inline(always)]
pub fn q8_k<S: Simd>(simd: S, block: &[u8; 292], out: &mut [f32; 256]) {
    scale_bytes(simd, &block[4..], f32::from_bits(u32_at(block, 0)), out);
}

#[inline(always)]
fn scale_bytes<S: Simd>(simd: S, bytes: &[u8], d: f32, out: &mut [f32]) {
    for (row, out) in rows(out) {
        (signed_lanes(simd, &bytes[16 * row..]) * d).store_array(out);
    }
}

/// Ternary q in 5 planes of 32, 5 planes of 16 and 4 planes of 4; d. The value is (q - 1) d.
///
/// A byte is a fraction of 256, and its planes are that fraction's digits in base 3.
#[inline(always)]
pub fn tq1_0<S: Simd>(simd: S, block: &[u8; 54], out: &mut [f32; 256]) {
    const POWERS: [i32; 5] = [1, 3, 9, 27, 81];
    let d = f16_at(block, 52);
    let out = out.as_chunks_mut().0;
    for (digit, power) in POWERS.into_iter().enumerate() {
        for (at, row) in [(0, 2 * digit), (16, 2 * digit + 1), (32, 10 + digit)] {
            (leading_digit(unsigned_lanes(simd, &block[at..]) * power) * d)
                .store_array(&mut out[row]);
        }
    }
    let last = i32x16::from_fn(simd, |lane| block[48 + lane % 4].into());
    let powers = i32x16::from_fn(simd, |lane| POWERS[lane / 4]);
    (leading_digit(last * powers) * d).store_array(&mut out[15]);
}

/// The first base 3 digit of each fraction of 256, less 1.
#[inline(always)]
fn leading_digit<S: Simd>(fractions: i32x16<S>) -> f32x16<S> {
    float((((fractions & 255) * 3) >> 8) - 1)
}

/// 2-bit q in planes of 32, d. The value is (q - 1) d.
#[inline(always)]
pub fn tq2_0<S: Simd>(simd: S, block: &[u8; 66], out: &mut [f32; 256]) {
    let d = f16_at(block, 64);
    for (row, out) in rows(out) {
        (float(plane(simd, block, 2, 32, row) - 1) * d).store_array(out);
    }
}
