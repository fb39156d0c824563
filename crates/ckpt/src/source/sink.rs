//! A new file that is being filled.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::output::write_error;
use super::{Location, Overlay, Tick};
use crate::error::{Error, Result};

/// How much the kernel copies between two chances to cancel.
const COPY_STEP: u64 = 64 << 20;

/// Several threads can write it at once.
pub struct Sink {
    pub(super) file: File,
    /// The name that it will have, for messages.
    pub(super) target: PathBuf,
}

impl Sink {
    pub(super) fn create(path: &Path, target: PathBuf) -> Result<Self> {
        let file = File::create_new(path).map_err(|error| write_error(error, &target))?;
        Ok(Self { file, target })
    }

    pub(super) fn fail(&self, error: io::Error) -> Error {
        write_error(error, &self.target)
    }

    /// Makes it `len` zeros.
    pub fn allocate(&self, len: u64) -> Result<()> {
        // Allocating up front only speeds up the writes, so a file system may decline.
        let _ = rustix::fs::fallocate(&self.file, rustix::fs::FallocateFlags::empty(), 0, len);
        self.file.set_len(len).map_err(|error| self.fail(error))
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, offset).map_err(|error| self.fail(error))
    }

    /// Makes it a copy of a file. The kernel shares the blocks where it can, and holes stay holes.
    pub fn copy(&self, original: &Location, tick: Tick<'_>) -> Result<()> {
        if original.is_remote() || original.is_in_an_archive() {
            return original.open()?.for_each_part(|offset, bytes| {
                self.write_at(offset, bytes).and_then(|()| tick(bytes.len() as u64))
            });
        }
        let unreadable = |error| Error::io(error).in_file(original);
        let mut source = File::open(original.path()).map_err(unreadable)?;
        let (metadata, mut done) = (source.metadata().map_err(unreadable)?, 0);
        while done < metadata.len() {
            let (start, end) = next_data(&source, done, metadata.len());
            let len = (end - start).min(COPY_STEP);
            source.seek(SeekFrom::Start(start)).map_err(unreadable)?;
            (&self.file).seek(SeekFrom::Start(start)).map_err(|error| self.fail(error))?;
            let copied = io::copy(&mut (&source).take(len), &mut &self.file);
            if copied.map_err(|error| self.fail(error))? < len {
                return Err(Error::truncated("it shrank as it was copied").in_file(original));
            }
            tick(start + len - done)?;
            done = start + len;
        }
        self.file.set_len(done).map_err(|error| self.fail(error))
    }

    /// Changes it from what `overlay` lies over to what `overlay` shows.
    pub fn patch(&self, overlay: &Overlay, tick: Tick<'_>) -> Result<()> {
        for (start, patch) in overlay.patches() {
            patch.for_each_part(|offset, bytes| {
                self.write_at(start + offset, bytes).and_then(|()| tick(bytes.len() as u64))
            })?;
        }
        if overlay.len() != overlay.base().len() {
            self.file.set_len(overlay.len()).map_err(|error| self.fail(error))?;
        }
        Ok(())
    }

    /// Writes `overlay`'s patches only as far as they differ from what is there. Where an edit
    /// failed to write, undoing it might fail too.
    pub fn mend(&self, overlay: &Overlay) -> Result<()> {
        for (start, patch) in overlay.patches() {
            patch.for_each_part(|offset, bytes| {
                let (at, mut there) = (start + offset, vec![0; bytes.len()]);
                self.file.read_exact_at(&mut there, at).map_err(|error| self.fail(error))?;
                let last = bytes.iter().zip(&there).rposition(|(old, now)| old != now);
                last.map_or(Ok(()), |last| self.write_at(at, &bytes[..=last]))
            })?;
        }
        Ok(())
    }
}

/// The next range from `offset` on that is not a hole. Where holes cannot be asked for, all is data.
fn next_data(file: &File, offset: u64, len: u64) -> (u64, u64) {
    use rustix::fs::{SeekFrom, seek};
    match seek(file, SeekFrom::Data(offset)) {
        Ok(start) => (start.min(len), seek(file, SeekFrom::Hole(start)).unwrap_or(len).min(len)),
        Err(rustix::io::Errno::NXIO) => (len, len),
        Err(_) => (offset, len),
    }
}
