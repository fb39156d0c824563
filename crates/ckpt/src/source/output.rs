//! Output that appears under its name only when it is complete.
//!
//! Files are written in a hidden folder on the target's file system, and renamed out of it when
//! it is committed. Dropping the staging instead, on an error or a cancellation, removes it.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use tempfile::TempDir;

use super::journal::{Move, Swap};
use super::sys::{self, sync_path};
use super::{Location, Sink, Span, Tick, local, name, url};
use crate::error::{Error, ErrorKind, Result};
use crate::wording::{Setting, text};

/// How the name of a hidden folder starts if nothing in it is needed once its process has ended.
pub(super) const PARTIAL: &str = ".ckpt-partial-";
/// The staged files' folder in that one.
const FILES: &str = "files";

/// What output may replace, and how durable it must be.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct WritePolicy {
    /// Replace files that exist. Their replacements are synced first.
    pub force: bool,
    /// Sync new files too.
    pub sync: bool,
    /// Let `force` replace the very files that the output is made from.
    pub(crate) replaces_input: bool,
}

/// Files on their way into one folder, which need not exist yet.
pub struct Staging {
    folder: PathBuf,
    /// The nearest ancestor of `folder` that existed, or `folder` itself.
    anchor: PathBuf,
    scratch: TempDir,
    names: IndexSet<String>,
    policy: WritePolicy,
}

impl Staging {
    /// Prepares to write `bytes` in all, and fails at once if they cannot fit.
    pub fn new(folder: &Path, bytes: u64, policy: WritePolicy) -> Result<Self> {
        require_disk(folder)?;
        let fail = |error| write_error(error, folder);
        let folder = std::path::absolute(folder).map_err(fail)?;
        let anchor = nearest_existing(&folder).to_owned();
        let scratch = TempDir::with_prefix_in(PARTIAL, &anchor).map_err(fail)?;
        require_room(&anchor, &folder, bytes)?;
        Ok(Self { folder, anchor, scratch, names: IndexSet::new(), policy })
    }

    fn staged(&self, name: &str) -> PathBuf {
        self.scratch.path().join(FILES).join(name::to_path(name))
    }

    fn target(&self, name: &str) -> PathBuf {
        self.folder.join(name::to_path(name))
    }

    /// Starts a file. `name` may lead into a subfolder.
    pub fn create(&mut self, name: &str) -> Result<Sink> {
        let (staged, target) = (self.staged(name), self.target(name));
        create_parent(&staged).map_err(|error| write_error(error, &target))?;
        self.names.insert(name.to_owned());
        Sink::create(&staged, target)
    }

    /// Gives a file that stands by itself its name, unless one of `inputs` has changed.
    pub fn commit(mut self, inputs: &[&Span]) -> Result<()> {
        debug_assert_eq!(self.names.len(), 1, "several files are committed as a set");
        let sync = self.policy.sync || self.names.iter().any(|name| exists(&self.target(name)));
        self.seal(sync, inputs)?;
        if !self.become_folder()? {
            for name in &self.names {
                let (staged, target) = (self.staged(name), self.target(name));
                require_vacant(&target, self.policy)?;
                move_into_place(&staged, &target).map_err(|error| write_error(error, &target))?;
            }
        }
        self.sync_folders(sync)
    }

    /// Gives the files their names, all or none, unless one of `inputs` has changed.
    ///
    /// `survey` lists them in the order that they must arrive, with those that they supersede.
    pub fn commit_set(
        mut self,
        inputs: &[&Span],
        survey: &dyn Fn() -> Result<Vec<String>>,
        tick: Tick<'_>,
    ) -> Result<()> {
        let sync = self.policy.sync || survey()?.iter().any(|name| exists(&self.target(name)));
        self.seal(sync, inputs)?;
        tick(0)?;
        if !self.become_folder()? {
            let moves = || {
                let names = survey()?;
                // Another process may have put files there since the first look.
                if !sync && names.iter().any(|name| exists(&self.target(name))) {
                    self.seal(true, inputs)?;
                }
                let as_move = |name: &String| {
                    let path = name::to_path(name);
                    let new = self.names.contains(name).then(|| Path::new(FILES).join(&path));
                    Move { name: path, new }
                };
                Ok(names.iter().map(as_move).collect())
            };
            Swap { folder: &self.folder, room: self.scratch.path(), sync }.run(&moves, tick)?;
            if self.anchor == self.folder {
                return Ok(());
            }
        }
        self.sync_folders(sync)
    }

    /// The inputs are looked at last, since a sync can take minutes.
    fn seal(&self, sync: bool, inputs: &[&Span]) -> Result<()> {
        if sync {
            for name in &self.names {
                sync_path(&self.staged(name))
                    .map_err(|error| write_error(error, &self.target(name)))?;
            }
        }
        inputs.iter().try_for_each(|input| input.require_unchanged())
    }

    /// If there is no folder yet, makes the staged files into it with one rename, and says so.
    /// Otherwise it leaves them in a hidden folder in it.
    fn become_folder(&mut self) -> Result<bool> {
        let fail = |error| write_error(error, &self.folder);
        if self.anchor == self.folder {
            return Ok(false);
        }
        if !exists(&self.folder) {
            create_parent(&self.folder).map_err(fail)?;
            match rename(&self.staged(""), &self.folder) {
                Ok(()) => return Ok(true),
                Err(error) if !self.folder.is_dir() => return Err(fail(error)),
                // Another process has just made it.
                Err(_) => {}
            }
        }
        let inside = TempDir::with_prefix_in(PARTIAL, &self.folder).map_err(fail)?;
        rename(&self.staged(""), &inside.path().join(FILES)).map_err(fail)?;
        self.scratch = inside;
        Ok(false)
    }

    fn sync_folders(&self, sync: bool) -> Result<()> {
        if !sync {
            return Ok(());
        }
        let mut changed = self.folder.ancestors().take_while(|path| path.starts_with(&self.anchor));
        changed.try_for_each(sync_path).map_err(|error| write_error(error, &self.folder))
    }
}

pub(super) fn rename(from: &Path, to: &Path) -> io::Result<()> {
    local::make_way_for_rename();
    sys::rename(from, to)
}

pub(super) fn move_into_place(staged: &Path, target: &Path) -> io::Result<()> {
    keep_permissions(target, staged)?;
    create_parent(target).and_then(|()| rename(staged, target))
}

/// A private file stays private when it is replaced. On Windows, only the read-only flag carries over.
pub(super) fn keep_permissions(old: &Path, new: &Path) -> io::Result<()> {
    fs::metadata(old).map_or(Ok(()), |old| fs::set_permissions(new, old.permissions()))
}

/// Removes one of our hidden folders, which other processes may be writing in or removing too.
pub(super) fn remove_hidden(path: &Path) -> io::Result<()> {
    const TRIES: usize = 4;
    // Under another name it is gone for them at once, and none of them finds half of it. The name
    // is always the same, so that the next call clears up after one that was killed.
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    let bin = path.with_file_name(format!("{PARTIAL}{:016x}", xxhash_rust::xxh3::xxh3_64(name)));
    let is_stuck = exists(path) && unless_gone(rename(path, &bin)).is_err();
    let remove = || {
        if is_stuck {
            unless_gone(fs::remove_dir_all(path))?;
        }
        unless_gone(fs::remove_dir_all(&bin))
    };
    // A call that was under way can still add a file.
    (1..TRIES).fold(remove(), |removed, _| removed.or_else(|_| remove()))
}

pub(super) fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Fails unless `bytes` for `folder` fit on the file system that `existing` is on.
pub(super) fn require_room(existing: &Path, folder: &Path, bytes: u64) -> Result<()> {
    let free = sys::free_space(existing).unwrap_or(u64::MAX);
    if bytes <= free {
        return Ok(());
    }
    let message = format!("the output needs {bytes} bytes, and the disk has {free} free");
    Err(Error::new(ErrorKind::Io, message).in_file(folder.display()).with_help(text!(
        "write elsewhere, or convert less with {}, {} or {}",
        Setting::DType,
        Setting::Include,
        Setting::Exclude
    )))
}

/// Fails unless `policy` lets a file be put at `path`.
pub fn require_vacant(path: &Path, policy: WritePolicy) -> Result<()> {
    require_disk(path)?;
    let taken =
        |message: &str| Error::new(ErrorKind::AlreadyExists, message).in_file(path.display());
    match fs::symlink_metadata(path) {
        Ok(found) if !found.is_file() && !found.is_symlink() => {
            Err(taken("it exists and is not a regular file").with_help("choose another name"))
        }
        Ok(_) if !policy.force => {
            Err(taken("it already exists").with_help(text!("replace it with {}", Setting::Force)))
        }
        Err(error) if error.kind() == io::ErrorKind::InvalidFilename => {
            Err(write_error(error, path).with_help("choose a shorter name"))
        }
        _ => Ok(()),
    }
}

/// As [`require_vacant`], in a bucket.
pub fn require_no_object(place: &Location, policy: WritePolicy) -> Result<()> {
    if policy.force || place.kind()?.is_none() {
        return Ok(());
    }
    let error = Error::new(ErrorKind::AlreadyExists, "it already exists").in_file(place);
    Err(error.with_help(text!("replace it with {}", Setting::Force)))
}

/// A path, or a URL that can be written to.
pub fn locate(path: &Path) -> Result<Location> {
    let is_read_only = |scheme: &str| matches!(&*scheme.to_lowercase(), "hf" | "http" | "https");
    if url::split(path).is_some_and(|(scheme, _)| is_read_only(scheme)) {
        let error = Error::unsupported("a URL can be written only if it is in a bucket");
        return Err(error
            .in_file(url::display_path(path))
            .with_help("write it locally, and upload it"));
    }
    Location::parse(path)
}

/// The folder that a file goes in, and its name there.
pub fn split(path: &Path) -> Result<(&Path, String)> {
    let name = path.file_name().map(name::to_text);
    let name =
        name.ok_or_else(|| Error::invalid("this is not a file name").in_file(path.display()))?;
    Ok((folder_of(path), name))
}

fn require_disk(path: &Path) -> Result<()> {
    url::require_local(path, "this output needs a disk", "write it locally, and upload it")
}

pub(super) fn exists(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok()
}

/// `path`, which is absolute, or the nearest folder above it that exists.
pub(super) fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|path| path.exists()).unwrap_or(path)
}

/// The folder that `path` is in, which for a bare name is the current one.
pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."))
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

pub(super) fn write_error(error: io::Error, path: &Path) -> Error {
    Error::new(ErrorKind::Io, format!("cannot write: {error}")).in_file(path.display())
}
