use std::ops::Range;

use super::build::row_major_strides;
use super::gather::{Axis, blocks, gather};
use super::slabs::{Columns, MIN_ROWS};
use super::{Access, PIECE_BYTES, Take, Tensor, in_one_piece};
use crate::error::{Error, Result};
use crate::source::Span;

/// A view of another tensor's elements, with axes of size 1 left out.
pub struct Strided {
    pub base: Tensor,
    offset: i64,
    shape: Vec<u64>,
    strides: Vec<i64>,
}

impl Strided {
    /// `axes` are sizes and strides, at least one, which stay within `base`.
    pub fn new(base: Tensor, offset: u64, axes: impl Iterator<Item = (u64, i64)>) -> Self {
        let (shape, strides) = axes.unzip();
        Self { base, offset: offset as i64, shape, strides }
    }

    /// Whether the axes are out of the source's order, as after a transposition.
    pub fn is_scattered(&self) -> bool {
        !self
            .strides
            .iter()
            .filter(|&&stride| stride != 0)
            .rev()
            .is_sorted_by_key(|stride| stride.abs())
    }

    fn position(&self, index: &[u64]) -> i64 {
        self.offset
            + index.iter().zip(&self.strides).map(|(&at, stride)| at as i64 * stride).sum::<i64>()
    }

    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let width = self.base.dtype().block_bytes();
        let steps = row_major_strides(&self.shape);
        let range = offset / width..(offset + out.len() as u64) / width;
        blocks(&self.shape, range).try_for_each(|block| {
            let axis =
                |at: usize| Axis { len: block.sizes[at], from: self.strides[at], to: steps[at] };
            let from = self.position(&block.origin);
            gather(&self.base, from, (0..steps.len()).map(axis), out, block.position as i64)
        })
    }

    pub fn read_in_pieces(&self, range: Range<u64>, take: Take<'_>) -> Result<()> {
        match self.as_columns(&range) {
            Some(columns) => columns.read_in_pieces(take),
            None => in_one_piece(range, take, |offset, out| self.read(offset, out)),
        }
    }

    /// A range of bytes that is whole rows of a transposed matrix, and more than one piece.
    fn as_columns(&self, range: &Range<u64>) -> Option<Columns<'_>> {
        let (&[_, columns], &[1, pitch]) = (&self.shape[..], &self.strides[..]) else {
            return None;
        };
        let row_bytes = columns * self.base.dtype().block_bytes();
        let len = range.end - range.start;
        let is_whole_rows = range.start.is_multiple_of(row_bytes) && len.is_multiple_of(row_bytes);
        let is_tall = len > PIECE_BYTES as u64 && len / row_bytes >= MIN_ROWS;
        // Each slab is read by itself, which only a direct source makes cheap.
        (is_whole_rows && is_tall && self.base.access() == Access::Direct).then(|| Columns {
            source: &self.base,
            first: self.offset + (range.start / row_bytes) as i64,
            pitch,
            rows: (len / row_bytes) as usize,
            columns: columns as usize,
        })
    }

    pub fn expect(&self, elements: Range<u64>) {
        if self.is_scattered() || self.strides.iter().any(|&stride| stride < 0) {
            return;
        }
        for block in blocks(&self.shape, elements) {
            let strides = self.strides.iter().map(|&stride| stride as u64);
            let axes: Vec<_> = block.sizes.iter().copied().zip(strides).collect();
            self.base.expect_box(self.position(&block.origin) as u64, &axes);
        }
    }

    /// Hands `put` each run of `bytes`, which lie at `offset` in this view, with its offset in the base.
    pub fn scatter(
        &self,
        offset: u64,
        bytes: &Span,
        put: &mut dyn FnMut(u64, Span) -> Result<()>,
    ) -> Result<()> {
        const MAX_RUNS: u64 = 1 << 20;
        let dtype = self.base.dtype();
        let width = self.base.dtype().block_bytes();
        for block in blocks(&self.shape, offset / width..(offset + bytes.len()) / width) {
            // In the base's own order, a transposed tensor is one run.
            let mut order: Vec<u64> = (0..self.shape.len() as u64).collect();
            order.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis as usize]));
            let values = Tensor::stored(dtype, &block.sizes, bytes, block.position * width)?;
            let values = values.permuted(&order)?.bytes();
            let axis = |&axis: &u64| (block.sizes[axis as usize], self.strides[axis as usize]);
            let (mut axes, mut run): (Vec<_>, _) =
                (order.iter().map(axis).filter(|axis| axis.0 > 1).collect(), 1);
            while let Some((size, _)) = axes.pop_if(|(_, stride)| *stride == run as i64) {
                run *= size;
            }
            let runs: u64 = axes.iter().map(|(size, _)| size).product();
            if runs > MAX_RUNS {
                return Err(Error::unsupported(format!(
                    "its values lie in {runs} separate places, too many to overwrite"
                )));
            }
            for number in 0..runs {
                let (start, _) = axes
                    .iter()
                    .rev()
                    .fold((self.position(&block.origin), number), |(at, rest), (size, stride)| {
                        (at + (rest % size) as i64 * stride, rest / size)
                    });
                put(start as u64 * width, values.slice(number * run * width, run * width)?)?;
            }
        }
        Ok(())
    }

    /// The ranges of the base's bytes behind a range of this view's, if they are few enough to list.
    pub fn runs(&self, bytes: Range<u64>) -> Option<Vec<Range<u64>>> {
        const MAX_RUNS: u64 = 1 << 16;
        let width = self.base.dtype().block_bytes();
        let steps = row_major_strides(&self.shape);
        let run = if self.strides.last() == Some(&1) { *self.shape.last()? } else { 1 };
        let mut at = bytes.start / width;
        let end = bytes.end / width;
        let mut runs = Vec::new();
        if (end - at) / run > MAX_RUNS {
            return None;
        }
        while at < end {
            let index: Vec<u64> = steps
                .iter()
                .zip(&self.shape)
                .map(|(&step, size)| at / step as u64 % size)
                .collect();
            let start = self.position(&index) as u64;
            let len = (run - at % run).min(end - at);
            runs.push(start * width..(start + len) * width);
            at += len;
        }
        Some(runs)
    }
}
