//! A tensor reduced to a small picture.

use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Serialize, Serializer};

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::model::{Entry, Tensor, Value};

/// More than any screen shows. It bounds the memory, whatever is asked for.
const MAX_SIDE: usize = 2048;
/// Elements decoded at a time: whole blocks of every dtype.
const BATCH: u64 = 1024;

/// The result of [`Engine::heat_map`].
///
/// Row `i` of the matrix falls in row `i * rows / matrix_rows` of the cells, and columns likewise.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct HeatMap {
    /// How many cells there are down. It is 0 for a tensor with no elements.
    pub rows: usize,
    /// How many cells there are across. It is 0 for a tensor with no elements.
    pub columns: usize,
    /// The product of all axes but the last.
    pub matrix_rows: u64,
    /// The size of the last axis.
    pub matrix_columns: u64,
    /// Row by row, each cell's value of the greatest magnitude, with its sign. NaN counts as
    /// greater than infinity, so a cell is finite only if all of its values are.
    #[serde(serialize_with = "serialize_floats")]
    pub cells: Vec<f64>,
}

impl Engine {
    /// Reduces `tensor` to at most `rows` by `columns` cells, and 2,048 either way, in one pass.
    ///
    /// The last axis runs across and all the others down, so a vector is one row. A complex element
    /// counts as its magnitude.
    pub fn heat_map(&self, tensor: &Tensor, rows: usize, columns: usize) -> Result<HeatMap> {
        if rows == 0 || columns == 0 {
            return Err(Error::invalid(format!("a heat map cannot be {rows} by {columns} cells")));
        }
        tensor.require_bounded()?;
        let tensor = &tensor.widened()?;
        let (&matrix_columns, outer) = tensor.shape().split_last().unwrap_or((&1, &[]));
        let matrix_rows = outer.iter().copied().fold(1, u64::saturating_mul);
        let fit = |size: u64, cells: usize| {
            size.min(cells.min(MAX_SIDE) as u64).min(tensor.element_count()) as usize
        };
        let (rows, columns) = (fit(matrix_rows, rows), fit(matrix_columns, columns));
        let mut map = HeatMap { rows, columns, matrix_rows, matrix_columns, cells: Vec::new() };

        let peaks = Peaks::new(&map);
        let entries = [Entry::new("", tensor.clone())];
        let dtype = tensor.dtype();
        let elements = |bytes: u64| bytes / dtype.block_bytes() * dtype.block_elements();
        self.scatter(&entries, &self.meter("mapping", &entries), |_, offset, bytes| {
            let mut buffer = [0.0; BATCH as usize];
            let batch_bytes = BATCH / dtype.block_elements() * dtype.block_bytes();
            let firsts = (elements(offset)..).step_by(BATCH as usize);
            for (first, batch) in firsts.zip(bytes.chunks(batch_bytes as usize)) {
                let values = &mut buffer[..elements(batch.len() as u64) as usize];
                ckpt_numeric::to_f64(dtype, batch, values);
                peaks.raise(first, values);
            }
            Ok(())
        })?;
        map.cells = peaks.ranks.into_iter().map(|peak| from_rank(peak.into_inner())).collect();
        Ok(map)
    }
}

/// The cells so far. A maximum is the same in any order, so chunks may come as they like.
struct Peaks<'a> {
    map: &'a HeatMap,
    /// For each column of cells, the column of the matrix before which it ends.
    ends: Vec<u64>,
    ranks: Vec<AtomicU64>,
}

impl<'a> Peaks<'a> {
    fn new(map: &'a HeatMap) -> Self {
        let width = u128::from(map.matrix_columns);
        let columns = map.columns as u128;
        let ends = (1..=columns).map(|next| (next * width).div_ceil(columns) as u64).collect();
        Self { map, ends, ranks: (0..map.rows * map.columns).map(|_| AtomicU64::new(0)).collect() }
    }

    /// Takes in `values`, of which the first is element number `first`, a cell's run at a time.
    fn raise(&self, first: u64, mut values: &[f64]) {
        let HeatMap { rows, columns, matrix_rows, matrix_columns, .. } = *self.map;
        let mut row = first / matrix_columns;
        let mut column = first % matrix_columns;
        while !values.is_empty() {
            let down = (u128::from(row) * rows as u128 / u128::from(matrix_rows)) as usize;
            let across = self.ends.partition_point(|&end| end <= column);
            for (&end, peak) in self.ends.iter().zip(&self.ranks[down * columns..]).skip(across) {
                let (run, rest) = values.split_at((end - column).min(values.len() as u64) as usize);
                let highest = run.iter().copied().map(rank).fold(0, u64::max);
                // Most runs raise nothing, and a load leaves the cache line with the other cores.
                if highest > peak.load(Ordering::Relaxed) {
                    peak.fetch_max(highest, Ordering::Relaxed);
                }
                (column, values) = (end, rest);
                if values.is_empty() {
                    return;
                }
            }
            (row, column) = (row + 1, 0);
        }
    }
}

/// With its sign moved to the lowest bit, a float's bits are in order of magnitude, and NaN is last.
fn rank(value: f64) -> u64 {
    value.to_bits().rotate_left(1)
}

fn from_rank(rank: u64) -> f64 {
    f64::from_bits(rank.rotate_right(1))
}

fn serialize_floats<S: Serializer>(floats: &[f64], out: S) -> Result<S::Ok, S::Error> {
    out.collect_seq(floats.iter().copied().map(Value::Float))
}

#[cfg(test)]
mod tests {
    use std::num::NonZero;
    use std::sync::Arc;

    use ckpt_numeric::DType;
    use proptest::prelude::*;

    use super::*;
    use crate::error::ErrorKind;
    use crate::source::Span;
    use crate::testing::{seeded, tensor};

    fn stored(dtype: DType, shape: &[u64], bytes: Vec<u8>) -> Tensor {
        Tensor::stored(dtype, shape, &Span::memory(&"test".into(), bytes), 0).unwrap()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn each_cell_has_the_greatest_of_its_elements(
            shape in prop::collection::vec(1..14u64, 0..4),
            (rows, columns) in (1..9usize, 1..9usize),
            chunk_bytes in 1..9000u32,
        ) {
            let count = shape.iter().product::<u64>() as u32;
            let values: Vec<u32> = (1..=count).map(|at| at.wrapping_mul(2_654_435_761)).collect();
            let engine = Engine::default().chunk_bytes(NonZero::new(chunk_bytes).unwrap());
            let map = engine.heat_map(&tensor(&shape, &values), rows, columns).unwrap();

            let width = *shape.last().unwrap_or(&1) as usize;
            let height = values.len() / width;
            let (rows, columns) = (rows.min(height), columns.min(width));
            let mut wanted = vec![0f64; rows * columns];
            for (at, &value) in values.iter().enumerate() {
                let cell = at / width * rows / height * columns + at % width * columns / width;
                wanted[cell] = wanted[cell].max(value.into());
            }
            prop_assert_eq!((map.rows, map.columns, map.cells), (rows, columns, wanted));
        }
    }

    #[test]
    fn outliers_keep_their_signs_and_non_finite_values_win() {
        let values = [1.0, -9.0, 2.0, f32::NEG_INFINITY, f32::INFINITY, f32::NAN, 0.0, 0.0];
        let vector = stored(DType::F32, &[8], values.map(f32::to_le_bytes).concat());
        let map = Engine::default().heat_map(&vector, 4, 4).unwrap();
        let cells = &serde_json::to_value(map).unwrap()["cells"];
        assert_eq!(cells.to_string(), r#"[-9.0,"-Infinity","NaN",0.0]"#);
    }

    #[test]
    fn a_cell_may_be_a_part_of_a_block() {
        let scale_of_two = [0x00, 0x40];
        let block: Vec<u8> = scale_of_two.into_iter().chain(0..32).collect();
        let map = Engine::default().heat_map(&stored(DType::Q8_0, &[2, 32], block.repeat(2)), 1, 4);
        assert_eq!(map.unwrap().cells, [14.0, 30.0, 46.0, 62.0]);
    }

    #[test]
    fn an_empty_tensor_has_no_cells_and_no_cells_are_refused() {
        let map = Engine::default().heat_map(&tensor(&[3, 0], &[]), 4, 4).unwrap();
        assert_eq!((map.rows, map.columns, map.cells.len()), (0, 0, 0));
        assert!(Engine::default().heat_map(&tensor(&[1], &[7]), 0, 4).is_err());
    }

    #[test]
    fn it_can_be_cancelled() {
        let engine = Engine::default().cancel_on(Arc::new(true.into()));
        let error = engine.heat_map(&tensor(&[1], &[7]), 1, 1).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Cancelled);
    }
}
