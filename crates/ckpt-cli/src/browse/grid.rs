//! A window on a tensor's values. The last axis runs across, all others down, and a vector wraps.

use std::ops::Range;

use ckpt::{Entry, Result, Scalar, Tensor};

use super::action::{Motion, scrolled};
use super::background::Job;

/// A page starts and ends on multiples of this many rows and columns, so most moves read nothing.
const PAGE_STEP: u64 = 16;
/// Rows with no more elements than this between them are read as one.
pub const MAX_GAP: u64 = 1024;

#[derive(Clone, Copy, Default)]
pub struct Grid {
    /// The selected element's number.
    pub cursor: u64,
    /// The elements in all, and in a row.
    pub count: u64,
    pub width: u64,
    /// What is on screen.
    pub top: u64,
    pub left: u64,
    pub rows: u64,
    pub columns: u64,
}

/// Runs of values, each with the number of its first, in order.
pub struct Page(Vec<(u64, Vec<Scalar>)>);

impl Grid {
    /// Makes the window `rows` by `columns`, and moves it to the cursor.
    pub fn fit(&mut self, tensor: &Tensor, rows: u64, columns: u64) {
        self.count = tensor.element_count();
        self.width = if let [_, .., last] = tensor.shape() { *last } else { columns }.max(1);
        self.cursor = self.cursor.min(self.count.saturating_sub(1));
        self.rows = rows.min(self.height());
        self.columns = columns.min(self.width).min(self.count);
        self.top = scrolled(self.top, self.rows, self.cursor / self.width, self.height());
        self.left = scrolled(self.left, self.columns, self.cursor % self.width, self.width);
    }

    fn height(&self) -> u64 {
        self.count.div_ceil(self.width.max(1))
    }

    pub fn step(&mut self, motion: Motion) {
        if self.count == 0 {
            return;
        }
        let across = if let Motion::Right(columns) = motion { columns } else { 0 };
        let row = (self.cursor / self.width).saturating_add_signed(motion.rows(self.rows as usize));
        let column = (self.cursor % self.width).saturating_add_signed(across);
        let element = row.min(self.height() - 1) * self.width + column.min(self.width - 1);
        self.cursor = element.min(self.count - 1);
    }

    /// The elements to read for what is on screen.
    pub fn page(&self) -> Vec<Range<u64>> {
        let around = |start: u64, len: u64, end: u64| {
            start - start % PAGE_STEP..(start + len).next_multiple_of(PAGE_STEP).min(end)
        };
        let columns = around(self.left, self.columns, self.width);
        let mut runs = Vec::<Range<u64>>::new();
        for first in around(self.top, self.rows, self.height()).map(|row| row * self.width) {
            let run = first + columns.start..(first + columns.end).min(self.count);
            match runs.last_mut() {
                _ if run.is_empty() => {}
                Some(last) if run.start - last.end <= MAX_GAP => last.end = run.end,
                _ => runs.push(run),
            }
        }
        runs
    }
}

impl Page {
    pub fn read(entry: &Entry, runs: Vec<Range<u64>>, job: &Job) -> Result<Self> {
        let runs = runs.into_iter().take_while(|_| !job.is_cancelled());
        runs.map(|run| Ok((run.start, entry.values(run)?))).collect::<Result<_>>().map(Self)
    }

    pub fn get(&self, element: u64) -> Option<Scalar> {
        let (first, values) = self.0.iter().rfind(|(first, _)| *first <= element)?;
        values.get((element - first) as usize).copied()
    }
}

/// The indices of element number `element` in a tensor of `shape`: `2, 0, 7`.
pub fn indices(mut element: u64, shape: &[u64]) -> String {
    let mut indices = Vec::new();
    for &size in shape.iter().rev() {
        indices.push((element % size.max(1)).to_string());
        element /= size.max(1);
    }
    indices.reverse();
    indices.join(", ")
}
