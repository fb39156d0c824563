//! What a gzip or zstd file holds, read at any position.
//!
//! The start is kept in memory, and reads that go forward continue one stream. The first read that
//! goes back starts it again, and from then on, all that is decoded goes to a temporary file.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use super::{Codec, Stream, frames, spill_error};
use crate::error::{Error, ErrorKind, Result};
use crate::source::sys::Positional;
use crate::source::{Source, Span, interrupt, lock};

/// Enough for most headers, and for the whole of a small file.
const HEAD_BYTES: u64 = 4 << 20;
const STEP_BYTES: usize = 1 << 20;
/// A file may expand to this, plus [`EXPANSION_FACTOR`] times its size. Weights hardly compress.
const EXPANSION_ALLOWANCE: u64 = 1 << 30;
const EXPANSION_FACTOR: u64 = 100;

/// Fails if `len` is too many bytes to come out of `file`.
pub fn require_modest_expansion(file: &Span, len: u64) -> Result<()> {
    let stored = file.stored_len();
    let limit = stored.saturating_mul(EXPANSION_FACTOR).saturating_add(EXPANSION_ALLOWANCE);
    if len > limit {
        let message = format!("its {stored} bytes expand to more than the limit of {limit} bytes");
        return Err(Error::unsupported(message).with_help("if you trust the file, unpack it first"));
    }
    Ok(())
}

/// What `file` holds. `needs_seeking` takes the start of that, and says whether even a listing goes
/// back and forth in it.
pub fn decompressed(file: &Span, codec: Codec, needs_seeking: fn(&[u8]) -> bool) -> Result<Span> {
    let head = codec.decode(file, HEAD_BYTES)?;
    let mut source = Decompressed {
        file: file.clone(),
        codec,
        len: head.len() as u64,
        head,
        progress: Mutex::default(),
        copy: OnceLock::new(),
        copied: AtomicU64::new(0),
    };
    if source.len < HEAD_BYTES {
        lock(&source.progress).outcome = Some(Ok(()));
    } else if codec == Codec::Zstd
        && let Some(len) = frames::stated_len(file)?.filter(|len| *len > HEAD_BYTES)
    {
        require_modest_expansion(file, len)?;
        source.len = len;
    } else {
        if needs_seeking(&source.head) {
            source.start_a_copy()?;
        }
        source.len = source.measure()?;
    }
    Ok(Span::whole(Arc::new(source)))
}

struct Decompressed {
    file: Span,
    codec: Codec,
    len: u64,
    head: Vec<u8>,
    progress: Mutex<Decompression>,
    copy: OnceLock<File>,
    /// How much of the copy is written.
    copied: AtomicU64,
}

#[derive(Default)]
struct Decompression {
    stream: Option<Stream>,
    /// Known once a stream has come to the end, or to damage.
    outcome: Option<Result<()>>,
}

impl Decompressed {
    fn start_a_copy(&self) -> Result<()> {
        let copy = tempfile::tempfile().map_err(spill_error)?;
        self.copy.get_or_init(|| copy);
        Ok(())
    }

    /// Goes through all of it, for a length that nothing states.
    fn measure(&self) -> Result<u64> {
        let mut stream = Stream::new(self.codec, &self.file)?;
        let mut buffer = vec![0; STEP_BYTES];
        while self.step(&mut stream, &mut buffer)? > 0 {
            require_modest_expansion(&self.file, stream.position)?;
        }
        lock(&self.progress).outcome = Some(Ok(()));
        Ok(stream.position)
    }

    /// As [`Stream::read`], keeping the bytes if there is a copy.
    fn step(&self, stream: &mut Stream, buffer: &mut [u8]) -> Result<usize> {
        if interrupt::is_requested() {
            return Err(Error::new(ErrorKind::Cancelled, "cancelled"));
        }
        let start = stream.position;
        let len = stream.read(buffer)?;
        if let Some(copy) = self.copy.get() {
            copy.write_all_at(&buffer[..len], start).map_err(spill_error)?;
            self.copied.fetch_max(stream.position, Ordering::Release);
        }
        Ok(len)
    }

    /// Takes `stream` to `offset`, and then through `buffer`.
    fn advance(&self, stream: &mut Stream, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let mut passed = vec![0; (offset - stream.position).min(STEP_BYTES as u64) as usize];
        while stream.position < offset {
            let len = (offset - stream.position).min(STEP_BYTES as u64) as usize;
            if self.step(stream, &mut passed[..len])? == 0 {
                break;
            }
        }
        self.step(stream, buffer)?;
        if stream.position == self.len || stream.position < offset + buffer.len() as u64 {
            stream.finish(self.len)?;
        }
        Ok(())
    }

    /// As [`Self::advance`], with the one stream, or a new one if there is none.
    fn decode(&self, progress: &mut Decompression, offset: u64, buffer: &mut [u8]) -> Result<()> {
        if let Some(Err(damage)) = &progress.outcome {
            return Err(damage.clone());
        }
        let fresh = || Stream::new(self.codec, &self.file);
        let mut stream = progress.stream.take().map_or_else(fresh, Ok)?;
        let result = self.advance(&mut stream, offset, buffer);
        if result
            .as_ref()
            .map_or_else(|it| !it.is_circumstantial(), |()| stream.position == self.len)
        {
            progress.outcome = Some(result.clone());
        }
        progress.stream = result.is_ok().then_some(stream);
        result
    }

    fn read_past_the_head(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let end = offset + buffer.len() as u64;
        let is_copied = || end <= self.copied.load(Ordering::Acquire);
        if !is_copied() {
            let mut progress = lock(&self.progress);
            if self.copy.get().is_none() {
                if progress.stream.as_ref().is_none_or(|stream| stream.position <= offset) {
                    return self.decode(&mut progress, offset, buffer);
                }
                self.start_a_copy()?;
                progress.stream = None;
            }
            if !is_copied() {
                self.decode(&mut progress, end, &mut [])?;
            }
        }
        self.copy.wait().read_exact_at(buffer, offset).map_err(spill_error)
    }
}

impl Source for Decompressed {
    fn file(&self) -> &str {
        self.file.file()
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let head = self.head.get(offset as usize..).unwrap_or_default();
        let (early, late) = buffer.split_at_mut(head.len().min(buffer.len()));
        early.copy_from_slice(&head[..early.len()]);
        if late.is_empty() {
            return Ok(());
        }
        self.read_past_the_head(offset + early.len() as u64, late)
    }

    fn is_sequential(&self) -> bool {
        true
    }

    fn compressed_len(&self) -> Option<u64> {
        Some(self.file.stored_len())
    }

    fn verify(&self) -> Result<()> {
        let mut progress = lock(&self.progress);
        progress.outcome.clone().unwrap_or_else(|| self.decode(&mut progress, self.len, &mut []))
    }

    fn revision(&self) -> Option<String> {
        self.file.revision()
    }

    fn require_current(&self) -> Result<()> {
        self.file.require_current()
    }

    fn require_unchanged(&self) -> Result<()> {
        self.file.require_unchanged()
    }
}
