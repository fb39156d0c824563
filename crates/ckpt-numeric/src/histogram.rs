//! Counts of values in bins of equal width.

use fearless_simd::prelude::*;
use fearless_simd::{f64x8, u64x8};

use crate::DType;
use crate::simd::vectorized;
use crate::widen::{BATCH, for_rows};

/// Neighbours often share a bin, and an increment must wait for the last one to the same counter.
/// So each bin has several.
const COUNTERS: usize = 4;

/// Adds the values in the whole blocks of `bytes` to `bins`, which divide `low..=high` equally.
///
/// The edges are those of `numpy.histogram` in float64: a bin holds its lower edge, and the last
/// holds both. If `low` equals `high`, that value goes in the middle bin. Values outside the range
/// are left out, and so is everything unless the range is finite and in order. A complex element
/// counts as its magnitude.
pub fn histogram(dtype: DType, bytes: &[u8], low: f64, high: f64, bins: &mut [u64]) {
    if bins.is_empty() || !(low.is_finite() && high.is_finite() && low <= high) {
        return;
    }
    let edges = Edges::new(low, high, bins.len());
    // One more bin takes what is left out.
    let mut counters = vec![[0; COUNTERS]; bins.len() + 1];
    let mut indices = [[0; 8]; BATCH / 8];
    for_rows(dtype, bytes, |rows, _| {
        vectorized!(simd => for (row, indices) in rows.iter().zip(&mut indices) {
            edges.locate(f64x8::load_array_ref(simd, row)).store_array(indices);
        });
        for row in &indices[..rows.len()] {
            for (lane, &index) in row.iter().enumerate() {
                counters[index as usize][lane % COUNTERS] += 1;
            }
        }
    });
    for (bin, counters) in bins.iter_mut().zip(counters) {
        *bin += counters.iter().sum::<u64>();
    }
}

struct Edges {
    low: f64,
    high: f64,
    bins: f64,
    /// A power of two that brings the width into range. The fields below are multiplied by it.
    scale: f64,
    first: f64,
    step: f64,
}

impl Edges {
    fn new(low: f64, high: f64, bins: usize) -> Self {
        let bins = bins as f64;
        if low == high {
            // As NumPy's range of 1 around the value, but with no rounding however large it is.
            return Self { low, high, bins, scale: 0.0, first: -(bins / 2.0).floor(), step: 1.0 };
        }
        let scale = match high - low {
            f64::INFINITY => 0.5,
            ..1e-290 => 2f64.powi(200),
            _ => 1.0,
        };
        let first = low * scale;
        Self { low, high, bins, scale, first, step: (high * scale - first) / bins }
    }

    /// The bin of each value, or the number of bins for one that is left out.
    #[inline(always)]
    fn locate<S: Simd>(&self, values: f64x8<S>) -> u64x8<S> {
        // Adding this rounds to a whole number, and leaves that number in the low bits.
        const ROUNDER: f64 = (1u64 << 52) as f64;
        let scaled = values * self.scale;
        // Rounding errors cannot take a value past the nearest edge, only to the wrong side of it.
        let nearest = ((scaled - self.first) * self.step.recip() + ROUNDER) - ROUNDER;
        let is_below = scaled.simd_lt(nearest * self.step + self.first);
        let bin = is_below.select(nearest - 1.0, nearest).min(self.bins - 1.0);
        let is_inside = values.simd_ge(self.low) & values.simd_le(self.high);
        let bin = is_inside.select(bin, f64x8::splat(values.simd, self.bins));
        (bin + ROUNDER).bitcast::<u64x8<S>>() - ROUNDER.to_bits()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Random, doubles_of, on_every_level, stored_as};

    fn counts(values: &[f64], low: f64, high: f64, bins: usize) -> Vec<u64> {
        on_every_level(|| {
            let mut counts = vec![0; bins];
            histogram(DType::F64, &stored_as(DType::F64, values), low, high, &mut counts);
            counts
        })
    }

    fn edge(low: f64, high: f64, bins: usize, index: usize) -> f64 {
        index as f64 * ((high - low) / bins as f64) + low
    }

    fn plain_counts(values: &[f64], low: f64, high: f64, bins: usize) -> Vec<u64> {
        let mut counts = vec![0; bins];
        for &value in values.iter().filter(|value| (low..=high).contains(value)) {
            counts[(0..bins).rfind(|&bin| edge(low, high, bins, bin) <= value).unwrap()] += 1;
        }
        counts
    }

    #[test]
    fn values_on_and_beside_the_edges_match_the_plain_definition() {
        let mut random = Random(11);
        for case in 0..300 {
            let center = [0.0, 0.7, -1e9][case % 3];
            let bins = 1 + random.below(70);
            let ends = random.around(center, 1.0, 2);
            let (low, high) = (ends[0].min(ends[1]), ends[0].max(ends[1]));
            let mut values = random.around(center, 1.0, 100);
            for edge in (0..=bins).map(|index| edge(low, high, bins, index)) {
                values.extend([edge.next_down(), edge, edge.next_up(), high, f64::NAN]);
            }
            assert_eq!(counts(&values, low, high, bins), plain_counts(&values, low, high, bins));
        }
    }

    #[test]
    fn every_type_adds_to_the_bins() {
        for &dtype in DType::ALL {
            let bytes = Random(12).elements(dtype, 2304);
            let mut bins = [0; 9];
            histogram(dtype, &bytes, -3.0, 200.0, &mut bins);
            histogram(dtype, &bytes, -3.0, 200.0, &mut bins);
            let twice = doubles_of(dtype, &bytes).repeat(2);
            assert_eq!(bins[..], plain_counts(&twice, -3.0, 200.0, 9), "{dtype}");
        }
    }

    #[test]
    fn a_range_of_one_value_fills_the_middle_bin() {
        assert_eq!(counts(&[1e300, 1e300, 0.0], 1e300, 1e300, 4), [0, 0, 2, 0]);
        assert_eq!(counts(&[0.0, -0.0, f64::INFINITY], 0.0, 0.0, 3), [0, 2, 0]);
    }

    #[test]
    fn ranges_may_be_as_wide_or_narrow_as_f64_allows() {
        let (most, least) = (f64::MAX, f64::from_bits(1));
        assert_eq!(counts(&[-most, -1.0, 0.0, most], -most, most, 4), [1, 1, 1, 1]);
        assert_eq!(counts(&[0.0, least, 2.0 * least], 0.0, 2.0 * least, 5), [1, 0, 1, 0, 1]);
        assert_eq!(
            counts(&[1.0, 1f64.next_up()], 1.0, 1f64.next_up(), 8),
            [1, 0, 0, 0, 0, 0, 0, 1]
        );
    }

    #[test]
    fn a_range_that_is_none_counts_nothing() {
        for (low, high) in [(2.0, 0.0), (f64::NAN, 2.0), (0.0, f64::INFINITY)] {
            assert_eq!(counts(&[1.0], low, high, 2), [0, 0]);
        }
        assert_eq!(counts(&[1.0], 0.0, 2.0, 0), []);
    }
}
