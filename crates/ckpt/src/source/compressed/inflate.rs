//! Reads at any position of a compressed record or chunk.
//!
//! Forward reads continue one stream. Going back means starting again, so a record that keeps
//! being read backwards, as a strided tensor is, is inflated once into a temporary file.

use std::sync::{Arc, Mutex};

use super::spill::{Spill, Spilled};
use super::{Codec, Stream};
use crate::error::Result;
use crate::source::{Source, Span, lock};

/// Enough for a header, a sample and one pass to come before the last.
const MAX_RESTARTS: u32 = 4;
/// A stream that has come no further is dropped after the read: its buffers outweigh the restart.
const CHEAP_BYTES: u64 = 16 << 10;
/// An array that is cut into columns has all its chunks read side by side, and each stream holds
/// about a megabyte. Further chunks are spilled until they have been read to their ends.
const MAX_WAITING_STREAMS: usize = 96;

pub struct Inflater {
    codec: Codec,
    /// For a chunk, what the stream must hold in all, since nothing else vouches for it.
    whole_len: Option<u64>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// With a clone of the spill's `waiting_streams`.
    stream: Option<(Box<Stream>, Arc<()>)>,
    starts: u32,
    spilled: Option<Spilled>,
}

impl Inflater {
    /// For a record of a zip archive, which has a checksum of its own.
    pub fn of_a_record() -> Self {
        Self { codec: Codec::Deflate, whole_len: None, state: Mutex::default() }
    }

    pub fn of_a_chunk(codec: Codec, whole_len: u64) -> Self {
        Self { codec, whole_len: Some(whole_len), state: Mutex::default() }
    }

    fn finish(&self, stream: &mut Stream) -> Result<()> {
        self.whole_len.map_or(Ok(()), |len| stream.finish(len))
    }

    /// Reads from the first `len` bytes that `body` inflates to.
    pub fn read_at(
        &self,
        body: &Span,
        len: u64,
        spill: &Spill,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<()> {
        let mut state = lock(&self.state);
        let end = offset + buffer.len() as u64;
        let would_wait = CHEAP_BYTES < end && end < len;
        let stream = state.stream.take().map(|(stream, _)| stream);
        let stream = stream.filter(|stream| stream.position <= offset);
        state.spilled.take_if(|spilled| !spilled.is_ours());
        if stream.is_none() && state.spilled.is_none() {
            state.starts += u32::from(end > CHEAP_BYTES);
            let is_crowded = self.whole_len.is_some()
                && Arc::strong_count(&spill.waiting_streams) > MAX_WAITING_STREAMS;
            if state.starts > MAX_RESTARTS || would_wait && is_crowded {
                let mut stream = Stream::new(self.codec, body)?;
                let spilled = spill.take(&mut stream, len)?;
                self.finish(&mut stream)?;
                state.spilled = Some(spilled);
            }
        }
        if let Some(spilled) = &state.spilled {
            spilled.read_at(offset, buffer)?;
            let is_done_with = end == len && state.starts <= MAX_RESTARTS;
            if is_done_with && let Some(spilled) = state.spilled.take() {
                spilled.release();
            }
            return Ok(());
        }
        let mut stream = stream.map_or_else(|| Stream::new(self.codec, body).map(Box::new), Ok)?;
        stream.read_at(offset, buffer)?;
        if end == len {
            self.finish(&mut stream)?;
        } else if would_wait {
            state.stream = Some((stream, spill.waiting_streams.clone()));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::Compression;
    use flate2::write::ZlibEncoder;

    use super::*;

    #[test]
    fn few_of_many_chunks_that_are_read_side_by_side_keep_a_stream() {
        const HALF: u64 = CHEAP_BYTES + 1;
        let chunk = |number: u8| {
            let mut encoder = ZlibEncoder::new(Vec::new(), Compression::none());
            encoder
                .write_all(&[[number; HALF as usize], [!number; HALF as usize]].concat())
                .unwrap();
            let body = Span::new_bytes(encoder.finish().unwrap());
            (number, body, Inflater::of_a_chunk(Codec::Zlib, 2 * HALF))
        };
        let chunks = Vec::from_iter((0..150).map(chunk));
        let spill = Spill::default();
        let mut buffer = [0; HALF as usize];
        for offset in [0, HALF, 0, HALF] {
            for (number, body, inflater) in &chunks {
                inflater.read_at(body, 2 * HALF, &spill, offset, &mut buffer).unwrap();
                assert!(buffer == [if offset == 0 { *number } else { !*number }; HALF as usize]);
            }
            let waiting = Arc::strong_count(&spill.waiting_streams) - 1;
            assert_eq!(waiting, if offset == 0 { MAX_WAITING_STREAMS } else { 0 });
        }
    }
}
