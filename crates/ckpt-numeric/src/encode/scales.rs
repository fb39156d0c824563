//! The scales and offsets that a block can store.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use super::levels::{Integers, Levels, power_of_two_below};
use super::tile::Range;
use crate::halves::narrow_f16;

/// How a type stores the scale of a run, and its offset if it has one.
#[derive(Clone, Copy, Debug)]
pub enum Storage {
    Half,
    PowerOfTwo,
    /// As a multiple of a unit: an F16 that the block's 256 values share. The unit is chosen so that
    /// the largest first guess has the factor `anchor`, which can leave room for a larger scale.
    Multiples {
        factors: Integers,
        anchor: f32,
    },
}

/// Half of the step between the smallest F16s.
pub const HALF_OF_LEAST_F16: f32 = 1.0 / (1 << 25) as f32;
/// 2^124. Twelve times the next power of two is not finite.
pub const LARGEST_POWER: f32 = f32::from_bits((127 + 124) << 23);

/// The numbers that each run of a tile can store.
#[derive(Clone, Copy)]
pub struct Storable<S: Simd> {
    storage: Storage,
    unit: f32x16<S>,
    per_unit: f32x16<S>,
}

/// One number for each run, as the fields of a block.
#[derive(Default)]
pub struct Fields {
    /// The number itself as an F16, or its block's unit.
    pub halves: [[u8; 2]; 16],
    /// The code of the factor, or the exponent.
    pub codes: [u8; 16],
}

/// Making a run's number `1 + x` times as large adds `importance * (stiffness * x^2 - 2 * pull * x)`
/// to its error.
pub struct Slope<S: Simd> {
    pub importance: f32x16<S>,
    pub pull: f32x16<S>,
    pub stiffness: f32x16<S>,
}

impl Fields {
    pub fn is_finite(&self) -> bool {
        // With no early exit, this is a few vector instructions.
        let exponents = self.halves.iter().map(|&half| u16::from_le_bytes(half) & 0x7C00);
        exponents.fold(0, u16::max) < 0x7C00
    }
}

impl<S: Simd> Storable<S> {
    #[inline(always)]
    pub fn around(guesses: f32x16<S>, storage: Storage, run: usize) -> Self {
        let Storage::Multiples { anchor, .. } = storage else {
            let zero = f32x16::splat(guesses.simd, 0.0);
            return Self { storage, unit: zero, per_unit: zero };
        };
        let exact = range_of_block(guesses, run).extreme() / anchor;
        // Units are often subnormal in F16. Rounding a coarse one down would clip the largest run.
        let unit =
            round_to_half(exact + f32x16::splat(exact.simd, HALF_OF_LEAST_F16).copysign(exact));
        Self { storage, unit, per_unit: reciprocal(unit) }
    }

    /// The nearest number that can be stored; for powers of two, the one below.
    #[inline(always)]
    pub fn round(self, wanted: f32x16<S>) -> f32x16<S> {
        match self.storage {
            Storage::Half => round_to_half(wanted),
            Storage::PowerOfTwo => {
                power_of_two_below(wanted).max(f32::MIN_POSITIVE).min(LARGEST_POWER)
            }
            Storage::Multiples { factors, .. } => {
                factors.nearest(wanted * self.per_unit) * self.unit
            }
        }
    }

    #[inline(always)]
    pub fn has_unit(self) -> bool {
        matches!(self.storage, Storage::Multiples { .. })
    }

    /// Moves each block's unit to where its error is least, and returns `numbers` with the factors
    /// that they had.
    #[inline(always)]
    pub fn refit_unit(&mut self, numbers: f32x16<S>, slope: Slope<S>, run: usize) -> f32x16<S> {
        let loudest = range_of_block(slope.importance, run).high;
        let share = slope.importance * reciprocal(loudest);
        let pull = sum_of_block(slope.pull * share, run);
        let stiffness = sum_of_block(slope.stiffness * share, run);
        let factors = (numbers * self.per_unit).round_ties_even();
        self.unit = round_to_half(self.unit * (pull * reciprocal(stiffness) + 1.0));
        self.per_unit = reciprocal(self.unit);
        factors * self.unit
    }

    /// The fields for numbers that [`Self::round`] gave. `unit_sign` is -1 where the decoder
    /// subtracts the multiple.
    #[inline(always)]
    pub fn fields(self, numbers: f32x16<S>, unit_sign: f32) -> Fields {
        let (halves, codes) = match self.storage {
            Storage::Half => (numbers, i32x16::splat(numbers.simd, 0)),
            Storage::PowerOfTwo => (self.unit, (numbers.bitcast::<i32x16<S>>() >> 23) + 1),
            Storage::Multiples { factors, .. } => {
                (self.unit * unit_sign, factors.code(numbers * self.per_unit))
            }
        };
        let mut fields = Fields { codes: low_bytes(codes), ..Fields::default() };
        // Adding 0 drops the sign of a zero, which `min` and `max` leave to the processor.
        fields.halves.as_flattened_mut().copy_from_slice(&narrow_f16(halves + 0.0));
        fields
    }
}

/// The least value that each run's levels must reach down to, given the least that it has.
///
/// Offsets that are multiples of one unit all have its sign. So unless a whole block is above zero,
/// none of its offsets can be.
#[inline(always)]
pub fn bottom<S: Simd>(low: f32x16<S>, storage: Storage, run: usize) -> f32x16<S> {
    match storage {
        Storage::Multiples { .. } => {
            range_of_block(low, run).low.simd_lt(0.0).select(low.min(0.0), low)
        }
        Storage::Half | Storage::PowerOfTwo => low,
    }
}

/// In each lane, the range of the numbers of its block's runs. A tile is one block or two.
#[inline(always)]
fn range_of_block<S: Simd>(numbers: f32x16<S>, run: usize) -> Range<S> {
    let simd = numbers.simd;
    if run == 16 {
        let low = f32x16::splat(simd, numbers.reduce_min());
        return Range { low, high: f32x16::splat(simd, numbers.reduce_max()) };
    }
    let (first, second) = numbers.split();
    let low = simd.splat_f32x8(first.reduce_min()).combine(simd.splat_f32x8(second.reduce_min()));
    let high = simd.splat_f32x8(first.reduce_max()).combine(simd.splat_f32x8(second.reduce_max()));
    Range { low, high }
}

/// In each lane, the sum of the numbers of its block's runs, taken in their order.
#[inline(always)]
fn sum_of_block<S: Simd>(numbers: f32x16<S>, run: usize) -> f32x16<S> {
    let mut lanes = numbers.to_array();
    for block in lanes.chunks_mut(if run == 16 { 16 } else { 8 }) {
        let sum = block.iter().sum();
        block.fill(sum);
    }
    lanes.simd_into(numbers.simd)
}

/// Rounds to the precision of an F16. What is too large for one stays too large.
#[inline(always)]
fn round_to_half<S: Simd>(values: f32x16<S>) -> f32x16<S> {
    const LEAST_NORMAL: f32 = 1.0 / (1 << 14) as f32;
    let rounder = power_of_two_below(values).max(LEAST_NORMAL) * (3 << 12) as f32;
    (values + rounder) - rounder
}

/// One over each value, or 0 where that might not be finite.
#[inline(always)]
pub fn reciprocal<S: Simd>(values: f32x16<S>) -> f32x16<S> {
    let zero = f32x16::splat(values.simd, 0.0);
    values.abs().simd_ge(f32::MIN_POSITIVE).select(f32x16::splat(values.simd, 1.0) / values, zero)
}

/// Lanes from 0 to 255, as bytes.
#[inline(always)]
pub fn low_bytes<S: Simd>(lanes: i32x16<S>) -> [u8; 16] {
    let (first, second) = lanes.split();
    let (first, second) = first.saturating_narrow(second).cast_unsigned().split();
    first.narrow(second).to_array()
}
