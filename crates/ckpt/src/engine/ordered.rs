//! Reading on all threads for a consumer that needs the bytes in order.

use std::ops::Range;

use super::{Engine, Meter, parallel, steps};
use crate::error::Result;
use crate::model::{Access, Entry};

/// How much is read before any of it is handed over.
const BATCH_BYTES: u64 = 16 << 20;
/// How much of the source a batch may ask for.
const FETCHED_BYTES: u64 = 32 << 20;
const CHUNKS_IN_A_JOB: u64 = 4;

/// An entry's index, and a range of its bytes.
type Job = (usize, Range<u64>);

impl Engine {
    /// Hands `take` the bytes of each of `entries` in turn, on this thread, with the entry's index
    /// and the offset in it.
    pub(crate) fn in_order(
        &self,
        entries: &[&Entry],
        meter: &Meter,
        mut take: impl FnMut(usize, u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let jobs = entries.iter().enumerate().flat_map(|(index, entry)| {
            let chunk = self.chunk_len(&entry.tensor);
            let step = match entry.tensor.access() {
                Access::Direct => chunk * CHUNKS_IN_A_JOB.div_ceil(entry.tensor.fetch_factor()),
                Access::Scattered => chunk,
                // It fills a batch, so that no other thread reads the same stream.
                Access::Sequential => BATCH_BYTES.next_multiple_of(chunk),
            };
            steps(0..entry.tensor.byte_len(), step).map(move |range| (index, range))
        });
        let mut jobs = jobs.peekable();
        let mut buffer = Vec::new();
        while jobs.peek().is_some() {
            let mut batch = Vec::new();
            let (mut len, mut fetched) = (0, 0);
            while let Some((index, range)) =
                jobs.next_if(|_| len < BATCH_BYTES && fetched < FETCHED_BYTES)
            {
                len += range.end - range.start;
                fetched += (range.end - range.start) * entries[index].tensor.fetch_factor();
                batch.push((index, range));
            }
            // The whole batch is fetched side by side, however few the threads.
            batch.iter().for_each(|(index, range)| entries[*index].tensor.expect(range.clone()));
            buffer.resize(len as usize, 0);
            let threads = self.threads.min(batch.len());
            parallel::for_each(threads, rooms(&batch, &mut buffer), |((index, range), room)| {
                let _watch = self.watch();
                self.chunks(entries[*index], range.clone(), meter, |offset, bytes| {
                    room[(offset - range.start) as usize..][..bytes.len()].copy_from_slice(bytes);
                    Ok(())
                })
            })?;
            for ((index, range), bytes) in rooms(&batch, &mut buffer) {
                take(*index, range.start, bytes)?;
            }
        }
        Ok(())
    }
}

/// Each job, with its own run of `buffer`.
fn rooms<'a>(
    jobs: &'a [Job],
    mut buffer: &'a mut [u8],
) -> impl Iterator<Item = (&'a Job, &'a mut [u8])> {
    jobs.iter().map_while(move |job @ (_, range)| {
        Some((job, buffer.split_off_mut(..(range.end - range.start) as usize)?))
    })
}
