//! The levels that a code can stand for, and the nearest to a value that is divided by its scale.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u8x16, u8x64};

use crate::block::IQ4_LEVELS;

pub trait Levels: Copy {
    fn nearest<S: Simd>(self, scaled: f32x16<S>) -> f32x16<S>;

    /// The code of the nearest level.
    fn code<S: Simd>(self, scaled: f32x16<S>) -> i32x16<S>;
}

/// The integers from `low` to `high`. The code of `low` is 0.
#[derive(Clone, Copy, Debug)]
pub struct Integers {
    pub low: i32,
    pub high: i32,
}

/// Adding this rounds a float to an integer, ties to even, and leaves that in the lowest bits.
const ROUNDER: f32 = (3 << 22) as f32;
const ROUNDER_BITS: i32 = ROUNDER.to_bits().cast_signed();

impl Integers {
    /// The bits of the nearest level plus [`ROUNDER`]. They are clamped as integers, which leaves
    /// the processor's float units to the sums.
    #[inline(always)]
    fn rounded_bits<S: Simd>(self, scaled: f32x16<S>) -> i32x16<S> {
        let bits: i32x16<S> = (scaled + ROUNDER).bitcast();
        bits.max(ROUNDER_BITS.wrapping_add(self.low)).min(ROUNDER_BITS.wrapping_add(self.high))
    }
}

impl Levels for Integers {
    #[inline(always)]
    fn nearest<S: Simd>(self, scaled: f32x16<S>) -> f32x16<S> {
        self.rounded_bits(scaled).bitcast::<f32x16<S>>() - ROUNDER
    }

    #[inline(always)]
    fn code<S: Simd>(self, scaled: f32x16<S>) -> i32x16<S> {
        self.rounded_bits(scaled) - ROUNDER_BITS.wrapping_add(self.low)
    }
}

/// The 16 levels of IQ4_NL and IQ4_XS, from -127 to 113. Halfway between two, the lower is taken.
#[derive(Clone, Copy)]
pub struct Iq4;

impl Iq4 {
    /// Each code's level plus 127. A lane's three upper bytes look up code 0, and so stay zero.
    #[inline(always)]
    fn raised_level<S: Simd>(codes: i32x16<S>) -> i32x16<S> {
        let table = u8x64::block_splat(u8x16::load_array_ref(codes.simd, IQ4_LEVELS) + 127);
        table.swizzle_dyn_within_blocks(codes.bitcast::<u8x64<S>>()).bitcast()
    }
}

impl Levels for Iq4 {
    #[inline(always)]
    fn nearest<S: Simd>(self, scaled: f32x16<S>) -> f32x16<S> {
        (Self::raised_level(self.code(scaled)) - 127).to_float()
    }

    #[inline(always)]
    fn code<S: Simd>(self, scaled: f32x16<S>) -> i32x16<S> {
        // This curve passes within a fifth of a code of every level, which leaves two to compare.
        let scaled = scaled.max(-120.0).min(105.0);
        let curve = scaled * (scaled.abs() * -0.000_22 + 0.088) + 7.4;
        let lower = Integers { low: 0, high: 14 }.code(curve);
        let twice_halfway = Self::raised_level(lower) + Self::raised_level(lower + 1) - 254;
        let above = (scaled + scaled).simd_gt(twice_halfway.to_float::<f32x16<S>>());
        above.select(lower + 1, lower)
    }
}

/// Twice the values of E2M1: 0, 1, 2, 3, 4, 6, 8 and 12, then their negatives. Ties go to the even
/// code.
#[derive(Clone, Copy)]
pub struct Fp4;

impl Fp4 {
    #[inline(always)]
    fn magnitude<S: Simd>(scaled: f32x16<S>) -> f32x16<S> {
        let magnitude = scaled.abs().min(12.0);
        // The sum has room for just two of the magnitude's bits.
        let rounder = power_of_two_below(magnitude).max(2.0) * (1 << 22) as f32;
        (magnitude + rounder) - rounder
    }
}

impl Levels for Fp4 {
    #[inline(always)]
    fn nearest<S: Simd>(self, scaled: f32x16<S>) -> f32x16<S> {
        Self::magnitude(scaled).copysign(scaled)
    }

    #[inline(always)]
    fn code<S: Simd>(self, scaled: f32x16<S>) -> i32x16<S> {
        let level: i32x16<S> = Self::magnitude(scaled).to_int();
        let code = level.min((level >> 1) + 2).min((level >> 2) + 4);
        scaled.simd_lt(-0.5).select(code | 8, code)
    }
}

/// The greatest power of two that is no more than the magnitude, or 0 for a subnormal.
#[inline(always)]
pub fn power_of_two_below<S: Simd>(values: f32x16<S>) -> f32x16<S> {
    (values.bitcast::<i32x16<S>>() & 0x7F80_0000).bitcast()
}
