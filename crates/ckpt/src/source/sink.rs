//! A new file that is being filled.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::output::write_error;
use super::sys::{self, Positional};
use super::{Location, Overlay, Span, Tick};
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

    /// Makes it `len` zeros, with room on the disk for them all.
    pub fn allocate(&self, len: u64) -> Result<()> {
        sys::reserve(&self.file, len);
        self.set_len(len)
    }

    pub fn set_len(&self, len: u64) -> Result<()> {
        self.file.set_len(len).map_err(|error| self.fail(error))
    }

    pub(super) fn sync(&self) -> Result<()> {
        sys::sync(&self.file).map_err(|error| self.fail(error))
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, offset).map_err(|error| self.fail(error))
    }

    pub(super) fn write_span(&self, start: u64, span: &Span, tick: Tick<'_>) -> Result<()> {
        span.for_each_part(|offset, bytes| {
            self.write_at(start + offset, bytes).and_then(|()| tick(bytes.len() as u64))
        })
    }

    /// Makes it a copy of a file. The kernel shares the blocks where it can, and holes stay holes.
    pub fn copy(&self, original: &Location, tick: Tick<'_>) -> Result<()> {
        if original.is_remote() || original.is_in_an_archive() {
            return self.write_span(0, &original.open()?, tick);
        }
        let unreadable = |error| Error::io(error).in_file(original);
        let mut source = File::open(original.path()).map_err(unreadable)?;
        let total = source.metadata().map_err(unreadable)?.len();
        let mut done = 0;
        while done < total {
            let Range { start, end } = sys::next_data(&source, done..total);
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
        self.set_len(done)
    }

    /// Changes it from what `overlay` lies over to what `overlay` shows.
    pub fn patch(&self, overlay: &Overlay, tick: Tick<'_>) -> Result<()> {
        for (start, patch) in overlay.patches() {
            self.write_span(start, patch, tick)?;
        }
        if overlay.len() != overlay.base().len() {
            self.set_len(overlay.len())?;
        }
        Ok(())
    }

    /// Writes `overlay`'s patches only as far as they differ from what is there. Where an edit
    /// failed to write, undoing it might fail too.
    pub fn mend(&self, overlay: &Overlay) -> Result<()> {
        for (start, patch) in overlay.patches() {
            patch.for_each_part(|offset, bytes| {
                let at = start + offset;
                let mut there = vec![0; bytes.len()];
                self.file.read_exact_at(&mut there, at).map_err(|error| self.fail(error))?;
                let last = bytes.iter().zip(&there).rposition(|(old, now)| old != now);
                last.map_or(Ok(()), |last| self.write_at(at, &bytes[..=last]))
            })?;
        }
        Ok(())
    }
}
