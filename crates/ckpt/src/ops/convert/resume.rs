//! A conversion that is done in parts, or that goes on after it was stopped.
//!
//! The unit of work is one file of tensors. Each process plans the whole conversion, holds its plan
//! against the ledger's, and writes its share of the files. The one that finds them all finished
//! writes the rest, with the index last.
//!
//! Two processes may do the same share, as when a job is submitted twice. Whichever finds that the
//! other has ended the job under it starts over, and then has only the result to compare.

use std::collections::BTreeMap;

use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::ConvertOptions;
use super::destination::Destination;
use crate::engine::{Coverage, Engine, Part};
use crate::error::{Error, ErrorKind, Note, Result};
use crate::export::{Export, Fingerprint, Output};
use crate::layout::Checkpoint;
use crate::ops::replace;
use crate::source::ledger::Ledger;
use crate::source::output::{WritePolicy, require_vacant};
use crate::source::{Location, Span};
use crate::text::count;
use crate::wording::{Setting, text};

/// Each attempt after the first is owed to another process that has got ahead.
const MAX_ATTEMPTS: usize = 16;

/// What the writer of a file has learnt, and the process that finishes must know.
#[derive(Serialize, Deserialize)]
struct Learnt {
    overflows: BTreeMap<String, u64>,
    coverage: Coverage,
}

pub struct Job<'a> {
    pub checkpoint: &'a Checkpoint,
    /// The files that must not change.
    pub inputs: &'a [&'a Span],
    pub fingerprint: &'a Fingerprint,
    pub destination: &'a Destination,
    pub options: &'a ConvertOptions,
    pub outputs: &'a [Output],
}

impl Job<'_> {
    /// The numbers of the files of tensors that `part` writes.
    pub fn share(&self, part: Option<Part>) -> Vec<usize> {
        let all = (0..self.outputs.len()).filter(|&at| self.outputs[at].has_tensors());
        let all: Vec<usize> = all.collect();
        let sizes = all.iter().map(|&at| self.outputs[at].len());
        all[part.map_or(0..all.len(), |part| part.of(sizes))].to_vec()
    }

    /// Returns the numbers of the files that this call has seen to, and whether the job is done.
    pub fn run(&self, export: &mut Export, engine: &Engine) -> Result<(Vec<usize>, bool)> {
        let part = self.options.part;
        let all = self.share(None);
        if part.is_some() && engine.is_shared() {
            return Err(Error::invalid(text!(
                "an executor does every part; leave out {}",
                Setting::Part
            )));
        }
        let own = self.share(part);
        if let (Some(part), []) = (part, &own[..]) {
            export.notes.push(Note::new(text!(
                "part {part} gets none of the {}; a lower {} makes more",
                count(all.len(), "file"),
                Setting::MaxShardSize
            )));
            return Ok((own, false));
        }
        let notes_before = export.notes.len();
        let mut last_error = None;
        for attempt in 1.. {
            export.notes.truncate(notes_before);
            let may_retry = attempt < MAX_ATTEMPTS && !engine.is_shared();
            let may_be_done = !engine.is_shared() && (attempt > 1 || !self.options.policy.force);
            let ledger = match self.join(&own, may_be_done, &mut export.notes, engine) {
                Ok(Some(ledger)) => ledger,
                Ok(None) => break,
                // What it saw of the folder may have been from before and after the job's end.
                Err(error) if may_retry && is_of_the_folder(&error, last_error.as_ref()) => {
                    last_error = Some(error);
                    continue;
                }
                Err(error) => return Err(error),
            };
            let result = self.contribute(&ledger, &own, export, engine);
            let is_overtaken = match &result {
                Ok((_, true)) => false,
                Ok((_, false)) => part.is_none() || !self.unfinished(&ledger, &own)?.is_empty(),
                Err(error) => {
                    error.kind() != ErrorKind::Cancelled && ledger.require_standing().is_err()
                }
            };
            if !(is_overtaken && may_retry) {
                return result;
            }
        }
        export.notes.push(Note::new("an earlier run has finished, so nothing was written"));
        Ok((Vec::new(), true))
    }

    /// The job's ledger, or `None` if the job `may_be_done` and is.
    fn join(
        &self,
        own: &[usize],
        may_be_done: bool,
        notes: &mut Vec<Note>,
        engine: &Engine,
    ) -> Result<Option<Ledger>> {
        if self.destination.file.is_none() || self.outputs.len() > 1 {
            replace::prepare(&self.destination.folder, engine)?;
        }
        if may_be_done && self.is_done_already(own, engine)? {
            return Ledger::discard(&self.destination.ledger()).map(|()| None);
        }
        self.ledger(notes).map(Some)
    }

    /// Writes what is left of `own`, and finishes the job if nothing else is left.
    fn contribute(
        &self,
        ledger: &Ledger,
        own: &[usize],
        export: &mut Export,
        engine: &Engine,
    ) -> Result<(Vec<usize>, bool)> {
        let part = self.options.part;
        let all = self.share(None);
        let kept = own.len() - self.unfinished(ledger, own)?.len();
        let note = Note::new(format!("kept {} from an earlier run", count(kept, "finished file")));
        export.notes.extend((kept > 0).then_some(note));
        engine.rounds().next(|engine| {
            self.write(ledger, &self.share(engine.part().or(part)), export, engine)
        })?;

        let finished = all.iter().map(|&at| self.finished(ledger, at).transpose());
        let finished: Vec<Learnt> = finished.flatten().collect::<Result<_>>()?;
        if finished.len() < all.len() || !ledger.claim_finish()? {
            let note = "the part that ends last writes the index";
            export.notes.push(Note::new(note));
            return Ok((own.to_vec(), false));
        }
        let mut coverage = Coverage::default();
        for remarks in finished {
            export.add_overflows(&remarks.overflows);
            coverage.extend(remarks.coverage);
        }
        coverage.apply(&Vec::from_iter(self.outputs.iter().flat_map(Output::entries).cloned()))?;
        self.verify_inputs(engine)?;
        let rest = Vec::from_iter((0..self.outputs.len()).filter(|at| !all.contains(at)));
        let policy = WritePolicy {
            force: self.options.policy.force || ledger.replaces(),
            sync: true,
            ..self.options.policy
        };
        for at in self.unfinished(ledger, &rest)? {
            let vacant = require_vacant(&self.destination.path_of(&self.outputs[at].name), policy);
            if vacant.is_err() && !self.are_there(&[at], engine)? {
                vacant?;
            }
        }
        self.write(ledger, &rest, export, engine)?;
        self.finish(ledger, policy, engine)?;
        let mut own = [own, &rest].concat();
        own.sort_unstable();
        Ok((own, true))
    }

    fn finish(&self, ledger: &Ledger, policy: WritePolicy, engine: &Engine) -> Result<()> {
        self.require_unchanged_inputs()?;
        // The job's own files may have their names already.
        let forced = WritePolicy { force: true, ..policy };
        let Some(set) = self.destination.replacement(self.checkpoint, self.outputs, forced) else {
            return ledger.finish_one(&self.outputs[0].name);
        };
        let own: HashSet<&str> = set.names.iter().copied().collect();
        let survey = || {
            let names = set.survey()?;
            let mut obsolete = names.iter().filter(|name| !own.contains(name.as_str()));
            obsolete
                .try_for_each(|name| require_vacant(&self.destination.path_of(name), policy))?;
            Ok(names)
        };
        ledger.finish_set(&set.names, &survey, &|_| engine.require_running())
    }

    /// A member of an archive has one checksum, which also covers what the export has not read.
    /// Salvage has left out what is corrupt already.
    pub fn verify_inputs(&self, engine: &Engine) -> Result<()> {
        if self.options.salvage {
            return Ok(());
        }
        engine.map(self.inputs, |input| input.verify()).map(drop)
    }

    fn require_unchanged_inputs(&self) -> Result<()> {
        self.inputs.iter().try_for_each(|input| input.require_unchanged())
    }

    fn file(&self, output: &Output) -> Location {
        Location::local(&self.destination.path_of(&output.name))
    }

    /// A finished job leaves no ledger, and a job that is run again must not fail for that. So if
    /// every file is there, this call's share is compared with what it would write.
    fn is_done_already(&self, own: &[usize], engine: &Engine) -> Result<bool> {
        let have_names = self.outputs.iter().all(|output| self.file(output).is_file());
        if !have_names || Ledger::find(&self.destination.ledger())?.is_some() {
            return Ok(false);
        }
        let small = (0..self.outputs.len()).filter(|&at| !self.outputs[at].has_tensors());
        self.are_there(&Vec::from_iter(small.chain(own.iter().copied())), engine)
    }

    /// Whether these files have their names, and the bytes that would be written.
    fn are_there(&self, numbers: &[usize], engine: &Engine) -> Result<bool> {
        let outputs = || numbers.iter().map(|&at| &self.outputs[at]);
        let meter = engine.meter("comparing", outputs().flat_map(Output::entries));
        for output in outputs() {
            let file = self.file(output);
            if !file.is_file() || !output.equals(&file.open()?, engine, &meter)? {
                return Ok(false);
            }
        }
        self.require_unchanged_inputs().map(|()| true)
    }

    /// The ledger of this very conversion.
    fn ledger(&self, notes: &mut Vec<Note>) -> Result<Ledger> {
        let Self { checkpoint, destination, options, outputs, .. } = *self;
        let plan = self.fingerprint.plan(outputs)?;
        self.require_unchanged_inputs()?;
        let forced = WritePolicy { force: true, ..options.policy };
        let obsolete = destination.check(checkpoint, outputs, forced, notes)?;
        // Looked at before the ledger, so that another part's new file is not taken for an old one.
        let is_taken = |name: &&String| Location::local(&destination.path_of(name)).is_file();
        let taken = outputs.iter().map(|output| &output.name).chain(&obsolete).find(is_taken);
        let path = destination.ledger();
        let ledger = match (Ledger::find(&path)?, taken) {
            (Some(ledger), _) => ledger,
            (None, Some(name)) if !options.policy.force => {
                let message = "it already exists, and no conversion is under way there";
                return Err(Error::new(ErrorKind::AlreadyExists, message)
                    .in_file(destination.path_of(name).display())
                    .with_help(text!("replace it with {}", Setting::Force)));
            }
            (None, _) => Ledger::start(&path, plan.clone(), taken.is_some())?,
        };
        if let Some(change) = Fingerprint::change(ledger.plan(), &plan) {
            let message = text!("a conversion is under way there, and {} since it began", change);
            let help =
                format!("to start again, remove {} and what has been written", path.display());
            return Err(Error::invalid(message)
                .in_file(destination.folder.display())
                .with_help(help));
        }
        Ok(ledger)
    }

    fn finished(&self, ledger: &Ledger, at: usize) -> Result<Option<Learnt>> {
        ledger.finished(at, &self.outputs[at].name)
    }

    fn unfinished(&self, ledger: &Ledger, numbers: &[usize]) -> Result<Vec<usize>> {
        let left = |&at: &usize| self.finished(ledger, at).map(|is| is.is_none().then_some(at));
        numbers.iter().map(left).filter_map(Result::transpose).collect()
    }

    fn write(
        &self,
        ledger: &Ledger,
        numbers: &[usize],
        export: &Export,
        engine: &Engine,
    ) -> Result<()> {
        let left = self.unfinished(ledger, numbers)?;
        let outputs = || left.iter().map(|&at| &self.outputs[at]);
        ledger.require_room(outputs().map(Output::len).fold(0, u64::saturating_add))?;
        let meter = engine.meter("writing", outputs().flat_map(Output::entries));
        left.iter().zip(outputs()).try_for_each(|(&at, output)| {
            ledger.write(at, &output.name, |sink| {
                output.write(sink, engine, &meter)?;
                self.require_unchanged_inputs()?;
                let coverage = Coverage::of(output.entries());
                Ok(Learnt { overflows: export.overflows(), coverage })
            })
        })
    }
}

/// Whether `error` may come of the folder changing. One that repeats `last` does not.
fn is_of_the_folder(error: &Error, last: Option<&Error>) -> bool {
    matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::MissingFile | ErrorKind::Io)
        && last != Some(error)
}
