//! Reads at any position of a compressed record or chunk.
//!
//! Forward reads continue one stream. Going back means starting again, so a record that keeps
//! being read backwards, as a strided tensor is, is inflated once into a temporary file.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::{Codec, Stream, spill_error};
use crate::error::{Error, Result};
use crate::source::sys::Positional;
use crate::source::{Span, lock};

/// Enough for a header, a sample and one pass to come before the last.
const MAX_RESTARTS: u32 = 4;
/// A stream that has come no further is dropped after the read: its buffers outweigh the restart.
const CHEAP_BYTES: u64 = 16 << 10;
/// Further archives share a temporary file, so that hundreds need no more descriptors.
const MAX_SCRATCH_FILES: usize = 4;

/// Those that some archive still uses.
static SCRATCH_FILES: Mutex<Vec<Weak<Scratch>>> = Mutex::new(Vec::new());

struct Scratch {
    file: File,
    len: AtomicU64,
    /// The process that made it. A fork would count `len` apart, and write over its records.
    owner: u32,
}

impl Scratch {
    fn obtain() -> Result<Arc<Self>> {
        let (mut files, owner) = (lock(&SCRATCH_FILES), std::process::id());
        files.retain(|file| file.upgrade().is_some_and(|file| file.owner == owner));
        if let Some(shared) = files.get(MAX_SCRATCH_FILES - 1).and_then(Weak::upgrade) {
            return Ok(shared);
        }
        let file = tempfile::tempfile().map_err(spill_error)?;
        let scratch = Arc::new(Self { file, len: AtomicU64::new(0), owner });
        files.push(Arc::downgrade(&scratch));
        Ok(scratch)
    }
}

/// One temporary file for all the spilled records of an archive.
#[derive(Default)]
pub struct Spill(OnceLock<Result<Arc<Scratch>>>);

impl Spill {
    fn scratch(&self) -> Result<&Scratch> {
        self.0.get_or_init(Scratch::obtain).as_deref().map_err(Error::clone)
    }

    /// Copies in `len` bytes of `stream`, and returns where they start.
    fn take(&self, stream: &mut Stream, len: u64) -> Result<u64> {
        let Scratch { file, len: used, .. } = self.scratch()?;
        let start = used.fetch_add(len, Ordering::Relaxed);
        let mut buffer = vec![0; len.min(1 << 20) as usize];
        while stream.position < len {
            let at = stream.position;
            let part = &mut buffer[..(len - at).min(1 << 20) as usize];
            stream.read_at(at, part)?;
            file.write_all_at(part, start + at).map_err(spill_error)?;
        }
        Ok(start)
    }
}

pub struct Inflater {
    codec: Codec,
    /// What the stream must hold in all, where nothing else vouches for it.
    whole_len: Option<u64>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    stream: Option<Box<Stream>>,
    starts: u32,
    spilled_at: Option<u64>,
}

impl Inflater {
    /// For a record of a zip archive, which has a checksum of its own.
    pub fn of_a_record() -> Self {
        Self { codec: Codec::Deflate, whole_len: None, state: Mutex::default() }
    }

    pub fn of_exactly(codec: Codec, whole_len: u64) -> Self {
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
        let stream = state.stream.take().filter(|stream| stream.position <= offset);
        if stream.is_none() && state.spilled_at.is_none() {
            state.starts += 1;
            if state.starts > MAX_RESTARTS {
                let mut stream = Stream::new(self.codec, body)?;
                let start = spill.take(&mut stream, len)?;
                self.finish(&mut stream)?;
                state.spilled_at = Some(start);
            }
        }
        if let Some(start) = state.spilled_at {
            return spill
                .scratch()?
                .file
                .read_exact_at(buffer, start + offset)
                .map_err(spill_error);
        }
        let mut stream = stream.map_or_else(|| Stream::new(self.codec, body).map(Box::new), Ok)?;
        stream.read_at(offset, buffer)?;
        if stream.position == len {
            self.finish(&mut stream)?;
        }
        if stream.position <= CHEAP_BYTES {
            state.starts -= 1;
        } else if stream.position < len {
            state.stream = Some(stream);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_archives_spill_into_few_files() {
        let spills: Vec<Spill> = (0..100).map(|_| Spill::default()).collect();
        let spilled = |(spill, byte): (&Spill, u8)| {
            // A deflate stream of one stored block, with one byte.
            let body = Span::new_bytes([1, 1, 0, 0xfe, 0xff, byte]);
            spill.take(&mut Stream::new(Codec::Deflate, &body).unwrap(), 1).unwrap()
        };
        let starts: Vec<u64> = spills.iter().zip(0..).map(spilled).collect();
        for ((spill, start), expected) in spills.iter().zip(starts).zip(0..) {
            let mut byte = [0];
            spill.scratch().unwrap().file.read_exact_at(&mut byte, start).unwrap();
            assert_eq!(byte, [expected]);
        }
        let files = spills.iter().map(|spill| std::ptr::from_ref(spill.scratch().unwrap()));
        assert!(files.collect::<foldhash::HashSet<_>>().len() <= MAX_SCRATCH_FILES);
    }
}
