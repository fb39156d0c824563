//! The checkpoints at a path: itself, or the steps of a run.

use std::path::Path;

use crate::arch::file_names::CONFIG;
use crate::error::{Error, ErrorKind, Result};
use crate::export::is_side_file;
use crate::layout::{
    Checkpoint, FileRole, OpenOptions, ShardName, TRAINER_STATE, by_prefix, epoch_number,
    has_false_step, is_data_file, is_uncommitted, step_number,
};
use crate::source::{Listing, Location};
use crate::text::{natural_order, skeleton, some_of};

pub struct ListedSave {
    pub location: Location,
    /// Its place in a run, if its name gives one.
    pub step: Option<u64>,
    /// What the step before it has, and it has not.
    pub shortfall: Option<Error>,
    opened: Option<Result<Checkpoint>>,
}

impl ListedSave {
    /// A step is opened only when its turn comes, since a run can have hundreds.
    pub fn open(self, options: &OpenOptions) -> Result<Checkpoint> {
        self.opened.unwrap_or_else(|| open(&self.location, options))
    }
}

/// Opens one save. A folder with several kinds of training state, and nothing else, has lost its weights.
pub fn open(location: &Location, options: &OpenOptions) -> Result<Checkpoint> {
    let error = match options.open_at(location) {
        Err(error) if error.kind() == ErrorKind::InvalidRequest && location.is_folder() => error,
        opened => return opened,
    };
    let listing = location.list()?;
    let mut data = listing.files.iter().filter(|name| is_data_file(name));
    // A folder of `optimizer_100.pt` and `optimizer_200.pt` is no one save.
    let kinds: foldhash::HashSet<String> = data.clone().map(|name| skeleton(name).0).collect();
    let is_one_save = kinds.len() > 1
        && data.all(|name| ShardName::parse(name).is_training_state())
        && listing.folders.iter().all(|name| step_number(name).is_none());
    Err(if is_one_save { without_weights(location) } else { error })
}

pub fn without_weights(save: &Location) -> Error {
    let error = Error::missing_file("it has training state, and no weights").in_file(save);
    error.with_help("the save may be unfinished")
}

/// The saves at `location`: its steps from the oldest on, and then itself if it has weights of its own.
pub fn at(location: &Location, options: &OpenOptions) -> Result<Vec<ListedSave>> {
    let opened = match open(location, options) {
        Err(error) if error.is_circumstantial() => return Err(error),
        opened => opened,
    };
    let kind = opened.as_ref().err().map(Error::kind);
    let mut names = match location.kind()? {
        None if by_prefix(location).is_some() => Vec::new(),
        None => return opened.map(|_| Vec::new()),
        _ if options.tag.is_some() || !location.is_folder() => Vec::new(),
        _ => steps_in(location, opened.as_ref().ok(), kind)?,
    };
    if let (Ok(run), None) = (&opened, &options.tag) {
        let is_a_prefix =
            |tag: &&String| !names.contains(tag) && by_prefix(&location.join(tag)).is_some();
        let prefixes = Vec::from_iter(run.distribution().tags.iter().filter(is_a_prefix).cloned());
        names.extend(prefixes);
    }
    // A run of one save is that save.
    if opened.as_ref().is_ok_and(|own| own.distribution().tags == names) && names.len() == 1 {
        names.clear();
    }
    let is_a_save_itself = match &opened {
        _ if names.is_empty() && kind == Some(ErrorKind::InvalidRequest) => {
            return opened.map(|_| Vec::new());
        }
        _ if names.is_empty() => true,
        Ok(checkpoint) => {
            !checkpoint.distribution().tag.as_ref().is_some_and(|tag| names.contains(tag))
        }
        // A step's damage is reported with that step.
        Err(error) => {
            let is_of_a_step = |name: &String| {
                error
                    .file()
                    .is_some_and(|file| Path::new(file).starts_with(location.join(name).path()))
            };
            !matches!(error.kind(), ErrorKind::NotACheckpoint | ErrorKind::InvalidRequest)
                && !names.iter().any(is_of_a_step)
        }
    };
    let listed = |(location, step)| ListedSave { location, step, shortfall: None, opened: None };
    let mut saves: Vec<ListedSave> = in_order(location, &names).into_iter().map(listed).collect();
    for at in 1..saves.len() {
        saves[at].shortfall = shortfall(&saves[at - 1], &saves[at], &saves[saves.len() - 1]);
    }
    let own = ListedSave {
        location: location.clone(),
        step: None,
        shortfall: None,
        opened: Some(opened),
    };
    Ok(saves.into_iter().chain(is_a_save_itself.then_some(own)).collect())
}

/// Each save in a run's folder, with the number in its name, the oldest first.
pub fn in_run(folder: &Location, options: &OpenOptions) -> Result<Vec<(Location, Option<u64>)>> {
    let opened = options.open_at(folder);
    let names = match (folder.kind()?, &opened) {
        (None, Err(error)) => return Err(error.clone()),
        _ if !folder.is_folder() => Vec::new(),
        _ => steps_in(folder, opened.as_ref().ok(), opened.as_ref().err().map(Error::kind))?,
    };
    Ok(in_order(folder, &names))
}

/// The saves that are called `names`, each with its number. Those with none come first.
fn in_order(folder: &Location, names: &[String]) -> Vec<(Location, Option<u64>)> {
    // Beside `epoch_1.5`, the number in `epoch_2.0` gives no place either.
    let unordered = names.iter().filter(|name| has_false_step(name)).map(|name| skeleton(name).0);
    let unordered: foldhash::HashSet<String> = unordered.collect();
    let number = |name: &String| {
        let number = step_number(name).or_else(|| number_in_series(name, names));
        number.filter(|_| !unordered.contains(&skeleton(name).0))
    };
    let mut saves = Vec::from_iter(names.iter().map(|name| (folder.join(name), number(name))));
    saves.sort_by_key(|(_, number)| *number);
    // Some scripts count the steps of each epoch from 0.
    let epoch = |save: &Location| epoch_number(&save.name());
    if saves.iter().all(|(save, number)| number.is_none() || epoch(save).is_some()) {
        saves.sort_by_key(|(save, number)| (number.is_some(), epoch(save)));
    }
    saves
}

/// The one number of a name such as `model_200.pt`, if others differ from it only in that.
fn number_in_series(name: &str, all: &[String]) -> Option<u64> {
    let (words, numbers) = skeleton(name);
    let is_alike = |other: &String| other != name && skeleton(other).0 == words;
    let [only] = numbers[..] else { return None };
    // The 4 of `Q4_K_M` counts bits.
    if words.to_lowercase().contains("q#_") {
        return None;
    }
    if all.iter().any(is_alike) { only.parse().ok() } else { None }
}

fn steps_in(
    folder: &Location,
    opened: Option<&Checkpoint>,
    failure: Option<ErrorKind>,
) -> Result<Vec<String>> {
    let listing = folder.list()?;
    let tags = opened.map_or(&[][..], |checkpoint| &checkpoint.distribution().tags);
    let is_a_step = |name: &String| {
        tags.contains(name)
            || step_number(name).is_some() && !name.starts_with('.') && !is_uncommitted(name)
    };
    let mut steps: Vec<String> = listing.folders.into_iter().filter(is_a_step).collect();
    // The folder has several files that could each be opened.
    if failure == Some(ErrorKind::InvalidRequest) {
        let is_whole = |name: &String| {
            let parsed = ShardName::parse(name);
            let is_a_bare_step = !name.contains('.') && step_number(name).is_some();
            (parsed.format.is_some() || is_a_bare_step)
                && parsed.position.is_none_or(|(number, _)| number == 1)
        };
        steps.extend(listing.files.into_iter().filter(is_whole));
    }
    steps.sort_by(|a, b| natural_order(a, b));
    Ok(steps)
}

/// Results, notes and exports are often put into a save afterwards.
fn is_saved_by_training(name: &str) -> bool {
    let parsed = ShardName::parse(name);
    parsed.is_in_a_training_format()
        || parsed.is_training_state()
        || name == TRAINER_STATE
        || FileRole::of(name).is_some()
        || is_side_file(name)
}

/// A job that is killed during a save leaves some of its files, each of them sound.
fn shortfall(before: &ListedSave, save: &ListedSave, newest: &ListedSave) -> Option<Error> {
    before.step.zip(save.step)?;
    let files = |save: &ListedSave| {
        let Listing { mut files, mut folders } = save.location.list().ok()?;
        // Beside a model's own config, another model is an export, and no part of the save.
        let has_a_config = files.iter().any(|name| name == CONFIG);
        folders.retain(|name| !has_a_config && save.location.join(name).join(CONFIG).is_file());
        files.retain(|name| is_saved_by_training(name));
        Some(Vec::from_iter(files.into_iter().chain(folders.into_iter().map(|name| name + "/"))))
    };
    let lacking_in = |own: &[String]| {
        let own: foldhash::HashSet<String> = own.iter().map(|name| skeleton(name).0).collect();
        let mut lacking = files(before)?;
        lacking.retain(|name| !own.contains(&skeleton(name).0));
        Some(lacking)
    };
    let own = files(save)?;
    let mut lacking = lacking_in(&own)?;
    // A save was stripped of its state on purpose if Trainer finished it, or if the newest is whole.
    let is_state = |name: &String| ShardName::parse(name).is_training_state();
    let is_overtaken =
        || files(newest).and_then(|own| lacking_in(&own)).is_some_and(|it| it.is_empty());
    if own.iter().any(|name| name == TRAINER_STATE) || !own.iter().any(is_state) && is_overtaken() {
        lacking.retain(|name| !is_state(name));
    }
    (!lacking.is_empty()).then(|| {
        let message =
            format!("it lacks {}, which {} has", some_of(lacking, 3), before.location.name());
        Error::missing_file(message).in_file(&save.location).with_help("the save may be unfinished")
    })
}
