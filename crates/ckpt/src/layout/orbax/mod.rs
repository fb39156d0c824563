//! Orbax's folders: one save, or a manager's, which has a subfolder for each step.

mod step;

use super::assembly::Assembly;
use super::newest::{no_such_save, passed_over, require_this_one};
use super::{Distribution, File, LayoutRow, OpenOptions, ShardName};
use crate::error::{Error, ErrorKind, Note, Result};
use crate::format::{ocdbt, orbax};
use crate::source::{Listing, Location};

/// A save is written under its name and this, and renamed once it is whole.
const TEMPORARY: &str = ".orbax-checkpoint-tmp";
/// How many of the last numbered folders are looked into, before a folder is taken for no run of Orbax's.
const MAX_STEPS_TRIED: usize = 3;

pub static ROW: LayoutRow = LayoutRow {
    open_folder,
    open_file,
    require_openable,
    has_tags: true,
    has_ordinary_files: false,
    ..LayoutRow::ordinary(47)
};

/// Whether a folder of this name is a save that was never finished, and so no step of its run.
pub fn is_uncommitted(name: &str) -> bool {
    name.contains(TEMPORARY)
}

fn never_committed(save: &Location) -> Error {
    let error =
        Error::damaged("this save was never committed: it is being written, or its job died");
    error.in_file(save).with_help("use an earlier step")
}

fn require_openable(name: &str) -> Result<()> {
    if name == ocdbt::MANIFEST {
        let error = Error::new(ErrorKind::NotACheckpoint, "this is a part of a save of Orbax's");
        return Err(error.with_help("open its folder"));
    }
    Ok(())
}

/// A web server may have no listing of the folder.
fn open_file(file: &File, options: &OpenOptions) -> Result<Option<Assembly>> {
    if file.name() != orbax::METADATA {
        return Ok(None);
    }
    let listing = Listing { files: vec![orbax::METADATA.to_owned()], folders: Vec::new() };
    open_save(&file.location.parent(), &listing, options).map(Some)
}

fn open_folder(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    if listing.has_file(step::METADATA) || listing.has_file(orbax::METADATA) {
        return open_save(folder, listing, options).map(Some);
    }
    if listing.files.iter().any(|name| ShardName::parse(name).format.is_some()) {
        return Ok(None);
    }
    if !orbax::is_a_tree(folder, listing) {
        if let Some(run) = open_run(folder, listing, options)? {
            return Ok(Some(run));
        }
        if !is_a_step(folder, listing) {
            return Ok(None);
        }
    }
    open_save(folder, listing, options).map(Some)
}

fn open_save(folder: &Location, listing: &Listing, options: &OpenOptions) -> Result<Assembly> {
    require_this_one(folder, options.tag.as_deref())?;
    let opened = step::open(folder, listing, options);
    if !is_uncommitted(&folder.name()) {
        return opened;
    }
    // What had been written can still be listed, and salvaged.
    let problem = never_committed(folder);
    match opened {
        Ok(assembly) => Ok(assembly.with_problems([problem])),
        Err(error) => Err(if error.is_circumstantial() { error } else { problem }),
    }
}

/// An old step has no file of its own, and any folder may have a save in a subfolder. So such a step
/// must be named as a manager names them, which `llama2` is not.
fn is_a_step(folder: &Location, listing: &Listing) -> bool {
    let is_a_managers = |(prefix, _): (&str, u64)| prefix.is_empty() || prefix.ends_with('_');
    let may_have_items = listing.has_folder(step::DEFAULT_ITEM)
        || numbered(&folder.name()).is_some_and(is_a_managers);
    listing.has_file(step::METADATA)
        || orbax::is_a_tree(folder, listing)
        || may_have_items && step::has_a_tree(folder, listing)
}

/// A step's prefix and number, as in `step_0004`.
fn numbered(name: &str) -> Option<(&str, u64)> {
    let prefix = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
    Some((prefix, name[prefix.len()..].parse().ok()?))
}

fn open_run(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    let (unfinished, others): (Vec<_>, Vec<_>) =
        listing.folders.iter().partition(|name| is_uncommitted(name));
    let mut steps =
        Vec::from_iter(others.into_iter().filter_map(|name| Some((numbered(name)?, name))));
    steps.sort_by_key(|((_, number), _)| *number);
    let save = |name: &str| {
        let save = folder.join(name);
        save.list().ok().filter(|listing| is_a_step(&save, listing)).map(|listing| (save, listing))
    };
    let last = steps.iter().rev().take(MAX_STEPS_TRIED).find(|(_, name)| save(name).is_some());
    let Some(&((prefix, _), last)) = last else {
        let only = if steps.is_empty() { unfinished.last() } else { None };
        return only.map_or(Ok(None), |name| Err(never_committed(&folder.join(name))));
    };
    steps.retain(|((own, _), _)| *own == prefix);
    let tags = Vec::from_iter(steps.iter().map(|(_, name)| (*name).clone()));
    let is_committed =
        |name: &&String| save(name).is_some_and(|(at, it)| step::is_committed(&at, &it));
    let tag = match &options.tag {
        Some(wanted) => wanted.trim_end_matches('/'),
        None => tags.iter().rev().find(is_committed).unwrap_or(last),
    };
    let found = tags.iter().find(|known| *known == tag).and_then(|tag| save(tag));
    let (save, inside) = found.ok_or_else(|| no_such_save(tag, &tags, None))?;
    let assembly = step::open(&save, &inside, options)?;
    let mut notes = if options.tag.is_none() { passed_over(tag, &tags) } else { Vec::new() };
    let unfinished =
        unfinished.iter().map(|name| format!("passed over {name}, which was never committed"));
    notes.extend(unfinished.map(Note::warning));
    let distribution = Distribution { tag: Some(tag.to_owned()), tags, ..Distribution::default() };
    Ok(Some(assembly.with_distribution(distribution).with_notes(notes)))
}
