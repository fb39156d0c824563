//! What merging models does to runs of their weights: sums, pruning, and the election of signs.

mod chance;
mod select;
#[cfg(test)]
mod tests;

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

pub use self::chance::Dice;
pub use self::select::{Bracket, Census, Cut, Finding};
use crate::simd::vectorized;

const LANES: usize = 16;
/// How many terms are added up in F32 before their sum goes into an F64.
const TERMS_IN_A_RUN: usize = 1024;

/// Makes each value its difference from `base`. Equal infinities differ by 0.
pub fn subtract(values: &mut [f32], base: &[f32]) {
    vectorized!(_ => for (value, &base) in values.iter_mut().zip(base) {
        *value = if *value == base { 0.0 } else { *value - base };
    })
}

/// Sets each of `products` to `factor` times the value at its place.
#[expect(clippy::redundant_locals, reason = "a captured reference would be read for each value")]
pub fn scale_into(products: &mut [f32], factor: f32, values: &[f32]) {
    vectorized!(_ => {
        let factor = factor;
        for (product, &value) in products.iter_mut().zip(values) {
            *product = factor * value;
        }
    })
}

/// Multiplies each value by `factor`.
#[expect(clippy::redundant_locals, reason = "a captured reference would be read for each value")]
pub fn scale(values: &mut [f32], factor: f32) {
    vectorized!(_ => {
        let factor = factor;
        for value in values {
            *value *= factor;
        }
    })
}

/// Adds `a[i] * b[i]` to each `sums[i]`.
pub fn add_products(sums: &mut [f32], a: &[f32], b: &[f32]) {
    vectorized!(_ => for ((sum, &a), &b) in sums.iter_mut().zip(a).zip(b) {
        *sum += a * b;
    })
}

/// As [`add_products`], for sums of many terms.
pub fn add_wide_products(sums: &mut [f64], a: &[f32], b: &[f32]) {
    vectorized!(_ => for ((sum, &a), &b) in sums.iter_mut().zip(a).zip(b) {
        *sum += f64::from(a) * f64::from(b);
    })
}

/// The inner product of two slices of one length.
pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    vectorized!(_ => sum_of(a, b, |a, b| a * b))
}

/// The sum of the absolute values.
pub fn absolute_sum(values: &[f32]) -> f64 {
    vectorized!(_ => sum_of(values, values, |value, _| value.abs()))
}

#[inline(always)]
fn sum_of(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f64 {
    let mut total = 0.0;
    for (a, b) in a.chunks(TERMS_IN_A_RUN).zip(b.chunks(TERMS_IN_A_RUN)) {
        let (a_rows, a_rest) = a.as_chunks::<{ 2 * LANES }>();
        let (b_rows, b_rest) = b.as_chunks::<{ 2 * LANES }>();
        let mut sums = [0.0; 2 * LANES];
        for (a, b) in a_rows.iter().zip(b_rows) {
            for lane in 0..2 * LANES {
                sums[lane] += term(a[lane], b[lane]);
            }
        }
        for ((sum, &a), &b) in sums.iter_mut().zip(a_rest).zip(b_rest) {
            *sum += term(a, b);
        }
        total += sums.into_iter().map(f64::from).sum::<f64>();
    }
    total
}

/// The disjoint merge of TIES (Yadav et al., 2023). `changes` has a run as long as `merged` for each
/// weight. At each place, the weighted changes that have the sign of their sum are added up, and with
/// `averages`, divided by the sum of their weights. A sum of 0 counts as positive.
pub fn elect(merged: &mut [f32], changes: &[f32], weights: &[f32], averages: bool) {
    let len = merged.len();
    let (rows, rest) = merged.as_chunks_mut::<LANES>();
    vectorized!(simd => for (at, row) in rows.iter_mut().enumerate() {
        elect_row(simd, &changes[at * LANES..], len, weights, averages).store_array(row);
    });
    if !rest.is_empty() {
        let mut padded = vec![0.0; weights.len() * LANES];
        for (padded, run) in padded.chunks_mut(LANES).zip(changes.chunks(len)) {
            padded[..rest.len()].copy_from_slice(&run[len - rest.len()..]);
        }
        let last = vectorized!(simd => {
            elect_row(simd, &padded, LANES, weights, averages).to_array()
        });
        rest.copy_from_slice(&last[..rest.len()]);
    }
}

#[inline(always)]
fn elect_row<S: Simd>(
    simd: S,
    changes: &[f32],
    stride: usize,
    weights: &[f32],
    averages: bool,
) -> f32x16<S> {
    let zero = f32x16::splat(simd, 0.0);
    let mut total = zero;
    for (at, &weight) in weights.iter().enumerate() {
        total += f32x16::from_slice(simd, &changes[at * stride..][..LANES]) * weight;
    }
    let sign = total.simd_lt(zero).select(zero - 1.0, zero + 1.0);
    let mut sum = zero;
    let mut divisor = zero;
    for (at, &weight) in weights.iter().enumerate() {
        let term = f32x16::from_slice(simd, &changes[at * stride..][..LANES]) * weight;
        let agrees = (term * sign).simd_gt(zero);
        sum += agrees.select(term, zero);
        divisor += agrees.select(f32x16::splat(simd, weight), zero);
    }
    if averages {
        sum /= divisor.simd_eq(zero).select(zero + 1.0, divisor);
    }
    // A NaN has no sign to lose a vote with, and must show.
    total.is_nan().select(total, sum)
}
