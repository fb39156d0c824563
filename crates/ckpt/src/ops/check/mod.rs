//! Saying all that is wrong with a checkpoint.
//!
//! The readers and layouts find most damage as they open it, and keep it where it is: this gathers
//! that, and adds what only a check looks for. Nothing here stops at a finding.

mod files;
mod finding;
mod layers;
mod loading;
mod model;
mod rest;
pub(super) mod resume;
mod safety;
mod values;

use std::path::{Path, PathBuf};

use serde::Serialize;

use self::finding::Findings;
pub use self::finding::{Finding, FindingKind};
pub use self::loading::{LoadVerdict, Loads};
use self::rest::Rest;
pub use self::resume::Resumes;
pub use self::safety::Pickles;
use super::saves::{self, ListedSave};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result, Severity};
use crate::layout::{Checkpoint, File, OpenOptions, ShardName, Tensors, View, archive};
use crate::model::Entry;
use crate::source::Location;

/// How to check.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct CheckOptions {
    /// Read headers and pickles, and leave the tensors' values and their checksums.
    pub quick: bool,
    /// Take a checkpoint with a warning as not sound.
    pub strict: bool,
    /// A config, or a folder with one and a tokenizer, to hold the weights against in place of their own.
    pub config: Option<PathBuf>,
    /// For an adapter, the model that it is to be loaded with.
    pub base: Option<PathBuf>,
    /// What to open.
    pub open: OpenOptions,
}

/// The result of [`check`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// One, or for a folder of steps, one for each step from the oldest on. The folder itself comes
    /// last, if what else it holds has a warning or an error.
    pub checkpoints: Vec<Checked>,
    /// For a folder of steps, the path of the last that is sound. Where steps have training state,
    /// it is the last that also resumes.
    pub newest_sound: Option<String>,
}

/// One checkpoint of a [`Report`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Checked {
    /// Where it is.
    pub path: String,
    /// Whether it has no error, and with `strict`, no warning.
    pub sound: bool,
    /// What its pickles would do, if it has any.
    pub pickles: Option<Pickles>,
    /// Whether the program that it is for loads it, if ckpt knows of one.
    pub loads: Option<Loads>,
    /// Whether training can go on from it, if training saved it.
    pub resumes: Option<Resumes>,
    /// The findings, errors first.
    #[serde(skip)]
    pub findings: Vec<Finding>,
}

impl CheckOptions {
    /// The findings that make a checkpoint not sound.
    fn objections<'a>(&self, findings: &'a [Finding]) -> impl Iterator<Item = &'a Finding> {
        let limit = if self.strict { Severity::Warning } else { Severity::Error };
        findings.iter().filter(move |finding| finding.severity >= limit)
    }
}

/// Checks a checkpoint, or each one in a folder of steps. Damage is a finding. This fails only if
/// nothing is at `path`, if the options do not suit it, if it is cancelled, or for trouble that says
/// nothing of the checkpoint: a permission, a full `TMPDIR`, a server that fails.
pub fn check(path: impl AsRef<Path>, options: &CheckOptions, engine: &Engine) -> Result<Report> {
    let location = Location::parse(path.as_ref())?;
    // An archive that is damaged is found to be when it is opened.
    let location = archive::entered(location.clone()).unwrap_or(location);
    let saves = location.unless_cut_off(|| saves::at(&location, &options.open))?;
    let steps: Vec<Option<u64>> = saves.iter().map(|save| save.step).collect();
    let places: Vec<Location> = saves.iter().map(|save| save.location.clone()).collect();
    let mut checkpoints: Vec<Checked> = engine.rounds().next(|engine| {
        let check = |save| location.unless_cut_off(|| check_save(save, &places, options, engine));
        saves.into_iter().map(check).collect()
    })?;
    let newest_sound = newest_sound(&steps, &checkpoints, options);
    if places.iter().all(|place| place.path() != location.path()) {
        let around =
            location.unless_cut_off(|| check_around(&location, places, options, engine))?;
        let has_only_notes = around.findings.iter().all(|it| it.severity == Severity::Note);
        match checkpoints.last_mut() {
            Some(last) if has_only_notes => last.findings.extend(around.findings),
            _ => checkpoints.push(around),
        }
    }
    Ok(Report { checkpoints, newest_sound })
}

/// No step is named if a later one could not be checked, since that one may be sound.
fn newest_sound(
    steps: &[Option<u64>],
    checkpoints: &[Checked],
    options: &CheckOptions,
) -> Option<String> {
    let numbered: Vec<_> = steps.iter().zip(checkpoints).filter(|(at, _)| at.is_some()).collect();
    let may_be_sound = |checked: &Checked| {
        options.objections(&checked.findings).all(|it| it.kind == FindingKind::Unchecked)
    };
    let is_resumable = |checked: &Checked| checked.resumes.as_ref().is_some_and(|it| it.possible);
    let is_evident = |it: &Resumes| !it.is_bare && (it.trainer.is_some() || it.step.is_some());
    let has_state = |checked: &Checked| checked.resumes.as_ref().is_some_and(is_evident);
    let must_resume = numbered.iter().any(|(_, checked)| has_state(checked));
    let will_do = |step: &&[(&Option<u64>, &Checked)]| {
        let mut files = step.iter().map(|(_, checked)| *checked);
        let is_undecided = |checked: &Checked| !checked.sound || is_resumable(checked);
        files.clone().all(may_be_sound) && (!must_resume || files.any(is_undecided))
    };
    // A step may be several files, such as `model_200.pt` and `optimizer_200.pt`.
    let mut steps = numbered.chunk_by(|a, b| a.0 == b.0);
    let newest = steps.rfind(will_do)?;
    newest.iter().all(|(_, checked)| checked.sound).then(|| newest[0].1.path.clone())
}

/// `saves` are all that are being checked, each in its own turn.
fn check_save(
    save: ListedSave,
    saves: &[Location],
    options: &CheckOptions,
    engine: &Engine,
) -> Result<Checked> {
    let location = save.location.clone();
    let mut findings = Findings::default();
    save.shortfall.iter().for_each(|error| findings.failure(Severity::Warning, error.clone()));
    let opened = save.open(&options.open);
    let regard = Regard::Loaded(options);
    let (others, resumes) =
        examine_save(&location, &opened, regard, options.quick, &mut findings, engine)?;
    let opened = opened.as_ref().ok();
    let mut others: Vec<&Location> = others.iter().map(|other| &other.location).collect();
    let mut rest = Rest::default();
    if location.is_folder() {
        let own = opened.map(|checkpoint| examined_with(checkpoint, &location)).unwrap_or_default();
        let inner = saves.iter().filter(|save| save.relative_to(&location).is_some());
        let known = others.iter().copied().chain(inner).cloned().chain(own);
        rest = rest::examine(&location, known, &mut findings, engine)?;
    } else if opened.is_none() {
        others.push(&location);
    }
    let pickles = safety::examine(opened, &others, rest.scans, &mut findings, engine)?;
    Ok(Checked { resumes, ..conclude(&location, findings, pickles, rest.obstacle, options)? })
}

/// Examines a save's own files and those beside them, which it returns, and whether it resumes.
fn examine_save(
    location: &Location,
    opened: &Result<Checkpoint>,
    regard: Regard<'_>,
    quick: bool,
    findings: &mut Findings,
    engine: &Engine,
) -> Result<(Vec<files::Other>, Option<Resumes>)> {
    let is_no_model = |file: &File| ShardName::parse(file.name()).is_training_state();
    if location.is_folder() && opened.as_ref().is_ok_and(|own| own.files().iter().all(is_no_model))
    {
        findings.error(saves::without_weights(location));
    }
    match opened {
        Ok(checkpoint) => examine(checkpoint, regard, quick, findings, engine)?,
        Err(error) => findings.error(error.clone()),
    }
    findings.require_no_trouble()?;
    if let Some(loads) = &mut findings.loads {
        loads.conclude(&findings.all);
    }
    let opened = opened.as_ref().ok();
    let others = files::others(location, opened)?;
    let mut state = Vec::new();
    for other in &others {
        state.extend(files::examine_other(other, quick, findings, engine)?);
    }
    let is_held_against_another =
        regard.options().is_some_and(|options| options.config.is_some() || options.base.is_some());
    Ok((others, resume::examine(location, opened, state, is_held_against_another, findings)?))
}

/// The part of a check that says whether a save is whole, and whether it resumes.
pub(super) fn files_and_resume(
    location: &Location,
    quick: bool,
    options: &OpenOptions,
    engine: &Engine,
) -> Result<(Vec<Finding>, Option<Resumes>)> {
    let opened = saves::open(location, options);
    let mut findings = Findings::default();
    let (_, resumes) =
        examine_save(location, &opened, Regard::Model, quick, &mut findings, engine)?;
    findings.require_no_trouble().map(|()| (findings.all, resumes))
}

/// The files that `checkpoint` was opened from, and the other saves of its run in `folder`.
fn examined_with(checkpoint: &Checkpoint, folder: &Location) -> Vec<Location> {
    let other_tags = checkpoint.distribution().other_tags();
    let files = checkpoint.files().iter().flat_map(|file| file.locations().cloned());
    files.chain(other_tags.map(|tag| folder.join(tag))).collect()
}

/// Checks what a folder of steps holds besides them.
fn check_around(
    folder: &Location,
    steps: Vec<Location>,
    options: &CheckOptions,
    engine: &Engine,
) -> Result<Checked> {
    let mut findings = Findings::default();
    let rest = rest::examine(folder, steps, &mut findings, engine)?;
    let pickles = safety::examine(None, &[], rest.scans, &mut findings, engine)?;
    conclude(folder, findings, pickles, rest.obstacle, options)
}

/// `obstacle` is what kept some other file of the folder from being read. It is only a warning,
/// unless it may be the reason that the checkpoint is not sound. Then there is no verdict.
fn conclude(
    location: &Location,
    findings: Findings,
    pickles: Option<Pickles>,
    obstacle: Option<Error>,
    options: &CheckOptions,
) -> Result<Checked> {
    use FindingKind::{MissingFile, NotACheckpoint, Unchecked};
    findings.require_no_trouble()?;
    let Findings { all: mut findings, loads, .. } = findings;
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    let sound = options.objections(&findings).next().is_none();
    let is_certain = |it: &Finding| !matches!(it.kind, MissingFile | NotACheckpoint | Unchecked);
    match obstacle {
        Some(error) if !sound && !options.objections(&findings).any(is_certain) => Err(error),
        _ => Ok(Checked {
            path: location.to_string(),
            sound,
            pickles,
            loads,
            resumes: None,
            findings,
        }),
    }
}

/// The views of a checkpoint that could be put together.
struct CheckedViews {
    model: Option<Vec<Entry>>,
    optimizer: Vec<Entry>,
    stored: Vec<Entry>,
}

/// How closely a checkpoint is looked at.
#[derive(Clone, Copy)]
enum Regard<'a> {
    /// It merely lies beside a model.
    File,
    /// As its consumer would load the weights. Each save of a run has the same large tokenizer.
    Model,
    /// As its consumer would load all of it.
    Loaded(&'a CheckOptions),
}

impl<'a> Regard<'a> {
    fn options(self) -> Option<&'a CheckOptions> {
        if let Self::Loaded(options) = self { Some(options) } else { None }
    }
}

fn examine(
    checkpoint: &Checkpoint,
    regard: Regard<'_>,
    quick: bool,
    findings: &mut Findings,
    engine: &Engine,
) -> Result<()> {
    let is_a_model = !matches!(regard, Regard::File);
    checkpoint.problems().into_iter().for_each(|problem| findings.error(problem));
    let mut view = |view: View| match checkpoint.tensors(view) {
        Ok(Tensors { entries, notes }) => {
            findings
                .remarks(notes.iter().filter(|note| note.severity > Severity::Note && is_a_model));
            Some(entries)
        }
        Err(error) => {
            match (error.kind(), view) {
                (ErrorKind::UnknownKey, _) => {}
                (ErrorKind::InvalidRequest | ErrorKind::Unsupported, View::Optimizer)
                | (ErrorKind::InvalidRequest, _) => findings.failure(Severity::Warning, error),
                _ => findings.error(error),
            }
            None
        }
    };
    let model = view(View::Model);
    let stored = view(View::Stored).unwrap_or_default();
    // A plain optimizer's state is among what is stored, or in a file that is checked by itself.
    let optimizer = checkpoint.assembly.optimizer().and_then(|_| view(View::Optimizer));
    let views = CheckedViews { model, optimizer: optimizer.unwrap_or_default(), stored };
    // A view's error comes first, since it has more advice.
    checkpoint.assembly.unread().iter().for_each(|error| findings.error(error.clone()));

    files::examine(checkpoint, &views, findings)?;
    if is_a_model && let Some(entries) = &views.model {
        // What opening passed over is checked as well.
        findings.remarks(checkpoint.notes().iter().filter(|note| !note.is_a_choice));
        model::examine(checkpoint, entries, regard.options(), findings, engine)?;
    }
    findings.require_no_trouble()?;
    if quick { Ok(()) } else { values::examine(checkpoint, &views, findings, engine) }
}
