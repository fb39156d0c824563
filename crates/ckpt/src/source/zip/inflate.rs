//! Reads at any position of a deflated record.
//!
//! Forward reads continue one stream. Going back means starting again, so a record that keeps
//! being read backwards, as a strided tensor is, is inflated once into a temporary file.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};

use flate2::bufread::DeflateDecoder;

use crate::error::{Error, ErrorKind, Result};
use crate::source::{Reader, Span, lock};

/// Enough for a header, a sample and one pass to come before the last.
const MAX_RESTARTS: u32 = 4;
/// A stream that has come no further is dropped after the read: its buffers outweigh the restart.
const CHEAP_BYTES: u64 = 16 << 10;

/// One temporary file for all the spilled records of an archive.
#[derive(Default)]
pub struct Spill {
    file: OnceLock<Result<File>>,
    len: AtomicU64,
}

impl Spill {
    fn file(&self) -> Result<&File> {
        let file = self.file.get_or_init(|| tempfile::tempfile().map_err(spill_error));
        file.as_ref().map_err(Error::clone)
    }

    /// Copies in `len` bytes of `stream`, and returns where they start.
    fn take(&self, mut stream: Stream, len: u64) -> Result<u64> {
        let (file, start) = (self.file()?, self.len.fetch_add(len, Ordering::Relaxed));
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

#[derive(Default)]
pub struct Inflater(Mutex<State>);

#[derive(Default)]
struct State {
    stream: Option<Box<Stream>>,
    starts: u32,
    spilled_at: Option<u64>,
}

impl Inflater {
    /// Reads from the `len` bytes that `body` inflates to.
    pub fn read_at(
        &self,
        body: &Span,
        len: u64,
        spill: &Spill,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<()> {
        let mut state = lock(&self.0);
        let stream = state.stream.take().filter(|stream| stream.position <= offset);
        if stream.is_none() && state.spilled_at.is_none() {
            state.starts += 1;
            if state.starts > MAX_RESTARTS {
                state.spilled_at = Some(spill.take(Stream::new(body), len)?);
            }
        }
        if let Some(start) = state.spilled_at {
            return spill.file()?.read_exact_at(buffer, start + offset).map_err(spill_error);
        }
        let mut stream = stream.unwrap_or_else(|| Box::new(Stream::new(body)));
        stream.read_at(offset, buffer)?;
        if stream.position <= CHEAP_BYTES {
            state.starts -= 1;
        } else if stream.position < len {
            state.stream = Some(stream);
        }
        Ok(())
    }
}

struct Stream {
    decoder: DeflateDecoder<BufReader<Reader>>,
    position: u64,
}

impl Stream {
    fn new(body: &Span) -> Self {
        Self { decoder: DeflateDecoder::new(Reader::buffered(body.clone())), position: 0 }
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let skipped = &mut (&mut self.decoder).take(offset - self.position);
        io::copy(skipped, &mut io::sink()).and_then(|_| self.decoder.read_exact(buffer)).map_err(
            |error| {
                error.downcast().unwrap_or_else(|error| {
                    Error::damaged(format!("a compressed record is corrupt: {error}"))
                })
            },
        )?;
        self.position = offset + buffer.len() as u64;
        Ok(())
    }
}

fn spill_error(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot inflate a record to a temporary file: {error}"))
        .with_help("set TMPDIR to a folder with enough room")
}
