//! The journal's file.
//!
//! ```text
//! the manifest, as one line of JSON | the saved bytes | "sealed CRC\n" | "committed\n"
//! ```
//! Each mark is written only once all before it is on disk. The CRC is of the saved bytes, in hex.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader};
use std::path::{Component, Path, PathBuf};

use super::manifest::{
    EDIT_VERSION, FileChange, JournalManifest, JournaledFile, SWAP_VERSION, place_of,
};
use super::{Outcome, Pending};
use crate::error::{Error, Result};
use crate::source::output::write_error;
use crate::source::sys::{self, Stat};
use crate::source::{Location, Overlay, Sink, Span, Tick};

const COMMITTED: &str = "committed\n";
const SEAL_BYTES: u64 = "sealed 01234567\n".len() as u64;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Begun,
    Sealed,
    Committed,
}

impl Phase {
    /// What settling a journal at this stage leaves.
    pub fn outcome(self) -> Outcome {
        if self == Self::Committed { Outcome::Completed } else { Outcome::RolledBack }
    }
}

/// A journal that this process has locked. The lock tells others that its edit is alive.
pub struct Journal {
    pub path: PathBuf,
    pub manifest: JournalManifest,
    /// Whether each step is synced. Only a swap that takes no file's place goes without.
    pub is_durable: bool,
    /// Whether the process that wrote it has died.
    pub is_taken_over: bool,
    line: Vec<u8>,
    sink: Sink,
}

impl Journal {
    /// On Unix, it is as private as `sources`, the files whose bytes it will save.
    pub fn create(path: &Path, manifest: JournalManifest, sources: &[&Metadata]) -> Result<Self> {
        let mut line =
            serde_json::to_vec(&manifest).map_err(|error| write_error(error.into(), path))?;
        line.push(b'\n');
        // Where there are no locks, creating the file excludes others anyway.
        let file = match sys::create_locked(path, sources) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                return Err(Pending::at(path).error());
            }
            file => file.map_err(|error| write_error(error, path))?,
        };
        Self::locked(path, manifest, line, file)
    }

    /// Opens the journal of an edit that has died.
    pub fn take_over(path: &Path) -> Result<Self> {
        let file = sys::open_locked(path).map_err(|error| write_error(error, path))?;
        let file = file.ok_or_else(|| Pending::at(path).error())?;
        let (manifest, line) = read_manifest(path)?;
        Ok(Self { is_taken_over: true, ..Self::locked(path, manifest, line, file)? })
    }

    fn locked(path: &Path, manifest: JournalManifest, line: Vec<u8>, file: File) -> Result<Self> {
        // Whoever held the lock before may have removed the file.
        if Stat::of(&file).map_err(Error::io)?.links == 0 {
            return Err(Pending { is_running: true, ..Pending::at(path) }.error());
        }
        Ok(Self {
            path: path.to_owned(),
            manifest,
            is_durable: true,
            is_taken_over: false,
            line,
            sink: Sink { file, target: path.to_owned() },
        })
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// Where a listed name is. A journal that came with a download must not reach out of its folder.
    pub fn place(&self, listed: &Path) -> Result<PathBuf> {
        let path = self.folder().join(listed);
        let is_plain = listed.components().all(|part| matches!(part, Component::Normal(_)));
        match is_plain && path != self.folder() && place_of(&path) == path {
            true => Ok(path),
            false => Err(self.leads_outside(listed)),
        }
    }

    /// As [`Self::place`], for a file that is written to, and so must be there and be no link.
    pub fn target(&self, file: &JournaledFile) -> Result<PathBuf> {
        let path = self.place(&file.path)?;
        let found = fs::symlink_metadata(&path);
        match found.map_err(|error| Error::io(error).in_file(path.display()))?.is_symlink() {
            true => Err(self.leads_outside(&file.path)),
            false => Ok(path),
        }
    }

    fn leads_outside(&self, listed: &Path) -> Error {
        self.damaged(&format!("{} leads outside its folder", listed.display()))
    }

    /// Where the replacement of the file at `index` waits.
    pub fn staged(&self, index: usize) -> PathBuf {
        let target = self.path.with_file_name("").join(&self.manifest.files[index].path);
        target.with_file_name(format!(".ckpt-staged-{:016x}-{index}", self.manifest.id))
    }

    pub fn begin(&self) -> Result<()> {
        self.sink.write_at(0, &self.line)
    }

    /// Saves what `overlays`, which are those of the manifest's patched files, will overwrite.
    pub fn seal<'a>(
        &self,
        overlays: impl Iterator<Item = &'a Overlay>,
        tick: Tick<'_>,
    ) -> Result<()> {
        let mut position = self.line.len() as u64;
        let mut crc = crc32fast::Hasher::new();
        let patched = self.manifest.files.iter().filter(|file| !file.change.is_replaced());
        for (file, overlay) in patched.zip(overlays) {
            for range in file.change.saved() {
                overlay.base().slice(range.start, range.end - range.start)?.for_each_part(
                    |_, bytes| {
                        self.sink.write_at(position, bytes)?;
                        crc.update(bytes);
                        position += bytes.len() as u64;
                        tick(0)
                    },
                )?;
            }
        }
        self.sync()?;
        self.sink.write_at(position, seal(crc.finalize()).as_bytes())?;
        self.sync().and_then(|()| self.sync_folder())
    }

    pub fn commit(&self) -> Result<()> {
        self.sink.write_at(self.seal_offset() + SEAL_BYTES, COMMITTED.as_bytes())?;
        self.sync()
    }

    /// Takes back the marks that follow `stage`.
    pub fn rewind(&self, stage: Phase) -> Result<()> {
        let marks = match stage {
            Phase::Begun => 0,
            Phase::Sealed => SEAL_BYTES,
            Phase::Committed => return Ok(()),
        };
        self.sink.set_len(self.seal_offset() + marks)?;
        self.sync()
    }

    /// Removes it, once the files are all in the state that `stage` calls for.
    pub fn remove(&self, stage: Phase) -> Result<Outcome> {
        fs::remove_file(&self.path).map_err(|error| write_error(error, &self.path))?;
        // If this is lost, the journal comes back, and settling it again changes nothing.
        let _ = self.sync_folder();
        Ok(stage.outcome())
    }

    /// How far the edit came, by what the file holds.
    pub fn stage(&self) -> Result<Phase> {
        let file = Location::local(&self.path).open()?;
        let Ok(marks) = file.tail(self.seal_offset()) else { return Ok(Phase::Begun) };
        Ok(match marks.head(64)?.split_at_checked(SEAL_BYTES as usize) {
            Some((_, rest)) if rest == COMMITTED.as_bytes() => Phase::Committed,
            Some((seal, _)) if seal.starts_with(b"sealed ") => Phase::Sealed,
            _ => Phase::Begun,
        })
    }

    /// Puts the saved bytes back in those files that `open` gives by their index.
    pub fn restore(&self, open: impl Fn(usize) -> Result<Option<Sink>>) -> Result<()> {
        let journal = Location::local(&self.path).open()?;
        let mut position = self.line.len() as u64;
        let crc = journal.slice(position, self.seal_offset() - position)?.crc()?;
        if journal.slice(self.seal_offset(), SEAL_BYTES)?.to_vec()? != seal(crc).as_bytes() {
            return Err(self.damaged("the saved bytes are corrupt"));
        }
        for (index, file) in self.manifest.files.iter().enumerate() {
            let FileChange::Patched { old_len, ref saved, .. } = file.change else { continue };
            let mut old = Overlay::new(Span::zeros(old_len));
            for range in saved {
                old.write(range.start, journal.slice(position, len_of(range))?);
                position += len_of(range);
            }
            let Some(sink) = open(index)? else { continue };
            // First, since on a full disk it gives back the room that the edit took.
            sink.set_len(old_len)?;
            sink.mend(&old)?;
            sink.sync()?;
        }
        Ok(())
    }

    fn seal_offset(&self) -> u64 {
        let saved = self.manifest.files.iter().flat_map(|file| file.change.saved());
        saved.map(len_of).fold(self.line.len() as u64, u64::saturating_add)
    }

    pub fn sync(&self) -> Result<()> {
        if self.is_durable { self.sink.sync() } else { Ok(()) }
    }

    fn sync_folder(&self) -> Result<()> {
        if self.is_durable { super::sync_folder_of(&self.path) } else { Ok(()) }
    }

    fn damaged(&self, detail: &str) -> Error {
        damaged(&self.path, detail)
    }
}

/// The manifest and its line. An edit that died before that was written lists no files.
pub fn read_manifest(path: &Path) -> Result<(JournalManifest, Vec<u8>)> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        version: u32,
    }
    let mut line = Vec::new();
    let read = File::open(path).and_then(|file| BufReader::new(file).read_until(b'\n', &mut line));
    read.map_err(|error| Error::io(error).in_file(path.display()))?;
    if !line.ends_with(b"\n") {
        return Ok((JournalManifest::default(), line));
    }
    if let Ok(Versioned { version }) = serde_json::from_slice(&line)
        && !matches!(version, EDIT_VERSION | SWAP_VERSION)
    {
        let error =
            Error::unsupported(format!("the journal is of version {version}, from a later ckpt"));
        return Err(error.in_file(path.display()).with_help("upgrade ckpt"));
    }
    let manifest =
        serde_json::from_slice(&line).map_err(|error| damaged(path, &error.to_string()))?;
    Ok((manifest, line))
}

fn seal(crc: u32) -> String {
    format!("sealed {crc:08x}\n")
}

fn len_of(range: &std::ops::Range<u64>) -> u64 {
    range.end.saturating_sub(range.start)
}

fn damaged(path: &Path, detail: &str) -> Error {
    Error::damaged(format!("the journal is damaged: {detail}")).in_file(path.display())
}
