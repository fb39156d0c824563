//! The mean and spread of finite values, in a form that merges without losing digits.

use crate::unbounded::{Unbounded, exponent_of, power_of_two};

/// All but `count`, `min` and `max` are in the [`unit`] of those extremes, so that no square
/// overflows, and none that matters underflows.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Spread {
    pub count: u64,
    pub min: f64,
    pub max: f64,
    /// The mean is `origin + offset`. One number would round away a spread that is small beside it.
    origin: f64,
    offset: f64,
    /// The sum of the squared distances from the mean.
    squares: f64,
}

/// Sums of the values' distances from `origin`, and of the squares of those.
#[derive(Clone, Copy)]
pub struct Deviations {
    pub origin: f64,
    pub sum: f64,
    pub squares: f64,
}

impl Deviations {
    fn times(self, factor: f64) -> Self {
        let squares = self.squares * factor * factor;
        Self { origin: self.origin * factor, sum: self.sum * factor, squares }
    }
}

/// A power of two near the larger magnitude.
pub fn unit(min: f64, max: f64) -> f64 {
    power_of_two(exponent_of(min).max(exponent_of(max)))
}

impl Spread {
    /// Describes one or more values, whose `deviations` are given in multiples of `given_unit`.
    pub fn new(count: u64, min: f64, max: f64, deviations: Deviations, given_unit: f64) -> Self {
        let Deviations { origin, sum, squares } = deviations.times(given_unit / unit(min, max));
        let offset = sum / count as f64;
        let squares = (squares - sum * offset).max(0.0);
        // Which of two zeros is the lesser depends on the instruction set. Adding 0 drops the sign.
        Self { count, min: min + 0.0, max: max + 0.0, origin, offset, squares }
    }

    /// The pairwise update of Chan, Golub and LeVeque.
    pub fn merge(&mut self, other: &Self) {
        if self.count == 0 {
            *self = *other;
        } else if other.count > 0 {
            let (min, max) = (self.min.min(other.min), self.max.max(other.max));
            let (a, b) = (self.widened_to(min, max), other.widened_to(min, max));
            let count = a.count + b.count;
            let gap = (b.origin - a.origin) + (b.offset - a.offset);
            let step = gap * b.count as f64 / count as f64;
            let squares = a.squares + b.squares + gap * step * a.count as f64;
            *self = Self { count, offset: a.offset + step, squares, ..a };
        }
    }

    pub fn mean(&self) -> f64 {
        ((self.origin + self.offset) * self.unit()).max(self.min).min(self.max)
    }

    pub fn std(&self) -> f64 {
        ((self.squares / self.count as f64).sqrt() * self.unit()).min(f64::MAX)
    }

    pub fn sum_of_squares(&self) -> Unbounded {
        let mean = self.origin + self.offset;
        Unbounded::new(self.squares + self.count as f64 * mean * mean, 2 * exponent_of(self.unit()))
    }

    fn unit(&self) -> f64 {
        unit(self.min, self.max)
    }

    fn widened_to(&self, min: f64, max: f64) -> Self {
        let ratio = self.unit() / unit(min, max);
        let origin = self.origin * ratio;
        let offset = self.offset * ratio;
        Self { count: self.count, min, max, origin, offset, squares: self.squares * ratio * ratio }
    }
}
