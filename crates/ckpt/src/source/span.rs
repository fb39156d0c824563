//! A range of a source, which is how everything else reads bytes.

use std::sync::Arc;

use super::{MAX_HEADER_BYTES, Source, zip};
use crate::error::{Error, Result};

/// Compressed metadata may inflate to this, plus [`INFLATION_FACTOR`] times its stored size.
const INFLATION_ALLOWANCE: u64 = 4 << 20;
const INFLATION_FACTOR: u64 = 32;

/// A range of a source. Cloning one copies no bytes.
#[derive(Clone)]
pub struct Span {
    pub(super) source: Arc<dyn Source>,
    pub(super) offset: u64,
    pub(super) len: u64,
}

impl Span {
    pub fn whole(source: Arc<dyn Source>) -> Self {
        Self { len: source.len(), source, offset: 0 }
    }

    /// Bytes in memory that came from `file`.
    pub fn memory(file: &Arc<str>, bytes: impl Into<Box<[u8]>>) -> Self {
        Self::whole(Arc::new(InMemory {
            file: file.clone(),
            bytes: bytes.into(),
            compressed_len: None,
        }))
    }

    /// Bytes that come from no file.
    pub fn new_bytes(bytes: impl Into<Box<[u8]>>) -> Self {
        Self::memory(&"".into(), bytes)
    }

    pub fn file(&self) -> &str {
        self.source.file()
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_sequential(&self) -> bool {
        self.source.is_sequential()
    }

    pub fn is_writable(&self) -> bool {
        self.source.is_writable()
    }

    pub fn source_len(&self) -> u64 {
        self.source.len()
    }

    /// Verifies all of its source, and not only this range.
    pub fn verify(&self) -> Result<()> {
        self.source.verify().map_err(|error| error.in_file(self.file()))
    }

    pub fn checksum(&self) -> Option<(u64, &zip::Crc)> {
        self.source.checksum()
    }

    pub fn revision(&self) -> Option<String> {
        self.source.revision()
    }

    pub fn require_current(&self) -> Result<()> {
        self.source.require_current().map_err(|error| error.in_file(self.file()))
    }

    pub fn require_unchanged(&self) -> Result<()> {
        self.source.require_unchanged().map_err(|error| error.in_file(self.file()))
    }

    /// An identity of the source, and where in it this starts.
    pub fn place(&self) -> (usize, u64) {
        (Arc::as_ptr(&self.source).addr(), self.offset)
    }

    /// A part of this span. A file that does not reach that far is truncated.
    pub fn slice(&self, offset: u64, len: u64) -> Result<Self> {
        self.require(offset, len)?;
        Ok(Self { source: self.source.clone(), offset: self.offset + offset, len })
    }

    /// Everything from `offset` on.
    pub fn tail(&self, offset: u64) -> Result<Self> {
        self.slice(offset, self.len.saturating_sub(offset))
    }

    /// Fails, saying how much is missing, unless `len` bytes follow `offset`.
    pub fn require(&self, offset: u64, len: u64) -> Result<()> {
        let (has, needs) = (self.len, u128::from(offset) + u128::from(len));
        if needs <= has.into() {
            return Ok(());
        }
        let missing = needs - u128::from(has);
        let detail = format!("it has {has} bytes and needs {needs}, so {missing} are missing");
        Err(Error::truncated(detail).in_file(self.file()))
    }

    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.require(offset, buffer.len() as u64)?;
        self.source
            .read_at(self.offset + offset, buffer)
            .map_err(|error| error.in_file(self.file()))
    }

    /// Says that what it has of `len` bytes from `offset` is about to be read.
    pub fn expect(&self, offset: u64, len: u64) {
        let [start, end] = [offset, offset.saturating_add(len)].map(|at| at.min(self.len));
        self.source.expect(self.offset + start..self.offset + end);
    }

    /// Hands `take` all the bytes in order, a part at a time, each with its offset.
    pub fn for_each_part(&self, mut take: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        const PART: usize = 1 << 20;
        let mut buffer = vec![0; self.len.min(PART as u64) as usize];
        (0..self.len).step_by(PART).try_for_each(|offset| {
            let part = &mut buffer[..(self.len - offset).min(PART as u64) as usize];
            self.read_at(offset, part).and_then(|()| take(offset, part))
        })
    }

    pub fn crc(&self) -> Result<u32> {
        let mut hasher = crc32fast::Hasher::new();
        self.for_each_part(|_, bytes| {
            hasher.update(bytes);
            Ok(())
        })?;
        Ok(hasher.finalize())
    }

    /// Up to `limit` bytes from the start.
    pub fn head(&self, limit: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len.min(limit as u64) as usize];
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// All the bytes, for things of a header's size.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        if self.len > MAX_HEADER_BYTES {
            let message = format!("{} bytes of metadata is over the limit of 2 GiB", self.len);
            return Err(Error::unsupported(message).in_file(self.file()));
        }
        // One wrong byte in a length can ask for gigabytes, and a failed allocation would abort.
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(self.len as usize).map_err(|_| {
            let message = format!("{} bytes of metadata do not fit in memory", self.len);
            Error::new(crate::ErrorKind::Io, message).in_file(self.file())
        })?;
        bytes.resize(self.len as usize, 0);
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// As [`Self::to_vec`], for a header or a pickle that may be compressed.
    pub fn metadata(&self) -> Result<Vec<u8>> {
        if self.len > self.metadata_limit() { Err(self.too_much_metadata()) } else { self.to_vec() }
    }

    /// [`Self::metadata`] as a span. Reading a record whole checks its CRC before anything in it is
    /// believed, and spares a compressed one any seeking.
    pub fn loaded(&self) -> Result<Self> {
        let file = self.file().into();
        let compressed_len = self.source.compressed_len();
        Ok(Self::whole(Arc::new(InMemory { file, bytes: self.metadata()?.into(), compressed_len })))
    }

    /// The most bytes that this takes in its file.
    pub fn stored_len(&self) -> u64 {
        self.source.compressed_len().map_or(self.len, |compressed| compressed.min(self.len))
    }

    /// How many of these bytes may be parsed. Parsed, each can take dozens in memory.
    pub fn metadata_limit(&self) -> u64 {
        let stored = self.source.compressed_len().unwrap_or(u64::MAX).min(MAX_HEADER_BYTES);
        (INFLATION_ALLOWANCE + INFLATION_FACTOR * stored).min(MAX_HEADER_BYTES)
    }

    /// The error for passing [`Self::metadata_limit`].
    pub fn too_much_metadata(&self) -> Error {
        let error = match (self.source.compressed_len(), self.metadata_limit()) {
            (Some(stored), limit @ ..MAX_HEADER_BYTES) => Error::unsupported(format!(
                "a record of {stored} bytes inflates to more than the limit of {limit} bytes of metadata"
            ))
            .with_help("if you trust the file, zip it again with no compression (`zip -0`)"),
            _ => Error::unsupported("its header or pickle is over the limit of 2 GiB"),
        };
        error.in_file(self.file())
    }
}

struct InMemory {
    file: Arc<str>,
    bytes: Box<[u8]>,
    /// That of the record which the bytes were inflated from.
    compressed_len: Option<u64>,
}

impl Source for InMemory {
    fn file(&self) -> &str {
        &self.file
    }

    fn len(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(&self.bytes[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn compressed_len(&self) -> Option<u64> {
        self.compressed_len
    }
}
