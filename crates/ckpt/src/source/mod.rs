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
mod span;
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
pub use span::Span;

use crate::error::{Error, Result};

/// The most that a header, an index or a pickle may take. Anything real is far below it.
pub const MAX_HEADER_BYTES: u64 = 2 << 30;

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

/// Locks a mutex whose data stays valid even if another thread panicked while holding it.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
