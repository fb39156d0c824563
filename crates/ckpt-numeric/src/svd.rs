//! The nearest matrix of low rank, by randomized subspace iteration (Halko, Martinsson and Tropp,
//! 2011, algorithm 4.4). It goes on until a round hardly lowers the error.

use std::ops::Range;

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use crate::combine::{Dice, dot};
use crate::simd::vectorized;

const LANES: usize = 16;
const MAX_ROUNDS: usize = 32;
/// A round that takes less than this share off the squared error is the last.
const LEAST_GAIN: f64 = 1e-3;
/// Squared singular values below this share of the largest are rounding errors.
const NOISE: f64 = 1e-12;

/// A view of a matrix, or of its transpose.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

/// A row-major matrix whose width is a multiple of 16.
pub struct Thin {
    values: Vec<f32>,
    width: usize,
}

/// Two matrices whose product is near a third. Each singular value is shared evenly between them.
pub struct Factors {
    /// Row-major, of `rows` by `rank`.
    pub left: Vec<f32>,
    /// Row-major, of `rank` by `columns`.
    pub right: Vec<f32>,
    /// The share of the matrix's sum of squares that the product has. It is NaN if that is not finite.
    pub kept: f64,
}

impl<'a> Matrix<'a> {
    /// `values` are row-major, and neither side is 0.
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self { values, shape: [values.len() / columns, columns], strides: [columns, 1] }
    }

    /// The same values, with rows for columns.
    pub fn transposed(self) -> Self {
        let Self { values, shape: [rows, columns], strides: [down, across] } = self;
        Self { values, shape: [columns, rows], strides: [across, down] }
    }

    /// Its height.
    pub fn rows(self) -> usize {
        self.shape[0]
    }

    /// Those `rows` of the product with `thin`. No value depends on which others are asked for.
    pub fn times(self, thin: &Thin, rows: Range<usize>) -> Vec<f32> {
        const DEPTH: usize = 128;
        let mut product = vec![0.0; rows.len().next_multiple_of(4) * thin.width];
        let mut panel = [[0.0; 4]; DEPTH];
        for (start, slab) in (0..).step_by(DEPTH).zip(thin.values.chunks(DEPTH * thin.width)) {
            let panel = &mut panel[..slab.len() / thin.width];
            for (top, sums) in rows.clone().step_by(4).zip(product.chunks_mut(4 * thin.width)) {
                for row in 0..4.min(rows.end - top) {
                    let first = (top + row) * self.strides[0] + start * self.strides[1];
                    for (at, factors) in panel.iter_mut().enumerate() {
                        factors[row] = self.values[first + at * self.strides[1]];
                    }
                }
                vectorized!(simd => add_panel(simd, sums, panel, slab, thin.width));
            }
        }
        product.truncate(rows.len() * thin.width);
        product
    }

    /// `multiply` gives all rows of [`Self::times`], so that the caller can share them out.
    pub fn factor<E>(
        self,
        rank: usize,
        multiply: impl Fn(Matrix<'_>, &Thin) -> Result<Vec<f32>, E>,
    ) -> Result<Factors, E> {
        let [rows, columns] = self.shape;
        let found = rank.min(rows).min(columns);
        let width = (found + (found / 4).max(8)).next_multiple_of(LANES);
        let times = |matrix: Matrix<'_>, thin: &Thin| {
            multiply(matrix, thin).map(|values| Thin { values, width })
        };
        let orthonormal = |thin: &Thin, axes: &Axes| times(thin.matrix(), &axes.scaled(-0.5));
        let mut factors =
            Factors { left: vec![0.0; rows * rank], right: vec![0.0; rank * columns], kept: 1.0 };
        let total = dot(self.values, self.values);
        if total == 0.0 || !total.is_finite() {
            return Ok(Factors { kept: if total == 0.0 { 1.0 } else { f64::NAN }, ..factors });
        }

        let random = (0..rows * width).map(|at| Dice(1).roll(at as u64) - 0.5);
        let mut left = Thin { values: random.collect(), width };
        let mut captured = 0.0;
        for round in 1.. {
            let right = times(self.transposed(), &left)?;
            let right = orthonormal(&right, &Axes::of(&right))?;
            let image = times(self, &right)?;
            let axes = Axes::of(&image);
            let before = std::mem::replace(&mut captured, axes.squares[..found].iter().sum());
            let least = (LEAST_GAIN * (total - captured)).max(1e-6 * total);
            if round < 3 || captured - before > least && round < MAX_ROUNDS {
                left = orthonormal(&image, &axes)?;
                continue;
            }
            let left = times(image.matrix(), &axes.scaled(-0.25))?;
            let right = times(right.matrix(), &axes.scaled(0.25))?;
            for (to, from) in factors.left.chunks_mut(rank).zip(left.values.chunks(width)) {
                to[..found].copy_from_slice(&from[..found]);
            }
            for (at, to) in factors.right[..found * columns].iter_mut().enumerate() {
                *to = right.values[at % columns * width + at / columns];
            }
            break;
        }
        Ok(Factors { kept: (captured / total).min(1.0), ..factors })
    }
}

/// Adds to four rows of `sums` the product of `panel`, whose items are columns, and `slab`.
#[inline(always)]
fn add_panel<S: Simd>(simd: S, sums: &mut [f32], panel: &[[f32; 4]], slab: &[f32], width: usize) {
    for left in (0..width).step_by(LANES) {
        let mut lanes = [f32x16::splat(simd, 0.0); 4];
        for (factors, row) in panel.iter().zip(slab.chunks_exact(width)) {
            let row = f32x16::from_slice(simd, &row[left..][..LANES]);
            for at in 0..4 {
                lanes[at] += row * factors[at];
            }
        }
        for (lanes, row) in lanes.into_iter().zip(sums.chunks_exact_mut(width)) {
            let row = &mut row[left..][..LANES];
            let sum = f32x16::from_slice(simd, row) + lanes;
            row.copy_from_slice(sum.as_slice());
        }
    }
}

impl Thin {
    fn matrix(&self) -> Matrix<'_> {
        Matrix::new(&self.values, self.width)
    }
}

/// The right singular vectors of a thin matrix, with the squares of its singular values, largest first.
struct Axes {
    vectors: Vec<Vec<f64>>,
    squares: Vec<f64>,
}

impl Axes {
    fn of(thin: &Thin) -> Self {
        let width = thin.width;
        let mut gram = vec![vec![0.0; width]; width];
        for row in thin.values.chunks(width) {
            vectorized!(_ => for (sums, &factor) in gram.iter_mut().zip(row) {
                for (sum, &value) in sums.iter_mut().zip(row) {
                    *sum += f64::from(factor) * f64::from(value);
                }
            });
        }
        let vectors = diagonalize(&mut gram);
        let mut axes = Vec::from_iter((0..width).map(|at| gram[at][at]).zip(vectors));
        axes.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (squares, vectors) = axes.into_iter().unzip();
        Self { vectors, squares }
    }

    /// The vectors as columns, each times its square to `power`, which is a multiple of a quarter.
    fn scaled(&self, power: f64) -> Thin {
        let width = self.squares.len();
        let mut values = vec![0.0; width * width];
        for (column, (vector, &square)) in self.vectors.iter().zip(&self.squares).enumerate() {
            if square > NOISE * self.squares[0] {
                // Roots are rounded alike on every machine, and `powf` is not.
                let root = if power.abs() == 0.5 { square.sqrt() } else { square.sqrt().sqrt() };
                let scale = if power < 0.0 { root.recip() } else { root };
                for (row, value) in vector.iter().enumerate() {
                    values[row * width + column] = (value * scale) as f32;
                }
            }
        }
        Thin { values, width }
    }
}

/// Jacobi's rotations, which leave the eigenvalues of `symmetric` on its diagonal. Gives the vectors.
fn diagonalize(symmetric: &mut [Vec<f64>]) -> Vec<Vec<f64>> {
    const MAX_SWEEPS: usize = 30;
    let size = symmetric.len();
    let unit = |axis: usize| Vec::from_iter((0..size).map(|at| f64::from(at == axis)));
    let mut vectors = Vec::from_iter((0..size).map(unit));
    let floor = 1e-18 * (0..size).map(|at| symmetric[at][at]).sum::<f64>();
    for _ in 0..MAX_SWEEPS {
        let mut is_diagonal = true;
        for (p, q) in (0..size).flat_map(|q| (0..q).map(move |p| (p, q))) {
            let [a, b, coupling] = [symmetric[p][p], symmetric[q][q], symmetric[p][q]];
            if coupling.abs() <= floor.max(1e-9 * (a * b).abs().sqrt()) {
                continue;
            }
            is_diagonal = false;
            let ratio = (b - a) / (2.0 * coupling);
            let tangent = ratio.signum() / (ratio.abs() + (ratio * ratio + 1.0).sqrt());
            let cosine = (tangent * tangent + 1.0).sqrt().recip();
            let turn = |x: f64, y: f64| (cosine * (x - tangent * y), cosine * (y + tangent * x));
            for rows in [&mut *symmetric, &mut vectors[..]] {
                let (before, after) = rows.split_at_mut(q);
                for (x, y) in before[p].iter_mut().zip(&mut after[0]) {
                    (*x, *y) = turn(*x, *y);
                }
            }
            for row in symmetric.iter_mut() {
                (row[p], row[q]) = turn(row[p], row[q]);
            }
        }
        if is_diagonal {
            break;
        }
    }
    vectors
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::on_every_level;

    /// Hadamard's matrix has orthogonal rows, so scaling them sets the singular values.
    fn with_singular_values(values: &[f32]) -> Vec<f32> {
        let sign = |row: usize, column: usize| 1.0 - 2.0 * ((row & column).count_ones() % 2) as f32;
        (0..values.len() * 256)
            .map(|at| values[at / 256] * sign(at / 256, at % 256) / 16.0)
            .collect()
    }

    #[test]
    fn the_error_is_within_a_hundredth_of_the_least() {
        let spectra: [fn(f32) -> f32; 4] =
            [|at| 1.0 / at, |at| 0.8f32.powf(at), |at| 1.0 - at / 200.0, |at| f32::from(at < 4.0)];
        for (spectrum, (rows, rank)) in
            spectra.into_iter().flat_map(|it| [(it, (99, 9)), (it, (5, 9))])
        {
            let singular = Vec::from_iter((1..=rows).map(|at| spectrum(at as f32)));
            let values = with_singular_values(&singular);
            let (left, right, kept) = on_every_level(|| {
                let whole =
                    |matrix: Matrix<'_>, thin: &Thin| Ok(matrix.times(thin, 0..matrix.rows()));
                let factors: Result<Factors, ()> = Matrix::new(&values, 256).factor(rank, whole);
                factors.map(|it| (it.left, it.right, it.kept)).unwrap()
            });
            let product = |at: usize| -> f32 {
                (0..rank).map(|k| left[at / 256 * rank + k] * right[k * 256 + at % 256]).sum()
            };
            let error: f32 = (0..values.len()).map(|at| (values[at] - product(at)).powi(2)).sum();
            let least: f32 = singular.iter().skip(rank).map(|value| value * value).sum();
            assert!(error.sqrt() <= 1.01 * least.sqrt() + 1e-5, "{error} against {least}");
            assert!((1.0 - kept - f64::from(error) / dot(&values, &values)).abs() < 1e-5);
        }
    }
}
