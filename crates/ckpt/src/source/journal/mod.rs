//! Changing several files, all or none, whenever the process dies.
//!
//! An `edit` changes files where they are, and a `swap` puts one set of files in the place of
//! another. Each keeps a journal beside the files while it runs. The journal keeps other edits and
//! swaps away, tells whoever opens the files that they are not to be trusted, and lets a later
//! process bring them to one state. A failure, such as a full disk, runs that same recovery.

mod edit;
mod find;
mod manifest;
mod record;
mod site;
mod spool;
mod swap;

use std::path::Path;

pub use self::edit::transact;
pub use self::find::{NAME, Pending, pending};
use self::record::Journal;
pub use self::site::Site;
pub use self::swap::{Move, Swap, await_swap};
use super::output::write_error;
use super::sys::sync_path;
use crate::error::{Error, ErrorKind, Result};

/// What recovering an edit left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Outcome {
    /// Every file is as it was before the edit.
    RolledBack,
    /// Every file is as the edit meant it to be.
    Completed,
}

impl Pending {
    /// The state that [`Self::recover`] would bring the files to.
    pub fn foresee(&self) -> Result<Outcome> {
        Ok(Journal::take_over(&self.journal)?.stage()?.outcome())
    }

    /// Brings the files to one state, the old or the new, and removes the journal.
    pub fn recover(&self) -> Result<Outcome> {
        let journal = Journal::take_over(&self.journal)?;
        match journal.manifest.swap {
            Some(_) => swap::settle(&journal),
            None => edit::settle(&journal, |_| true),
        }
    }
}

/// What to tell the caller, given how the steps ended and what settling their journal then left.
fn verdict(steps: Result<()>, settled: Result<Outcome>, journal: &Path) -> Result<()> {
    match (steps, settled) {
        (_, Ok(Outcome::Completed)) => Ok(()),
        (Err(error), Ok(_)) if error.help().is_some() => Err(error),
        (Err(error), Ok(_)) => Err(error.with_help("nothing was changed")),
        (Err(error), Err(_)) | (Ok(()), Err(error)) => Err(error.with_help(find::advice(journal))),
        (Ok(()), Ok(_)) => {
            Err(Error::new(ErrorKind::Io, "the journal did not keep what was written to it")
                .in_file(journal.display())
                .with_help("nothing was changed"))
        }
    }
}

fn sync_folder_of(path: &Path) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    sync_path(folder).map_err(|error| write_error(error, folder))
}
