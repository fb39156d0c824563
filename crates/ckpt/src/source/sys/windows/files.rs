//! The contents of files, and what is known of them.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::windows::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use crate::source::Kind;
use crate::source::sys::{Inode, Positional, Stat};

/// Without it, a folder cannot be opened.
const FILE_FLAG_BACKUP_SEMANTICS: u32 = 0x0200_0000;
const FILE_FLAG_OPEN_REPARSE_POINT: u32 = 0x0020_0000;
/// Windows counts a file's times in ticks since 1601.
const TICKS_IN_A_SECOND: u64 = 10_000_000;
const NANOSECONDS_IN_A_TICK: u64 = 100;
const SECONDS_UNTIL_1970: i64 = 11_644_473_600;

impl Stat {
    pub fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let information = winapi_util::file::information(file)?;
        let ticks = metadata.last_write_time();
        let seconds = (ticks / TICKS_IN_A_SECOND) as i64 - SECONDS_UNTIL_1970;
        let nanoseconds = (ticks % TICKS_IN_A_SECOND * NANOSECONDS_IN_A_TICK) as i64;
        Ok(Self {
            inode: Inode {
                device: information.volume_serial_number(),
                number: information.file_index(),
            },
            links: information.number_of_links(),
            modified: (seconds, nanoseconds),
            metadata,
        })
    }

    pub fn at(path: &Path) -> io::Result<Self> {
        Self::opened_with(path, FILE_FLAG_BACKUP_SEMANTICS)
    }

    /// As [`Self::at`], but of a link itself.
    pub fn unfollowed(path: &Path) -> io::Result<Self> {
        Self::opened_with(path, FILE_FLAG_BACKUP_SEMANTICS | FILE_FLAG_OPEN_REPARSE_POINT)
    }

    /// It asks for no access, which no other program's lock refuses.
    fn opened_with(path: &Path, flags: u32) -> io::Result<Self> {
        Self::of(&File::options().access_mode(0).custom_flags(flags).open(path)?)
    }
}

impl Positional for File {
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        repeat(buffer.len(), io::ErrorKind::UnexpectedEof, |done| {
            self.seek_read(&mut buffer[done..], offset + done as u64)
        })
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        repeat(bytes.len(), io::ErrorKind::WriteZero, |done| {
            self.seek_write(&bytes[done..], offset + done as u64)
        })
    }
}

/// Calls `step`, with the bytes done so far, until all `len` are. A step that does none is `stall`.
fn repeat(
    len: usize,
    stall: io::ErrorKind,
    mut step: impl FnMut(usize) -> io::Result<usize>,
) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        match step(done)? {
            0 => return Err(stall.into()),
            bytes => done += bytes,
        }
    }
    Ok(())
}

/// Waits until a file, which is open for writing, is on the disk itself.
pub fn sync(file: &File) -> io::Result<()> {
    file.sync_all()
}

/// As [`sync`], for a file or for the names in a folder.
pub fn sync_path(path: &Path) -> io::Result<()> {
    let opened = File::options().write(true).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path);
    match opened.and_then(|file| sync(&file)) {
        // NTFS flushes a folder. Shares and other file systems refuse, and have no other way.
        Err(error) if path.is_dir() && !is_the_disks_fault(&error) => Ok(()),
        synced => synced,
    }
}

fn is_the_disks_fault(error: &io::Error) -> bool {
    const ERROR_CRC: i32 = 23;
    const ERROR_WRITE_FAULT: i32 = 29;
    const ERROR_DISK_FULL: i32 = 112;
    const ERROR_IO_DEVICE: i32 = 1117;
    matches!(
        error.raw_os_error(),
        Some(ERROR_CRC | ERROR_WRITE_FAULT | ERROR_DISK_FULL | ERROR_IO_DEVICE)
    )
}

/// Setting a file's length already reserves its room.
pub fn reserve(_: &File, _len: u64) {}

/// A file has no holes unless it asks for them, so all of `range` is taken for data.
pub fn next_data(_: &File, range: Range<u64>) -> Range<u64> {
    range
}

/// The bytes that the user may still write on the volume that `path` is on, if it says.
pub fn free_space(path: &Path) -> Option<u64> {
    fs4::available_space(path).ok()
}

/// NTFS cannot.
pub fn can_share_blocks(_: &Path) -> bool {
    false
}

pub fn copy_range(_: &File, _: Range<u64>, _: &File, _: u64) -> io::Result<u64> {
    Err(io::ErrorKind::Unsupported.into())
}

/// `replacement` gets its owner and its access list from its folder, as any new file does.
pub fn pass_on_ownership(_old: &Metadata, _replacement: &File) -> io::Result<()> {
    Ok(())
}

/// A temporary file or folder already gets the usual permissions.
pub fn ordinary_temporary(_: Kind) -> tempfile::Builder<'static, 'static> {
    tempfile::Builder::new()
}
