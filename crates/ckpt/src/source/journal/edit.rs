//! Changing files in place.
//!
//! | Step | If it dies here, recovery |
//! |---|---|
//! | 1. Create the journal, which lists the files. No second edit of them gets past this. | removes the journal |
//! | 2. Write each file that is replaced whole beside the old one. | removes those too |
//! | 3. Read all the new bytes, save those that will be overwritten, and *seal* the journal. | the same |
//! | 4. Overwrite them. | puts them back |
//! | 5. *Commit* the journal, rename the replacements, and remove the journal. | goes on from there |
//!
//! Each step is synced before the next. A sync can take minutes, and a trainer knows nothing of
//! the journal, so after each wait the files are looked at again.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::manifest::JournalManifest;
use super::record::{Journal, Phase};
use super::{NAME, Outcome, Site, find, spool, sync_folder_of, verdict};
use crate::error::{Error, ErrorKind, Result};
use crate::source::output::{rename, write_error};
use crate::source::sys::{self, Identity, Stat};
use crate::source::{Overlay, Sink, Span, Tick};

/// How far the edit has come with one file, and how it last saw it.
#[derive(Clone, Copy)]
enum FileProgress {
    Untouched(Identity),
    Patching,
    Patched(Identity),
}

impl FileProgress {
    /// Fails if the file at `path`, whose state is `now`, has been written by another program.
    fn require_ours(self, now: io::Result<Stat>, path: &Path) -> Result<()> {
        let (Self::Untouched(seen) | Self::Patched(seen)) = self else { return Ok(()) };
        if now.is_ok_and(|now| now.identity() == seen) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Io, "another program changed it during the edit")
            .in_file(path.display())
            .with_help("it is as that program left it, and nothing was changed; edit it once that has finished"))
    }
}

/// Changes each site: by its overlay, or with none, to what `fill` writes for the site's index.
///
/// `inputs` are the files that the changes were worked out from.
pub fn transact(
    changes: &[(Site, Option<&Overlay>)],
    inputs: &[&Span],
    fill: impl Fn(usize, &Sink) -> Result<()>,
    tick: Tick<'_>,
) -> Result<()> {
    let (folder, manifest) = JournalManifest::of(changes)?;
    let sources = Vec::from_iter(changes.iter().map(|(site, _)| &site.stat.metadata));
    let journal = Journal::create(&folder.join(NAME), manifest, &sources)?;
    let path = |at: usize| &*changes[at].0.path;
    let untouched = |(site, _): &(Site, _)| FileProgress::Untouched(site.stat.identity());
    let mut progress: Vec<FileProgress> = changes.iter().map(untouched).collect();
    let require_ours = |progress: &[FileProgress], at: usize| {
        progress[at].require_ours(Stat::at(path(at)), path(at))
    };
    let require_current = || inputs.iter().try_for_each(|input| input.require_current());

    let mut steps = || {
        journal.begin()?;
        if let Some(rival) = find::rival_of(&journal) {
            return Err(rival.error());
        }
        require_current()?;

        let mut patched = Vec::new();
        for (at, (site, overlay)) in changes.iter().enumerate() {
            if let Some(overlay) = overlay {
                patched.push((at, *overlay));
                continue;
            }
            let sink = Sink::create(&journal.staged(at), site.path.clone())?;
            sys::pass_on_ownership(&site.stat.metadata, &sink.file)
                .map_err(|error| sink.fail(error))?;
            fill(at, &sink)?;
            sink.sync()?;
            sync_folder_of(&site.path)?;
        }
        let (patched, overlays): (Vec<usize>, Vec<&Overlay>) = patched.into_iter().unzip();
        let overlays = spool::detach(&overlays, &folder, tick)?;
        journal.seal(overlays.iter(), tick)?;
        require_current()?;

        for (at, overlay) in patched.into_iter().zip(&overlays) {
            let sink = open_to_patch(path(at))?;
            progress[at].require_ours(Stat::of(&sink.file), path(at))?;
            progress[at] = FileProgress::Patching;
            sink.patch(overlay, tick)?;
            // The kernel's clock is too coarse to tell a reader that the file has changed.
            let _ = sink.file.set_modified(std::time::SystemTime::now());
            let written = Stat::of(&sink.file).map_err(|error| sink.fail(error))?;
            // Its time cannot tell our writes from those that came between them.
            journal.manifest.files[at].require_same(path(at))?;
            progress[at] = FileProgress::Patched(written.identity());
            sink.sync()?;
        }
        let committed = journal.commit();
        let conflict = (0..changes.len()).find_map(|at| require_ours(&progress, at).err());
        match conflict {
            Some(conflict) => journal.rewind(Phase::Sealed).and(Err(conflict)),
            None => committed,
        }
    };
    let steps = steps();
    let needs_restoring = |at: usize| {
        !matches!(progress[at], FileProgress::Untouched(_)) && require_ours(&progress, at).is_ok()
    };
    verdict(steps, settle(&journal, needs_restoring), &journal.path)
}

/// Undoes or finishes the edit. Old bytes go back only in the files that `needs_restoring` picks.
pub fn settle(journal: &Journal, needs_restoring: impl Fn(usize) -> bool) -> Result<Outcome> {
    let stage = journal.stage()?;
    let files = &journal.manifest.files;
    let target = |at: usize| journal.target(&files[at]);
    let require_same = |&at: &usize| files[at].require_same(&target(at)?);
    let (mut replaced, mut patched): (Vec<usize>, Vec<usize>) =
        (0..files.len()).partition(|&at| files[at].change.is_replaced());
    replaced.retain(|&at| journal.staged(at).exists());
    patched.retain(|&at| needs_restoring(at));

    if stage == Phase::Sealed {
        patched.iter().try_for_each(require_same)?;
        let open = |at| patched.binary_search(&at).is_ok().then(|| open_to_patch(&target(at)?));
        journal.restore(|at| open(at).transpose())?;
    }
    if stage == Phase::Committed {
        replaced.iter().try_for_each(require_same)?;
    }
    for at in replaced {
        let staged = journal.staged(at);
        let place = journal.place(&files[at].path)?;
        let done = match stage {
            Phase::Committed => rename(&staged, &place),
            _ => fs::remove_file(&staged),
        };
        done.map_err(|error| write_error(error, &place))?;
        sync_folder_of(&place)?;
    }
    journal.remove(stage)
}

fn open_to_patch(path: &Path) -> Result<Sink> {
    let file = File::options()
        .read(true)
        .write(true)
        .open(path)
        .map_err(|error| write_error(error, path))?;
    Ok(Sink { file, target: path.to_owned() })
}
