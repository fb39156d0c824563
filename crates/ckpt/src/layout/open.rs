//! Deciding what a path is.

use std::path::{Path, PathBuf};

use super::assembly::Assembly;
use super::merge::Rules;
use super::{Checkpoint, File, Layout, archive, folder, row, single, split_gguf, step_number};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Note, Result};
use crate::format::Format;
use crate::model::key;
use crate::source::journal::{self, Pending};
use crate::source::{Listing, Location, ledger};
use crate::wording::{Setting, text};

/// Opens a file, an index or a folder, by its path or its URL, with the default options.
pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
    OpenOptions::default().open(path)
}

/// Choices about what to open where a folder holds several things.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// The variant of the weights, such as the `fp16` of `model.fp16.safetensors`.
    pub variant: Option<String>,
    /// The save to open in a run's folder, in place of the one that training resumes from.
    pub tag: Option<String>,
    /// Which copy of a DeepSpeed run's weights to take. The default is the masters under ZeRO.
    pub weights: Option<Weights>,
    /// A JSON file that says how to merge tensor-parallel pieces. It comes before the built-in rules.
    pub merge_rules: Option<PathBuf>,
    /// Open a zip archive that has lost its directory, by looking through it for whole records.
    /// Take a safetensors file that breaks a rule with all its tensors in place, with only a warning.
    pub salvage: bool,
    /// What reads the files' headers side by side.
    pub engine: Engine,
    /// For a caller that will not go through a vocabulary: keep long lists as a `Value::Packed`.
    #[doc(hidden)]
    pub packs_lists: bool,
}

/// The copies of the weights that mixed-precision training keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Weights {
    /// The optimizer's fp32 master weights.
    Master,
    /// The 16-bit weights that the model computes with.
    Half,
}

impl OpenOptions {
    /// Opens a file, an index or a folder. Files are recognised by content, never by extension.
    ///
    /// With the feature `remote`, `path` may be an `hf://`, `https://`, `s3://`, `gs://` or `az://`
    /// URL, of which only the ranges that are read get fetched.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        self.open_at(&Location::parse(path.as_ref())?)
    }

    pub(crate) fn open_at(&self, location: &Location) -> Result<Checkpoint> {
        if !location.is_remote() {
            return self.assemble(location.clone());
        }
        let options = Self { engine: self.engine.clone().for_waiting(), ..self.clone() };
        let _watch = self.engine.watch();
        location.unless_cut_off(|| options.assemble(location.clone()))
    }

    fn assemble(&self, location: Location) -> Result<Checkpoint> {
        let location = archive::entered(location)?;
        let assembly = match location.kind()? {
            Some(crate::source::Kind::Folder) => self.folder(&location),
            Some(_) => self.file(&location),
            None => {
                by_prefix(&location).map_or_else(|| Err(not_found(&location)), |it| self.file(&it))
            }
        };
        let assembly = assembly
            .and_then(|assembly| self.require_applicable(assembly.layout()).map(|()| assembly));
        let assembly =
            with_journals(&location, assembly).map_err(|error| error.in_file(&location))?;
        Ok(Checkpoint::new(location, assembly, self))
    }

    pub(super) fn open_in(&self, folder: &Location, name: &str) -> Result<File> {
        let file = self.open_file(&folder.join(name), name)?;
        file.require_not_an_error_reply().map(|()| file)
    }

    fn open_file(&self, location: &Location, name: &str) -> Result<File> {
        match File::open_with(location, name, self.packs_lists) {
            Err(error) if self.salvage && error.kind() == ErrorKind::Truncated => {
                File::salvage(location, name, error)
            }
            Ok(file) if self.salvage => Ok(file.straightened()),
            opened => opened,
        }
    }

    pub(super) fn rules(&self) -> Result<Rules> {
        self.merge_rules
            .as_ref()
            .map_or(Ok(Rules::default()), |path| Rules::read(&Location::parse(path)?))
    }

    /// An option that does nothing would leave the user believing that it did.
    fn require_applicable(&self, layout: Layout) -> Result<()> {
        let row = layout.row();
        let misplaced = [
            (self.tag.is_some() && !row.has_tags, text!("{} is for a run's folder", Setting::Tag)),
            (
                self.weights.is_some() && row.rounded_copy_prefix.is_none(),
                text!("{} is for a DeepSpeed run's folder", Setting::Weights),
            ),
            (
                self.merge_rules.is_some() && !row.takes_merge_rules,
                text!("{} is for a tensor-parallel checkpoint", Setting::MergeRules),
            ),
            (
                self.variant.is_some() && !row.has_ordinary_files,
                text!("{} is for a folder of ordinary weight files", Setting::Variant),
            ),
        ];
        misplaced
            .iter()
            .find(|(is, _)| *is)
            .map_or(Ok(()), |(_, rule)| Err(Error::invalid(text!("{}, and this is not one", rule))))
    }

    /// Where no layout has claimed a run, as with Trainer's, each save is a checkpoint by itself.
    fn require_no_step_as_tag(&self, run: &Location) -> Result<()> {
        let step = self.tag.as_deref().filter(|tag| step_number(tag).is_some());
        match step.map(|tag| run.join(tag)).filter(|save| save.is_folder() || save.is_file()) {
            Some(save) => {
                Err(Error::invalid(text!("{} is not for this kind of run", Setting::Tag))
                    .with_help(format!("open {save}")))
            }
            None => Ok(()),
        }
    }

    pub(super) fn folder(&self, folder: &Location) -> Result<Assembly> {
        let listing = folder.list()?;
        if let Some(snapshot) = folder::hub_snapshot(folder, &listing)? {
            let note = Note::new(format!("opened the snapshot {}", snapshot.name()));
            return Ok(self.folder(&snapshot)?.with_notes([note]));
        }
        let claimed =
            row::in_turn().find_map(|row| (row.open_folder)(folder, &listing, self).transpose());
        let assembly = claimed.unwrap_or_else(|| {
            self.require_no_step_as_tag(folder)?;
            self.reassemble(folder::open(folder, &listing, self)?)
        });
        with_ledger(folder, &listing, assembly)
    }

    fn file(&self, location: &Location) -> Result<Assembly> {
        if self.variant.is_some() {
            return Err(Error::invalid(text!(
                "{} chooses among the files of a folder, and this is a file",
                Setting::Variant
            )));
        }
        let name = location.name();
        row::in_turn().try_for_each(|row| (row.require_openable)(&name))?;
        let file = self.open_file(location, &name)?;
        if let Some(claimed) =
            row::in_turn().find_map(|row| (row.open_file)(&file, self).transpose())
        {
            return claimed;
        }
        file.require_not_an_error_reply()?;
        if split_gguf::is_part(&file) {
            return split_gguf::open(file, self);
        }
        single::open(file, self)
    }

    /// Offers ordinary weight files to the layouts that only their tensors show.
    pub(super) fn reassemble(&self, assembly: Assembly) -> Result<Assembly> {
        row::in_turn().try_fold(assembly, |assembly, row| (row.reassemble)(assembly, self))
    }
}

/// The file that `prefix`, which is none, stands for.
pub fn by_prefix(prefix: &Location) -> Option<Location> {
    let suffixes = Format::all().filter_map(|format| format.row().implied_suffix);
    let files = suffixes.map(|suffix| prefix.parent().join(&(prefix.name() + suffix)));
    files.into_iter().find(Location::is_file)
}

/// A warning for one rank's file that was opened by itself.
pub fn note_if_alone(file: &File) -> Option<Note> {
    row::in_turn().find_map(|row| (row.note_if_alone)(file))
}

pub fn unfinished_conversion(folder: &Location) -> Error {
    Error::new(ErrorKind::UnfinishedEdit, "a conversion into it has not finished").in_file(folder)
}

/// A conversion that was stopped as it gave the files their names may have mixed two models.
fn with_ledger(
    folder: &Location,
    listing: &Listing,
    assembly: Result<Assembly>,
) -> Result<Assembly> {
    if !listing.has_folder(ledger::NAME) {
        return assembly;
    }
    let help = text!("run it again with {}", Setting::Resume);
    let unfinished = text!("a conversion into {folder} is under way; if it was stopped, {}", &help);
    let assembly = assembly.map_err(|error| error.with_help(&unfinished))?;
    if folder.join(ledger::NAME).join(ledger::FINISHING).is_file() {
        return Ok(assembly.with_problems([unfinished_conversion(folder).with_help(help)]));
    }
    Ok(assembly.with_notes([Note::warning(unfinished)]))
}

/// An unfinished edit explains a file that does not open, and casts doubt on one that does.
fn with_journals(location: &Location, assembly: Result<Assembly>) -> Result<Assembly> {
    let files = || assembly.iter().flat_map(Assembly::files).map(|file| &file.location);
    let (own, others): (Vec<_>, Vec<_>) = journal::pending(location, files())
        .into_iter()
        .partition(|pending| assembly.is_err() || pending.concerns(files().chain([location])));
    let mut assembly = assembly.map_err(|error| own.first().map_or(error, Pending::error))?;
    if let (Some(pending), Err(_)) = (own.first(), assembly.model()) {
        assembly = assembly.with_model(Err(pending.error()));
    }
    Ok(assembly.with_problems(own.iter().map(Pending::error)).with_notes(
        others
            .iter()
            .map(Pending::error)
            .map(|error| Note::warning(text!("{error}; {}", error.remedy()))),
    ))
}

fn not_found(location: &Location) -> Error {
    // A link to nothing has a message of its own.
    let error =
        location.open().err().unwrap_or_else(|| Error::missing_file("no such file or folder"));
    if error.help().is_some() {
        return error;
    }
    // A bucket's folder can take minutes to list, and a web server's would be guessed at.
    let is_listable = !location.is_remote() || location.path().starts_with("hf:");
    let siblings = is_listable.then(|| location.parent().list().ok()).flatten().unwrap_or_default();
    match key::nearest(&location.name(), siblings.files.iter().chain(&siblings.folders)) {
        Some(suggestion) => error.with_help(suggestion),
        None if !location.is_remote()
            && location.path().components().count() == 2
            && !location.parent().is_folder()
            && location.path().is_relative() =>
        {
            error.with_help(format!("if it is a model on the Hub, open hf://{location}"))
        }
        None => error,
    }
}
