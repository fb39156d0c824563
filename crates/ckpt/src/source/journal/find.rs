//! Noticing a journal.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::manifest::{Swapping, place_of};
use super::record::{Journal, read_manifest};
use crate::error::{Error, ErrorKind};
use crate::source::{Location, sys};

pub const NAME: &str = ".ckpt-journal";

/// An edit or a swap that has begun and not ended.
pub struct Pending {
    pub journal: PathBuf,
    /// The files that it changes, if that can be read.
    pub files: Vec<PathBuf>,
    pub is_running: bool,
    pub(super) swap: Option<Swapping>,
}

impl Pending {
    pub(super) fn at(journal: &Path) -> Self {
        let manifest = read_manifest(journal).map(|(manifest, _)| manifest).unwrap_or_default();
        let folder = journal.with_file_name("");
        let files = manifest.files.iter().map(|file| folder.join(&file.path)).collect();
        Self {
            journal: journal.to_owned(),
            files,
            is_running: sys::is_locked(journal),
            swap: manifest.swap,
        }
    }

    pub fn error(&self) -> Error {
        let (work, harm) = match self.swap {
            Some(_) => ("a replacement of files", "some of them may be missing"),
            None => ("an edit", "the files may be half changed"),
        };
        let (state, help) = match self.is_running {
            true => ("is still running".to_owned(), "wait until it has finished".to_owned()),
            false => (format!("was cut short, so {harm}"), advice(&self.journal)),
        };
        let message = format!("this is the journal of {work} that {state}");
        Error::new(ErrorKind::UnfinishedEdit, message)
            .in_file(self.journal.display())
            .with_help(help)
    }

    /// Whether it may have changed one of `files`. A swap also changes what is found in its folders.
    pub fn concerns<'a>(&self, files: impl Iterator<Item = &'a Location>) -> bool {
        let mut changed: BTreeSet<&Path> = self.files.iter().map(PathBuf::as_path).collect();
        if self.swap.is_some() {
            let home = self.journal.with_file_name("");
            let folders = self.files.iter().flat_map(|file| file.ancestors());
            changed.extend(folders.filter(|folder| folder.starts_with(&home)));
        }
        changed.is_empty() || files.flat_map(spellings).any(|path| changed.contains(&*path))
    }
}

/// The paths that a journal may know a file by. An edit follows a link, and a swap moves it.
fn spellings(file: &Location) -> impl Iterator<Item = PathBuf> {
    let place = std::path::absolute(file.path()).ok().map(|path| place_of(&path));
    file.canonical().into_iter().chain(place)
}

pub(super) fn advice(journal: &Path) -> String {
    let folder = journal.parent().unwrap_or(journal).display();
    format!("`ckpt set --recover {folder}` puts every file back in one state")
}

/// The journals in or just under `opened`, and those that name it, a file under it or one of `files`.
pub fn pending<'a>(
    opened: &'a Location,
    files: impl Iterator<Item = &'a Location>,
) -> Vec<Pending> {
    if opened.is_remote() {
        return Vec::new();
    }
    // A swap may have taken away the very file that was asked for.
    let Some(root) = spellings(opened).next() else { return Vec::new() };
    let mut paths: BTreeSet<PathBuf> = files.filter_map(Location::canonical).collect();
    paths.extend(spellings(opened));
    let mut own = vec![if root.is_dir() { root.join(NAME) } else { root.with_file_name(NAME) }];
    for entry in fs::read_dir(&root).into_iter().flatten().flatten() {
        match entry.file_type() {
            Ok(kind) if kind.is_dir() => own.push(entry.path().join(NAME)),
            Ok(kind) if kind.is_symlink() => paths.extend(fs::canonicalize(entry.path())),
            _ => {}
        }
    }
    let journals: BTreeSet<PathBuf> = above(&paths).chain(own.iter().cloned()).collect();
    let is_near = |pending: &Pending| match pending.files.is_empty() {
        true => own.contains(&pending.journal),
        false => pending.files.iter().any(|file| file.starts_with(&root) || paths.contains(file)),
    };
    existing(journals).filter(is_near).collect()
}

/// Another journal that names one of the same files. Of two, the later to be written sees the other.
pub(super) fn rival_of(journal: &Journal) -> Option<Pending> {
    let files = journal.manifest.files.iter();
    let paths: BTreeSet<PathBuf> = files.map(|file| journal.folder().join(&file.path)).collect();
    existing(above(&paths).filter(|other| *other != journal.path).collect())
        .find(|pending| pending.files.iter().any(|file| paths.contains(file)))
}

fn above(paths: &BTreeSet<PathBuf>) -> impl Iterator<Item = PathBuf> {
    let folders: BTreeSet<&Path> = paths.iter().flat_map(|path| path.ancestors().skip(1)).collect();
    folders.into_iter().map(|folder| folder.join(NAME))
}

fn existing(journals: BTreeSet<PathBuf>) -> impl Iterator<Item = Pending> {
    journals.into_iter().filter(|path| path.is_file()).map(|path| Pending::at(&path))
}
