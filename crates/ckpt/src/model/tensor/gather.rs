//! Copying a box of elements out of a tensor, in as few reads as is sensible.
//!
//! Strided views and grids both come down to this: cut the wanted range into boxes, and move each
//! from where its source has it to where the output wants it.

use std::ops::Range;

use ckpt_numeric::{Matrix, transpose};

use super::{Tensor, with_scratch};
use crate::error::Result;

/// Reading over a gap this small is cheaper than another system call.
const MAX_GAP: u64 = 1 << 10;
/// The most that is read in one piece to be picked apart in memory.
const MAX_SPAN: u64 = 1 << 20;
/// A run this long is worth a read of its own, straight into place.
const DIRECT_RUN: u64 = 64 << 10;
/// How many rows of a transposed matrix are read before they are turned over together.
const BAND_ROWS: Range<u64> = 8..256;

/// A box within a row-major range.
pub struct Block {
    pub origin: Vec<u64>,
    pub sizes: Vec<u64>,
    /// How many elements of the range come before it.
    pub position: u64,
}

/// Cuts a range of the elements of `shape` into at most two boxes for each axis.
pub fn blocks(shape: &[u64], range: Range<u64>) -> impl Iterator<Item = Block> {
    let steps = super::build::row_major_strides(shape);
    let mut at = range.start;
    std::iter::from_fn(move || {
        let left = range.end - at;
        let axis =
            steps.iter().position(|&step| at.is_multiple_of(step as u64) && step as u64 <= left)?;
        let origin: Vec<u64> =
            steps.iter().zip(shape).map(|(&step, size)| at / step as u64 % size).collect();
        let mut sizes = shape.to_vec();
        sizes[..axis].fill(1);
        sizes[axis] = (left / steps[axis] as u64).min(shape[axis] - origin[axis]);
        let position = at - range.start;
        at += sizes[axis] * steps[axis] as u64;
        Some(Block { origin, sizes, position })
    })
}

/// One axis of a box: its size, and the step along it in the source and in the output.
#[derive(Clone, Copy)]
pub struct Axis {
    pub len: u64,
    pub from: i64,
    pub to: i64,
}

/// Copies the box whose first element is number `from` of `source` and number `to` of `out`.
pub fn gather(
    source: &Tensor,
    from: i64,
    axes: impl Iterator<Item = Axis>,
    out: &mut [u8],
    to: i64,
) -> Result<()> {
    // From here on, everything is in bytes.
    let width = source.dtype().block_bytes() as i64;
    let (mut from, mut to) = (from * width, to * width);
    let mut axes: Vec<Axis> = axes
        .filter(|axis| axis.len > 1)
        .map(|axis| Axis { len: axis.len, from: axis.from * width, to: axis.to * width })
        .collect();
    // Walk the source forwards and in its own order, whatever that does to the output.
    for axis in axes.iter_mut().filter(|axis| axis.from < 0) {
        let last = axis.len as i64 - 1;
        (from, to) = (from + axis.from * last, to + axis.to * last);
        (axis.from, axis.to) = (-axis.from, -axis.to);
    }
    axes.sort_by_key(|axis| std::cmp::Reverse(axis.from));
    let mut run = width;
    while let Some(inner) = axes.pop_if(|axis| axis.from == run && axis.to == run) {
        run *= inner.len as i64;
    }
    Gather { source, run: run as u64, out }.fetch(&mut axes, from, to)
}

struct Gather<'a> {
    source: &'a Tensor,
    /// The bytes that are adjacent both in the source and in the output.
    run: u64,
    out: &'a mut [u8],
}

impl Gather<'_> {
    fn fetch(&mut self, axes: &mut [Axis], from: i64, to: i64) -> Result<()> {
        let span = self.dense_span(axes);
        let Some(&outer) = axes.first() else {
            return self
                .source
                .read(from as u64, &mut self.out[to as usize..][..self.run as usize]);
        };
        match span {
            Some(span) if span <= MAX_SPAN => with_scratch(span as usize, |bytes| {
                self.source.read(from as u64, bytes)?;
                scatter(bytes, axes, self.run as usize, self.out, to);
                Ok(())
            }),
            Some(_) if outer.len > 1 && outer.from > 0 => {
                let half = outer.len / 2;
                axes[0].len = half;
                self.fetch(axes, from, to)?;
                axes[0].len = outer.len - half;
                self.fetch(axes, from + outer.from * half as i64, to + outer.to * half as i64)?;
                axes[0].len = outer.len;
                Ok(())
            }
            _ => match *axes {
                [_, inner] if self.suits_bands(outer, inner) => self.bands(outer, inner, from, to),
                _ => (0..outer.len as i64).try_for_each(|at| {
                    self.fetch(&mut axes[1..], from + outer.from * at, to + outer.to * at)
                }),
            },
        }
    }

    fn suits_bands(&self, outer: Axis, inner: Axis) -> bool {
        is_transposition(outer, inner, self.run as usize)
            && inner.len * self.run * BAND_ROWS.start <= MAX_SPAN
    }

    /// Transposes a box whose rows lie far apart, by reading a band of them side by side.
    fn bands(&mut self, outer: Axis, inner: Axis, from: i64, to: i64) -> Result<()> {
        let row_bytes = inner.len * self.run;
        let height = BAND_ROWS.end.min(MAX_SPAN / row_bytes);
        (0..outer.len).step_by(height as usize).try_for_each(|top| {
            let band = Axis { len: height.min(outer.len - top), from: row_bytes as i64, ..outer };
            with_scratch((band.len * row_bytes) as usize, |bytes| {
                for (row, at) in bytes.chunks_mut(row_bytes as usize).zip(top as i64..) {
                    self.source.read((from + outer.from * at) as u64, row)?;
                }
                let to = to + outer.to * top as i64;
                scatter(bytes, &[band, inner], self.run as usize, self.out, to);
                Ok(())
            })
        })
    }

    /// How much of the source the box lies across, if it is worth reading all of that.
    fn dense_span(&self, axes: &[Axis]) -> Option<u64> {
        let first = Some(self.run).filter(|&run| run < DIRECT_RUN)?;
        axes.iter().rev().try_fold(first, |span, axis| {
            (axis.from as u64 <= span + MAX_GAP).then(|| span + axis.from as u64 * (axis.len - 1))
        })
    }
}

/// Whether the source is dense along `inner`, and the output along `outer`.
fn is_transposition(outer: Axis, inner: Axis, run: usize) -> bool {
    matches!(run, 1 | 2 | 4 | 8)
        && (inner.from, outer.to) == (run as i64, run as i64)
        && inner.to > 0
}

fn scatter(bytes: &[u8], axes: &[Axis], run: usize, out: &mut [u8], to: i64) {
    // With the length a constant, each copy compiles to one move.
    #[inline(always)]
    fn line(bytes: &[u8], axis: Axis, run: usize, out: &mut [u8], to: i64) {
        for at in 0..axis.len as i64 {
            let source = &bytes[(axis.from * at) as usize..][..run];
            out[(to + axis.to * at) as usize..][..run].copy_from_slice(source);
        }
    }
    match (axes, run) {
        ([], _) => out[to as usize..][..run].copy_from_slice(&bytes[..run]),
        (&[axis], 1) => line(bytes, axis, 1, out, to),
        (&[axis], 2) => line(bytes, axis, 2, out, to),
        (&[axis], 4) => line(bytes, axis, 4, out, to),
        (&[axis], _) => line(bytes, axis, run, out, to),
        (&[outer, inner], _) if is_transposition(outer, inner, run) => {
            let matrix = Matrix {
                width: run,
                rows: outer.len as usize,
                columns: inner.len as usize,
                from_pitch: outer.from as usize,
                to_pitch: inner.to as usize,
            };
            transpose(bytes, matrix, &mut out[to as usize..]);
        }
        ([outer, inner @ ..], _) => {
            for at in 0..outer.len as i64 {
                scatter(&bytes[(outer.from * at) as usize..], inner, run, out, to + outer.to * at);
            }
        }
    }
}
