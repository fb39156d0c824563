//! The values of a dataset that is kept in chunks, some of which may never have been written.
//!
//! The index can be as long as all other metadata together, so it is read with the first values.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::chunk_index::{ChunkIndex, Chunks, StoredChunk};
use super::decoded::DecodedChunks;
use super::file::Hdf5;
use super::filter::ChunkFilter;
use crate::error::{Error, Result};
use crate::model::{Access, Axis, Block, Computed, Tensor, blocks, gather, row_major_strides};
use crate::source::{Span, lock};

/// A filtered chunk is decoded whole.
const MAX_FILTERED_BYTES: u64 = 1 << 30;

pub struct Chunked {
    pub file: Arc<Hdf5>,
    /// Stands for the stored bytes, whose places are not known before the index is read.
    pub stored: [Tensor; 1],
    pub shape: Vec<u64>,
    pub index: ChunkIndex,
    pub filters: Vec<ChunkFilter>,
    /// Whether chunks that reach past the dataset's edge are stored with no filters.
    pub has_plain_edges: bool,
    /// One element, which stands for all that was never written.
    pub fill: Tensor,
    pub chunks: Mutex<Option<Result<Arc<Chunks>>>>,
    pub decoded: Arc<DecodedChunks>,
}

impl Computed for Chunked {
    fn inputs(&self) -> &[Tensor] {
        &self.stored
    }

    fn access(&self) -> Access {
        Access::Scattered
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let width = self.fill.byte_len();
        let mut wanted = blocks(&self.shape, offset / width..(offset + out.len() as u64) / width);
        let read = self.chunks().and_then(|chunks| {
            wanted.try_for_each(|block| {
                let touched = (0..self.shape.len()).map(|axis| {
                    let size = self.index.chunk_shape[axis];
                    let start = block.origin[axis];
                    start / size..(start + block.sizes[axis]).div_ceil(size)
                });
                for_each_position(&Vec::from_iter(touched), |position| {
                    self.copy_from_chunk(&chunks, position, &block, out)
                })
            })
        });
        read.map_err(|error| error.in_file(self.file.bytes.file()))
    }
}

impl Chunked {
    fn chunks(&self) -> Result<Arc<Chunks>> {
        let mut known = lock(&self.chunks);
        let chunks = known.clone().unwrap_or_else(|| self.index.read(&self.file).map(Arc::new));
        if !chunks.as_ref().is_err_and(Error::is_circumstantial) {
            *known = Some(chunks.clone());
        }
        chunks
    }

    /// Copies what the chunk at `position`, which counts chunks, has of `block`.
    fn copy_from_chunk(
        &self,
        chunks: &Chunks,
        position: &[u64],
        block: &Block,
        out: &mut [u8],
    ) -> Result<()> {
        let chunk_shape = &self.index.chunk_shape;
        let origin = Vec::from_iter(position.iter().zip(chunk_shape).map(|(at, size)| at * size));
        let stored = self.index.number(position).and_then(|number| chunks.get(&number));
        let (chunk, chunk_strides) = match stored {
            Some(stored) => (self.chunk(stored, &origin)?, row_major_strides(chunk_shape)),
            None => (self.fill.clone(), vec![0; origin.len()]),
        };
        let strides = row_major_strides(&self.shape);
        let mut from = 0;
        let mut to = block.position as i64;
        let mut axes = Vec::new();
        for at in 0..origin.len() {
            let start = origin[at].max(block.origin[at]);
            let end = (origin[at] + chunk_shape[at]).min(block.origin[at] + block.sizes[at]);
            from += (start - origin[at]) as i64 * chunk_strides[at];
            to += (start - block.origin[at]) as i64 * strides[at];
            axes.push(Axis { len: end - start, from: chunk_strides[at], to: strides[at] });
        }
        gather(&chunk, from, axes.into_iter(), out, to)
    }

    fn chunk(&self, stored: &StoredChunk, origin: &[u64]) -> Result<Tensor> {
        let ChunkIndex { chunk_shape, chunk_len, .. } = &self.index;
        let is_past_the_edge = |axis: usize| self.shape[axis] - origin[axis] < chunk_shape[axis];
        let is_plain = self.has_plain_edges && (0..origin.len()).any(is_past_the_edge);
        let mut bytes = self.file.span(stored.address, stored.len)?;
        if !is_plain && !self.filters.is_empty() {
            let decode = || self.decode(&bytes, stored.skipped_filters);
            bytes = self.decoded.get(stored.address, self.band_len(), decode)?;
        }
        if bytes.len() != *chunk_len {
            return Err(Error::damaged(format!(
                "the chunk at {origin:?} has {} bytes, and should have {chunk_len}",
                bytes.len()
            )));
        }
        Tensor::stored(self.fill.dtype(), chunk_shape, &bytes, 0)
    }

    /// The bytes of the chunks that lie side by side, to which a pass in row-major order keeps coming back.
    fn band_len(&self) -> u64 {
        let axes = self.shape.iter().zip(&self.index.chunk_shape);
        let across = axes.skip_while(|(size, chunk)| **size == 1 || **chunk == 1).skip(1);
        across.fold(self.index.chunk_len, |len, (size, chunk)| {
            len.saturating_mul(size.div_ceil(*chunk))
        })
    }

    fn decode(&self, stored: &Span, skipped_filters: u64) -> Result<Vec<u8>> {
        if self.index.chunk_len.max(stored.len()) > MAX_FILTERED_BYTES {
            return Err(Error::unsupported("a compressed chunk is over the limit of 1 GiB"));
        }
        // A checksum may lie inside the compression, and a stream must be read to its end to be checked.
        let limit = self.index.chunk_len as usize + 8;
        let mut bytes = stored.to_vec()?;
        for (at, filter) in self.filters.iter().enumerate().rev() {
            if skipped_filters >> at & 1 == 0 {
                bytes = filter.undo(bytes, self.fill.byte_len() as usize, limit)?;
            }
        }
        Ok(bytes)
    }
}

/// Visits every position in a box that is not empty, in row-major order.
fn for_each_position(
    region: &[Range<u64>],
    mut visit: impl FnMut(&[u64]) -> Result<()>,
) -> Result<()> {
    let mut position = Vec::from_iter(region.iter().map(|range| range.start));
    loop {
        visit(&position)?;
        let has_more = |&axis: &usize| position[axis] + 1 < region[axis].end;
        let Some(axis) = (0..region.len()).rfind(has_more) else { return Ok(()) };
        position[axis] += 1;
        (axis + 1..region.len()).for_each(|inner| position[inner] = region[inner].start);
    }
}
