//! The plain comparison, pair by pair: for complex numbers, large integers and extreme floats.

use super::{Difference, Tolerance, is_same};
use crate::unbounded::Unbounded;
use crate::widen::magnitude;
use crate::{DType, Scalar, decode};

/// Any element, exactly.
struct Number {
    parts: [f64; 2],
    /// What the real part lacks of an integer that F64 cannot hold.
    remainder: f64,
}

impl From<Scalar> for Number {
    fn from(scalar: Scalar) -> Self {
        let (parts, remainder) = match scalar {
            Scalar::Bool(truth) => ([truth.into(), 0.0], 0.0),
            Scalar::Int(whole) => ([whole as f64, 0.0], (whole - whole as f64 as i128) as f64),
            Scalar::Float(real) => ([real, 0.0], 0.0),
            Scalar::Complex(real, imaginary) => ([real, imaginary], 0.0),
        };
        Self { parts, remainder }
    }
}

pub fn compare(a: (DType, &[u8]), b: (DType, &[u8]), tolerance: Tolerance) -> Difference {
    let numbers = |(dtype, bytes)| decode(dtype, bytes).into_iter().flatten().map(Number::from);
    let mut found = Difference::default();
    let mut sums = Sums::default();
    for (a, b) in numbers(a).zip(numbers(b)) {
        found.count += 1;
        let ([a_real, a_imaginary], [b_real, b_imaginary]) = (a.parts, b.parts);
        if ![a_real, a_imaginary, b_real, b_imaginary].iter().all(|part| part.is_finite()) {
            found.non_finite +=
                u64::from(!is_same(a_real, b_real) || !is_same(a_imaginary, b_imaginary));
            continue;
        }
        let gaps = [(a_real - b_real) + (a.remainder - b.remainder), a_imaginary - b_imaginary];
        let gap = magnitude(gaps[0], gaps[1]);
        if gap > 0.0 {
            // Scaled first, since the magnitude of finite parts can overflow.
            let allowed = magnitude(tolerance.relative * a_real, tolerance.relative * a_imaginary);
            found.changed += 1;
            found.beyond +=
                u64::from(gap > allowed.copysign(tolerance.relative) + tolerance.absolute);
            found.max_abs = found.max_abs.max(gap);
        }
        sums.add(a_real, b_real, gaps[0]);
        sums.add(a_imaginary, b_imaginary, gaps[1]);
    }
    let [a_squares, b_squares, products, gap_squares] = sums.totals();
    Difference { a_squares, b_squares, products, gap_squares, ..found }
}

/// The sums of a a, b b, a b and gap gap. Terms that F64 can hold are kept in it, for speed.
#[derive(Default)]
struct Sums {
    moderate: [f64; 4],
    extreme: [Unbounded; 4],
}

impl Sums {
    fn add(&mut self, a: f64, b: f64, gap: f64) {
        let is_moderate = |value: f64| value == 0.0 || (1e-100..1e100).contains(&value.abs());
        if is_moderate(a) && is_moderate(b) {
            for (sum, term) in self.moderate.iter_mut().zip([a * a, b * b, a * b, gap * gap]) {
                *sum += term;
            }
            return;
        }
        let gap = if gap.is_finite() { gap.into() } else { Unbounded::new(a / 2.0 - b / 2.0, 1) };
        let (a, b) = (Unbounded::from(a), Unbounded::from(b));
        for (sum, term) in self.extreme.iter_mut().zip([a * a, b * b, a * b, gap * gap]) {
            *sum += term;
        }
    }

    fn totals(mut self) -> [Unbounded; 4] {
        for (total, sum) in self.extreme.iter_mut().zip(self.moderate) {
            *total += sum.into();
        }
        self.extreme
    }
}
