//! Dropping values at random.

use super::select::magnitude;
use crate::simd::vectorized;

/// Random numbers that depend only on a key and on a position in a tensor, so that any part of it
/// can be worked out by itself, in any order and on any machine.
#[derive(Clone, Copy, Debug)]
pub struct Dice(pub u64);

impl Dice {
    /// A number that is uniform in `[0, 1)`.
    #[inline(always)]
    pub fn roll(self, position: u64) -> f32 {
        let low = scramble(position as u32 ^ self.0 as u32);
        let key = ((self.0 >> 32) as u32).wrapping_add((position >> 32) as u32);
        (scramble(low ^ key) >> 8) as i32 as f32 / (1 << 24) as f32
    }

    /// Keeps each value with the chance `density`, as DARE does (Yu et al., 2024), and zeroes the
    /// others. `first` is the position of the first.
    pub fn keep(self, values: &mut [f32], first: u64, density: f32) {
        vectorized!(_ => {
            let (dice, first, density) = (self, first, density);
            for (at, value) in values.iter_mut().enumerate() {
                *value = if dice.roll(first + at as u64) < density { *value } else { 0.0 };
            }
        })
    }

    /// As DELLA does (Deep et al., 2024): the chance rises evenly with the rank of a value's
    /// magnitude in `row`, from `density - spread` to `density + spread`.
    pub fn keep_by_rank(self, row: &mut [f32], first: u64, density: f32, spread: f32) {
        if row.len() < 2 {
            return self.keep(row, first, density);
        }
        let keyed = |(value, at): (&f32, u64)| u64::from(magnitude(*value)) << 32 | at;
        let mut order: Vec<u64> = row.iter().zip(0..).map(keyed).collect();
        order.sort_unstable();
        let step = 2.0 * spread / (row.len() - 1) as f32;
        for (rank, keyed) in order.into_iter().enumerate() {
            let at = keyed as u32;
            let is_kept = self.roll(first + u64::from(at)) < density - spread + step * rank as f32;
            row[at as usize] = if is_kept { row[at as usize] } else { 0.0 };
        }
    }
}

/// The constants are those of Chris Wellons's `lowbias32`, which is in the public domain.
#[inline(always)]
fn scramble(bits: u32) -> u32 {
    let bits = (bits ^ bits >> 16).wrapping_mul(0x7FEB_352D);
    let bits = (bits ^ bits >> 15).wrapping_mul(0x846C_A68B);
    bits ^ bits >> 16
}
