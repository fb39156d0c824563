//! The general kernel: three passes in F64, over values of any size, finite or not.

use fearless_simd::prelude::*;
use fearless_simd::{f64x8, i64x8};

use super::Moments;
use super::spread::{Deviations, Spread, unit};
use crate::DType;
use crate::simd::vectorized;
use crate::widen::for_rows;

pub fn add(moments: &mut Moments, dtype: DType, bytes: &[u8]) {
    for_rows(dtype, bytes, |rows, count| {
        moments.merge(&vectorized!(simd => describe(simd, rows, count as u64)));
    });
}

/// The moments of `count` values, which NaNs pad to whole rows.
#[inline(always)]
fn describe<S: Simd>(simd: S, rows: &[[f64; 8]], count: u64) -> Moments {
    let infinity = f64x8::splat(simd, f64::INFINITY);
    let (mut min, mut max) = (infinity, -infinity);
    let [mut finite, mut zeros, mut positive, mut negative] = [i64x8::splat(simd, 0); 4];
    for row in rows {
        let row = f64x8::load_array_ref(simd, row);
        let is_finite = row.abs().simd_lt(infinity);
        min = min.min(is_finite.select(row, infinity));
        max = max.max(is_finite.select(row, -infinity));
        // A true lane is -1.
        finite -= is_finite.to_vector();
        zeros -= row.simd_eq(0.0).to_vector();
    }
    let finite = finite.reduce_sum() as u64;
    if finite < count {
        for row in rows {
            let row = f64x8::load_array_ref(simd, row);
            positive -= row.simd_eq(infinity).to_vector();
            negative -= row.simd_eq(-infinity).to_vector();
        }
    }
    let (positive, negative) = (positive.reduce_sum() as u64, negative.reduce_sum() as u64);
    let mut moments = Moments {
        finite: Spread::default(),
        zeros: zeros.reduce_sum() as u64,
        nan: count - finite - positive - negative,
        positive_infinite: positive,
        negative_infinite: negative,
    };
    if finite > 0 {
        let (min, max) = (min.reduce_min(), max.reduce_max());
        let unit = unit(min, max);
        let rough = deviations(simd, rows, unit, 0f64.clamp(min, max) / unit + 0.0);
        let mean = rough.origin + rough.sum / finite as f64;
        moments.finite = Spread::new(finite, min, max, deviations(simd, rows, unit, mean), unit);
    }
    moments
}

/// Of the finite values, in multiples of `unit`.
#[inline(always)]
fn deviations<S: Simd>(simd: S, rows: &[[f64; 8]], unit: f64, origin: f64) -> Deviations {
    let zero = f64x8::splat(simd, 0.0);
    let inverse = unit.recip();
    let (mut sum, mut squares) = (zero, zero);
    for row in rows {
        let row = f64x8::load_array_ref(simd, row);
        let deviation = row.abs().simd_lt(f64::INFINITY).select(row * inverse - origin, zero);
        sum += deviation;
        squares += deviation * deviation;
    }
    Deviations { origin, sum: sum.reduce_sum(), squares: squares.reduce_sum() }
}
