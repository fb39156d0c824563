//! `(code - zero) * scale + bias`, with a zero, a scale and a bias for each block of a matrix.

use std::ops::Range;
use std::sync::OnceLock;

use ckpt_numeric::DType;

use super::field::{Field, read_floats, rows};
use super::misshapen;
use crate::error::{Error, Result};
use crate::model::{Computed, PIECE_BYTES, Take, Tensor, element_count, with_scratch};

const PIECE_VALUES: u64 = PIECE_BYTES as u64 / 4;

/// A grid of numbers, one for each block. An axis that a weight has and the grid lacks is one block.
pub struct ScaleGrid {
    pub scales: Field,
    pub zeros: Option<Field>,
    pub biases: Option<Field>,
    /// The block of each column, where blocks are not runs of neighbours.
    pub order: Option<Field>,
}

impl From<Field> for ScaleGrid {
    fn from(scales: Field) -> Self {
        Self { scales, zeros: None, biases: None, order: None }
    }
}

impl ScaleGrid {
    /// The weight of `codes`. `stated` are the sizes that a block may have along its last two axes.
    ///
    /// They come first, since the last block may be short, and then the shapes alone would mislead.
    pub fn apply(self, codes: Field, stated: &[Vec<u64>; 2]) -> Result<Tensor> {
        let shape = codes.shape.clone();
        let mut cells = self.scales.shape.clone();
        let unfit = || {
            misshapen(format!(
                "{:?} scales cannot be spread over {shape:?} values{}",
                self.scales.shape,
                stated[1].first().map(|size| format!(" in blocks of {size}")).unwrap_or_default()
            ))
        };
        let count = element_count(&cells)?;
        if [&self.zeros, &self.biases]
            .into_iter()
            .flatten()
            .any(|other| element_count(&other.shape) != Ok(count))
        {
            return Err(misshapen("it has another number of zero points or biases than of scales"));
        }
        if count == 1 || cells.len() <= shape.len() {
            cells.resize(shape.len().max(1), 1);
        }
        let (matrix, grid) = match (&shape[..], &cells[..]) {
            ([] | [_], &[cells]) => ([1, element_count(&shape)?], [1, cells]),
            ([first, rest @ ..], &[rows, ..])
                if rows == count
                    && (rest.len() == 1 || rows == 1 || rows == *first)
                    && cells.len() == shape.len() =>
            {
                ([*first, element_count(rest)?], [rows, 1])
            }
            ([outer @ .., rows, columns], [same @ .., high, wide]) if outer == same => {
                ([*rows, *columns], [*high, *wide])
            }
            _ => return Err(unfit()),
        };
        let block = |axis: usize| {
            let len = matrix[axis];
            let cells = grid[axis];
            let fits = |size: &u64| *size > 0 && len.div_ceil(*size) == cells;
            // Groups along a row are usual enough to go by the shapes. Blocks of rows are not.
            let is_evident = cells == 1 || cells == len || axis == 1 && stated[axis].is_empty();
            let even = len.checked_div(cells).filter(|size| size * cells == len && is_evident);
            stated[axis].iter().copied().find(fits).or(even.map(|size| size.max(1)))
        };
        let columns = if self.order.is_some() { Some(1) } else { block(1) };
        let block = [block(0).ok_or_else(unfit)?, columns.ok_or_else(unfit)?];
        if self.order.as_ref().is_some_and(|order| order.shape != [matrix[1]]) {
            return Err(misshapen("its g_idx does not have an entry for each column"));
        }
        let fields = [
            Some(&codes),
            Some(&self.scales),
            self.zeros.as_ref(),
            self.biases.as_ref(),
            self.order.as_ref(),
        ];
        let inputs = fields.into_iter().flatten().map(|field| field.source.clone()).collect();
        let scaled =
            Scaled { codes, numbers: self, matrix, grid, block, inputs, columns: OnceLock::new() };
        Tensor::computed(DType::F32, &shape, scaled)
    }
}

/// Matrices of one size, one after another.
struct Scaled {
    codes: Field,
    numbers: ScaleGrid,
    matrix: [u64; 2],
    grid: [u64; 2],
    block: [u64; 2],
    inputs: Vec<Tensor>,
    columns: OnceLock<Result<Columns>>,
}

/// Which cell of the grid's row each column takes.
enum Columns {
    /// The next cell, after this many columns.
    InRuns(u64),
    Listed(Vec<u32>),
}

impl Columns {
    /// Most files that list the cells list them in order, and runs are much faster to scale.
    fn of(cells: Vec<u32>) -> Self {
        let width = cells.iter().take_while(|&&cell| cell == 0).count().max(1);
        let is_in_runs = cells.iter().enumerate().all(|(at, &cell)| at / width == cell as usize);
        if is_in_runs { Self::InRuns(width as u64) } else { Self::Listed(cells) }
    }
}

impl Scaled {
    /// The first cell of the grid's row that a position is in.
    fn row_start(&self, position: u64) -> u64 {
        let row = position / self.matrix[1];
        (row / self.matrix[0] * self.grid[0] + row % self.matrix[0] / self.block[0]) * self.grid[1]
    }

    fn columns(&self) -> Result<&Columns> {
        let read = || {
            let Some(order) = &self.numbers.order else {
                return Ok(Columns::InRuns(self.block[1]));
            };
            let cell =
                |cell: f32| (cell >= 0.0 && (cell as u64) < self.grid[1]).then_some(cell as u32);
            let cells =
                order.to_vec(0..self.matrix[1])?.into_iter().map(cell).collect::<Option<_>>();
            cells.map(Columns::of).ok_or_else(|| {
                misshapen(format!("its g_idx names a group that is not among its {}", self.grid[1]))
            })
        };
        self.columns.get_or_init(read).as_ref().map_err(Error::clone)
    }

    /// Reads the grid's numbers for a range of positions, which is not empty.
    fn cells(&self, range: Range<u64>) -> Result<Cells<'_>> {
        let first = range.start;
        let last = range.end - 1;
        let len = self.matrix[1];
        let columns = self.columns()?;
        let cells = match columns {
            Columns::InRuns(width) if first / len == last / len => {
                self.cell(first, *width)..self.cell(last, *width) + 1
            }
            _ => self.row_start(first)..self.row_start(last) + self.grid[1],
        };
        let read = |field: &Field| field.to_vec(cells.clone());
        Ok(Cells {
            scaled: self,
            columns,
            first: cells.start,
            zeros: self.numbers.zeros.as_ref().map(read).transpose()?,
            scales: read(&self.numbers.scales)?,
            biases: self.numbers.biases.as_ref().map(read).transpose()?,
        })
    }

    /// The cell that a position is in, where each has `width` columns.
    fn cell(&self, position: u64, width: u64) -> u64 {
        self.row_start(position) + position % self.matrix[1] / width
    }
}

/// The numbers of a run of cells.
struct Cells<'a> {
    scaled: &'a Scaled,
    columns: &'a Columns,
    first: u64,
    zeros: Option<Vec<f32>>,
    scales: Vec<f32>,
    biases: Option<Vec<f32>>,
}

impl Cells<'_> {
    /// Turns codes, from position `first` on, into the values that they stand for.
    fn rescale(&self, first: u64, codes: &mut [f32]) {
        let Scaled { matrix: [_, len], grid: [_, cells_in_a_row], .. } = *self.scaled;
        for (at, run) in rows(first, len, codes) {
            match self.columns {
                &Columns::InRuns(width) => {
                    // A read can start inside a block.
                    let head = run.len().min(((width - at % len % width) % width) as usize);
                    let (head, rest) = run.split_at_mut(head);
                    self.rescale_runs(at, head, width);
                    self.rescale_runs(at + head.len() as u64, rest, width);
                }
                Columns::Listed(order) => {
                    let (zeros, scales, biases) =
                        self.numbers(self.scaled.row_start(at), cells_in_a_row as usize);
                    let cells = &order[(at % len) as usize..][..run.len()];
                    ckpt_numeric::rescale_listed(run, cells, zeros, scales, biases);
                }
            }
        }
    }

    fn rescale_runs(&self, first: u64, codes: &mut [f32], width: u64) {
        if !codes.is_empty() {
            let count = codes.len().div_ceil(width as usize);
            let (zeros, scales, biases) = self.numbers(self.scaled.cell(first, width), count);
            ckpt_numeric::rescale(codes, width as usize, zeros, scales, biases);
        }
    }

    /// The zeros, the scales and the biases of `count` cells.
    fn numbers(&self, first: u64, count: usize) -> (Option<&[f32]>, &[f32], Option<&[f32]>) {
        let start = (first - self.first) as usize;
        let range = || start..start + count;
        let zeros = self.zeros.as_ref().map(|zeros| &zeros[range()]);
        let biases = self.biases.as_ref().map(|biases| &biases[range()]);
        (zeros, &self.scales[range()], biases)
    }
}

impl Computed for Scaled {
    fn inputs(&self) -> &[Tensor] {
        &self.inputs
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        read_floats(offset, out, |first, floats| {
            self.codes.fill(first, floats)?;
            self.cells(first..first + floats.len() as u64)?.rescale(first, floats);
            Ok(())
        })
    }

    fn read_in_pieces(&self, range: Range<u64>, take: Take<'_>) -> Result<()> {
        let positions = range.start / 4..range.end / 4;
        let cells = self.cells(positions.clone())?;
        self.codes.fetch(positions.clone(), |codes| {
            positions.clone().step_by(PIECE_VALUES as usize).try_for_each(|first| {
                let count = PIECE_VALUES.min(positions.end - first) as usize;
                with_scratch(4 * count, |piece| {
                    read_floats(4 * first, piece, |first, floats| {
                        codes.fill(first, floats);
                        cells.rescale(first, floats);
                        Ok(())
                    })?;
                    take(piece)
                })
            })
        })
    }
}

/// A grid of scales as it is stored. In a byte, a scale is a power of two: 2^(byte - 127).
pub fn scales(stored: &Tensor) -> Result<Tensor> {
    match stored.dtype() {
        DType::U8 => stored.window(DType::F8_E8M0, stored.shape(), 0),
        _ => Ok(stored.clone()),
    }
}

/// The one number in `tensor`.
pub fn only(tensor: &Tensor) -> Result<f32> {
    match tensor.element_count() {
        1 => Ok(Field::plain(tensor)?.to_vec(0..1)?[0]),
        _ => Err(misshapen(format!("{tensor} should be one number"))),
    }
}

#[cfg(test)]
mod tests {
    use ckpt_numeric::Scalar;
    use proptest::prelude::*;

    use super::*;
    use crate::source::Span;
    use crate::testing::{seeded, tensor};

    #[test]
    fn pieces_are_what_one_read_gives() {
        let (rows, columns) = (300, 1000);
        let bytes: Vec<u8> = (0..rows * columns / 2).map(|at| (at % 251) as u8).collect();
        let words = Tensor::from_bytes(DType::U32, &[columns / 8, rows], bytes).unwrap();
        let numbers = |shape: &[u64], count: u32| {
            let values = (0..shape.iter().product::<u64>() as u32).map(|at| at * 7 % count);
            Field::plain(&tensor(shape, &Vec::from_iter(values))).unwrap()
        };
        for order in [None, Some(numbers(&[columns], 10))] {
            let codes = words.permuted(&[1, 0]).unwrap();
            let codes = Field::stream(&codes, &[rows, columns], Field::integers(4, 0)).unwrap();
            let zeros = Some(numbers(&[rows, 10], 16));
            let grid = ScaleGrid { zeros, order, ..numbers(&[rows, 10], 97).into() };
            let weight = grid.apply(codes, &Default::default()).unwrap();
            let mut whole = vec![0; weight.byte_len() as usize];
            weight.read(0, &mut whole).unwrap();
            let mut halves = vec![0; whole.len() / 2];
            ckpt_numeric::cast(DType::F32, &whole, DType::F16, &mut halves);

            let cast = crate::transform::elementwise::cast(&weight, DType::F16).unwrap();
            for (tensor, expected) in [(weight, whole), (cast, halves)] {
                let mut pieces = Vec::new();
                let mut take = |piece: &[u8]| {
                    pieces.push(piece.to_vec());
                    Ok(())
                };
                tensor.read_in_pieces(12..tensor.byte_len() - 20, &mut take).unwrap();
                assert!(pieces.len() > 1 && pieces.concat() == expected[12..expected.len() - 20]);
            }
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_range_is_what_the_formula_gives(
            (count, rows, columns, high, wide) in (1..3u64, 1..7u64, 1..40u64, 1..4u64, 1..20u64),
            bits in 1..=8u64,
            bytes in prop::collection::vec(any::<u8>(), 600),
            (from, len) in (any::<u64>(), any::<u64>()),
        ) {
            let shape = [count, rows, columns];
            let cells = [count, rows.div_ceil(high), columns.div_ceil(wide)];
            let row_bytes = (columns * bits).div_ceil(32) * 4;
            let words = Tensor::stored(DType::U8, &[count * rows * row_bytes], &Span::new_bytes(bytes.clone()), 0).unwrap();
            let numbers = |first: u32| Field::plain(&tensor(&cells, &Vec::from_iter(first..first + 500))).unwrap();
            let grid = ScaleGrid { zeros: Some(numbers(3)), ..numbers(1).into() };
            let weight = grid.apply(Field::stream(&words, &shape, Field::integers(bits, 0)).unwrap(), &[vec![high], vec![wide]]).unwrap();

            let value = |at: u64| {
                let (row, column) = (at / columns, at % columns);
                let bit = |bit: u64| u64::from(bytes[(row * row_bytes + bit / 8) as usize] >> (bit % 8) & 1);
                let code: u64 = (0..bits).map(|place| bit(column * bits + place) << place).sum();
                let cell = ((row / rows * cells[1] + row % rows / high) * cells[2] + column / wide) as f64;
                Scalar::Float((code as f64 - (cell + 3.0)) * (cell + 1.0))
            };
            let first = from % weight.element_count();
            let range = first..first + 1 + len % (weight.element_count() - first);
            prop_assert_eq!(weight.values(range.clone()).unwrap(), range.map(value).collect::<Vec<_>>());
        }
    }
}
