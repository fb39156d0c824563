//! The one place that moves tensors' bytes: in bounded chunks, on a few threads, with progress
//! and cancellation. Its results never depend on the thread count or the chunk size.

mod coverage;
mod executor;
mod fold;
mod lookahead;
mod meter;
#[cfg(feature = "remote")]
mod ordered;
mod parallel;
mod part;
mod streams;

use std::num::NonZero;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use sha2::Digest;

pub use self::coverage::Coverage;
pub use self::executor::Executor;
pub use self::meter::{Meter, Progress};
pub use self::part::Part;
use self::streams::ByStream;
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Access, Budget, Entry, PIECE_BYTES, Tensor};
use crate::source::interrupt::Watch;

/// Small enough that a chunk is still in the core's cache when it is hashed, cast and written.
const CHUNK_BYTES: u64 = PIECE_BYTES as u64;
/// A transposed tensor costs one read for each column of each chunk, so it wants tall chunks.
const SCATTERED_CHUNK_FACTOR: u64 = 32;
/// How many chunks a thread takes at once. It keeps each thread's reads and writes in long runs.
const CHUNKS_IN_A_JOB: u64 = 32;
/// More would not speed up a disk, and each thread holds a few chunks.
const MAX_DEFAULT_THREADS: usize = 8;
const WAITING_THREADS: usize = 16;

/// How bulk reading is done.
#[derive(Clone)]
pub struct Engine {
    threads: usize,
    chunk_bytes: u64,
    cancelled: Arc<AtomicBool>,
    on_progress: Option<Arc<meter::Callback>>,
    role: executor::Duty,
}

impl Default for Engine {
    fn default() -> Self {
        // On Linux, asking takes some twenty system calls.
        static CORES: LazyLock<usize> =
            LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));
        let threads = CORES.min(MAX_DEFAULT_THREADS);
        Self {
            threads,
            chunk_bytes: CHUNK_BYTES,
            cancelled: Arc::default(),
            on_progress: None,
            role: executor::Duty::Alone,
        }
    }
}

impl Engine {
    /// Uses this many threads. The default is one for each core, up to 8.
    pub fn threads(self, threads: NonZero<usize>) -> Self {
        Self { threads: threads.get(), ..self }
    }

    /// Reads about this many bytes at a time.
    pub fn chunk_bytes(self, bytes: NonZero<u32>) -> Self {
        Self { chunk_bytes: bytes.get().into(), ..self }
    }

    /// Stops with [`ErrorKind::Cancelled`] soon after `flag` is set.
    pub fn cancel_on(self, flag: Arc<AtomicBool>) -> Self {
        Self { cancelled: flag, ..self }
    }

    /// Calls `report`, from any thread, after each chunk.
    pub fn on_progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Some(Arc::new(report)), ..self }
    }

    /// The SHA-256 of each tensor's row-major, little-endian bytes, or why it cannot be read.
    pub fn sha256(&self, entries: &[Entry]) -> Result<Vec<Result<[u8; 32]>>> {
        let meter = self.meter("hashing", entries);
        let mut budget = Budget::of(entries.iter().map(|entry| &entry.tensor));
        let admitted: Vec<_> =
            entries.iter().map(|entry| (entry, budget.admit(&entry.tensor))).collect();
        self.map(&admitted, |(entry, bounded)| {
            let mut hasher = sha2::Sha256::new();
            let bounded = bounded.clone().map_err(|error| error.at_key(&entry.name));
            let read =
                bounded.and_then(|()| self.stream(entry, &meter, |bytes| hasher.update(bytes)));
            match read {
                Err(error) if error.is_remote() => Err(error),
                read => self.require_running().map(|()| read.map(|()| hasher.finalize().into())),
            }
        })
    }

    /// Fills each buffer, which must be of its tensor's size, with that tensor's row-major,
    /// little-endian bytes. They are read straight into it, side by side.
    pub fn read<'a>(
        &self,
        reads: impl IntoIterator<Item = (&'a Entry, &'a mut [u8])>,
    ) -> Result<()> {
        let mut jobs = Vec::new();
        let mut total = 0;
        for (entry, buffer) in reads {
            entry.fault().map_or(Ok(()), Err)?;
            if buffer.len() as u64 != entry.tensor.byte_len() {
                let message = format!("{} does not take {} bytes", entry.tensor, buffer.len());
                return Err(Error::invalid(message).at_key(&entry.name));
            }
            total += buffer.len() as u64;
            let step = self.job_len(&entry.tensor);
            let starts = (0u64..).step_by(step as usize);
            jobs.extend(starts.zip(buffer.chunks_mut(step as usize)).map(|job| (entry, job)));
        }
        let meter = self.meter_of("reading", total);
        let threads = self.threads.min(total.div_ceil(self.chunk_bytes) as usize);
        parallel::for_each(threads, jobs.into_iter(), |(entry, (start, buffer))| {
            let _watch = self.watch();
            let step = self.chunk_len(&entry.tensor) as usize;
            let mut ahead = self.lookahead(&entry.tensor, start..start + buffer.len() as u64, 0);
            (start..).step_by(step).zip(buffer.chunks_mut(step)).try_for_each(|(offset, out)| {
                ahead.reach(offset);
                entry.tensor.read(offset, out).map_err(|error| error.at_key(&entry.name))?;
                self.advance(&meter, out.len() as u64)
            })
        })
    }

    /// Starts counting the progress of reading all of `entries`.
    pub(crate) fn meter<'a>(
        &self,
        task: &'static str,
        entries: impl IntoIterator<Item = &'a Entry>,
    ) -> Meter {
        let sizes = entries.into_iter().map(|entry| entry.tensor.byte_len());
        self.meter_of(task, sizes.fold(0, u64::saturating_add))
    }

    pub(crate) fn meter_of(&self, task: &'static str, bytes: u64) -> Meter {
        Meter::new(task, bytes, self.on_progress.clone())
    }

    /// Counts bytes that were moved by other means, and fails if the work has been cancelled.
    pub(crate) fn advance(&self, meter: &Meter, bytes: u64) -> Result<()> {
        meter.advance(bytes);
        self.require_running()
    }

    /// Hands one tensor to `take` in order, on this thread.
    pub(crate) fn stream(
        &self,
        entry: &Entry,
        meter: &Meter,
        mut take: impl FnMut(&[u8]),
    ) -> Result<()> {
        self.chunks(entry, 0..entry.tensor.byte_len(), meter, |_, bytes| {
            take(bytes);
            Ok(())
        })
    }

    /// Hands every chunk of every tensor to `take` with the tensor's index and the chunk's offset,
    /// in no order and from all threads. One huge tensor keeps them all busy.
    pub(crate) fn scatter(
        &self,
        entries: &[Entry],
        meter: &Meter,
        take: impl Fn(usize, u64, &[u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let whole = |index: usize| 0..entries[index].tensor.byte_len();
        let ByStream { streams, others } = ByStream::of(entries);
        let of_streams = streams
            .into_iter()
            .map(|stream| stream.into_iter().map(|index| (index, whole(index))).collect());
        let of_others = others.into_iter().flat_map(|index| {
            let ranges = steps(whole(index), self.job_len(&entries[index].tensor));
            ranges.map(move |range| vec![(index, range)])
        });
        parallel::for_each(self.threads, of_streams.chain(of_others), |job: Vec<_>| {
            let _watch = self.watch();
            job.into_iter().try_for_each(|(index, range)| {
                let take = |offset, bytes: &[u8]| take(index, offset, bytes);
                self.chunks(&entries[index], range, meter, take)
            })
        })
    }

    /// Runs `work` on every item, side by side, and returns the results in order.
    pub(crate) fn map<T: Sync, R: Send>(
        &self,
        items: &[T],
        work: impl Fn(&T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        parallel::map(self.threads, items, |item| {
            let _watch = self.watch();
            self.require_running().and_then(|()| work(item))
        })
    }

    /// Lets cancellation end this thread's waits for a server.
    pub(crate) fn watch(&self) -> Watch {
        Watch::on(&self.cancelled)
    }

    /// With threads enough for work that mostly waits for a server.
    pub(crate) fn for_waiting(self) -> Self {
        Self { threads: self.threads.max(WAITING_THREADS), ..self }
    }

    pub(crate) fn require_running(&self) -> Result<()> {
        match self.cancelled.load(Ordering::Relaxed) {
            true => Err(Error::new(ErrorKind::Cancelled, "interrupted")),
            false => Ok(()),
        }
    }

    fn chunks(
        &self,
        entry: &Entry,
        range: Range<u64>,
        meter: &Meter,
        mut take: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        entry.fault().map_or(Ok(()), Err)?;
        let mut ahead = self.lookahead(&entry.tensor, range.clone(), 0);
        steps(range, self.chunk_len(&entry.tensor)).try_for_each(|chunk| {
            self.require_running()?;
            ahead.reach(chunk.start);
            let mut offset = chunk.start;
            let mut was_refused = false;
            let read = entry.tensor.read_in_pieces(chunk, &mut |bytes| {
                take(offset, bytes).inspect_err(|_| was_refused = true)?;
                meter.advance(bytes.len() as u64);
                offset += bytes.len() as u64;
                Ok(())
            });
            // A full disk is no fault of the tensor's.
            read.map_err(|error| if was_refused { error } else { error.at_key(&entry.name) })
        })
    }

    /// How much of a tensor a thread takes at once.
    fn job_len(&self, tensor: &Tensor) -> u64 {
        match tensor.access() {
            Access::Direct => self.chunk_len(tensor) * CHUNKS_IN_A_JOB,
            Access::Scattered => self.chunk_len(tensor),
            Access::Sequential => tensor.byte_len().max(1),
        }
    }

    fn chunk_len(&self, tensor: &Tensor) -> u64 {
        let factor = match tensor.access() {
            Access::Direct => 1,
            // Few threads can have the memory that many would take.
            Access::Scattered if tensor.is_gathered_in_place() => {
                SCATTERED_CHUNK_FACTOR * (MAX_DEFAULT_THREADS / self.threads).clamp(1, 4) as u64
            }
            _ => SCATTERED_CHUNK_FACTOR,
        };
        let len = self.chunk_bytes * factor;
        let block = tensor.dtype().block_bytes().max(1);
        let row = tensor.byte_len().checked_div(tensor.row_count()).unwrap_or(0);
        let has_rows = (1..=len).contains(&row) && row.is_multiple_of(block);
        match tensor.access() {
            // A part of a row would take as many reads as all the whole rows together.
            Access::Scattered if has_rows => len - len % row,
            _ => len.next_multiple_of(block),
        }
    }
}

fn steps(range: Range<u64>, step: u64) -> impl Iterator<Item = Range<u64>> {
    range
        .clone()
        .step_by(step as usize)
        .map(move |start| start..start.saturating_add(step).min(range.end))
}
