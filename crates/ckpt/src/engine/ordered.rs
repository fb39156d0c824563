//! Reading on all threads for a consumer that needs the bytes in order.

use super::{Engine, Meter, steps};
use crate::error::Result;
use crate::model::{Access, Entry};

/// How much is read before any of it is handed over.
const BATCH_BYTES: u64 = 16 << 20;
const CHUNKS_IN_A_JOB: u64 = 4;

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
                Access::Direct => chunk * CHUNKS_IN_A_JOB,
                Access::Scattered => chunk,
                // It fills a batch, so that no other thread reads the same stream.
                Access::Sequential => BATCH_BYTES.next_multiple_of(chunk),
            };
            steps(0..entry.tensor.byte_len(), step).map(move |range| (index, range))
        });
        let mut jobs = jobs.peekable();
        while jobs.peek().is_some() {
            let mut batch = Vec::new();
            let mut len = 0;
            while let Some((index, range)) = jobs.next_if(|_| len < BATCH_BYTES) {
                len += range.end - range.start;
                batch.push((index, range));
            }
            // The whole batch is fetched side by side, however few the threads.
            batch.iter().for_each(|(index, range)| entries[*index].tensor.expect(range.clone()));
            let read = self.map(&batch, |(index, range)| {
                let mut all = Vec::with_capacity((range.end - range.start) as usize);
                self.chunks(entries[*index], range.clone(), meter, |_, bytes| {
                    all.extend_from_slice(bytes);
                    Ok(())
                })?;
                Ok(all)
            })?;
            for ((index, range), bytes) in batch.into_iter().zip(read) {
                take(index, range.start, &bytes)?;
            }
        }
        Ok(())
    }
}
