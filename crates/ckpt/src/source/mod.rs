//! Where bytes come from and go to. Nothing outside this folder touches the file system.

mod archive;
pub mod case;
mod compose;
pub mod compressed;
pub mod crc32c;
mod descriptors;
pub mod interrupt;
pub mod journal;
pub mod ledger;
mod local;
mod location;
pub mod name;
pub mod output;
mod overlay;
pub mod pause;
mod reader;
#[cfg(feature = "remote")]
mod remote;
pub mod removal;
pub mod share;
mod sink;
pub mod sys;
pub mod traffic;
pub mod url;
pub mod zip;

use std::path::Path;
use std::sync::Arc;

pub use descriptors::keep_many_files_open;
pub use location::{Listing, Location};
pub use overlay::{Overlay, Write};
pub use reader::Reader;
#[cfg(feature = "remote")]
pub use remote::Uploads;
pub use sink::Sink;

use crate::error::{Error, Result};

/// The most that a header, an index or a pickle may take. Anything real is far below it.
pub const MAX_HEADER_BYTES: u64 = 2 << 30;
/// Compressed metadata may inflate to this, plus [`INFLATION_FACTOR`] times its stored size.
const INFLATION_ALLOWANCE: u64 = 4 << 20;
const INFLATION_FACTOR: u64 = 32;

/// A run of bytes that any thread can read at any position: a file, or a record inside one.
pub trait Source: Send + Sync {
    /// The file that the bytes are in, as messages should name it.
    fn file(&self) -> &str;

    fn len(&self) -> u64;

    /// Fills all of `buffer` from `offset`.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;

    /// Says that `range` is about to be read, so that a distant source can start on it.
    fn expect(&self, _range: std::ops::Range<u64>) {}

    /// Whether reading out of order is costly, as in a compressed stream.
    fn is_sequential(&self) -> bool {
        false
    }

    /// The bytes that it takes in its file, if it is compressed.
    fn compressed_len(&self) -> Option<u64> {
        None
    }

    /// Whether the bytes lie in a file as they are, so that they can be overwritten there, or in a
    /// copy of it.
    fn is_writable(&self) -> bool {
        false
    }

    /// For a source inside another, the writes to that one which carry out `changes` to this one.
    fn pass_on(&self, _changes: &Overlay) -> Result<Option<Vec<Write>>> {
        Ok(None)
    }

    /// Reads whatever its checksum still needs, if it has one, and fails unless that holds.
    fn verify(&self) -> Result<()> {
        Ok(())
    }

    /// For a record with a checksum: its offset in its file, and what has been seen of it.
    fn checksum(&self) -> Option<(u64, &zip::Crc)> {
        None
    }

    /// This, if it is a file on the local disk and not something within one.
    fn as_disk_file(&self) -> Option<&local::DiskFile> {
        None
    }

    /// For a file, text that changes when it does, and is the same from every machine.
    fn revision(&self) -> Option<String> {
        None
    }

    /// Fails unless the path that the file was opened by still leads to it, as it was.
    fn require_current(&self) -> Result<()> {
        Ok(())
    }

    /// Fails if the file has been written to, or another put in its place. It may be gone.
    fn require_unchanged(&self) -> Result<()> {
        Ok(())
    }
}

/// Is told of each so many bytes of a long job, and stops it by failing.
pub type Tick<'a> = &'a dyn Fn(u64) -> Result<()>;

/// A tree of files, such as a disk.
pub trait Store: Send + Sync {
    /// What is at `path`, following links, or `None` if nothing is.
    fn kind(&self, path: &Path) -> Result<Option<Kind>>;

    /// The names in a folder, in any order.
    fn list(&self, folder: &Path) -> Result<Vec<(String, Kind)>>;

    fn open(&self, path: &Path) -> Result<Arc<dyn Source>>;

    /// The one spelling of a path that exists, with links resolved.
    fn canonical(&self, path: &Path) -> Option<std::path::PathBuf>;

    /// Whether `path` is an archive that is read as a folder, or is inside one.
    fn is_in_an_archive(&self, _path: &Path) -> bool {
        false
    }

    /// The URL of `path` at the version that is being read, in a store that has versions.
    fn pinned_url(&self, _path: &Path) -> Option<String> {
        None
    }

    /// How many times a server has failed to give what was asked for, and the last of them.
    fn last_failure(&self) -> Option<(u64, Error)> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Folder,
}

/// A range of a source. Cloning one copies no bytes.
#[derive(Clone)]
pub struct Span {
    source: Arc<dyn Source>,
    offset: u64,
    len: u64,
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

/// Locks a mutex whose data stays valid even if another thread panicked while holding it.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
