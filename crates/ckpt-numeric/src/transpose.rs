//! Turning a matrix over in memory, a square at a time.
//!
//! Element by element, each store would land on a cache line of its own.

use fearless_simd::prelude::*;
use fearless_simd::{u8x16, u16x8, u32x4, u64x2};

use crate::simd::vectorized;

const CACHE_LINE: usize = 64;
/// A row of a square is one vector of this many bytes.
const VECTOR: usize = 16;

/// The source of a [`transpose`], and where its columns go.
#[derive(Clone, Copy)]
pub struct Matrix {
    /// The bytes of an element.
    pub width: usize,
    /// How many rows the source has.
    pub rows: usize,
    /// How many columns the source has.
    pub columns: usize,
    /// The bytes from one row of the source to the next.
    pub from_pitch: usize,
    /// The bytes from one row of the output to the next.
    pub to_pitch: usize,
}

/// Makes each column of `source` a row of `out`.
///
/// # Panics
/// Unless an element is 1, 2, 4 or 8 bytes, and both slices hold the matrix.
pub fn transpose(source: &[u8], matrix: Matrix, out: &mut [u8]) {
    vectorized!(simd => match matrix.width {
        1 => by_squares::<_, u8x16<_>, 16>(simd, source, matrix, out),
        2 => by_squares::<_, u16x8<_>, 8>(simd, source, matrix, out),
        4 => by_squares::<_, u32x4<_>, 4>(simd, source, matrix, out),
        8 => by_squares::<_, u64x2<_>, 2>(simd, source, matrix, out),
        other => panic!("an element of {other} bytes cannot be transposed"),
    })
}

/// `Row` is a vector of `SIDE` elements.
#[inline(always)]
fn by_squares<S: Simd, Row, const SIDE: usize>(
    simd: S,
    source: &[u8],
    matrix: Matrix,
    out: &mut [u8],
) where
    Row: SimdBase<S, ByteVector = u8x16<S>>,
{
    let Matrix { rows, columns, from_pitch, to_pitch, .. } = matrix;
    let width = VECTOR / SIDE;
    let from = |row: usize, column: usize| row * from_pitch + column * width;
    let to = |row: usize, column: usize| column * to_pitch + row * width;
    let (square_rows, square_columns) = (rows - rows % SIDE, columns - columns % SIDE);

    // Down a strip one cache line wide, so that each line of the source is loaded once.
    for strip in (0..square_columns).step_by(CACHE_LINE / width) {
        let strip_end = square_columns.min(strip + CACHE_LINE / width);
        for top in (0..square_rows).step_by(SIDE) {
            for left in (strip..strip_end).step_by(SIDE) {
                let mut square = [Row::from_bytes(u8x16::splat(simd, 0)); SIDE];
                for (at, row) in square.iter_mut().enumerate() {
                    let bytes = &source[from(top + at, left)..][..VECTOR];
                    *row = Row::from_bytes(u8x16::from_slice(simd, bytes));
                }
                for (at, row) in turned(square).iter().enumerate() {
                    row.to_bytes().store_slice(&mut out[to(top, left + at)..][..VECTOR]);
                }
            }
        }
    }
    for row in 0..rows {
        let done = if row < square_rows { square_columns } else { 0 };
        for column in done..columns {
            out[to(row, column)..][..width].copy_from_slice(&source[from(row, column)..][..width]);
        }
    }
}

/// Interleaving the two halves of a square rotates the bits of each element's position by one.
/// After as many rounds as a column's number has bits, row and column have changed places.
#[inline(always)]
fn turned<S: Simd, Row: SimdBase<S>, const SIDE: usize>(mut square: [Row; SIDE]) -> [Row; SIDE] {
    for _ in 0..const { SIDE.ilog2() } {
        let before = square;
        for at in 0..SIDE / 2 {
            (square[2 * at], square[2 * at + 1]) = before[at].interleave(before[at + SIDE / 2]);
        }
    }
    square
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Random, on_every_level};

    #[test]
    fn each_element_changes_places_and_the_padding_stays() {
        on_every_level(|| {
            let mut random = Random(8);
            for case in 0..200 {
                let (width, rows, columns) =
                    (1usize << (case % 4), random.below(70), random.below(90));
                let from_pitch = columns * width + random.below(5);
                let to_pitch = rows * width + random.below(5);
                let source = random.bytes(rows * from_pitch);
                let mut found = random.bytes(columns * to_pitch);
                let mut expected = found.clone();
                for (row, column) in (0..rows * columns).map(|at| (at / columns, at % columns)) {
                    expected[column * to_pitch + row * width..][..width]
                        .copy_from_slice(&source[row * from_pitch + column * width..][..width]);
                }
                let matrix = Matrix { width, rows, columns, from_pitch, to_pitch };
                transpose(&source, matrix, &mut found);
                assert!(found == expected, "{rows} by {columns} of {width} bytes");
            }
        });
    }
}
