//! Sixteen runs side by side: row `i` holds value `i` of each run.

use fearless_simd::prelude::*;
use fearless_simd::{f32x4, f32x16};

use super::scales::reciprocal;
use crate::simd::{Aligned, vectorized};

pub const RUNS: usize = 16;
const MAX_RUN: usize = 32;
pub const MAX_VALUES: usize = RUNS * MAX_RUN;

/// Added to each weight, as a share of the run's largest, because a column that the calibration text
/// never used may still matter. Trained models have columns a million times louder than the rest.
pub const LEAST_WEIGHT: f32 = 1.0 / (1 << 22) as f32;

type Rows = Aligned<[[f32; RUNS]; MAX_RUN]>;

pub struct Tile {
    run: usize,
    has_importance: bool,
    values: Rows,
    weights: Rows,
}

/// The least and the greatest value of each run.
#[derive(Clone, Copy)]
pub struct Range<S: Simd> {
    pub low: f32x16<S>,
    pub high: f32x16<S>,
}

impl<S: Simd> Range<S> {
    /// The value of the greatest magnitude, with its sign.
    #[inline(always)]
    pub fn extreme(self) -> f32x16<S> {
        self.high.simd_gt(-self.low).select(self.high, self.low)
    }
}

impl Tile {
    pub fn new(run: usize) -> Self {
        let values = Aligned([[0.0; RUNS]; MAX_RUN]);
        Self { run, has_importance: false, values, weights: Aligned([[1.0; RUNS]; MAX_RUN]) }
    }

    pub fn load(&mut self, values: &[f32], importance: Option<&[f32]>) {
        transpose(values, &mut self.values.0[..self.run]);
        self.has_importance = importance.is_some();
        if let Some(importance) = importance {
            transpose(importance, &mut self.weights.0[..self.run]);
        }
    }

    /// Each row's values and weights.
    #[inline(always)]
    pub fn rows(&self) -> impl Iterator<Item = (&[f32; RUNS], &[f32; RUNS])> {
        self.values.0[..self.run].iter().zip(&self.weights.0[..self.run])
    }

    #[inline(always)]
    pub fn range<S: Simd>(&self, simd: S) -> Range<S> {
        let first = f32x16::load_array_ref(simd, &self.values.0[0]);
        let mut range = Range { low: first, high: first };
        for (values, _) in self.rows() {
            let values = f32x16::load_array_ref(simd, values);
            range = Range { low: range.low.min(values), high: range.high.max(values) };
        }
        range
    }

    /// Sets each weight to `importance * (1 + emphasis * (value / extreme)^2)`.
    ///
    /// Least squares alone is quick to clip a run's largest values, and those errors all point
    /// toward zero, so they do not cancel in a dot product. ggml guards against that with a much
    /// stronger emphasis, at a cost in squared error that perplexity does not repay.
    ///
    /// Importance is taken as a share of the run's largest, which is returned.
    #[inline(always)]
    pub fn weigh<S: Simd>(&mut self, extreme: f32x16<S>, emphasis: f32) -> Option<f32x16<S>> {
        if emphasis == 0.0 && !self.has_importance {
            return None;
        }
        let simd = extreme.simd;
        let per_extreme = reciprocal(extreme);
        let largest = if self.has_importance { Some(self.clean_importance(simd)) } else { None };
        let per_largest = reciprocal(largest.unwrap_or(f32x16::splat(simd, 0.0)));
        for (values, weights) in self.values.0.iter().zip(&mut self.weights.0[..self.run]) {
            let share = f32x16::load_array_ref(simd, values) * per_extreme;
            let mut weight = share * share * emphasis + 1.0;
            if self.has_importance {
                weight *= f32x16::load_array_ref(simd, weights) * per_largest + LEAST_WEIGHT;
            }
            weight.store_array(weights);
        }
        largest
    }

    /// Makes each importance finite and not negative, and returns each run's largest.
    #[inline(always)]
    fn clean_importance<S: Simd>(&mut self, simd: S) -> f32x16<S> {
        let zero = f32x16::splat(simd, 0.0);
        let mut largest = zero;
        for weights in &mut self.weights.0[..self.run] {
            let given = f32x16::load_array_ref(simd, weights);
            let clean = given.simd_gt(zero).select(given, zero).min(f32::MAX);
            largest = largest.max(clean);
            clean.store_array(weights);
        }
        largest
    }

    /// Subtracts each run's weighted mean from its values. Returns the mean and the total weight.
    #[inline(always)]
    pub fn center<S: Simd>(&mut self, simd: S) -> (f32x16<S>, f32x16<S>) {
        let mut total_weight = f32x16::splat(simd, 0.0);
        let mut sum = total_weight;
        for (values, weights) in self.rows() {
            let weights = f32x16::load_array_ref(simd, weights);
            total_weight += weights;
            sum += weights * f32x16::load_array_ref(simd, values);
        }
        let mean = sum / total_weight;
        for values in &mut self.values.0[..self.run] {
            (f32x16::load_array_ref(simd, values) - mean).store_array(values);
        }
        (mean, total_weight)
    }
}

fn transpose(runs: &[f32], rows: &mut [[f32; RUNS]]) {
    match rows.len() {
        16 => vectorized!(simd => transpose_squares::<_, 16>(simd, runs, rows)),
        _ => vectorized!(simd => transpose_squares::<_, 32>(simd, runs, rows)),
    }
}

/// Four values of four runs at a time.
#[inline(always)]
fn transpose_squares<S: Simd, const RUN: usize>(simd: S, runs: &[f32], rows: &mut [[f32; RUNS]]) {
    let runs = &runs.as_chunks::<RUN>().0[..RUNS];
    for (square, rows) in rows[..RUN].as_chunks_mut::<4>().0.iter_mut().enumerate() {
        for (group, [a, b, c, d]) in runs.as_chunks().0.iter().enumerate() {
            let at = 4 * square..4 * square + 4;
            let (ac_low, ac_high) = f32x4::from_slice(simd, &a[at.clone()])
                .interleave(f32x4::from_slice(simd, &c[at.clone()]));
            let (bd_low, bd_high) =
                f32x4::from_slice(simd, &b[at.clone()]).interleave(f32x4::from_slice(simd, &d[at]));
            let (first, second) = ac_low.interleave(bd_low);
            let (third, fourth) = ac_high.interleave(bd_high);
            for (row, lanes) in rows.iter_mut().zip([first, second, third, fourth]) {
                lanes.store_slice(&mut row[4 * group..][..4]);
            }
        }
    }
}
