//! What a quick check finds of each save of a run.

use super::RunSave;
use crate::arch::names;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result, Severity};
use crate::layout::{OpenOptions, ShardName, TRAINER_STATE, step_word_at};
use crate::ops::check::resume::{Scores, within};
use crate::ops::check::{self, Finding, FindingKind};
use crate::ops::saves;
use crate::source::Location;
use crate::source::removal::Tree;

/// A save, with all that is known of it.
pub struct SaveRow {
    pub save: RunSave,
    pub location: Location,
    /// The files of the same step that lie beside it, such as `optimizer_200.pt`.
    pub companions: Vec<Location>,
    /// The number in its name. `last.ckpt` has none.
    pub number: Option<u64>,
    pub trainer: Option<String>,
    pub progress: Scores,
    /// Whether it has, or should have, more than the weights.
    pub has_state: bool,
    /// Whether something kept it from being read that says nothing of the save.
    pub is_unread: bool,
    /// Whether no error was found in its own files.
    pub is_sound: bool,
    /// A warning that one of its files may be cut short or damaged.
    pub doubt: Option<String>,
}

impl SaveRow {
    pub fn all(folder: &Location, options: &OpenOptions, engine: &Engine) -> Result<Vec<Self>> {
        let (states, models): (Vec<_>, Vec<_>) = saves::in_run(folder, options)?
            .into_iter()
            .partition(|(location, _)| ShardName::parse(&location.name()).is_training_state());
        let mut rows = Vec::new();
        for (location, number) in models {
            let is_of_it = |state: &&(Location, Option<u64>)| number.is_some() && state.1 == number;
            let companions = states.iter().filter(is_of_it).map(|(state, _)| state.clone());
            let mut row = Self::unread(location, companions.collect(), number);
            row.read(true, options, engine)?;
            rows.push(row);
        }
        // Files that only differ in a number may be different models.
        let is_a_save = |row: &Self| {
            row.has_state || row.save.loads && step_word_at(&row.location.name()).is_some()
        };
        if !rows.iter().any(is_a_save) {
            if options.open_at(folder).is_ok_and(|own| own.distribution().tags.len() > 1) {
                let error = Error::unsupported("its saves are not files or folders of their own");
                return Err(error.in_file(folder).with_help("`ckpt check` examines each"));
            }
            let error =
                Error::new(ErrorKind::NotACheckpoint, "it is not a folder of a run's saves");
            let help = "name the folder that has the saves in it, such as checkpoint-500";
            return Err(error.in_file(folder).with_help(help));
        }
        // `last.ckpt` goes by the step that it records.
        let (loose, mut rows): (Vec<_>, Vec<_>) =
            rows.into_iter().partition(|row| row.number.is_none());
        for row in loose {
            let later =
                row.save.step.and_then(|own| rows.iter().position(|it| it.save.step > Some(own)));
            rows.insert(later.unwrap_or(rows.len()), row);
        }
        Ok(rows)
    }

    fn unread(location: Location, companions: Vec<Location>, number: Option<u64>) -> Self {
        let save = RunSave {
            path: location.to_string(),
            step: number,
            loss: None,
            metric: None,
            learning_rate: None,
            bytes: 0,
            loads: false,
            resumes: false,
            reason: None,
            condition: None,
            best: false,
        };
        Self {
            save,
            location,
            companions,
            number,
            trainer: None,
            progress: Scores::default(),
            has_state: false,
            is_unread: true,
            is_sound: false,
            doubt: None,
        }
    }

    /// Whether it loads, and resumes if `other` does.
    pub fn is_as_good_as(&self, other: &Self) -> bool {
        self.save.loads && (self.save.resumes || !other.save.resumes)
    }

    pub fn places(&self) -> impl Iterator<Item = &Location> {
        [&self.location].into_iter().chain(&self.companions)
    }

    /// A save that is being written, or is closed to this user, must not hide the others.
    pub fn read(&mut self, quick: bool, options: &OpenOptions, engine: &Engine) -> Result<()> {
        engine.require_running()?;
        match self.examine(quick, options, engine) {
            Err(error) if error.is_remote() || error.kind() == ErrorKind::Cancelled => Err(error),
            Err(error) => {
                *self = Self::unread(self.location.clone(), self.companions.clone(), self.number);
                self.save.reason = Some(within(&error.to_string(), &self.location).to_owned());
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }

    fn examine(&mut self, quick: bool, options: &OpenOptions, engine: &Engine) -> Result<()> {
        let look = |location| check::files_and_resume(location, quick, options, engine);
        let first_error = |findings: &[Finding], is_wanted: &dyn Fn(&Finding) -> bool| {
            let error = findings.iter().find(|it| it.severity == Severity::Error && is_wanted(it));
            error.map(|error| within(&error.message, &self.location).to_owned())
        };
        let (findings, resumes) = look(&self.location)?;
        let damage = first_error(&findings, &is_about_the_weights);
        self.save.loads = damage.is_none();
        self.is_sound = first_error(&findings, &|_| true).is_none();
        let is_of_damage =
            |it: &&Finding| matches!(it.kind, FindingKind::Truncated | FindingKind::Damaged);
        let doubt = findings.iter().find(is_of_damage);
        self.doubt = doubt.map(|doubt| within(&doubt.message, &self.location).to_owned());
        self.has_state = !self.companions.is_empty();
        self.save.reason = damage;
        if let Some(resumes) = resumes {
            self.save.step = resumes.step.or(self.number);
            self.save.reason = resumes.reason;
            self.save.condition = resumes.condition;
            self.has_state |= !resumes.is_bare;
            (self.trainer, self.progress) = (resumes.trainer, resumes.progress);
        } else if !self.has_state {
            self.save.reason.get_or_insert_with(|| "it has only the weights".to_owned());
        }
        for companion in &self.companions {
            let damage = first_error(&look(companion)?.0, &|_| true);
            self.save.reason = self.save.reason.take().or(damage);
        }
        self.save.resumes = self.save.reason.is_none();
        self.save.loss = self.progress.loss;
        self.save.metric = self.progress.metric.as_ref().and_then(|metric| metric.value);
        self.save.learning_rate = self.progress.learning_rate;
        self.save.bytes = self.places().map(bytes_of).sum::<Result<u64>>()?;
        self.is_unread = false;
        Ok(())
    }
}

/// Weights with the wrong names or the wrong config are still whole, and can be mended.
fn is_about_the_weights(finding: &Finding) -> bool {
    let name = finding.file.as_deref().and_then(|file| file.rsplit('/').next()).unwrap_or_default();
    let is_beside = ShardName::parse(name).is_training_state()
        || [TRAINER_STATE, "config.json"].contains(&name)
        || finding.key.as_deref().is_some_and(names::is_a_moment);
    !is_beside
        && !matches!(
            finding.kind,
            FindingKind::TrainingState | FindingKind::Names | FindingKind::Config
        )
}

fn bytes_of(location: &Location) -> Result<u64> {
    if !location.is_remote() && !location.is_in_an_archive() {
        let path = location.canonical().unwrap_or_else(|| location.path().to_owned());
        return Tree::at(&path).map(|tree| tree.bytes());
    }
    if !location.is_folder() {
        return location.open().map(|file| file.len());
    }
    let listing = location.list()?;
    listing.files.iter().chain(&listing.folders).map(|name| bytes_of(&location.join(name))).sum()
}
