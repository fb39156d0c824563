//! Putting one set of files in the place of another.
//!
//! No rename moves two files at once, and a loader reads no journal. So every old file leaves
//! before the first new one arrives: a loader finds the old set, the new set, or too little of one
//! to load.
//!
//! | Step | If it dies here, recovery |
//! |---|---|
//! | 1. Create the journal, which lists the names. No second swap in the folder gets past this. | removes the journal |
//! | 2. Give each old file a hidden name, and *seal* the journal. | gives them their names back |
//! | 3. Give each new file its name. | takes those away, and then does the same |
//! | 4. *Commit* the journal. Remove the old files, the new ones' waiting room, and the journal. | goes on from there |

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::manifest::{FileChange, JournalManifest};
use super::record::{Journal, Phase};
use super::{NAME, Outcome, Pending, find, verdict};
use crate::error::{Error, ErrorKind, Result};
use crate::source::Tick;
use crate::source::output::{
    PARTIAL, exists, keep_permissions, remove_hidden, rename, unless_gone, write_error,
};
use crate::source::sys::{self, Stat, sync_path};

/// How long to wait for another swap, which only renames and removes.
const PATIENCE: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_millis(5);

/// What becomes of one name. Whatever has it now leaves.
#[derive(PartialEq)]
pub struct Move {
    /// From the swap's folder.
    pub name: PathBuf,
    /// The file that gets it, from the waiting room.
    pub new: Option<PathBuf>,
}

pub struct Swap<'a> {
    pub folder: &'a Path,
    /// The hidden folder in `folder` where the new files wait. It goes when they have their names.
    pub room: &'a Path,
    /// Whether to sync even if no file leaves.
    pub sync: bool,
}

impl Swap<'_> {
    /// Makes the moves that `survey` lists. Files arrive in that order, and leave in the opposite.
    ///
    /// `survey` is asked again once no other swap can change the folder.
    pub fn run(&self, survey: &dyn Fn() -> Result<Vec<Move>>, tick: Tick<'_>) -> Result<()> {
        let started = Instant::now();
        loop {
            await_swap(self.folder, tick)?;
            match self.attempt(survey) {
                Err(error)
                    if error.kind() == ErrorKind::UnfinishedEdit
                        && started.elapsed() < PATIENCE =>
                {
                    tick(0)?;
                    std::thread::sleep(PAUSE);
                }
                result => return result,
            }
        }
    }

    /// It fails with `UnfinishedEdit` if another process has got in its way.
    fn attempt(&self, survey: &dyn Fn() -> Result<Vec<Move>>) -> Result<()> {
        let moves = survey()?;
        let (folder, manifest) = JournalManifest::of_swap(self.folder, self.room, &moves)?;
        let mut journal = Journal::create(&folder.join(NAME), manifest, &[])?;
        journal.is_durable =
            self.sync || moves.iter().any(|entry| exists(&self.folder.join(&entry.name)));
        let steps = || {
            journal.begin()?;
            if let Some(rival) = find::rival_of(&journal) {
                return Err(rival.error());
            }
            if survey()? != moves {
                let message = "another process keeps changing its files";
                return Err(
                    Error::new(ErrorKind::UnfinishedEdit, message).in_file(folder.display())
                );
            }
            exchange(&journal)
        };
        verdict(steps(), settle(&journal), &journal.path)
    }
}

/// Waits for a swap that is running in `folder`, and settles one that has died on this machine.
pub fn await_swap(folder: &Path, tick: Tick<'_>) -> Result<()> {
    let Ok(journal) = fs::canonicalize(folder).map(|folder| folder.join(NAME)) else {
        return Ok(());
    };
    let started = Instant::now();
    while journal.is_file() {
        let pending = Pending::at(&journal);
        // A lock need not show on another machine, so a swap from there may be alive.
        let may_be_alive = match &pending.swap {
            Some(swap) => pending.is_running || swap.host != sys::host_name(),
            None => pending.is_running,
        };
        if may_be_alive && started.elapsed() < PATIENCE {
            tick(0)?;
            std::thread::sleep(PAUSE);
            continue;
        }
        let is_an_edit = pending.swap.is_none() && !pending.files.is_empty();
        let failure = match may_be_alive || is_an_edit {
            true => Some(pending.error()),
            false => pending.recover().err(),
        };
        // Another process may have settled it, or started the next, since it was looked at.
        let now = Pending::at(&journal);
        let is_as_seen = now.is_running == pending.is_running && now.files == pending.files;
        if let Some(failure) = failure
            && is_as_seen
            && journal.is_file()
        {
            return Err(failure);
        }
    }
    Ok(())
}

/// The paths of one name.
struct Seat {
    place: PathBuf,
    /// Where the old file is until the swap ends.
    aside: PathBuf,
    /// Where the new file waits.
    waiting: Option<PathBuf>,
}

fn seats(journal: &Journal) -> Result<Vec<Seat>> {
    let mut seats = Vec::new();
    for (at, file) in journal.manifest.files.iter().enumerate() {
        let place = journal.place(&file.path)?;
        let aside = place.with_file_name(format!(".ckpt-old-{:016x}-{at}", journal.manifest.id));
        let waiting = match &file.change {
            FileChange::Arriving { from, .. } => Some(journal.place(from)?),
            _ => None,
        };
        seats.push(Seat { place, aside, waiting });
    }
    Ok(seats)
}

fn new_folders(journal: &Journal) -> Result<Vec<PathBuf>> {
    let folders = journal.manifest.swap.iter().flat_map(|swap| &swap.new_folders);
    folders.map(|folder| journal.place(&crate::source::name::to_path(folder))).collect()
}

fn exchange(journal: &Journal) -> Result<()> {
    let seats = seats(journal)?;
    journal.sync().and_then(|()| sync_folders(journal, &[]))?;
    for folder in new_folders(journal)? {
        fs::create_dir_all(&folder).map_err(|error| write_error(error, &folder))?;
    }
    for Seat { place, waiting, .. } in &seats {
        let kept = waiting.as_ref().map_or(Ok(()), |waiting| keep_permissions(place, waiting));
        kept.map_err(|error| write_error(error, place))?;
    }
    // One rename is all or none by itself, and leaves no moment without a model.
    if let [Seat { place, waiting: Some(waiting), .. }] = &seats[..]
        && let Ok(()) = fs::hard_link(place, &seats[0].aside)
    {
        sync_folders(journal, &seats)?;
        journal.seal(std::iter::empty(), &|_| Ok(()))?;
        rename(waiting, place).map_err(|error| write_error(error, place))?;
        return sync_folders(journal, &seats).and_then(|()| journal.commit());
    }
    for Seat { place, aside, .. } in seats.iter().rev().filter(|seat| exists(&seat.place)) {
        rename(place, aside).map_err(|error| write_error(error, place))?;
    }
    sync_folders(journal, &seats)?;
    journal.seal(std::iter::empty(), &|_| Ok(()))?;
    for Seat { place, waiting, .. } in &seats {
        let named = waiting.as_ref().map_or(Ok(()), |waiting| rename(waiting, place));
        named.map_err(|error| write_error(error, place))?;
    }
    sync_folders(journal, &seats).and_then(|()| journal.commit())
}

/// Undoes the swap, or clears up after it if it was committed.
pub fn settle(journal: &Journal) -> Result<Outcome> {
    let stage = journal.stage()?;
    let seats = seats(journal)?;
    if stage == Phase::Sealed {
        withdraw_new(journal, &seats)?;
        sync_folders(journal, &seats)?;
        journal.rewind(Phase::Begun)?;
    }
    if stage != Phase::Committed {
        restore_old(&seats)?;
        sync_folders(journal, &seats)?;
    }
    for Seat { aside, .. } in seats.iter().filter(|seat| exists(&seat.aside)) {
        unless_gone(fs::remove_file(aside)).map_err(|error| write_error(error, aside))?;
    }
    if stage != Phase::Committed {
        // One that somebody has put a file in stays.
        new_folders(journal)?.iter().rev().for_each(|folder| drop(fs::remove_dir(folder)));
    }
    if let Some(swap) = &journal.manifest.swap {
        let room = journal.place(&swap.room)?;
        let name = room.file_name().unwrap_or_default().to_string_lossy();
        // After a rollback, a ledger is kept for the next run, and so is a live process's staging.
        let is_spent = match stage {
            Phase::Committed => name.starts_with(".ckpt-"),
            _ => name.starts_with(PARTIAL) && journal.is_taken_over,
        };
        if is_spent {
            remove_hidden(&room).map_err(|error| write_error(error, &room))?;
        }
    }
    journal.remove(stage)
}

/// Sends the new files back to wait.
fn withdraw_new(journal: &Journal, seats: &[Seat]) -> Result<()> {
    let mut arrived: Vec<_> = seats.iter().zip(&journal.manifest.files).collect();
    arrived.retain(|(seat, _)| exists(&seat.place) && !is_one_file(&seat.place, &seat.aside));
    arrived.iter().try_for_each(|(seat, file)| file.require_same(&seat.place))?;
    for (Seat { place, waiting, .. }, _) in arrived.into_iter().rev() {
        // If it cannot wait, it can be written again.
        if let Some(waiting) = waiting {
            let _ = rename_or_link(place, waiting);
        }
        if exists(place) {
            fs::remove_file(place).map_err(|error| write_error(error, place))?;
        }
    }
    Ok(())
}

fn restore_old(seats: &[Seat]) -> Result<()> {
    let is_away = |seat: &&Seat| exists(&seat.aside) && !is_one_file(&seat.place, &seat.aside);
    let away: Vec<&Seat> = seats.iter().filter(is_away).collect();
    if let Some(taken) = away.iter().find(|seat| exists(&seat.place)) {
        return Err(super::manifest::saved_anew(&taken.place));
    }
    for Seat { place, aside, .. } in away {
        rename_or_link(aside, place).map_err(|error| write_error(error, place))?;
    }
    Ok(())
}

/// What made the swap fail may be that renames do.
fn rename_or_link(from: &Path, to: &Path) -> std::io::Result<()> {
    rename(from, to).or_else(|error| fs::hard_link(from, to).map_err(|_| error))
}

fn is_one_file(first: &Path, second: &Path) -> bool {
    // The inode alone will not do, since some shares give every file the same one.
    let identity = |path| Stat::unfollowed(path).ok().map(|file| file.identity());
    identity(first).is_some_and(|first| Some(first) == identity(second))
}

/// Syncs the journal's folder, and those from there down to `seats`.
fn sync_folders(journal: &Journal, seats: &[Seat]) -> Result<()> {
    if !journal.is_durable {
        return Ok(());
    }
    let paths = seats.iter().map(|seat| &seat.place).chain([&journal.path]);
    let above = paths.flat_map(|path| path.ancestors().skip(1));
    let folders: BTreeSet<&Path> =
        above.filter(|path| path.starts_with(journal.folder())).collect();
    let sync = |folder| unless_gone(sync_path(folder)).map_err(|error| write_error(error, folder));
    folders.into_iter().try_for_each(sync)
}
