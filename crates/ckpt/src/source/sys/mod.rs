//! All that knows the operating system. `unix` and `windows` have the same items.
//!
//! | Guarantee | Unix | Windows |
//! |---|---|---|
//! | Reads and writes at a position | `pread`, `pwrite` | `ReadFile` and `WriteFile` with an offset |
//! | A file is known again | Its device and inode | Its volume and file index |
//! | Atomic replacement | `rename` | `MoveFileEx`, tried again while the file is in use |
//! | Syncs | `fsync`; `F_FULLFSYNC` on macOS | `FlushFileBuffers` |
//! | Locks that end with the process | `flock` | Opening a file so that no other may write it |
//! | Interrupts | `SIGINT`, `SIGTERM`, `SIGHUP` | Ctrl-C and Ctrl-Break |
//! | Shared blocks | `copy_file_range` on Linux | None |

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use std::fs::{File, Metadata};
use std::io;

#[cfg(unix)]
use self::unix as os;
#[cfg(windows)]
use self::windows as os;

pub use self::os::files::*;
pub use self::os::locks::*;
pub use self::os::names::*;
pub use self::os::process::*;
pub use self::os::signals;

/// What all the names of one file have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Inode {
    pub device: u64,
    number: u64,
}

/// A file's metadata, with the parts that std does not give on every system.
pub struct Stat {
    pub metadata: Metadata,
    pub inode: Inode,
    /// How many names it has.
    pub links: u64,
    /// Seconds since 1970, and nanoseconds.
    modified: (i64, i64),
}

/// Enough to notice that a path has come to mean other bytes.
#[derive(Clone, Copy, PartialEq)]
pub struct Identity {
    pub inode: Inode,
    pub modified: (i64, i64),
    pub len: u64,
}

impl Stat {
    pub fn identity(&self) -> Identity {
        Identity { inode: self.inode, modified: self.modified, len: self.metadata.len() }
    }
}

/// Reading and writing at a position, which several threads can do at once.
pub trait Positional {
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
}

/// The right to work in a folder, until this is dropped or the process ends.
pub struct FolderLock {
    _file: File,
}
