//! Spelling and changing the names of files.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags};

/// Whether a file that is open can stand in the way of a rename.
pub const OPEN_FILES_BLOCK_RENAMES: bool = false;

/// The inverse of `OsStr::as_encoded_bytes`.
pub fn name_from_bytes(bytes: Vec<u8>) -> OsString {
    OsString::from_vec(bytes)
}

/// The same path, with `/` between its parts.
pub fn with_slashes(path: PathBuf) -> PathBuf {
    path
}

/// Takes the place of any file at `to`, in one step.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    std::fs::rename(from, to)
}

/// Renames `name` in `folder`, and fails if `folder` is a link.
pub fn rename_unfollowed(folder: &Path, name: &OsStr, to: &Path) -> io::Result<()> {
    let flags = OFlags::NOFOLLOW | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = rustix::fs::open(folder, flags, Mode::empty())?;
    Ok(rustix::fs::renameat(folder, name, CWD, to)?)
}
