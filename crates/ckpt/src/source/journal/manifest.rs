//! The journal's first line: which files change, and how to know them again.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Move, Site};
use crate::error::{Error, Result};
use crate::source::output::write_error;
use crate::source::{Location, Overlay, Span, name, sys};
use crate::wording::{Setting, text};

pub const EDIT_VERSION: u32 = 1;
/// Version 2 adds swaps. An edit is still written as version 1, which every release recovers.
pub const SWAP_VERSION: u32 = 2;
const SAMPLES: u64 = 16;
const SAMPLE_BYTES: u64 = 4 << 10;

#[derive(Default, Serialize, Deserialize)]
pub struct JournalManifest {
    pub version: u32,
    /// Sets this edit's replacement files apart from those of any other.
    pub id: u64,
    pub files: Vec<JournaledFile>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swap: Option<Swapping>,
}

/// What the journal of a swap says beyond its files. Paths are from the journal's folder.
#[derive(Serialize, Deserialize)]
pub struct Swapping {
    /// The machine that it runs on.
    pub host: Option<String>,
    /// The hidden folder where the new files wait.
    #[serde(with = "name::as_text")]
    pub room: PathBuf,
    /// The folders that it makes, each before those in it.
    pub new_folders: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct JournaledFile {
    /// From the journal's folder.
    #[serde(with = "name::as_text")]
    pub path: PathBuf,
    pub change: FileChange,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FileChange {
    Replaced {
        old_len: u64,
        /// A CRC of samples of the old file.
        fingerprint: u32,
    },
    Patched {
        old_len: u64,
        new_len: u64,
        /// The ranges whose old bytes the journal saves, in order.
        saved: Vec<Range<u64>>,
        /// A CRC of samples of the bytes that the edit leaves alone.
        fingerprint: u32,
    },
    /// In a swap, a new file takes the name.
    Arriving {
        #[serde(with = "name::as_text")]
        from: PathBuf,
        len: u64,
        /// A CRC of samples of the new file.
        fingerprint: u32,
    },
    /// In a swap, no new file takes the name.
    Leaving,
}

impl JournalManifest {
    /// The manifest, and the folder that it belongs in: the deepest that has all the files under it.
    pub fn of(changes: &[(Site, Option<&Overlay>)]) -> Result<(PathBuf, Self)> {
        let paths = || changes.iter().map(|(site, _)| &*site.path);
        let mut folders = paths().take(1).flat_map(|first| first.ancestors().skip(1));
        let folder = folders.find(|folder| paths().all(|path| path.starts_with(folder)));
        let folder = folder.ok_or_else(|| Error::invalid("there is nothing to change"))?;
        let mut seen = foldhash::HashSet::default();
        if let Some(twice) = paths().find(|path| !seen.insert(*path)) {
            let error = Error::invalid("two of the checkpoint's files are links to this one");
            return Err(error
                .in_file(twice.display())
                .with_help(text!("write an edited copy with {}", Setting::Output)));
        }
        let listed = |(site, overlay): &(Site, Option<&Overlay>)| {
            let path = site.path.strip_prefix(folder).unwrap_or(&site.path).to_owned();
            Ok(JournaledFile {
                path,
                change: overlay.map_or_else(|| FileChange::replaced(site), FileChange::patched)?,
            })
        };
        let files = changes.iter().map(listed).collect::<Result<_>>()?;
        Ok((folder.to_owned(), Self { version: EDIT_VERSION, id: new_id(), files, swap: None }))
    }

    /// As [`Self::of`], for a swap in `folder`. That is its journal's folder too, unless a link to a
    /// subfolder leads out of it.
    pub fn of_swap(folder: &Path, room: &Path, moves: &[Move]) -> Result<(PathBuf, Self)> {
        let folder = fs::canonicalize(folder).map_err(|error| write_error(error, folder))?;
        let room = folder.join(room.file_name().unwrap_or_default());
        let places: Vec<PathBuf> =
            moves.iter().map(|entry| place_of(&folder.join(&entry.name))).collect();
        let has_all = |above: &&Path| places.iter().all(|place| place.starts_with(above));
        let home = folder.ancestors().find(has_all).unwrap_or(&folder);
        let from_home = |path: &Path| path.strip_prefix(home).unwrap_or(path).to_owned();

        let mut files = Vec::new();
        let mut new_folders = BTreeSet::new();
        for (entry, place) in moves.iter().zip(&places) {
            let change = match &entry.new {
                Some(new) => {
                    let from = room.join(new);
                    let file = Location::local(&from).open()?;
                    let fingerprint = fingerprint(&file, file.len(), &[])?;
                    FileChange::Arriving { from: from_home(&from), len: file.len(), fingerprint }
                }
                None => FileChange::Leaving,
            };
            files.push(JournaledFile { path: from_home(place), change });
            let missing = place.ancestors().skip(1).take_while(|folder| !folder.exists());
            new_folders.extend(missing.map(|folder| name::to_text(from_home(folder))));
        }
        let new_folders = new_folders.into_iter().collect();
        let swap = Some(Swapping { host: sys::host_name(), room: from_home(&room), new_folders });
        Ok((home.to_owned(), Self { version: SWAP_VERSION, id: new_id(), files, swap }))
    }
}

fn new_id() -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    now ^ u64::from(std::process::id()) << 32
}

/// `path` with the links among its folders resolved. It need not exist, and may itself be a link.
pub fn place_of(path: &Path) -> PathBuf {
    let resolved =
        |folder: &Path| Some(fs::canonicalize(folder).ok()?.join(path.strip_prefix(folder).ok()?));
    path.ancestors().skip(1).find_map(resolved).unwrap_or_else(|| path.to_owned())
}

impl FileChange {
    fn replaced(site: &Site) -> Result<Self> {
        let old = Location::local(&site.path).open()?;
        Ok(Self::Replaced { old_len: old.len(), fingerprint: fingerprint(&old, old.len(), &[])? })
    }

    pub fn is_replaced(&self) -> bool {
        matches!(self, Self::Replaced { .. })
    }

    fn patched(overlay: &Overlay) -> Result<Self> {
        let (old_len, new_len) = (overlay.base().len(), overlay.len());
        let overwritten = overlay.patches().map(|(at, patch)| at..(at + patch.len()).min(old_len));
        let saved: Vec<_> = overwritten
            .chain(std::iter::once(new_len..old_len))
            .filter(|range| !range.is_empty())
            .collect();
        let fingerprint = fingerprint(overlay.base(), old_len.min(new_len), &saved)?;
        Ok(Self::Patched { old_len, new_len, saved, fingerprint })
    }

    pub fn saved(&self) -> &[Range<u64>] {
        if let Self::Patched { saved, .. } = self { saved } else { &[] }
    }
}

impl JournaledFile {
    /// Old bytes, or a replacement, would spoil a file that has been saved anew since the edit died.
    pub fn require_same(&self, path: &Path) -> Result<()> {
        let (old_len, new_len, expected) = match self.change {
            FileChange::Replaced { old_len, fingerprint } => (old_len, old_len, fingerprint),
            FileChange::Patched { old_len, new_len, fingerprint, .. } => {
                (old_len, new_len, fingerprint)
            }
            FileChange::Arriving { len, fingerprint, .. } => (len, len, fingerprint),
            FileChange::Leaving => return Err(saved_anew(path)),
        };
        let file = Location::local(path).open()?;
        let shorter = old_len.min(new_len);
        if (shorter..=old_len.max(new_len)).contains(&file.len())
            && fingerprint(&file, shorter, self.change.saved())? == expected
        {
            return Ok(());
        }
        Err(saved_anew(path))
    }
}

pub fn saved_anew(path: &Path) -> Error {
    Error::damaged("it is no longer the file that was being changed, so it was left as it is")
        .in_file(path.display())
        .with_help(format!(
            "if the checkpoint has been saved or copied anew, delete {} and any .ckpt-staged or .ckpt-old files",
            super::NAME
        ))
}

fn fingerprint(file: &Span, len: u64, touched: &[Range<u64>]) -> Result<u32> {
    let mut masked = Overlay::new(file.clone());
    touched.iter().for_each(|range| {
        masked.write(range.start, Span::zeros(range.end.saturating_sub(range.start)))
    });
    masked.truncate(len);
    let masked = masked.span()?;
    let step = len.div_ceil(SAMPLES).max(SAMPLE_BYTES);
    let sample = |start: u64| masked.slice(start, SAMPLE_BYTES.min(len - start));
    Span::concat("", (0..len).step_by(step as usize).map(sample).collect::<Result<Vec<_>>>()?).crc()
}
