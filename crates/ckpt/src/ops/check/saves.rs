//! The checkpoints at a path: itself, or the steps of a run.

use std::path::Path;

use crate::error::{Error, ErrorKind, Result};
use crate::layout::{Checkpoint, OpenOptions, ShardName};
use crate::source::Location;
use crate::text::{natural_order, skeleton};

/// With a number, these name a step's folder, and not a model's part such as `text_encoder_2`.
const STEP_WORDS: &[&str] = &["checkpoint", "ckpt", "step", "iter", "epoch", "save"];

pub struct Save {
    pub location: Location,
    pub is_a_step: bool,
    opened: Option<Result<Checkpoint>>,
}

impl Save {
    /// A step is opened only when its turn comes, since a run can have hundreds.
    pub fn open(self, options: &OpenOptions) -> Result<Checkpoint> {
        self.opened.unwrap_or_else(|| options.open(self.location.path()))
    }
}

pub fn at(path: &Path, options: &OpenOptions) -> Result<Vec<Save>> {
    let (location, opened) = (Location::local(path), options.open(path));
    let kind = opened.as_ref().err().map(Error::kind);
    let steps = match location.kind()? {
        None => return opened.map(|_| Vec::new()),
        _ if options.tag.is_some() || !location.is_folder() => Vec::new(),
        _ => steps_in(&location, opened.as_ref().ok(), kind)?,
    };
    let has_own_say = match &opened {
        _ if steps.is_empty() && kind == Some(ErrorKind::InvalidRequest) => {
            return opened.map(|_| Vec::new());
        }
        _ if steps.is_empty() => true,
        Ok(checkpoint) => {
            !checkpoint.assembly.distribution.tag.as_ref().is_some_and(|tag| steps.contains(tag))
        }
        // A step's damage is reported with that step.
        Err(error) => {
            let is_of_a_step = |step: &String| {
                error.file().is_some_and(|file| Path::new(file).starts_with(path.join(step)))
            };
            !matches!(error.kind(), ErrorKind::NotACheckpoint | ErrorKind::InvalidRequest)
                && !steps.iter().any(is_of_a_step)
        }
    };
    // `last.ckpt` says nothing of its age, and files named unlike are no series.
    let is_a_step = |name: &String| {
        let (words, numbers) = skeleton(name);
        let is_alike = |other: &String| other != name && skeleton(other).0 == words;
        !numbers.is_empty() && (location.join(name).is_folder() || steps.iter().any(is_alike))
    };
    let step = |name: &String| Save {
        location: location.join(name),
        is_a_step: is_a_step(name),
        opened: None,
    };
    let own = Save { location: location.clone(), is_a_step: false, opened: Some(opened) };
    Ok(steps.iter().map(step).chain(Some(own).filter(|_| has_own_say)).collect())
}

/// From the oldest on, going by their names.
fn steps_in(
    folder: &Location,
    opened: Option<&Checkpoint>,
    failure: Option<ErrorKind>,
) -> Result<Vec<String>> {
    let listing = folder.list()?;
    let tags = opened.map_or(&[][..], |checkpoint| &checkpoint.assembly.distribution.tags);
    let is_a_step = |name: &String| {
        let (words, numbers) = skeleton(name);
        let is_named_so =
            words == "#" || STEP_WORDS.iter().any(|word| words.to_lowercase().contains(word));
        tags.contains(name) || is_named_so && !numbers.is_empty() && !name.starts_with('.')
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
