//! The files that a copy of a checkpoint's folder needs.

use std::path::Path;

use foldhash::HashSet;

use crate::error::{Note, Result};
use crate::export::is_side_file;
use crate::layout::Checkpoint;
use crate::source::output::{self, WritePolicy};
use crate::source::{Location, Span};
use crate::text::some_of;

/// What tools keep in a folder for themselves.
const NOT_COPIED: &[&str] = &[".git", ".cache", "__pycache__"];

pub struct FolderCopy {
    pub folder: Location,
    /// By their paths from the folder. With bytes, a file gets those in place of its own.
    pub files: Vec<(String, Option<Span>)>,
    pub notes: Vec<Note>,
}

impl FolderCopy {
    /// Everything in the folder but the run's other saves. With no folder opened, the checkpoint's
    /// files, and the config and tokenizer beside them. `to` is where the copy goes.
    pub fn of(checkpoint: &Checkpoint, to: &Path) -> Result<Self> {
        let Some(folder) = checkpoint.folder() else {
            let folder = checkpoint.location.parent();
            let own =
                checkpoint.files().iter().map(|file| &file.location).chain([&checkpoint.location]);
            let beside = folder.list()?.files.into_iter().filter(|name| is_side_file(name));
            let names: indexmap::IndexSet<String> =
                own.filter_map(|file| file.relative_to(&folder)).chain(beside).collect();
            return Ok(Self {
                folder,
                files: names.into_iter().map(|name| (name, None)).collect(),
                notes: Vec::new(),
            });
        };
        let distribution = checkpoint.distribution();
        let others = Vec::from_iter(distribution.other_tags());
        let skipped = others.iter().map(|tag| folder.join(tag)).chain([Location::local(to)]);
        let mut seen: HashSet<_> = skipped.filter_map(|folder| folder.canonical()).collect();

        let mut files = Vec::new();
        let mut pending = vec![folder.clone()];
        while let Some(inner) = pending.pop() {
            let listing = inner.list()?;
            let kept = listing.files.iter().filter(|name| !name.starts_with(".ckpt-"));
            files.extend(
                kept.filter_map(|name| Some((inner.join(name).relative_to(&folder)?, None))),
            );
            seen.extend(inner.canonical());
            let wanted = listing
                .folders
                .iter()
                .filter(|name| !name.starts_with(".ckpt-") && !NOT_COPIED.contains(&name.as_str()));
            pending.extend(
                wanted
                    .map(|name| inner.join(name))
                    .filter(|inner| inner.canonical().is_some_and(|path| !seen.contains(&path))),
            );
        }
        let notes = Vec::from_iter((!others.is_empty()).then(|| {
            Note::new(format!("the run's other saves are not copied: {}", some_of(&others, 5)))
        }));
        let mut mirror = Self { folder, files, notes };
        if !others.is_empty()
            && let Some(tag) = distribution.tag.as_ref()
        {
            mirror.point_at(checkpoint, tag);
        }
        Ok(mirror)
    }

    /// Makes the copy of the run lead to the save `tag`.
    pub fn point_at(&mut self, checkpoint: &Checkpoint, tag: &str) {
        for (pointer, text) in (checkpoint.layout_row().pointers)(tag) {
            self.files.retain(|(name, _)| name != pointer);
            let bytes = text.map(|text| Span::new_bytes(text.into_bytes()));
            self.files.extend(bytes.map(|bytes| (pointer.to_owned(), Some(bytes))));
        }
    }
}

/// Fails unless `policy` lets a file be written at `path`, and it is none that is being read.
pub fn require_free(checkpoint: &Checkpoint, path: &Path, policy: WritePolicy) -> Result<()> {
    checkpoint.require_not_input(path).and_then(|()| output::require_vacant(path, policy))
}
