//! Advisory locks. Some cluster file systems have none, and there every attempt succeeds.

use std::fs::{File, Metadata, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use crate::source::sys::FolderLock;

/// Makes a new file, locked, that is as private as each of `models`.
pub fn create_locked(path: &Path, models: &[&Metadata]) -> io::Result<File> {
    let mode = models.iter().fold(0o666, |mode, model| mode & model.mode());
    let file = File::options().write(true).create_new(true).mode(mode | 0o600).open(path)?;
    let _ = file.lock();
    Ok(file)
}

/// Opens a file for writing and locks it, or gives `None` if another has it locked.
pub fn open_locked(path: &Path) -> io::Result<Option<File>> {
    File::options().write(true).open(path).map(locked)
}

pub fn is_locked(path: &Path) -> bool {
    File::open(path)
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// `None` if another has the folder locked.
pub fn lock_folder(folder: &Path) -> io::Result<Option<FolderLock>> {
    Ok(locked(File::open(folder)?).map(|file| FolderLock { _file: file }))
}

fn locked(file: File) -> Option<File> {
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => None,
        _ => Some(file),
    }
}
