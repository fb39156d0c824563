//! Asking the library what a page needs to know.

use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::Context;
use ckpt::{
    CheckOptions, Checked, Checkpoint, Diff, DiffOptions, Engine, Entry, Error, ErrorKind, History,
    HistoryOptions, Note, OpenOptions, Order, OutputFile, Rename, Result, Scope, Statistics,
    StatsOptions, Summary, Tensors,
};

use crate::console::Console;
use crate::progress;

#[derive(Clone)]
pub struct Reader<'a> {
    pub options: OpenOptions,
    pub scope: Scope,
    pub renames: &'a [Rename],
    pub quick: bool,
    pub engine: Engine,
    pub output: &'a OutputFile,
    pub console: &'a Console,
}

/// A checkpoint that a page is about. However damaged it is, it has findings.
pub struct Subject {
    pub checked: Checked,
    pub contents: Result<Contents>,
}

pub struct Contents {
    pub checkpoint: Checkpoint,
    pub summary: Summary,
    /// What takes up the bytes: a quantized weight is its codes and its scales.
    pub stored: Tensors,
    /// What the figures are of. With `--dequantize`, such a weight is one tensor.
    pub read: Tensors,
    pub notes: Vec<Note>,
}

impl Subject {
    /// Fails if what keeps it from being read is the command line, and not the checkpoint.
    pub fn require_suited(&self) -> Result<()> {
        match &self.contents {
            Err(error)
                if matches!(error.kind(), ErrorKind::InvalidRequest | ErrorKind::UnknownKey) =>
            {
                Err(error.clone())
            }
            _ => Ok(()),
        }
    }
}

/// Whether a folder may have failed to open only because its checkpoints are one level down.
pub fn holds_several(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NotACheckpoint | ErrorKind::InvalidRequest)
}

impl Reader<'_> {
    pub fn subject(&self, path: &Path) -> anyhow::Result<Subject> {
        let contents = self.open(path)?;
        // Of a run's folder, only the save that was opened is checked.
        let run = contents.as_ref().ok().map(|own| &own.summary.distribution);
        let tag = run.filter(|run| run.tags.len() > 1).and_then(|run| run.tag.clone());
        let mut all = self.check(path, tag)?;
        match &contents {
            Err(error) if all.len() > 1 && holds_several(error) => Err(error.clone().into()),
            _ => {
                // A folder's own weights come after the steps in it.
                let checked = all.pop().context("a checkpoint vanished while it was being opened");
                Ok(Subject { checked: checked?, contents })
            }
        }
    }

    fn check(&self, path: &Path, tag: Option<String>) -> Result<Vec<Checked>> {
        let mut options = CheckOptions::default();
        options.quick = self.quick;
        options.open = self.options.clone();
        options.open.tag = tag.or(options.open.tag);
        Ok(self.with_bar(|engine| ckpt::check(path, &options, engine))?.checkpoints)
    }

    /// The outer error ends the command, and the inner one goes on the page.
    pub fn open(&self, path: &Path) -> Result<Result<Contents>> {
        let opened = self.options.open(path);
        opened.iter().try_for_each(|checkpoint| self.output.require_apart_from(checkpoint))?;
        Ok(opened.and_then(|checkpoint| self.contents(checkpoint)))
    }

    fn contents(&self, checkpoint: Checkpoint) -> Result<Contents> {
        let sorted = |scope: &Scope| {
            let mut tensors = checkpoint.tensors(scope.clone())?;
            tensors.sort(Order::Name);
            Ok::<_, Error>(tensors)
        };
        let mut as_stored = self.scope.clone();
        as_stored.dequantize = false;
        let summary = checkpoint.summary(as_stored.clone())?;
        let stored = sorted(&as_stored)?;
        let read = if self.scope.dequantize { sorted(&self.scope)? } else { stored.clone() };
        let mut notes = [&summary.notes[..], &read.notes].concat();
        if !self.quick {
            notes.extend(checkpoint.quantization_note(&read.entries, &self.scope));
        }
        Ok(Contents { checkpoint, summary, stored, read, notes })
    }

    /// `None` if no values are to be read. With no bins, there are no histograms.
    pub fn statistics(&self, entries: &[Entry], bins: u16) -> Result<Option<Statistics>> {
        let mut options = StatsOptions::default();
        options.histogram = NonZero::new(bins);
        (!self.quick).then(|| self.with_bar(|engine| engine.stats(entries, &options))).transpose()
    }

    pub fn diff(&self, [a, b]: [&Contents; 2]) -> Result<Diff> {
        let mut options = DiffOptions::default();
        options.scope = self.scope.clone();
        options.renames = self.renames.to_vec();
        options.structure_only = self.quick;
        options.list_same = true;
        self.with_bar(|engine| a.checkpoint.diff(&b.checkpoint, &options, engine))
    }

    /// Only of names, shapes and dtypes.
    pub fn diff_headers(&self, [a, b]: [&Contents; 2]) -> Result<Diff> {
        let mut options = DiffOptions::default();
        options.scope = self.scope.clone();
        options.structure_only = true;
        options.skip_metadata = true;
        a.checkpoint.diff(&b.checkpoint, &options, &self.engine)
    }

    pub fn history(&self, paths: &[PathBuf]) -> Result<History> {
        let mut options = HistoryOptions::default();
        options.open = self.options.clone();
        options.scope = self.scope.clone();
        options.quick = self.quick;
        self.with_bar(|engine| ckpt::history(paths, &options, engine))
    }

    fn with_bar<T>(&self, work: impl FnOnce(&Engine) -> T) -> T {
        progress::with_bar(self.engine.clone(), self.console, work)
    }
}
