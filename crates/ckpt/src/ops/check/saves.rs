//! The checkpoints at a path: itself, or the steps of a run.

use std::path::Path;

use crate::error::{Error, ErrorKind, Result};
use crate::layout::{Checkpoint, OpenOptions, ShardName};
use crate::source::Location;
use crate::text::{natural_order, skeleton, some_of};

/// The number after one of these is a step's, unlike that of `text_encoder_2`. The finest are first.
const STEP_WORDS: &[&str] = &["step", "iter", "checkpoint", "ckpt", "save", "epoch"];

pub struct Save {
    pub location: Location,
    /// Its place in a run, if its name gives one.
    pub step: Option<u64>,
    /// What the step before it has, and it has not.
    pub shortfall: Option<Error>,
    opened: Option<Result<Checkpoint>>,
}

impl Save {
    /// A step is opened only when its turn comes, since a run can have hundreds.
    pub fn open(self, options: &OpenOptions) -> Result<Checkpoint> {
        self.opened.unwrap_or_else(|| options.open_at(&self.location))
    }
}

pub fn at(location: &Location, options: &OpenOptions) -> Result<Vec<Save>> {
    let opened = match options.open_at(location) {
        Err(error) if error.is_circumstantial() => return Err(error),
        opened => opened,
    };
    let kind = opened.as_ref().err().map(Error::kind);
    let names = match location.kind()? {
        None => return opened.map(|_| Vec::new()),
        _ if options.tag.is_some() || !location.is_folder() => Vec::new(),
        _ => steps_in(location, opened.as_ref().ok(), kind)?,
    };
    let has_own_say = match &opened {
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
    let step = |name: &String| Save {
        location: location.join(name),
        step: step_number(name).or_else(|| number_in_series(name, &names)),
        shortfall: None,
        opened: None,
    };
    let mut saves: Vec<Save> = names.iter().map(step).collect();
    saves.sort_by_key(|save| save.step);
    for at in 1..saves.len() {
        saves[at].shortfall = shortfall(&saves[at - 1], &saves[at]);
    }
    let own =
        Save { location: location.clone(), step: None, shortfall: None, opened: Some(opened) };
    Ok(saves.into_iter().chain(has_own_say.then_some(own)).collect())
}

pub fn step_number(name: &str) -> Option<u64> {
    let name = name.to_lowercase();
    let after = |word: &&str| {
        let (_, rest) = name.split_once(word)?;
        let rest = rest.trim_start_matches(char::is_alphabetic).trim_start_matches(['-', '_', '=']);
        rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    };
    STEP_WORDS.iter().find_map(after).or(name.parse().ok())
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
    only.parse().ok().filter(|_| all.iter().any(is_alike))
}

fn steps_in(
    folder: &Location,
    opened: Option<&Checkpoint>,
    failure: Option<ErrorKind>,
) -> Result<Vec<String>> {
    let listing = folder.list()?;
    let tags = opened.map_or(&[][..], |checkpoint| &checkpoint.distribution().tags);
    let is_a_step = |name: &String| {
        tags.contains(name) || step_number(name).is_some() && !name.starts_with('.')
    };
    let mut steps: Vec<String> = listing.folders.into_iter().filter(is_a_step).collect();
    if steps == tags && tags.len() == 1 {
        steps.clear();
    }
    // The folder has several files that could each be opened.
    if failure == Some(ErrorKind::InvalidRequest) {
        let is_whole = |name: &String| {
            let parsed = ShardName::parse(name);
            parsed.format.is_some() && parsed.position.is_none_or(|(number, _)| number == 1)
        };
        steps.extend(listing.files.into_iter().filter(is_whole));
    }
    steps.sort_by(|a, b| natural_order(a, b));
    Ok(steps)
}

/// A job that is killed during a save leaves some of its files, each of them sound.
fn shortfall(before: &Save, save: &Save) -> Option<Error> {
    before.step.zip(save.step)?;
    let [earlier, own] = [before, save].map(|save| save.location.list().ok());
    let own: foldhash::HashSet<String> = own?.files.iter().map(|name| skeleton(name).0).collect();
    let mut lacking = earlier?.files;
    lacking.retain(|name| !own.contains(&skeleton(name).0));
    (!lacking.is_empty()).then(|| {
        let message =
            format!("it lacks {}, which {} has", some_of(lacking, 3), before.location.name());
        Error::missing_file(message).in_file(&save.location).with_help("the save may be unfinished")
    })
}
