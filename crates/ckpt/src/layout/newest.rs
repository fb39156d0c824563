//! A run's folder that has a subfolder for each step, opened at the step that training resumes from.

use super::assembly::Assembly;
use super::{Distribution, OpenOptions, ShardName};
use crate::error::{Error, Note, Result};
use crate::source::{Listing, Location};
use crate::text::some_of;
use crate::wording::{Setting, text};

/// How one trainer lays out a run.
pub struct RunLayout {
    /// What comes before the step's number in the name of its folder.
    pub prefix: &'static str,
    /// The file that has the number of the last finished step.
    pub tracker: Option<&'static str>,
    /// Whether a step's folder holds a finished save.
    pub is_finished: fn(&Listing) -> bool,
    pub open_step: fn(&Location, &Listing, &OpenOptions) -> Result<Option<Assembly>>,
}

impl RunLayout {
    /// Opens a step's folder, or a run's.
    pub fn open(
        &self,
        folder: &Location,
        listing: &Listing,
        options: &OpenOptions,
    ) -> Result<Option<Assembly>> {
        match (self.open_step)(folder, listing, options)? {
            Some(save) => require_this_one(folder, options.tag.as_deref()).map(|()| Some(save)),
            None => self.open_in_run(folder, listing, options),
        }
    }

    /// The tracker, as it is to be for the save `tag`.
    pub fn pointers(&self, tag: &str) -> Vec<(&'static str, Option<String>)> {
        let number = tag.strip_prefix(self.prefix).map(str::to_owned);
        Vec::from_iter(self.tracker.map(|tracker| (tracker, number)))
    }

    fn open_in_run(
        &self,
        folder: &Location,
        listing: &Listing,
        options: &OpenOptions,
    ) -> Result<Option<Assembly>> {
        let mut steps: Vec<(u64, &String)> = listing
            .folders
            .iter()
            .filter_map(|name| Some((name.strip_prefix(self.prefix)?.parse().ok()?, name)))
            .collect();
        steps.sort_unstable();
        let is_weights = |name: &String| ShardName::parse(name).format.is_some();
        if listing.files.iter().any(is_weights) {
            return Ok(None);
        }
        let is_finished =
            |name: &str| folder.join(name).list().is_ok_and(|it| (self.is_finished)(&it));
        let Some(newest) = steps.iter().rev().find(|(_, name)| is_finished(name)) else {
            return Ok(None);
        };
        let tags: Vec<String> = steps.iter().map(|(_, name)| (*name).clone()).collect();
        let tracker = self.tracker.filter(|name| listing.has_file(name)).map(|it| folder.join(it));
        let tag = match (&options.tag, &tracker) {
            (Some(wanted), _) => wanted.trim_end_matches('/').to_owned(),
            (None, Some(tracker)) => format!("{}{}", self.prefix, tracker.read_line()?),
            (None, None) => newest.1.clone(),
        };
        let tracker = if options.tag.is_some() { None } else { tracker };
        let absent = || no_such_save(&tag, &tags, tracker.as_ref());
        if !tags.contains(&tag) {
            return Err(absent());
        }
        let save = folder.join(&tag);
        let assembly = (self.open_step)(&save, &save.list()?, options)?.ok_or_else(absent)?;
        let notes = if options.tag.is_none() { passed_over(&tag, &tags) } else { Vec::new() };
        let distribution = Distribution { tag: Some(tag), tags, ..assembly.distribution().clone() };
        Ok(Some(assembly.with_distribution(distribution).with_notes(notes)))
    }
}

/// Fails if another save is `wanted` than the one that `folder` is.
pub fn require_this_one(folder: &Location, wanted: Option<&str>) -> Result<()> {
    if wanted.is_some_and(|tag| tag != folder.name()) {
        return Err(Error::invalid("this is one save already")
            .with_help(text!("{} chooses among the saves in a run's folder", Setting::Tag)));
    }
    Ok(())
}

/// The error for a `tag` that is none of `tags`. With no `tracker`, it is the user who named it.
pub fn no_such_save(tag: &str, tags: &[String], tracker: Option<&Location>) -> Error {
    let error = match tracker {
        Some(tracker) if tag.is_empty() => Error::missing_file("it names no save").in_file(tracker),
        Some(tracker) => Error::missing_file(format!("it names {tag}, but there is no such save"))
            .in_file(tracker),
        None => Error::invalid(format!("there is no save {tag}")),
    };
    if tags.is_empty() {
        return error.with_help("copy that folder here");
    }
    error.with_help(text!(
        "choose a save with {}: {}",
        Setting::Tag,
        some_of(tags.iter().rev(), 10)
    ))
}

/// What opening `tag` leaves of `tags`, which are in the order that they were saved in.
pub fn passed_over(tag: &str, tags: &[String]) -> Vec<Note> {
    let mut notes = Vec::new();
    if tags.len() > 1 {
        let others = some_of(tags.iter().rev().filter(|other| *other != tag), 5);
        notes.push(Note::choice(text!(
            "opened {tag}, and passed over {others} ({} picks one)",
            Setting::Tag
        )));
    }
    if let Some(later) = tags.last().filter(|last| *last != tag) {
        notes.push(Note::warning(format!("there is also {later}, which may be unfinished")));
    }
    notes
}
