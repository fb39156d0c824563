//! Reading tensors of one shape side by side, as F32, a little at a time.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use ckpt_numeric::{combine, to_f32};

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::model::{Access, Tensor, with_scratch};
use crate::source::lock;

/// A tile of each of a few inputs stays in the first-level cache.
const TILE_ELEMENTS: u64 = 1024;
/// What is read at once, of all inputs together.
const READ_BYTES: u64 = 512 << 10;
const SCATTERED_READ_BYTES: u64 = 8 << 20;
/// A survey keeps the result of each part until its end, so the parts are few.
const MAX_PARTS: u64 = 64;
const PART_ELEMENTS: Range<u64> = 256 << 10..1 << 31;
/// How far a survey tells a distant source ahead what it will read.
const AHEAD_ELEMENTS: u64 = 512 << 10;
const MAX_ROW_ELEMENTS: u64 = 1 << 20;

/// The threads that a read of one tensor can call on, while the others that need that tensor wait.
pub struct Crew {
    engine: Engine,
    /// One tensor has them at a time, which bounds threads and memory.
    turn: Mutex<()>,
}

impl Crew {
    pub fn new(engine: &Engine) -> Arc<Self> {
        Arc::new(Self { engine: engine.alone(), turn: Mutex::new(()) })
    }

    pub fn hire<T>(&self, work: impl FnOnce(&Engine) -> T) -> T {
        let _turn = lock(&self.turn);
        work(&self.engine)
    }
}

pub struct Inputs {
    pub tensors: Vec<Tensor>,
    has_base: bool,
    /// The length of a row, if each tile is to be a whole one.
    row: Option<u64>,
    crew: Arc<Crew>,
}

/// The same elements of each input.
pub struct Tile<'a> {
    pub first: u64,
    pub len: usize,
    pub base: Option<&'a [f32]>,
    /// A run of each other input, less the base.
    pub runs: &'a mut [f32],
}

impl Tile<'_> {
    pub fn run(&self, at: usize) -> &[f32] {
        &self.runs[at * self.len..][..self.len]
    }

    pub fn run_mut(&mut self, at: usize) -> &mut [f32] {
        &mut self.runs[at * self.len..][..self.len]
    }
}

impl Inputs {
    pub fn new(
        tensors: Vec<Tensor>,
        has_base: bool,
        by_rows: bool,
        crew: &Arc<Crew>,
    ) -> Result<Self> {
        let row = by_rows.then(|| tensors[0].shape().last().map_or(1, |&len| len.max(1)));
        if let Some(len) = row.filter(|len| *len > MAX_ROW_ELEMENTS) {
            return Err(Error::unsupported(format!(
                "the method works on whole rows of up to {MAX_ROW_ELEMENTS} values, and these have {len}"
            )));
        }
        Ok(Self { tensors, has_base, row, crew: crew.clone() })
    }

    pub fn len(&self) -> u64 {
        self.tensors[0].element_count()
    }

    /// How many runs a tile has.
    pub fn runs(&self) -> usize {
        self.tensors.len() - usize::from(self.has_base)
    }

    pub fn access(&self) -> Access {
        self.tensors.iter().map(Tensor::access).max().unwrap_or(Access::Direct)
    }

    fn tile_len(&self) -> u64 {
        self.row.unwrap_or(TILE_ELEMENTS)
    }

    /// Visits tiles that cover `range`, in order. Whole rows may reach beyond it.
    pub fn tiles(&self, range: Range<u64>, visit: &mut dyn FnMut(&mut Tile<'_>)) -> Result<()> {
        let unit = self.row.unwrap_or(1);
        let range = range.start / unit * unit..range.end.next_multiple_of(unit);
        let widths =
            Vec::from_iter(self.tensors.iter().map(|it| it.dtype().block_bytes() as usize));
        let all_widths: usize = widths.iter().sum();
        let bytes =
            if self.access() == Access::Scattered { SCATTERED_READ_BYTES } else { READ_BYTES };
        let step = (bytes / all_widths as u64).max(1).next_multiple_of(self.tile_len());
        let tile_len = self.tile_len() as usize;
        let mut floats = vec![0.0; tile_len * self.tensors.len()];
        for start in range.clone().step_by(step as usize) {
            self.crew.engine.require_running()?;
            let count = step.min(range.end - start) as usize;
            with_scratch(count * all_widths, |mut free| {
                let mut pieces = Vec::with_capacity(widths.len());
                for (tensor, &width) in self.tensors.iter().zip(&widths) {
                    let (piece, later) = free.split_at_mut(count * width);
                    tensor.read(start * width as u64, piece)?;
                    pieces.push((tensor.dtype(), width, &*piece));
                    free = later;
                }
                for at in (0..count).step_by(tile_len) {
                    let len = tile_len.min(count - at);
                    let floats = &mut floats[..len * pieces.len()];
                    for (run, &(dtype, width, piece)) in floats.chunks_mut(len).zip(&pieces) {
                        to_f32(dtype, &piece[at * width..][..len * width], run);
                    }
                    let (base, runs) = floats.split_at_mut(if self.has_base { len } else { 0 });
                    let base = self.has_base.then_some(&*base);
                    if let Some(base) = base {
                        runs.chunks_mut(len).for_each(|run| combine::subtract(run, base));
                    }
                    visit(&mut Tile { first: start + at as u64, len, base, runs });
                }
                Ok::<(), Error>(())
            })?;
        }
        Ok(())
    }

    /// They depend on the shape alone, so that sums are grouped alike on any number of threads.
    pub fn parts(&self) -> Vec<Range<u64>> {
        let step = self.len().div_ceil(MAX_PARTS).clamp(PART_ELEMENTS.start, PART_ELEMENTS.end);
        let step = step.next_multiple_of(self.tile_len());
        let starts = (0..self.len()).step_by(step as usize);
        starts.map(|start| start..self.len().min(start + step)).collect()
    }

    /// Goes through all tiles, and gives what `add` has made of those of each of [`Self::parts`].
    pub fn survey<R: Send>(
        &self,
        start: impl Fn() -> R + Sync,
        add: impl Fn(&mut R, &mut Tile<'_>) + Sync,
    ) -> Result<Vec<R>> {
        let step = AHEAD_ELEMENTS.next_multiple_of(self.tile_len());
        let of_part = |part: &Range<u64>| {
            let mut sum = start();
            for first in part.clone().step_by(step as usize) {
                let range = first..part.end.min(first + step);
                self.tensors.iter().for_each(|tensor| tensor.expect_elements(range.clone()));
                self.tiles(range, &mut |tile| add(&mut sum, tile))?;
            }
            Ok(sum)
        };
        let parts = self.parts();
        match parts.len() == 1 || self.access() == Access::Sequential {
            true => parts.iter().map(of_part).collect(),
            false => self.crew.hire(|engine| engine.map(&parts, of_part)),
        }
    }
}
