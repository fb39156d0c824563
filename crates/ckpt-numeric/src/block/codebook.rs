//! Blocks of 256 in which an index picks a trained point of 4 or 8 values.
//!
//! The points are ggml's, by way of the `gguf` Python package: see `tables/NOTICE`.
//! A "run" is 32 elements. "7-bit signs" serve 8 elements: the eighth sign is their parity.

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, i32x8};
use half::f16;

use super::fields::{f16_at, field, u16_at, u32_at};

pub const IQ1: &[[u8; 8]] = include_bytes!("../../tables/iq1_s.bin").as_chunks().0;
pub const IQ2_XXS: &[[u8; 8]] = include_bytes!("../../tables/iq2_xxs.bin").as_chunks().0;
pub const IQ2_XS: &[[u8; 8]] = include_bytes!("../../tables/iq2_xs.bin").as_chunks().0;
pub const IQ2_S: &[[u8; 8]] = include_bytes!("../../tables/iq2_s.bin").as_chunks().0;
pub const IQ3_XXS: &[[u8; 4]] = include_bytes!("../../tables/iq3_xxs.bin").as_chunks().0;
pub const IQ3_S: &[[u8; 4]] = include_bytes!("../../tables/iq3_s.bin").as_chunks().0;

/// d, the low bytes of 32 indices, and a U16 for each run: 3 top bits of each index, a 3-bit s, and
/// the sign of a shift of 1/8. The value is (d (2 s + 1)) (point + shift).
#[inline(always)]
pub fn iq1_s<S: Simd>(simd: S, block: &[u8; 50], out: &mut [f32; 256]) {
    let d = f16_at(block, 0);
    for (run, out) in runs(out) {
        let word = usize::from(u16_at(block, 34 + 2 * run));
        let scale = d * odd((word >> 12) as u8 & 7);
        let shift = SHIFTS[word >> 15];
        for (part, out) in out.iter_mut().enumerate() {
            let index = usize::from(block[2 + 4 * run + part]) | (((word >> (3 * part)) & 7) << 8);
            ((point(simd, IQ1[index]) + shift) * scale).store_array(out);
        }
    }
}

/// The low bytes of 32 indices; a nibble for each, with 3 top bits and the sign of the shift;
/// 4 U16, each with four 3-bit s and then a nibble of d. An s is for 16 elements. As IQ1_S.
#[inline(always)]
pub fn iq1_m<S: Simd>(simd: S, block: &[u8; 56], out: &mut [f32; 256]) {
    let mut d = 0;
    for nibble in 0..4 {
        d |= (u16_at(block, 48 + 2 * nibble) >> 12) << (4 * nibble);
    }
    let d = f16::from_bits(d).to_f32();
    for (run, out) in runs(out) {
        let s = (u16_at(block, 48 + run / 2 * 2) >> (run % 2 * 6)) as u8;
        let scales = [d * odd(s & 7), d * odd((s >> 3) & 7)];
        let nibbles = usize::from(u16_at(block, 32 + 2 * run));
        for (part, out) in out.iter_mut().enumerate() {
            let nibble = (nibbles >> (4 * part)) & 15;
            let index = usize::from(block[4 * run + part]) | ((nibble & 7) << 8);
            ((point(simd, IQ1[index]) + SHIFTS[nibble >> 3]) * scales[part / 2]).store_array(out);
        }
    }
}

/// d, then for each run 4 indices and a U32 with four 7-bit signs and a 4-bit s.
/// The value is (d (s + 1/2) / 4) point.
#[inline(always)]
pub fn iq2_xxs<S: Simd>(simd: S, block: &[u8; 66], out: &mut [f32; 256]) {
    let d = f16_at(block, 0);
    for (run, out) in runs(out) {
        let word = u32_at(block, 6 + 8 * run);
        let scale = iq2_scale(d, (word >> 28) as u8);
        for (part, out) in out.iter_mut().enumerate() {
            let values = point(simd, IQ2_XXS[usize::from(block[2 + 8 * run + part])]) * scale;
            with_signs(values, with_parity(word >> (7 * part))).store_array(out);
        }
    }
}

/// d, 32 U16 with a 9-bit index and 7-bit signs, 16 4-bit s. As IQ2_XXS.
#[inline(always)]
pub fn iq2_xs<S: Simd>(simd: S, block: &[u8; 74], out: &mut [f32; 256]) {
    let d = f16_at(block, 0);
    for (run, out) in runs(out) {
        let scales = [iq2_scale(d, block[66 + run] & 15), iq2_scale(d, block[66 + run] >> 4)];
        for (part, out) in out.iter_mut().enumerate() {
            let word = u16_at(block, 2 + 8 * run + 2 * part);
            let values = point(simd, IQ2_XS[usize::from(word & 511)]) * scales[part / 2];
            with_signs(values, with_parity((word >> 9).into())).store_array(out);
        }
    }
}

/// d, the low bytes of 32 indices, 256 signs, 2 top bits of each index, 16 4-bit s. As IQ2_XXS.
#[inline(always)]
pub fn iq2_s<S: Simd>(simd: S, block: &[u8; 82], out: &mut [f32; 256]) {
    let d = f16_at(block, 0);
    for (run, out) in runs(out) {
        let scales = [iq2_scale(d, block[74 + run] & 15), iq2_scale(d, block[74 + run] >> 4)];
        for (part, out) in out.iter_mut().enumerate() {
            let top = field(&block[66 + run..], 2, part);
            let index = usize::from(block[2 + 4 * run + part]) | (usize::from(top) << 8);
            let values = point(simd, IQ2_S[index]) * scales[part / 2];
            with_signs(values, block[34 + 4 * run + part]).store_array(out);
        }
    }
}

/// d, 64 indices, and for each run a U32 with four 7-bit signs and a 4-bit s.
/// The value is (d (s + 1/2) / 2) point.
#[inline(always)]
pub fn iq3_xxs<S: Simd>(simd: S, block: &[u8; 98], out: &mut [f32; 256]) {
    let d = f16_at(block, 0);
    for (run, out) in runs(out) {
        let word = u32_at(block, 66 + 4 * run);
        let scale = d * (f32::from((word >> 28) as u8) + 0.5) * 0.5;
        for (part, out) in out.iter_mut().enumerate() {
            let half = |half| IQ3_XXS[usize::from(block[2 + 8 * run + 2 * part + half])];
            let values = point(simd, join(half(0), half(1))) * scale;
            with_signs(values, with_parity(word >> (7 * part))).store_array(out);
        }
    }
}

/// d, the low bytes of 64 indices, their top bits, 256 signs, 8 4-bit s.
/// The value is (d (2 s + 1)) point.
#[inline(always)]
pub fn iq3_s<S: Simd>(simd: S, block: &[u8; 110], out: &mut [f32; 256]) {
    let d = f16_at(block, 0);
    for (run, out) in runs(out) {
        let scale = d * odd(field(&block[106..], 4, run));
        let half = |at| {
            let top = field(&block[66 + run..], 1, at);
            IQ3_S[usize::from(block[2 + 8 * run + at]) | (usize::from(top) << 8)]
        };
        for (part, out) in out.iter_mut().enumerate() {
            let values = point(simd, join(half(2 * part), half(2 * part + 1))) * scale;
            with_signs(values, block[74 + 4 * run + part]).store_array(out);
        }
    }
}

const SHIFTS: [f32; 2] = [0.125, -0.125];

#[inline(always)]
fn runs(out: &mut [f32; 256]) -> impl Iterator<Item = (usize, &mut [[f32; 8]; 4])> {
    out.as_chunks_mut().0.as_chunks_mut().0.iter_mut().enumerate()
}

#[inline(always)]
fn odd(s: u8) -> f32 {
    f32::from(2 * s + 1)
}

#[inline(always)]
fn iq2_scale(d: f32, s: u8) -> f32 {
    d * (f32::from(s) + 0.5) * 0.25
}

#[inline(always)]
fn join(low: [u8; 4], high: [u8; 4]) -> [u8; 8] {
    (u64::from(u32::from_le_bytes(low)) | (u64::from(u32::from_le_bytes(high)) << 32)).to_le_bytes()
}

#[inline(always)]
fn point<S: Simd>(simd: S, bytes: [u8; 8]) -> f32x8<S> {
    f32x8::from_fn(simd, |lane| bytes[lane].cast_signed().into())
}

#[inline(always)]
fn with_parity(bits: u32) -> u8 {
    let signs = bits as u8 & 0x7F;
    signs | ((signs.count_ones() as u8) << 7)
}

#[inline(always)]
fn with_signs<S: Simd>(values: f32x8<S>, signs: u8) -> f32x8<S> {
    let own_bit = i32x8::from_fn(values.simd, |lane| 1 << lane);
    (own_bit & i32::from(signs)).simd_eq(own_bit).select(-values, values)
}
