//! Editing values and tensors.
//!
//! Everything is decided and checked before a byte is written: `find` says what a key stands for,
//! `assign` and `names` turn what is asked into edits and writes, the layout turns those into
//! revisions of files, and `apply` carries these out.

mod add;
mod advice;
mod apply;
mod arithmetic;
mod assign;
mod assignment;
mod find;
mod literal;
mod names;
mod plan;
mod rate;
mod request;
mod set;
mod settings;
mod sharing;

use std::path::{Path, PathBuf};

use serde::Serialize;

pub use self::assignment::Assignment;
use self::find::Finder;
use self::plan::Plan;
use self::settings::Tokenizing;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Note, Result};
use crate::layout::{Checkpoint, Scope};
use crate::model::{Patterns, Value};
use crate::source::output::WritePolicy;
use crate::source::url;
use crate::transform::rename::Rename;
use crate::wording::{Setting, text};

/// What to change. Every key and pattern is of the checkpoint as it was before.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EditOptions {
    /// Where keys are looked for before they are looked for in what is stored.
    pub scope: Scope,
    /// New values.
    pub assignments: Vec<Assignment>,
    /// A new learning rate, for every place that a resume reads it from. It is the rate that a
    /// trainer is given: a schedule keeps its shape, and parameter groups keep their ratios.
    pub learning_rate: Option<f64>,
    /// Create the keys of `assignments` that do not exist.
    pub add: bool,
    /// Remove what these match. Each must match something.
    pub delete: Patterns,
    /// Apply each of these to every name. Each must match something.
    pub renames: Vec<Rename>,
    /// The token that is to end a text, by its text or its id, in every place that names it.
    pub eos: Option<String>,
    /// A file with the chat template that the model is to have.
    pub template: Option<PathBuf>,
    /// Where the result goes.
    pub target: EditTarget,
    /// Work everything out, and write nothing.
    pub dry_run: bool,
    /// Whether a copy may replace files, and whether it is synced. An edit in place always is.
    pub policy: WritePolicy,
}

/// Where the result of an edit goes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum EditTarget {
    /// Nowhere: the changes are only listed.
    #[default]
    Nowhere,
    /// Into the checkpoint's own files, all or none.
    InPlace,
    /// To a file or a folder, as a complete checkpoint.
    Copy(PathBuf),
}

/// What an edit did, or would do.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Edited {
    /// The changes, one for each key and file.
    pub changes: Vec<Change>,
    /// The files that were written.
    pub files: Vec<EditedFile>,
    /// What did not change with them, and what else the user should know.
    pub notes: Vec<Note>,
}

/// One change of an [`Edited`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// What was done.
    pub kind: ChangeKind,
    /// The key that it was done to.
    pub key: String,
    /// The file, unless the key is that of a tensor which is put together from several.
    pub file: Option<String>,
    /// The value before. A tensor of one element is given as that element.
    pub old: Option<Value>,
    /// The value after; after a rename, the new key.
    pub new: Option<Value>,
    /// The first elements of a tensor that was set: before, and after.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_values: Option<[Value; 2]>,
}

/// What a [`Change`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ChangeKind {
    /// Gives a key a new value.
    Set,
    /// Nothing, since the key has the value already.
    Unchanged,
    /// Creates a key.
    Add,
    /// Removes a key.
    Delete,
    /// Gives a value a new key.
    Rename,
}

/// One file of an [`Edited`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EditedFile {
    /// Where it is.
    pub path: String,
    /// Its size.
    pub bytes: u64,
    /// How it came to be.
    pub method: Method,
    /// How many of its bytes are new.
    pub bytes_changed: u64,
    /// Why it had to be rewritten.
    pub reason: Option<String>,
}

/// How an [`EditedFile`] came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Method {
    /// It, or a copy of it, had some bytes changed.
    Patched,
    /// It was written anew.
    Rewritten,
    /// It is a copy of a file that the edit leaves alone.
    Copied,
}

impl Checkpoint {
    /// Changes values and tensors, in every file that has them, and leaves all else as it is.
    ///
    /// After an edit in place, this checkpoint describes files that are no more: open it again.
    pub fn edit(&self, options: &EditOptions, engine: &Engine) -> Result<Edited> {
        self.require_editable(options)?;
        let tokenizing = Tokenizing::of(self, options).map_err(|it| it.in_file(&self.location))?;
        let mut others = self.training_files(engine)?;
        others.extend(settings::configs_with_keys(
            &Finder::new(self, &others, &options.scope),
            options,
        ));
        let finder = Finder::new(self, &others, &options.scope);
        let plan = plan(&finder, options).map_err(|error| error.in_file(&self.location))?;
        let advice = advice::of(&plan, engine)?;

        let Plan { edits, writes, mut changes, mut notes, .. } = plan;
        let is_in_place = !matches!(options.target, EditTarget::Copy(_));
        let mut edits = finder.files.iter().copied().zip(edits).collect();
        let template = tokenizing.add_to(&mut edits, &mut changes, &mut notes)?;
        let mut revised = self.revise(edits, writes, is_in_place)?;
        revised.extend(template);
        let dangers = advice::dangers(&finder.files, &revised, is_in_place);
        let of_revisions = revised.iter().flat_map(|file| file.revision.notes.clone());
        let mut notes: Vec<Note> = [self.notes(), notes, advice]
            .concat()
            .into_iter()
            .chain(of_revisions)
            .chain(dangers)
            .collect();
        let files = match &options.target {
            EditTarget::Nowhere => Vec::new(),
            EditTarget::InPlace => {
                apply::in_place(&finder.files, &revised, options.dry_run, engine)?
            }
            EditTarget::Copy(to) => apply::to_copy(self, revised, to, options, &mut notes, engine)?,
        };
        let mut seen = foldhash::HashSet::default();
        notes.retain(|note| seen.insert(note.message.clone()));
        Ok(Edited { changes, files, notes })
    }

    fn require_editable(&self, options: &EditOptions) -> Result<()> {
        let is_read_only = self.format().row().is_read_only;
        if is_read_only || self.layout().row().is_read_only {
            let what = if is_read_only { self.format().row().name } else { "a folder like this" };
            let error = Error::unsupported(format!("{what} is read, and not edited"));
            let help = "`ckpt convert` writes its tensors as safetensors, which can be edited";
            return Err(error.in_file(&self.location).with_help(help));
        }
        if options.scope.dequantize {
            return Err(Error::invalid(
                "dequantized weights are worked out as they are read, and cannot be set",
            ));
        }
        if matches!(options.target, EditTarget::InPlace) {
            require_local(self.location.path())?;
        }
        let lacks_files =
            |error: &&Error| matches!(error.kind(), ErrorKind::MissingFile | ErrorKind::Truncated);
        let views = [Some(self.assembly.model()), self.assembly.optimizer()];
        let incomplete = views
            .into_iter()
            .flatten()
            .filter_map(|view| view.as_ref().err())
            .find(lacks_files)
            .cloned();
        // An edit that missed a file would leave the others disagreeing with it.
        self.require_no_problems()?;
        incomplete.map_or(Ok(()), Err)
    }
}

fn plan<'a>(finder: &'a Finder<'a>, options: &EditOptions) -> Result<Plan<'a>> {
    let mut plan = Plan::new(finder);
    names::delete(&mut plan, &options.delete)?;
    names::rename(&mut plan, &options.renames)?;
    if let Some(rate) = options.learning_rate {
        rate::assign(&mut plan, rate)?;
    }
    for assignment in &options.assignments {
        assign::assign(&mut plan, assignment, options.add)?;
    }
    plan.require_consistent().map(|()| plan)
}

pub(super) fn require_local(path: &Path) -> Result<()> {
    url::require_local(
        path,
        "only local files are edited in place",
        text!("write an edited copy with {}", Setting::Output),
    )
}
