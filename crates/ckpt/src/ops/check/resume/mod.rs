//! Whether training can go on from a save, as if it had never stopped.
//!
//! Each trainer has a file here that knows its saves, and says what its resume reads. Most of them
//! take a save that lacks a part with no complaint, and start that part afresh. That is a "no" too.

mod accelerate;
mod agreement;
mod lightning;
mod own_loop;
mod trainer;
mod verl;

use std::cell::RefCell;

use serde::Serialize;

use super::finding::{Finding, FindingKind, Findings};
use crate::error::{Error, Result, Severity};
use crate::layout::{Checkpoint, File, ShardName, is_data_file};
use crate::source::{Listing, Location};

/// What [`Resumes::trainer`] calls that of transformers.
pub const TRAINER: &str = "Trainer";
/// Asked in turn. Each gives `None` for a save that is not its own.
const TRAINERS: [fn(&SaveFiles<'_>) -> Option<Assessment>; 5] =
    [trainer::read, accelerate::read, lightning::read, verl::read, own_loop::read];

/// Whether training resumes from a checkpoint.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Resumes {
    /// What saved it, such as `Trainer`, if that shows.
    pub trainer: Option<String>,
    /// Whether the weights, the optimizer and the schedule all come back, and are of one step.
    pub possible: bool,
    /// The step that it was saved at.
    pub step: Option<u64>,
    /// If it is not possible, why.
    pub reason: Option<String>,
    /// What the script must do, if the trainer does not restore all of it by itself.
    pub condition: Option<String>,
    #[serde(skip)]
    pub(crate) progress: Scores,
    /// Whether it has the weights alone, as a finished save may.
    #[serde(skip)]
    pub(crate) is_bare: bool,
}

/// What a save records of how well training went.
#[derive(Clone, Debug, Default)]
pub struct Scores {
    pub loss: Option<f64>,
    pub learning_rate: Option<f64>,
    pub metric: Option<Metric>,
    /// The name of the save that the trainer had found best so far.
    pub best: Option<String>,
}

/// The evaluation that saves are judged by.
#[derive(Clone, Debug)]
pub struct Metric {
    pub name: String,
    /// At the save's own step.
    pub value: Option<f64>,
    pub is_higher_better: bool,
}

struct SaveFiles<'a> {
    location: &'a Location,
    /// Empty for a file.
    listing: Listing,
    checkpoint: Option<&'a Checkpoint>,
    /// The files of training state that the check has parsed, and that no trainer has taken yet.
    parsed: RefCell<Vec<File>>,
}

/// What a trainer would make of a save.
#[derive(Default)]
struct Assessment {
    trainer: Option<String>,
    step: Option<u64>,
    progress: Scores,
    is_bare: bool,
    condition: Option<String>,
    /// Whether the weights are named as a wrapper has them, which the script would put on again.
    is_wrapped: bool,
    /// The files that a resume reads, besides the weights.
    needed: Vec<Location>,
    /// What keeps it from resuming.
    obstacles: Vec<(Severity, FindingKind, Error)>,
    /// What does not.
    caveats: Vec<(Severity, Error)>,
}

/// `findings` are those of the save's files so far, and may be against a config or a base model
/// that is not its own. This gives `None` if no training saved it.
pub(super) fn examine(
    location: &Location,
    checkpoint: Option<&Checkpoint>,
    parsed: Vec<File>,
    is_held_against_another: bool,
    findings: &mut Findings,
) -> Result<Option<Resumes>> {
    let listing = if location.is_folder() { location.list()? } else { Listing::default() };
    let save = SaveFiles { location, listing, checkpoint, parsed: RefCell::new(parsed) };
    let Some(reading) = TRAINERS.iter().find_map(|read| read(&save)) else { return Ok(None) };

    let bears_on_it = |kind| {
        use FindingKind::*;
        match kind {
            // The script has made the model and the tokenizer before it resumes.
            Config | Tokenizer | ChatTemplate => false,
            Names if reading.is_wrapped => false,
            MissingLayer | ExtraWeight | Shape | Names | Adapter => !is_held_against_another,
            _ => true,
        }
    };
    let is_fatal = |finding: &&Finding| {
        finding.severity == Severity::Error
            && bears_on_it(finding.kind)
            && finding.file.as_ref().is_none_or(|file| save.reads(file, &reading.needed))
    };
    let damage = findings.all.iter().find(is_fatal).map(|finding| finding.message.clone());
    let reason = damage.or_else(|| Some(reading.obstacles.first()?.2.to_string()));
    let reason = reason.map(|reason| within(&reason, location).to_owned());
    let reason = reason.or_else(|| reading.is_bare.then(|| "it has only the weights".to_owned()));
    for (severity, kind, error) in reading.obstacles {
        if !findings.knows(&error) {
            findings.add(severity, kind, error);
        }
    }
    for (severity, error) in reading.caveats {
        findings.add(severity, FindingKind::TrainingState, error);
    }
    let Assessment { trainer, step, progress, is_bare, condition, .. } = reading;
    let possible = reason.is_none();
    let condition = if possible { condition } else { None };
    Ok(Some(Resumes { trainer, possible, step, reason, condition, progress, is_bare }))
}

/// `message` without the save's own path at its start.
pub fn within<'a>(message: &'a str, save: &Location) -> &'a str {
    let rest = message.strip_prefix(&save.to_string());
    rest.and_then(|rest| rest.strip_prefix('/').or(rest.strip_prefix(": "))).unwrap_or(message)
}

impl SaveFiles<'_> {
    /// Whether a resume reads `file`. One in a subfolder is taken to be read.
    fn reads(&self, file: &str, needed: &[Location]) -> bool {
        let Some(checkpoint) = self.checkpoint else { return true };
        let own = checkpoint.files().iter().map(|file| &file.location);
        let is_a_bystander = |name: &String| self.location.join(name).to_string() == file;
        own.chain(needed).any(|location| location.to_string() == file)
            || !self.listing.files.iter().any(is_a_bystander)
    }

    fn open(&self, name: &str) -> Result<File> {
        let wanted = self.location.join(name);
        let is_wanted = |file: &mut File| file.location.path() == wanted.path();
        let parsed = self.parsed.borrow_mut().extract_if(.., is_wanted).next();
        parsed.map_or_else(|| File::open_in(self.location, name), Ok)
    }

    fn has(&self, name: &str) -> bool {
        self.listing.has_file(name)
    }

    /// Whether weights that the checkpoint does not show may lie beside it, as a second model's do.
    fn has_further_weights(&self) -> bool {
        let own = self.checkpoint.map_or(&[][..], Checkpoint::files);
        let is_further = |name: &String| {
            is_data_file(name)
                && !ShardName::parse(name).is_training_state()
                && own.iter().all(|file| file.name() != name)
        };
        self.listing.files.iter().any(is_further)
            || self.listing.folders.iter().any(|name| !name.starts_with('.'))
    }
}

impl Assessment {
    fn by(trainer: &str) -> Self {
        Self { trainer: Some(trainer.to_owned()), ..Self::default() }
    }

    /// Opens a file that a resume reads, if it is there. Damage to it is an obstacle.
    fn open(&mut self, save: &SaveFiles<'_>, name: &str) -> Option<File> {
        if !save.has(name) {
            return None;
        }
        self.needed.push(save.location.join(name));
        save.open(name).map_err(|error| self.damaged(error)).ok()
    }

    fn damaged(&mut self, error: Error) {
        self.obstacles.push((Severity::Error, FindingKind::Damaged, error));
    }

    /// It is only a warning, since the weights are of use without it.
    fn lacks(&mut self, save: &SaveFiles<'_>, name: &str, consequence: &str) {
        let error = Error::missing_file(format!("it has no {name}, so {consequence}"))
            .in_file(save.location)
            .with_help("the save may be unfinished; resume from an earlier one");
        self.obstacles.push((Severity::Warning, FindingKind::MissingFile, error));
    }

    /// Parts that are each whole, and do not belong together.
    fn misfit(&mut self, severity: Severity, error: Error) {
        self.obstacles.push((severity, FindingKind::TrainingState, error));
    }

    /// Without the state of each process's random generators, a run goes on, but not bit for bit.
    fn lacks_random_state(&mut self, save: &SaveFiles<'_>, name: &str) {
        let message = format!("it has no {name}, so a resume draws other random numbers");
        self.caveats.push((Severity::Warning, Error::invalid(message).in_file(save.location)));
    }
}

/// The first number that is skipped among those of `names` that are `prefix`, a number and `suffix`.
fn first_gap(names: &[String], prefix: &str, suffix: &str) -> Option<u64> {
    let number = |name: &String| name.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok();
    let numbers: std::collections::BTreeSet<u64> = names.iter().filter_map(number).collect();
    (0..).zip(numbers).find(|(expected, found)| expected != found).map(|(gap, _)| gap)
}

/// The end of a path that a trainer recorded, on whichever machine.
fn file_name(path: &str) -> String {
    path.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or_default().to_owned()
}
