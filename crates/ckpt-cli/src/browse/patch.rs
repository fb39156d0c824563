//! The elements under one cell of a heat map, and finding the one that gave it its colour.

use std::ops::Range;

use ckpt::{Entry, HeatMap, Result, Scalar};

use super::background::Job;
use super::grid::MAX_GAP;

/// Elements read at a time.
const BATCH: u64 = 1 << 16;

#[derive(Clone, PartialEq)]
pub struct Patch {
    rows: Range<u64>,
    columns: Range<u64>,
    /// The elements in a row of the whole.
    width: u64,
}

impl Patch {
    pub fn under(map: &HeatMap, cell: usize) -> Option<Self> {
        let along = |at: usize, cells: usize, size: u64| {
            let start = |at: usize| (u128::from(size) * at as u128).div_ceil(cells as u128) as u64;
            start(at)..start(at + 1)
        };
        (cell < map.cells.len()).then(|| Self {
            rows: along(cell / map.columns, map.rows, map.matrix_rows),
            columns: along(cell % map.columns, map.columns, map.matrix_columns),
            width: map.matrix_columns,
        })
    }

    pub fn first(&self) -> u64 {
        self.rows.start * self.width + self.columns.start
    }

    /// The number of the first element of the greatest magnitude.
    pub fn peak(&self, entry: &Entry, job: &Job) -> Result<u64> {
        let Self { rows, columns, width } = self;
        let are_near = width - (columns.end - columns.start) <= MAX_GAP;
        let in_a_run = if are_near { rows.end - rows.start } else { 1 };
        let batches = rows.clone().step_by(in_a_run as usize).flat_map(|row| {
            let end = (row + in_a_run - 1) * width + columns.end;
            let starts = (row * width + columns.start..end).step_by(BATCH as usize);
            starts.map(move |start| start..end.min(start + BATCH))
        });
        let mut peak = self.first();
        let mut greatest = 0.0;
        for batch in batches.take_while(|_| !job.is_cancelled()) {
            for (element, value) in batch.clone().zip(entry.values(batch)?) {
                let magnitude = magnitude(value);
                if columns.contains(&(element % width)) && magnitude.total_cmp(&greatest).is_gt() {
                    peak = element;
                    greatest = magnitude;
                }
            }
        }
        Ok(peak)
    }
}

/// With no sign, NaN is last in the total order, as it is in the map.
fn magnitude(value: Scalar) -> f64 {
    match value {
        Scalar::Float(float) => float.abs(),
        Scalar::Int(integer) => integer.unsigned_abs() as f64,
        Scalar::Complex(re, im) => re.hypot(im).abs(),
        other => f64::from(other != Scalar::Bool(false)),
    }
}
