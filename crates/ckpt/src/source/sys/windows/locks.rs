//! Locks, as files that are open and that no other may open for writing.
//!
//! `File::lock` will not do: on Windows it also keeps out those who only read.

use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::os::windows::fs::OpenOptionsExt;
use std::path::Path;

use super::ERROR_SHARING_VIOLATION;
use crate::source::sys::FolderLock;

const FILE_SHARE_READ: u32 = 0x1;
const FILE_SHARE_DELETE: u32 = 0x4;
const FILE_FLAG_DELETE_ON_CLOSE: u32 = 0x0400_0000;
/// The empty file that stands for its folder's lock. It goes with its process.
const FOLDER_LOCK: &str = ".ckpt-lock";

/// Makes a new file, locked. Like any other, it gets its permissions from its folder.
pub fn create_locked(path: &Path, _models: &[&Metadata]) -> io::Result<File> {
    barring_writers().write(true).create_new(true).open(path)
}

/// Opens a file for writing and locks it, or gives `None` if another has it locked.
pub fn open_locked(path: &Path) -> io::Result<Option<File>> {
    unless_locked(barring_writers().write(true).open(path))
}

pub fn is_locked(path: &Path) -> bool {
    matches!(unless_locked(barring_writers().read(true).open(path)), Ok(None))
}

/// `None` if another has the folder locked.
pub fn lock_folder(folder: &Path) -> io::Result<Option<FolderLock>> {
    let mut options = barring_writers();
    options.write(true).create(true).custom_flags(FILE_FLAG_DELETE_ON_CLOSE);
    let file = unless_locked(options.open(folder.join(FOLDER_LOCK)))?;
    Ok(file.map(|file| FolderLock { _file: file }))
}

fn barring_writers() -> OpenOptions {
    let mut options = File::options();
    options.share_mode(FILE_SHARE_READ | FILE_SHARE_DELETE);
    options
}

fn unless_locked(opened: io::Result<File>) -> io::Result<Option<File>> {
    match opened {
        Err(error) if error.raw_os_error() == Some(ERROR_SHARING_VIOLATION) => Ok(None),
        opened => opened.map(Some),
    }
}
