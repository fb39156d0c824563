//! The local disk.
//!
//! Reads are `pread`s and not a memory map, which would count against resident memory and turn a
//! file that shrinks into a signal. Handles are pooled, since a run can have thousands of files.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{fs, io, mem};

use foldhash::HashMap;

use super::descriptors::{self, Handle};
use super::sys::{self, Identity, Positional, Stat};
use super::{Kind, Source, Store, lock, name};
use crate::error::{Error, ErrorKind, Result};

/// How long an open file is taken to be unchanged. Asking at every read would slow the small ones.
const TRUSTED_FOR: Duration = Duration::from_millis(1);
/// Among more files than this, each waits longer for its turn, and is trusted for as much longer.
const FILES_IN_A_TURN: u32 = 128;

/// The open files of every disk, on a system where they must be closed before a rename.
static POOLS: Mutex<Vec<Weak<Handles>>> = Mutex::new(Vec::new());

pub struct Disk {
    handles: Arc<Handles>,
}

impl Default for Disk {
    fn default() -> Self {
        let handles = Arc::default();
        if sys::OPEN_FILES_BLOCK_RENAMES {
            let mut pools = lock(&POOLS);
            pools.retain(|pool| pool.strong_count() > 0);
            pools.push(Arc::downgrade(&handles));
        }
        Self { handles }
    }
}

/// Closes the files that nobody is reading, if they could stand in the way of a rename.
pub(super) fn make_way_for_rename() {
    if sys::OPEN_FILES_BLOCK_RENAMES {
        lock(&POOLS).iter().filter_map(Weak::upgrade).for_each(|pool| lock(&pool).clear());
    }
}

impl Store for Disk {
    fn kind(&self, path: &Path) -> Result<Option<Kind>> {
        use io::ErrorKind::{NotADirectory, NotFound};
        match fs::metadata(path) {
            Ok(metadata) => Ok(Some(if metadata.is_dir() { Kind::Folder } else { Kind::File })),
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
            Err(error) => Err(Error::io(error)),
        }
    }

    fn list(&self, folder: &Path) -> Result<Vec<(String, Kind)>> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            let kind = entry.file_type()?;
            let is_folder = kind.is_dir() || kind.is_symlink() && entry.path().is_dir();
            let name = name::to_text(entry.file_name());
            Ok((name, if is_folder { Kind::Folder } else { Kind::File }))
        };
        fs::read_dir(folder).and_then(|entries| entries.map(describe).collect()).map_err(Error::io)
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Source>> {
        let stat = Stat::at(path).map_err(|error| match fs::read_link(path) {
            Ok(target) if error.kind() == io::ErrorKind::NotFound => {
                Error::missing_file(format!("it links to {}, which is gone", target.display()))
                    .with_help("download the file again, or copy the folder with `cp -L`")
            }
            _ => Error::io(error),
        })?;
        // Opening a pipe would wait for ever, and it could not be read at an offset anyway.
        if !stat.metadata.is_file() {
            return Err(Error::new(ErrorKind::NotACheckpoint, "it is not a regular file")
                .with_help("checkpoints are read out of order; save the stream to a file first"));
        }
        Ok(Arc::new(DiskFile {
            name: path.display().to_string(),
            given: path.to_owned(),
            path: std::path::absolute(path).map_err(Error::io)?,
            identity: stat.identity(),
            handles: self.handles.clone(),
        }))
    }

    fn canonical(&self, path: &Path) -> Option<PathBuf> {
        fs::canonicalize(path).ok()
    }
}

/// The open files by [`DiskFile::key`], and when each was last seen unchanged.
type Handles = Mutex<HashMap<usize, (Arc<Handle>, Instant)>>;

pub struct DiskFile {
    name: String,
    /// The path that an edit writes to. If it is relative, it can come to mean another file.
    given: PathBuf,
    path: PathBuf,
    identity: Identity,
    handles: Arc<Handles>,
}

impl DiskFile {
    pub(super) fn device(&self) -> u64 {
        self.identity.inode.device
    }

    /// Its address, which the `Arc` around it keeps. Some shares give every file the same inode.
    fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub(super) fn handle(&self) -> Result<Arc<Handle>> {
        let handles = lock(&self.handles);
        let held = handles.get(&self.key()).cloned();
        let trusted_for = TRUSTED_FOR * (1 + handles.len() as u32 / FILES_IN_A_TURN);
        drop(handles);
        // With more files than the pool holds, each read opens one. No thread waits for another's.
        let file = match held {
            Some((file, checked)) if checked.elapsed() < trusted_for => return Ok(file),
            Some((file, _)) => file,
            None => {
                let opened = Handle::open(&self.path, || lock(&self.handles).clear());
                Arc::new(opened.map_err(Error::io)?)
            }
        };
        if Stat::of(&file).map_err(Error::io)?.identity() != self.identity {
            return Err(changed());
        }
        let mut handles = lock(&self.handles);
        handles.insert(self.key(), (file.clone(), Instant::now()));
        // Ranks' files are read in turn, so the one that was read longest ago is no better to close.
        let to_close = descriptors::are_too_many(handles.len()).then(|| mem::take(&mut *handles));
        drop(handles);
        drop(to_close);
        Ok(file)
    }
}

/// A file that stays open keeps its room on the disk, and on NFS its folder cannot be removed.
impl Drop for DiskFile {
    fn drop(&mut self) {
        let handle = lock(&self.handles).remove(&self.key());
        drop(handle);
    }
}

impl Source for DiskFile {
    fn file(&self) -> &str {
        &self.name
    }

    fn len(&self) -> u64 {
        self.identity.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.handle()?.read_exact_at(buffer, offset).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => changed(),
            _ => Error::io(error),
        })
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn as_disk_file(&self) -> Option<&DiskFile> {
        Some(self)
    }

    fn revision(&self) -> Option<String> {
        let (seconds, nanoseconds) = self.identity.modified;
        Some(format!("{seconds}.{nanoseconds:09}"))
    }

    fn require_current(&self) -> Result<()> {
        let now = Stat::at(&self.given).map_err(Error::io)?.identity();
        if now == self.identity { Ok(()) } else { Err(changed()) }
    }

    fn require_unchanged(&self) -> Result<()> {
        match Stat::at(&self.path) {
            Ok(now) if now.identity() != self.identity => Err(changed()),
            _ => Ok(()),
        }
    }
}

fn changed() -> Error {
    Error::new(ErrorKind::Io, "the file changed while it was being read")
        .with_help("wait until whatever is writing it has finished, and open it again")
}
