//! The values of a dataset that is kept in chunks, some of which may never have been written.
//!
//! The index can be as long as all other metadata together, so it is read with the first values.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use super::chunk_index::{Chunks, Index, Stored};
use super::file::Hdf5;
use super::filter::Filter;
use crate::error::{Error, Result};
use crate::model::{Access, Computed, Tensor, row_major_strides};
use crate::source::lock;

/// A filtered chunk is decoded whole.
const MAX_FILTERED_BYTES: u64 = 1 << 30;
/// A larger chunk with no filters is read in place, a run at a time.
const MAX_LOADED_BYTES: u64 = 4 << 20;
const MAX_CACHED_BYTES: usize = 64 << 20;

pub struct Chunked {
    pub file: Arc<Hdf5>,
    /// Stands for the stored bytes, whose places are not known before the index is read.
    pub stored: [Tensor; 1],
    pub shape: Vec<u64>,
    pub index: Index,
    pub filters: Vec<Filter>,
    /// Whether chunks that reach past the dataset's edge are stored with no filters.
    pub has_plain_edges: bool,
    /// One element, which stands for all that was never written.
    pub fill: Vec<u8>,
    pub chunks: Mutex<Option<Result<Arc<Chunks>>>>,
    pub cache: Arc<Mutex<Cache>>,
}

/// The chunks of one file that were decoded last. Consecutive reads cut across the same ones.
#[derive(Default)]
pub struct Cache {
    by_address: HashMap<u64, Arc<Vec<u8>>>,
    oldest_first: VecDeque<u64>,
    bytes: usize,
}

impl Cache {
    /// What a chunk counts as beyond its length.
    const OVERHEAD: usize = 128;

    fn insert(&mut self, address: u64, chunk: Arc<Vec<u8>>) {
        if self.by_address.contains_key(&address) {
            return;
        }
        self.bytes += chunk.len() + Self::OVERHEAD;
        while self.bytes > MAX_CACHED_BYTES
            && let Some(old) = self.oldest_first.pop_front()
        {
            self.bytes -= self.by_address.remove(&old).map_or(0, |old| old.len() + Self::OVERHEAD);
        }
        self.by_address.insert(address, chunk);
        self.oldest_first.push_back(address);
    }
}

enum Values {
    Fill,
    InFile(u64),
    Decoded(Arc<Vec<u8>>),
}

impl Computed for Chunked {
    fn inputs(&self) -> &[Tensor] {
        &self.stored
    }

    fn access(&self) -> Access {
        Access::Scattered
    }

    /// Takes the range as boxes, each the largest that starts where the last one ended.
    fn read(&self, offset: u64, mut out: &mut [u8]) -> Result<()> {
        let (chunks, width) = (self.chunks()?, self.fill.len() as u64);
        let strides = strides(&self.shape);
        let mut first = offset / width;
        while !out.is_empty() {
            let left = out.len() as u64 / width;
            let (mut region, mut count) = (Vec::new(), 0);
            for (&size, &stride) in self.shape.iter().zip(&strides) {
                let start = first / stride % size;
                region.push(if count > 0 {
                    0..size
                } else if first.is_multiple_of(stride) && left >= stride {
                    let len = (left / stride).min(size - start);
                    count = len * stride;
                    start..start + len
                } else {
                    start..start + 1
                });
            }
            let count = count.max(1);
            let (now, later) = out.split_at_mut((count * width) as usize);
            self.read_box(&chunks, &region, first, now)?;
            (first, out) = (first + count, later);
        }
        Ok(())
    }
}

impl Chunked {
    fn chunks(&self) -> Result<Arc<Chunks>> {
        let mut known = lock(&self.chunks);
        let chunks = known.clone().unwrap_or_else(|| self.index.read(&self.file).map(Arc::new));
        if !chunks.as_ref().is_err_and(Error::is_circumstantial) {
            *known = Some(chunks.clone());
        }
        chunks.map_err(|error| error.in_file(self.file.bytes.file()))
    }

    /// Fills `out` with a box that is one run of the dataset, from its element `first`.
    fn read_box(
        &self,
        chunks: &Chunks,
        region: &[Range<u64>],
        first: u64,
        out: &mut [u8],
    ) -> Result<()> {
        let (chunk_shape, width) = (&self.index.chunk_shape, self.fill.len());
        let (to_strides, from_strides) = (strides(&self.shape), strides(chunk_shape));
        let touched =
            |(range, size): (&Range<u64>, &u64)| range.start / size..range.end.div_ceil(*size);
        for_each_position(
            &Vec::from_iter(region.iter().zip(chunk_shape).map(touched)),
            |position| {
                let origin =
                    Vec::from_iter(position.iter().zip(chunk_shape).map(|(at, size)| at * size));
                let stored = self.index.number(position).and_then(|number| chunks.get(&number));
                let values =
                    stored.map_or(Ok(Values::Fill), |stored| self.values(stored, &origin))?;
                let within = |axis: usize| {
                    let end = origin[axis].saturating_add(chunk_shape[axis]);
                    region[axis].start.max(origin[axis])..region[axis].end.min(end)
                };
                let mut starts = Vec::from_iter((0..region.len()).map(within));
                let mut run_len = width;
                if let Some(run) = starts.last_mut() {
                    run_len *= (run.end - run.start) as usize;
                    run.end = run.start + 1;
                }
                for_each_position(&starts, |start| {
                    let (mut to, mut from) = (0, 0);
                    for axis in 0..start.len() {
                        to += start[axis] * to_strides[axis];
                        from += (start[axis] - origin[axis]) * from_strides[axis];
                    }
                    let run = &mut out[(to - first) as usize * width..][..run_len];
                    self.copy(&values, from.saturating_mul(width as u64), run)
                })
            },
        )
    }

    fn copy(&self, values: &Values, offset: u64, run: &mut [u8]) -> Result<()> {
        match values {
            Values::Fill => {
                run.chunks_mut(self.fill.len()).for_each(|it| it.copy_from_slice(&self.fill));
            }
            Values::InFile(address) => {
                self.file.span(*address, self.index.chunk_len)?.read_at(offset, run)?;
            }
            Values::Decoded(bytes) => run.copy_from_slice(&bytes[offset as usize..][..run.len()]),
        }
        Ok(())
    }

    fn values(&self, stored: &Stored, origin: &[u64]) -> Result<Values> {
        let is_past_the_edge =
            |axis: usize| self.shape[axis] - origin[axis] < self.index.chunk_shape[axis];
        let is_plain = self.has_plain_edges && (0..origin.len()).any(is_past_the_edge);
        let filters = if is_plain { &[][..] } else { &self.filters };
        if filters.is_empty() && self.index.chunk_len > MAX_LOADED_BYTES {
            return Ok(Values::InFile(stored.address));
        }
        let cached = lock(&self.cache).by_address.get(&stored.address).cloned();
        let bytes = match cached {
            Some(bytes) => Ok(bytes),
            None => self.decode(stored, filters),
        };
        let whole = |bytes: Arc<Vec<u8>>| match bytes.len() as u64 == self.index.chunk_len {
            true => Ok(Values::Decoded(bytes)),
            false => Err(Error::damaged(format!(
                "the chunk at {origin:?} has {} bytes, and should have {}",
                bytes.len(),
                self.index.chunk_len
            ))),
        };
        bytes.and_then(whole).map_err(|error| error.in_file(self.file.bytes.file()))
    }

    fn decode(&self, stored: &Stored, filters: &[Filter]) -> Result<Arc<Vec<u8>>> {
        if self.index.chunk_len.max(stored.len) > MAX_FILTERED_BYTES {
            return Err(Error::unsupported("a compressed chunk is over the limit of 1 GiB"));
        }
        // A checksum may lie inside the compression, and a stream must be read to its end to be checked.
        let limit = self.index.chunk_len as usize + 8;
        let mut bytes = self.file.span(stored.address, stored.len)?.to_vec()?;
        for (at, filter) in filters.iter().enumerate().rev() {
            if stored.skipped_filters >> at & 1 == 0 {
                bytes = filter.undo(bytes, self.fill.len(), limit)?;
            }
        }
        let bytes = Arc::new(bytes);
        lock(&self.cache).insert(stored.address, bytes.clone());
        Ok(bytes)
    }
}

fn strides(shape: &[u64]) -> Vec<u64> {
    row_major_strides(shape).into_iter().map(i64::unsigned_abs).collect()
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
