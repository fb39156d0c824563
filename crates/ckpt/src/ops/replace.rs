//! What it takes to put a set of files in a folder that may hold an earlier one.

use std::path::{Path, PathBuf};

use foldhash::HashSet;

use super::obsolete;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::layout::{Checkpoint, FileRole, ShardName};
use crate::source::output::{self, Staging, WritePolicy};
use crate::source::{Location, Span, journal, name};

/// Files that are made from `source`, and that a loader takes together.
pub struct Replacement<'a> {
    pub source: &'a Checkpoint,
    pub folder: &'a Path,
    /// The new files, by their paths from `folder`.
    pub names: Vec<&'a str>,
    pub policy: WritePolicy,
}

impl Replacement<'_> {
    /// Fails unless the files may be written. It names them and those that they supersede, in the
    /// order that is safe for files to arrive in.
    pub fn survey(&self) -> Result<Vec<String>> {
        let (obsolete, _) = obsolete::beside(self.folder, &self.names)?;
        let mut names: Vec<String> = self.names.iter().map(|&name| name.to_owned()).collect();
        names.extend(obsolete);
        let files = self.source.files().iter().map(|file| &file.location);
        let inputs: HashSet<PathBuf> =
            files.chain([&self.source.location]).filter_map(Location::canonical).collect();
        let paths: Vec<PathBuf> = names.iter().map(|name| path_in(self.folder, name)).collect();
        for path in &paths {
            let is_input =
                Location::local(path).canonical().is_some_and(|path| inputs.contains(&path));
            if is_input && !self.policy.replaces_input {
                return Err(Error::replaces_input(path));
            }
            output::require_vacant(path, self.policy)?;
        }
        names.sort_by_cached_key(|name| Arrival::of(name));
        Ok(names)
    }

    /// Gives the staged files their names, all or none, unless one of `inputs` has changed.
    pub fn commit(&self, staging: Staging, inputs: &[&Span], engine: &Engine) -> Result<()> {
        staging.commit_set(inputs, &|| self.survey(), &|_| engine.require_running())
    }
}

/// Lets an earlier replacement in `folder` end, or undoes one that was killed.
pub fn prepare(folder: &Path, engine: &Engine) -> Result<()> {
    journal::await_swap(folder, &|_| engine.require_running())
}

/// The path of a file in `folder`, as a user would write it.
pub fn path_in(folder: &Path, name: &str) -> PathBuf {
    if folder == Path::new(".") { name::to_path(name) } else { name::join(folder, name) }
}

/// What a file is to a loader. It starts from a later one, and takes the earlier ones to be there.
/// So those that it starts from arrive last and leave first, and half a set never loads.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Arrival {
    /// A config, a tokenizer, a training loop's state or a later shard.
    Companion,
    /// Weights that load by their own name.
    Weights,
    Index,
    /// It leads to whole folders.
    Pointer,
}

impl Arrival {
    fn of(path: &str) -> Self {
        let name = path.rsplit('/').next().unwrap_or(path);
        let parsed = ShardName::parse(name);
        let follows_another =
            parsed.is_training_state() || parsed.position.is_some_and(|(number, _)| number > 1);
        match FileRole::of(name) {
            Some(FileRole::Pointer) => Self::Pointer,
            Some(FileRole::Index) => Self::Index,
            _ if name.contains(".index.") => Self::Index,
            Some(FileRole::RankState) => Self::Companion,
            _ if parsed.format.is_some() && !follows_another => Self::Weights,
            _ => Self::Companion,
        }
    }
}
