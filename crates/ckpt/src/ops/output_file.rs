//! A file that a caller makes from checkpoints, written with the care that an export is.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::layout::{Checkpoint, ShardName};
use crate::source::output::{self, Staging, WritePolicy};
use crate::source::{Location, url};

/// A file on its way to disk. It appears only when it is complete, and never in place of an input.
#[derive(Debug)]
pub struct OutputFile {
    path: PathBuf,
    policy: WritePolicy,
}

impl OutputFile {
    /// Fails at once if `path` may not be written. `inputs` need not open: a damaged checkpoint's
    /// files are known by their names.
    pub fn new(
        path: impl AsRef<Path>,
        inputs: &[impl AsRef<Path>],
        policy: WritePolicy,
    ) -> Result<Self> {
        let path = path.as_ref();
        url::require_local(path, "it is written to a disk", "write it here, and upload that")?;
        if inputs.iter().any(|input| belongs_to(path, input.as_ref())) {
            return Err(Error::replaces_input(path));
        }
        output::require_vacant(path, policy)?;
        output::split(path)?;
        Ok(Self { path: path.to_owned(), policy })
    }

    /// Fails if it is one of the files that `input` is read from, under whatever name.
    pub fn require_apart_from(&self, input: &Checkpoint) -> Result<()> {
        input.require_not_input(&self.path)
    }

    /// Writes it.
    pub fn write(self, bytes: &[u8]) -> Result<()> {
        let (folder, name) = output::split(&self.path)?;
        let mut staging = Staging::new(folder, bytes.len() as u64, self.policy)?;
        staging.create(&name)?.write_at(0, bytes)?;
        staging.commit(&[])
    }
}

/// Whether `path` exists, and is `input` or a checkpoint's file in or beside it.
fn belongs_to(path: &Path, input: &Path) -> bool {
    let [file, input] = [path, input].map(Location::local);
    let name = file.name();
    let is_data = ShardName::parse(&name).format.is_some()
        || [".json", ".distcp", ".metadata"].iter().any(|end| name.ends_with(end))
        || name == "latest";
    let home = if input.is_folder() { input.clone() } else { input.parent() };
    let folders = file.parent().canonical().zip(home.canonical());
    let is_at_home = folders.is_some_and(|(own, home)| own.starts_with(home));
    file.canonical().is_some_and(|file| input.canonical() == Some(file) || is_data && is_at_home)
}
