//! The contents of files, and what is known of them.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;

use crate::source::Kind;
use crate::source::sys::{Inode, Positional, Stat};

impl Stat {
    pub fn of(file: &File) -> io::Result<Self> {
        file.metadata().map(Self::new)
    }

    pub fn at(path: &Path) -> io::Result<Self> {
        fs::metadata(path).map(Self::new)
    }

    /// As [`Self::at`], but of a link itself.
    pub fn unfollowed(path: &Path) -> io::Result<Self> {
        fs::symlink_metadata(path).map(Self::new)
    }

    fn new(metadata: Metadata) -> Self {
        Self {
            inode: Inode { device: metadata.dev(), number: metadata.ino() },
            links: metadata.nlink(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            metadata,
        }
    }
}

impl Positional for File {
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        FileExt::read_exact_at(self, buffer, offset)
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        FileExt::write_all_at(self, bytes, offset)
    }
}

/// Waits until a file is on the disk itself.
pub fn sync(file: &File) -> io::Result<()> {
    // On macOS, `sync_all` is `F_FULLFSYNC`, which empties the drive's own cache too. Network
    // shares refuse that, and `fsync` is then the most that can be had.
    let is_refused = |error: &io::Error| {
        let refusals = [Errno::NOTSUP, Errno::INVAL, Errno::NOTTY];
        Errno::from_io_error(error).is_some_and(|errno| refusals.contains(&errno))
    };
    match file.sync_all() {
        Err(error) if cfg!(target_os = "macos") && is_refused(&error) => {
            Ok(rustix::fs::fsync(file)?)
        }
        synced => synced,
    }
}

/// As [`sync`], for a file or for the names in a folder.
pub fn sync_path(path: &Path) -> io::Result<()> {
    sync(&File::open(path)?)
}

/// Asks for room ahead of the writes. That only speeds them up, so a file system may decline.
pub fn reserve(file: &File, len: u64) {
    let _ = rustix::fs::fallocate(file, FallocateFlags::empty(), 0, len);
}

/// The first part of `range` that is not a hole. Where holes cannot be asked for, all is data.
pub fn next_data(file: &File, range: Range<u64>) -> Range<u64> {
    match rustix::fs::seek(file, SeekFrom::Data(range.start)) {
        Ok(start) => {
            let end = rustix::fs::seek(file, SeekFrom::Hole(start)).unwrap_or(range.end);
            start.min(range.end)..end.min(range.end)
        }
        Err(Errno::NXIO) => range.end..range.end,
        Err(_) => range,
    }
}

/// The bytes that the user may still write on the file system that `path` is on, if it says.
pub fn free_space(path: &Path) -> Option<u64> {
    // Some network file systems report no size at all.
    let disk = rustix::fs::statvfs(path).ok().filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// Whether two files in `folder` can share blocks, as on Btrfs and XFS. It is found by trying.
#[cfg(target_os = "linux")]
pub fn can_share_blocks(folder: &Path) -> bool {
    let clone_a_block = || -> io::Result<()> {
        let [from, to] = [tempfile::tempfile_in(folder)?, tempfile::tempfile_in(folder)?];
        io::Write::write_all(&mut &from, &[1; 4096])?;
        Ok(rustix::fs::ioctl_ficlone(&to, &from)?)
    };
    clone_a_block().is_ok()
}

/// Has the kernel copy the start of `range` to `offset`, and returns how much that was. It shares
/// the blocks if it can, and if both positions are at the start of one.
#[cfg(target_os = "linux")]
pub fn copy_range(from: &File, range: Range<u64>, to: &File, mut offset: u64) -> io::Result<u64> {
    let mut start = range.start;
    let len = (range.end - start) as usize;
    Ok(rustix::fs::copy_file_range(from, Some(&mut start), to, Some(&mut offset), len)? as u64)
}

/// APFS clones only whole files.
#[cfg(not(target_os = "linux"))]
pub fn can_share_blocks(_: &Path) -> bool {
    false
}

#[cfg(not(target_os = "linux"))]
pub fn copy_range(_: &File, _: Range<u64>, _: &File, _: u64) -> io::Result<u64> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Gives `replacement` the owner and the permissions of the file that it is to replace.
pub fn pass_on_ownership(old: &Metadata, replacement: &File) -> io::Result<()> {
    // Only root may give a file away, and only a member of a group may give it to that group.
    let _ = fchown(replacement, None, Some(old.gid()));
    let _ = fchown(replacement, Some(old.uid()), None);
    replacement.set_permissions(old.permissions())
}

/// Makes temporary files or folders with the usual permissions, in place of private ones.
pub fn ordinary_temporary(kind: Kind) -> tempfile::Builder<'static, 'static> {
    let mode = match kind {
        Kind::File => 0o666,
        Kind::Folder => 0o777,
    };
    let mut builder = tempfile::Builder::new();
    builder.permissions(Permissions::from_mode(mode));
    builder
}
