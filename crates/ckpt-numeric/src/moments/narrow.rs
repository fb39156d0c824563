//! The fast kernel: one pass in F32, checked afterwards.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use super::Moments;
use super::spread::{Deviations, Spread};
use crate::halves::{widen_bf16, widen_f16};
use crate::simd::{f32_lanes, vectorized};
use crate::{DType, to_f32};

/// A lane sums 16 terms, and then 16 of those sums. Longer sums of like values in F32 drift by
/// more than 1e-6.
const TERMS: usize = 16;
const GROUP: usize = 16 * TERMS;
pub const BATCH: usize = GROUP * TERMS;

/// Under this mean square, the squares that underflowed could matter.
const LEAST_MEAN_SQUARE: f64 = 1e-36;

#[derive(Default)]
pub struct Kernel {
    /// What is subtracted before squaring. It moves only when a batch's mean is too far from it.
    origin: f32,
    decoded: Vec<f32>,
}

impl Kernel {
    /// Takes in as much of the start of `batch` as F32 can do justice to, and returns its length.
    pub fn add(&mut self, moments: &mut Moments, dtype: DType, batch: &[u8]) -> usize {
        let count = dtype.elements_in(batch) / GROUP * GROUP;
        if count == 0 {
            return 0;
        }
        let batch = &batch[..dtype.byte_len_of(count)];
        if !matches!(dtype, DType::F32 | DType::BF16 | DType::F16) {
            self.decoded.resize(count, 0.0);
            to_f32(dtype, batch, &mut self.decoded);
        }
        // The second try is from the mean, and the third from the mean to its last bit.
        for _ in 0..3 {
            let Sweep { min, max, zeros, mut deviations } = self.sweep(dtype, batch);
            let Deviations { origin, sum, squares } = deviations;
            let offset = sum / count as f64;
            if !squares.is_finite() {
                break;
            } else if min == max {
                deviations = Deviations { origin: min, sum: 0.0, squares: 0.0 };
            } else if sum * offset > squares / 16.0 {
                // That part of the squares would cancel, and leave its rounding errors behind.
                self.origin = (origin + offset) as f32;
                continue;
            } else if squares < LEAST_MEAN_SQUARE * count as f64 {
                break;
            }
            moments.finite.merge(&Spread::new(count as u64, min, max, deviations, 1.0));
            moments.zeros += zeros;
            return batch.len();
        }
        0
    }

    fn sweep(&self, dtype: DType, batch: &[u8]) -> Sweep {
        macro_rules! sweep {
            ($rows:expr, $load:expr) => {
                vectorized!(simd => {
                    let mut lanes = Lanes::new(simd);
                    for group in $rows.as_chunks().0.as_chunks::<TERMS>().0 {
                        let mut terms = [f32x16::splat(simd, 0.0); 2];
                        for row in group {
                            lanes.add_row($load(simd, row), self.origin, &mut terms);
                        }
                        lanes.add_group(terms);
                    }
                    lanes.reduce(self.origin)
                })
            };
        }
        match dtype {
            DType::F32 => sweep!(batch, f32_lanes),
            DType::BF16 => sweep!(batch, widen_bf16),
            DType::F16 => sweep!(batch, widen_f16),
            _ => sweep!(self.decoded, f32x16::load_array_ref),
        }
    }
}

struct Sweep {
    min: f64,
    max: f64,
    zeros: u64,
    deviations: Deviations,
}

struct Lanes<S: Simd> {
    min: f32x16<S>,
    max: f32x16<S>,
    zeros: i32x16<S>,
    sum: f32x16<S>,
    squares: f32x16<S>,
}

impl<S: Simd> Lanes<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        let zero = f32x16::splat(simd, 0.0);
        let infinity = f32x16::splat(simd, f32::INFINITY);
        Self { min: infinity, max: -infinity, zeros: zero.bitcast(), sum: zero, squares: zero }
    }

    #[inline(always)]
    fn add_row(&mut self, row: f32x16<S>, origin: f32, [sum, squares]: &mut [f32x16<S>; 2]) {
        (self.min, self.max) = (self.min.min(row), self.max.max(row));
        // A true lane is -1.
        self.zeros -= row.simd_eq(0.0).to_vector();
        let deviation = row - origin;
        *sum += deviation;
        *squares += deviation * deviation;
    }

    #[inline(always)]
    fn add_group(&mut self, [sum, squares]: [f32x16<S>; 2]) {
        self.sum += sum;
        self.squares += squares;
    }

    #[inline(always)]
    fn reduce(self, origin: f32) -> Sweep {
        let (sum, squares) = (total(self.sum), total(self.squares));
        Sweep {
            min: self.min.reduce_min().into(),
            max: self.max.reduce_max().into(),
            zeros: self.zeros.reduce_sum() as u64,
            deviations: Deviations { origin: origin.into(), sum, squares },
        }
    }
}

#[inline(always)]
fn total<S: Simd>(lanes: f32x16<S>) -> f64 {
    let (low, high) = lanes.widen();
    (low + high).reduce_sum()
}
