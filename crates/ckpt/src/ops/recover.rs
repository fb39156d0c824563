//! Settling an edit that was cut short.

use std::path::Path;

use serde::Serialize;

use super::edit::require_local;
use crate::error::{Error, Result};
use crate::layout::Checkpoint;
use crate::source::Location;
use crate::source::journal::{self, Outcome};

/// One edit that [`recover`] has settled.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Recovery {
    /// Which state its files are in now.
    pub outcome: Outcome,
    /// Those files.
    pub files: Vec<String>,
}

/// Settles every edit of `path`, and every replacement of its files, that was cut short: each is
/// undone or finished, across all its files.
pub fn recover(path: impl AsRef<Path>) -> Result<Vec<Recovery>> {
    settle_each(path.as_ref(), journal::Pending::recover)
}

/// What [`recover`] would do. It changes nothing.
pub fn plan_recovery(path: &Path) -> Result<Vec<Recovery>> {
    settle_each(path, journal::Pending::foresee)
}

fn settle_each(
    path: &Path,
    outcome: fn(&journal::Pending) -> Result<Outcome>,
) -> Result<Vec<Recovery>> {
    require_local(path)?;
    let location = Location::local(path);
    // An index or the first part of a GGUF stands for files that the journal may name in its place.
    let opened = crate::layout::open(path).ok();
    let files = opened.iter().flat_map(Checkpoint::files).map(|file| &file.location);
    let settle = |pending: &journal::Pending| {
        let files = pending.files.iter().map(|file| file.display().to_string()).collect();
        Ok(Recovery { outcome: outcome(pending)?, files })
    };
    let pending = journal::pending(&location, files);
    if pending.is_empty() && location.kind()?.is_none() {
        return Err(Error::missing_file("no such file or folder").in_file(&location));
    }
    pending.iter().map(settle).collect()
}
