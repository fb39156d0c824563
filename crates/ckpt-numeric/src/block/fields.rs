//! Reading the fields of a block, and writing its values in rows of 16.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};
use half::f16;

use crate::simd::unsigned_lanes;

#[inline(always)]
pub fn u16_at(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([block[at], block[at + 1]])
}

#[inline(always)]
pub fn u32_at(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([block[at], block[at + 1], block[at + 2], block[at + 3]])
}

#[inline(always)]
pub fn f16_at(block: &[u8], at: usize) -> f32 {
    f16::from_bits(u16_at(block, at)).to_f32()
}

/// Field number `index` of `bytes`, counted from the lowest bits. `bits` must divide 8.
#[inline(always)]
pub fn field(bytes: &[u8], bits: usize, index: usize) -> u8 {
    (bytes[index * bits / 8] >> (index * bits % 8)) & ((1 << bits) - 1)
}

/// Row number `row` of fields that are `bits` wide and lie in planes of `width`.
#[inline(always)]
pub fn plane<S: Simd>(simd: S, bytes: &[u8], bits: usize, width: usize, row: usize) -> i32x16<S> {
    let (plane, column, per_byte) = (row * 16 / width, row * 16 % width, 8 / bits);
    let lanes = unsigned_lanes(simd, &bytes[plane / per_byte * width + column..]);
    (lanes >> (plane % per_byte * bits) as u32) & ((1 << bits) - 1)
}

/// Each lane is `set` or `clear`, as its bit of `bits` is.
#[inline(always)]
pub fn by_bit<S: Simd>(bits: u16, set: f32x16<S>, clear: f32x16<S>) -> f32x16<S> {
    let simd = set.simd;
    let own_bit = i32x16::from_fn(simd, |lane| 1 << lane);
    (own_bit & i32::from(bits)).simd_eq(own_bit).select(set, clear)
}

#[inline(always)]
pub fn float<S: Simd>(lanes: i32x16<S>) -> f32x16<S> {
    lanes.to_float()
}

/// The rows of a block's values, with their numbers.
#[inline(always)]
pub fn rows(out: &mut [f32]) -> impl Iterator<Item = (usize, &mut [f32; 16])> {
    out.as_chunks_mut().0.iter_mut().enumerate()
}
