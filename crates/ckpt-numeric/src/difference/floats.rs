//! The fast comparison, of real values in F64.

use fearless_simd::prelude::*;
use fearless_simd::{f64x4, i64x4};

use super::{Difference, Tolerance, is_same};
use crate::DType;
use crate::simd::{Aligned, vectorized};
use crate::widen::{BATCH, to_f64};

/// From here up, F64 skips some integers.
const EXACT_INTEGERS: f64 = (1u64 << 53) as f64;

/// Under this sum, the squares that underflowed could matter.
const LEAST_SQUARES: f64 = 1e-280;

pub struct Kernel {
    a: Aligned<[f64; BATCH]>,
    b: Aligned<[f64; BATCH]>,
}

impl Kernel {
    pub fn new() -> Self {
        Self { a: Aligned([0.0; BATCH]), b: Aligned([0.0; BATCH]) }
    }

    /// Compares one batch, unless F64 is too narrow for its values or their squares.
    pub fn compare(
        &mut self,
        a: (DType, &[u8]),
        b: (DType, &[u8]),
        tolerance: Tolerance,
    ) -> Option<Difference> {
        let count = a.0.elements_in(a.1);
        let (a, b) = (load(a, &mut self.a.0)?, load(b, &mut self.b.0)?);
        let sweep = |a: &[f64], b: &[f64]| vectorized!(simd => sweep(simd, a, b, tolerance));
        let mut found = sweep(a, b);
        let mut non_finite = 0;
        if !found.is_finite() {
            non_finite = vectorized!(_ => clear_non_finite(a, b));
            found = sweep(a, b);
        }
        let is_sound = |squares: f64, values: &[f64]| {
            squares >= LEAST_SQUARES || values.iter().all(|&value| value == 0.0)
        };
        let is_in_range = found.is_finite()
            && is_sound(found.a_squares, a)
            && is_sound(found.b_squares, b)
            && (found.gap_squares >= LEAST_SQUARES || found.changed == 0);
        is_in_range.then(|| Difference {
            count: count as u64,
            non_finite,
            changed: found.changed,
            beyond: found.beyond,
            max_abs: found.max_abs,
            a_squares: found.a_squares.into(),
            b_squares: found.b_squares.into(),
            products: found.products.into(),
            gap_squares: found.gap_squares.into(),
        })
    }
}

/// The values, padded with zeros to whole vectors, unless one of them may have been rounded.
fn load<'a>((dtype, bytes): (DType, &[u8]), buffer: &'a mut [f64]) -> Option<&'a mut [f64]> {
    let count = dtype.elements_in(bytes);
    let values = &mut buffer[..count.next_multiple_of(4)];
    to_f64(dtype, bytes, &mut values[..count]);
    values[count..].fill(0.0);
    let is_rounded = matches!(dtype, DType::I64 | DType::U64)
        && values.iter().any(|value| value.abs() >= EXACT_INTEGERS);
    (!is_rounded).then_some(values)
}

/// Sets to zero each pair that is not all finite, and returns how many of those differed.
#[inline(always)]
fn clear_non_finite(a: &mut [f64], b: &mut [f64]) -> u64 {
    let mut differing = 0;
    for (a, b) in a.iter_mut().zip(b) {
        let is_finite = a.is_finite() & b.is_finite();
        differing += u64::from(!is_finite & !is_same(*a, *b));
        (*a, *b) = if is_finite { (*a, *b) } else { (0.0, 0.0) };
    }
    differing
}

struct Sweep {
    changed: u64,
    beyond: u64,
    max_abs: f64,
    a_squares: f64,
    b_squares: f64,
    products: f64,
    gap_squares: f64,
}

impl Sweep {
    fn is_finite(&self) -> bool {
        (self.a_squares + self.b_squares + self.gap_squares).is_finite()
    }
}

#[inline(always)]
fn sweep<S: Simd>(simd: S, a: &[f64], b: &[f64], tolerance: Tolerance) -> Sweep {
    let zero = f64x4::splat(simd, 0.0);
    let [mut max_abs, mut a_squares, mut b_squares, mut products, mut gap_squares] = [zero; 5];
    let [mut changed, mut beyond] = [i64x4::splat(simd, 0); 2];
    for (a, b) in a.as_chunks().0.iter().zip(b.as_chunks().0) {
        let (a, b) = (f64x4::load_array_ref(simd, a), f64x4::load_array_ref(simd, b));
        let gap = (a - b).abs();
        let is_changed = gap.simd_gt(zero);
        let is_beyond = is_changed & gap.simd_gt(a.abs() * tolerance.relative + tolerance.absolute);
        // A true lane is -1.
        changed -= is_changed.to_vector();
        beyond -= is_beyond.to_vector();
        max_abs = max_abs.max(gap);
        a_squares += a * a;
        b_squares += b * b;
        products += a * b;
        gap_squares += gap * gap;
    }
    Sweep {
        changed: changed.reduce_sum() as u64,
        beyond: beyond.reduce_sum() as u64,
        max_abs: max_abs.reduce_max(),
        a_squares: a_squares.reduce_sum(),
        b_squares: b_squares.reduce_sum(),
        products: products.reduce_sum(),
        gap_squares: gap_squares.reduce_sum(),
    }
}
