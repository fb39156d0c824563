//! A tall part of a transposed matrix, handed over a few rows at a time.
//!
//! The part must be tall, since each of its columns takes a read. Turned over straight into place,
//! every store would miss the cache, and so would whoever took the result. So it is turned over
//! into *slabs*, each a few columns wide and dense, and then rows are put together from those.

use super::gather::{Axis, gather};
use super::{PIECE_BYTES, Take, Tensor, with_scratch};
use crate::error::Result;

/// The bytes in a row of a slab: two cache lines.
const SLAB_BYTES: usize = 128;
/// With fewer rows, a slab would be too small to be worth a read.
pub const MIN_ROWS: u64 = 256;

/// A matrix whose columns are runs of `source`.
pub struct Columns<'a> {
    pub source: &'a Tensor,
    /// The element of `source` at which the first column starts.
    pub first: i64,
    /// The elements from the start of one column to that of the next.
    pub pitch: i64,
    pub rows: usize,
    pub columns: usize,
}

impl Columns<'_> {
    pub fn read_in_pieces(&self, take: Take<'_>) -> Result<()> {
        let row_bytes = self.columns * self.source.dtype().block_bytes() as usize;
        let piece_rows = (PIECE_BYTES / row_bytes).clamp(1, self.rows);
        with_scratch(self.rows * row_bytes, |slabs| {
            self.fill(slabs)?;
            (0..self.rows).step_by(piece_rows).try_for_each(|top| {
                with_scratch(piece_rows.min(self.rows - top) * row_bytes, |piece| {
                    self.join(slabs, top, piece);
                    take(piece)
                })
            })
        })
    }

    fn fill(&self, slabs: &mut [u8]) -> Result<()> {
        let width = self.source.dtype().block_bytes() as usize;
        let mut from = self.first;
        for slab in slabs.chunks_mut(self.rows * SLAB_BYTES) {
            let columns = (slab.len() / self.rows / width) as i64;
            let down = Axis { len: self.rows as u64, from: 1, to: columns };
            let across = Axis { len: columns as u64, from: self.pitch, to: 1 };
            gather(self.source, from, [down, across].into_iter(), slab, 0)?;
            from += columns * self.pitch;
        }
        Ok(())
    }

    /// Fills `piece` with the rows from `top` on.
    fn join(&self, slabs: &[u8], top: usize, piece: &mut [u8]) {
        let row_bytes = slabs.len() / self.rows;
        let lefts = (0..).step_by(SLAB_BYTES);
        for (slab, left) in slabs.chunks(self.rows * SLAB_BYTES).zip(lefts) {
            let len = slab.len() / self.rows;
            let parts = slab[top * len..].chunks_exact(len);
            for (row, part) in piece.chunks_exact_mut(row_bytes).zip(parts) {
                // With the length a constant, the copy is a few moves and no call.
                match part.first_chunk::<SLAB_BYTES>() {
                    Some(whole) => row[left..][..SLAB_BYTES].copy_from_slice(whole),
                    None => row[left..].copy_from_slice(part),
                }
            }
        }
    }
}
