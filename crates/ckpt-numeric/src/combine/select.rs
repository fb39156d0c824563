//! Finding the `k` largest magnitudes of a tensor exactly, without holding it.
//!
//! Magnitudes are ordered as their bits are. A sample gives a [`Bracket`] that the `k`-th very likely
//! lies in, and a pass takes a [`Census`]: a count of those above it, and a histogram of those inside.
//! That names the `k`-th, or a narrower bracket for another pass. Each bin counts the values on its
//! lower edge apart, so differences of 16-bit floats, which end in zeros, mostly need one pass.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use crate::simd::vectorized;

const BINS: u32 = 2048;
const LARGEST: u32 = i32::MAX as u32;

/// The bits of the absolute value. A NaN is larger than any number.
#[inline(always)]
pub(super) fn magnitude(value: f32) -> u32 {
    value.to_bits() & LARGEST
}

/// A range of magnitudes, in bins of one width.
#[derive(Clone, Copy, Debug)]
pub struct Bracket {
    low: u32,
    high: u32,
    /// The logarithm of a bin's width.
    shift: u32,
}

/// The counts of one part of a tensor, which has fewer than 2³² values.
pub struct Census {
    bracket: Bracket,
    above: u64,
    /// For each bin, the values on its lower edge, and then the others.
    counts: Vec<u32>,
}

/// What the censuses of all parts say of the `k`-th largest magnitude.
pub enum Finding {
    /// It is somewhere in here.
    Within(Bracket),
    /// It is known. Of equal magnitudes, the earlier counts as the larger.
    Exactly {
        /// Its bits.
        magnitude: u32,
        /// The part that has it.
        part: usize,
        /// How many equal ones come before it in that part.
        after: u64,
    },
}

impl Bracket {
    /// All magnitudes.
    pub const ALL: Self = Self::spanning(0, LARGEST);

    const fn spanning(low: u32, high: u32) -> Self {
        let mut shift = 0;
        while (high >> shift) - (low >> shift) >= BINS {
            shift += 1;
        }
        Self { low: low >> shift << shift, high, shift }
    }

    /// Where the magnitude that `share` of a tensor's exceed is likely to be, by a sample of it.
    pub fn around(sample: &[f32], share: f64) -> Self {
        /// Rows differ in scale, so a sample is further off than chance alone would make it.
        const MARGIN: f64 = 0.035;
        let mut magnitudes = Vec::from_iter(sample.iter().copied().map(magnitude));
        let mut quantile = |share: f64| {
            let at = ((1.0 - share) * magnitudes.len() as f64) as usize;
            (share < 1.0 && at < magnitudes.len()).then(|| *magnitudes.select_nth_unstable(at).1)
        };
        let low = quantile(share + MARGIN).unwrap_or(0);
        Self::spanning(low, quantile(share - MARGIN).unwrap_or(LARGEST))
    }

    /// `parts` are the censuses of a whole tensor in this bracket, and `k` is from 1 to its length.
    pub fn find(self, parts: &[&Census], k: u64) -> Finding {
        let mut larger: u64 = parts.iter().map(|part| part.above).sum();
        if larger >= k {
            return Finding::Within(Self::spanning(self.high + 1, LARGEST));
        }
        let mut totals = vec![0; 2 * BINS as usize];
        for part in parts {
            for (total, &count) in totals.iter_mut().zip(&part.counts) {
                *total += u64::from(count);
            }
        }
        for (at, total) in totals.into_iter().enumerate().rev() {
            if larger + total < k {
                larger += total;
                continue;
            }
            let edge = self.low + ((at as u32 / 2) << self.shift);
            if at % 2 == 1 {
                return Finding::Within(Self::spanning(edge + 1, edge + ((1 << self.shift) - 1)));
            }
            let mut after = k - larger - 1;
            for (part, census) in parts.iter().enumerate() {
                match after.checked_sub(census.counts[at].into()) {
                    Some(left) => after = left,
                    None => return Finding::Exactly { magnitude: edge, part, after },
                }
            }
        }
        Finding::Within(Self::spanning(0, self.low.saturating_sub(1)))
    }
}

impl Census {
    /// Of no values yet.
    pub fn new(bracket: Bracket) -> Self {
        Self { bracket, above: 0, counts: vec![0; 2 * BINS as usize] }
    }

    /// Counts `values` in.
    pub fn add(&mut self, values: &[f32]) {
        let (blocks, rest) = values.as_chunks();
        vectorized!(simd => self.add_blocks(simd, blocks));
        for &value in rest {
            match magnitude(value) {
                large if large > self.bracket.high => self.above += 1,
                small if small < self.bracket.low => {}
                inside => self.counts[self.bracket.counter(inside)] += 1,
            }
        }
    }

    /// Few values are inside, so a mask of 64 spares most of the mispredicted branches.
    #[inline(always)]
    fn add_blocks<S: Simd>(&mut self, simd: S, blocks: &[[f32; 64]]) {
        let bracket = self.bracket;
        let counts = &mut self.counts[..];
        let mut above = 0;
        for block in blocks {
            let mut too_large = 0;
            let mut too_small = 0;
            for (at, row) in block.as_chunks().0.iter().enumerate() {
                let bits: i32x16<S> = f32x16::load_array_ref(simd, row).abs().bitcast();
                too_large |= bits.simd_gt(bracket.high.cast_signed()).to_bitmask() << (16 * at);
                too_small |= bits.simd_lt(bracket.low.cast_signed()).to_bitmask() << (16 * at);
            }
            above += u64::from(too_large.count_ones());
            let mut inside: u64 = !(too_large | too_small);
            while inside != 0 {
                counts[bracket.counter(magnitude(block[inside.trailing_zeros() as usize]))] += 1;
                inside &= inside - 1;
            }
        }
        self.above += above;
    }
}

impl Bracket {
    #[inline(always)]
    fn counter(self, magnitude: u32) -> usize {
        let offset = magnitude - self.low;
        let bin = offset >> self.shift;
        2 * bin as usize + usize::from(bin << self.shift != offset)
    }
}

/// The line between the `k` largest magnitudes of a tensor and the others.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    /// The bits of the `k`-th.
    pub magnitude: u32,
    /// The position after it. Equal magnitudes from here on are below the line.
    pub end: u64,
}

impl Cut {
    /// The index of the value with this magnitude that comes `after` so many others. If `values` do
    /// not have it, `after` is lowered by those that they have.
    pub fn locate(values: &[f32], bits: u32, after: &mut u64) -> Option<usize> {
        let count = vectorized!(_ => {
            values.iter().map(|&value| u32::from(magnitude(value) == bits)).sum::<u32>()
        });
        if let Some(left) = after.checked_sub(count.into()) {
            *after = left;
            return None;
        }
        (0..values.len()).filter(|&at| magnitude(values[at]) == bits).nth(*after as usize)
    }

    /// Zeroes the values below the line, or with `keeps_smaller`, those above it. `first` is the
    /// position of the first.
    pub fn apply(self, values: &mut [f32], first: u64, keeps_smaller: bool) {
        let early = self.end.saturating_sub(first).min(values.len() as u64);
        let (early, late) = values.split_at_mut(early as usize);
        let bits = self.magnitude.cast_signed();
        for (run, largest_below) in [(early, bits - 1), (late, bits)] {
            vectorized!(_ => {
                let (largest_below, keeps_smaller) = (largest_below, keeps_smaller);
                for value in run {
                    let is_above = magnitude(*value).cast_signed() > largest_below;
                    *value = if is_above == keeps_smaller { 0.0 } else { *value };
                }
            })
        }
    }
}
