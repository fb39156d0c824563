//! zarr arrays of versions 2 and 3: a JSON document, and chunks that tile the array, each under a key.

mod chunk;
mod metadata;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use self::chunk::{Chunk, Holder, Shard};
use self::metadata::ArrayMetadata;
use super::json;
use crate::error::{Error, Result};
use crate::model::{Tensor, Value, element_count, row_major_strides};
use crate::source::Span;
use crate::source::compressed::Spill;

pub const METADATA_KEYS: [&str; 2] = [".zarray", "zarr.json"];
/// For all the arrays of a tree. An absent chunk takes no room in any file.
const MAX_ABSENT_CHUNKS: u64 = 1 << 18;
const MAX_CHUNKS: u64 = 10_000_000;

/// Where arrays are kept.
pub trait KeyValueStore: Sync {
    fn get(&self, key: &str) -> Result<Option<Span>>;

    /// The file that has `key`, or would have it.
    fn file_of(&self, key: &str) -> String;
}

/// Reads the arrays of one store.
pub struct Arrays<'a> {
    store: &'a dyn KeyValueStore,
    /// Whether even chunks that hold only the fill value were written, so that none may be absent.
    has_every_chunk: bool,
    chunks: AtomicU64,
    absent_chunks: AtomicU64,
    spill: Arc<Spill>,
}

pub struct Array {
    pub tensor: Tensor,
    /// Whether a chunk is absent, and read as zeros, though the array has no fill value.
    pub has_unexplained_gap: bool,
}

impl<'a> Arrays<'a> {
    pub fn new(store: &'a dyn KeyValueStore, has_every_chunk: bool) -> Self {
        let [chunks, absent_chunks] = [0, 0].map(AtomicU64::new);
        Self { store, has_every_chunk, chunks, absent_chunks, spill: Arc::default() }
    }

    /// The array whose keys are under `path`. Damage becomes its tensor's fault.
    pub fn read(&self, path: &str) -> Result<Array> {
        let (metadata, file) = match self.metadata(path) {
            Ok(found) => found,
            Err(error) if error.is_circumstantial() => return Err(error),
            Err(error) => {
                return Ok(Array {
                    tensor: Tensor::undescribed(error),
                    has_unexplained_gap: false,
                });
            }
        };
        let mut tiling = Tiling { arrays: self, path, metadata: &metadata, file, has_gap: false };
        let stored = match tiling.tensor() {
            Err(error) if !error.is_circumstantial() => Tensor::absent(
                metadata.element.stored,
                &metadata.shape,
                error.in_file(&tiling.file),
            ),
            stored => stored,
        };
        let has_unexplained_gap = tiling.has_gap && matches!(metadata.fill_value, Value::None);
        Ok(Array { tensor: metadata.element.decode(stored?)?, has_unexplained_gap })
    }

    fn metadata(&self, path: &str) -> Result<(ArrayMetadata, Arc<str>)> {
        let keys = METADATA_KEYS.map(|key| format!("{path}/{key}"));
        let document = keys.iter().find_map(|key| self.store.get(key).transpose());
        let document = document.unwrap_or_else(|| {
            let error = Error::missing_file("the array is missing: it has no .zarray or zarr.json");
            Err(error.in_file(self.store.file_of(path)))
        })?;
        let metadata = ArrayMetadata::parse(&json::parse(&document)?);
        Ok((metadata.map_err(|error| error.in_file(document.file()))?, document.file().into()))
    }
}

/// Puts one array together.
struct Tiling<'a> {
    arrays: &'a Arrays<'a>,
    path: &'a str,
    metadata: &'a ArrayMetadata,
    /// The file that has the metadata.
    file: Arc<str>,
    has_gap: bool,
}

/// A part of the array, cut off at the array's edge.
struct Cell {
    position: Vec<u64>,
    origin: Vec<u64>,
    shape: Vec<u64>,
}

impl Tiling<'_> {
    fn tensor(&mut self) -> Result<Tensor> {
        let ArrayMetadata { shape, outer_shape, chunk_shape, element, .. } = self.metadata;
        if shape.contains(&0) {
            return Tensor::from_bytes(element.stored, shape, Vec::new());
        }
        let along = shape.iter().zip(chunk_shape).map(|(size, chunk)| size.div_ceil(*chunk));
        count(&self.arrays.chunks, along.product(), MAX_CHUNKS, "chunks")?;
        let zeros = vec![0; shape.len()];
        let mut boxes = Vec::new();
        for outer in cells(&zeros, shape, outer_shape) {
            let key = format!("{}/{}", self.path, self.metadata.key(&outer.position));
            let Some(bytes) = self.arrays.store.get(&key)? else {
                boxes.push((outer.origin, self.filled(&key, &outer.shape)?));
                continue;
            };
            let Some(index) = self.metadata.shard_index else {
                boxes.push((outer.origin, self.chunk(Holder::Alone(bytes), &outer.shape)?));
                continue;
            };
            let grid = Vec::from_iter(outer_shape.iter().zip(chunk_shape).map(|(a, b)| a / b));
            let shard = Arc::new(Shard::new(bytes, index, element_count(&grid)?, self.fill(&key))?);
            let strides = row_major_strides(&grid);
            for inner in cells(&outer.origin, &outer.shape, chunk_shape) {
                let number =
                    inner.position.iter().zip(&strides).map(|(at, by)| at * *by as u64).sum();
                let stored = Holder::InShard(shard.clone(), number);
                boxes.push((inner.origin, self.chunk(stored, &inner.shape)?));
            }
        }
        match &boxes[..] {
            [(_, only)] => Ok(only.clone()),
            _ => Tensor::grid(element.stored, shape, boxes),
        }
    }

    /// The element that an absent chunk under `key` is full of.
    fn fill(&self, key: &str) -> Result<Vec<u8>> {
        if !self.arrays.has_every_chunk {
            return self.metadata.fill();
        }
        let message = format!("the chunk {key} is missing, though every chunk was saved");
        let error = Error::missing_file(message).in_file(self.arrays.store.file_of(key));
        Err(error.with_help("copy or download it again, or use another save"))
    }

    fn filled(&mut self, key: &str, shape: &[u64]) -> Result<Tensor> {
        let fill = Span::memory(&self.file, self.fill(key)?);
        count(&self.arrays.absent_chunks, 1, MAX_ABSENT_CHUNKS, "absent chunks")?;
        self.has_gap = true;
        let one = Tensor::stored(self.metadata.element.stored, &[1], &fill, 0)?;
        one.strided(shape, 0, &vec![0; shape.len()])
    }

    /// The part of a chunk that is within the array, and has `shape`.
    fn chunk(&self, stored: Holder, shape: &[u64]) -> Result<Tensor> {
        let ArrayMetadata { chunk_shape, order, encoding, element, .. } = self.metadata;
        let whole_len = Tensor::size_of(element.stored, chunk_shape)?;
        let mut strides = vec![0; shape.len()];
        let mut stride = 1;
        for &axis in order.iter().rev() {
            strides[axis as usize] = stride as i64;
            stride *= chunk_shape[axis as usize];
        }
        let last: u64 = shape.iter().zip(&strides).map(|(size, by)| (size - 1) * *by as u64).sum();
        let used_len = (last + 1) * element.stored.block_bytes();
        let bytes = Chunk::span(stored, *encoding, whole_len, used_len, &self.arrays.spill)?;
        Tensor::stored(element.stored, &[last + 1], &bytes, 0)?.strided(shape, 0, &strides)
    }
}

fn count(counter: &AtomicU64, more: u64, limit: u64, what: &str) -> Result<()> {
    if more > limit || counter.fetch_add(more, Relaxed) + more > limit {
        return Err(Error::unsupported(format!("there are more {what} than the limit of {limit}")));
    }
    Ok(())
}

/// The cells of `cell_shape` that cover the box of `shape` at `origin`, in row-major order.
fn cells(origin: &[u64], shape: &[u64], cell_shape: &[u64]) -> impl Iterator<Item = Cell> {
    let grid =
        Vec::from_iter(shape.iter().zip(cell_shape).map(|(size, cell)| size.div_ceil(*cell)));
    let strides = row_major_strides(&grid);
    (0..grid.iter().product()).map(move |number: u64| {
        let axes = 0..grid.len();
        let position =
            Vec::from_iter(axes.clone().map(|at| number / strides[at] as u64 % grid[at]));
        let start = |at: usize| position[at] * cell_shape[at];
        Cell {
            origin: axes.clone().map(|at| origin[at] + start(at)).collect(),
            shape: axes.map(|at| cell_shape[at].min(shape[at] - start(at))).collect(),
            position,
        }
    })
}
