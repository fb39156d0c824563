//! Deciding what a path is.

use std::path::{Path, PathBuf};

use super::assembly::Assembly;
use super::index::Index;
use super::merge::Rules;
use super::{
    Checkpoint, File, Layout, ShardName, consolidated, dcp, deepspeed, folder, ollama, per_rank,
    pipeline, split_gguf, tensor_parallel,
};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Note, Result};
use crate::model::key;
use crate::source::journal::{self, Pending};
use crate::source::{Listing, Location, ledger};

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
    /// The save to open in a DeepSpeed run's folder, in place of the one that `latest` names.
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
        let assembly = match location.kind()? {
            Some(crate::source::Kind::Folder) => self.folder(&location),
            Some(_) => self.file(&location),
            None => Err(not_found(&location)),
        };
        let assembly = assembly
            .and_then(|assembly| self.require_applicable(assembly.layout).map(|()| assembly));
        let assembly =
            with_journals(&location, assembly).map_err(|error| error.in_file(&location))?;
        Ok(Checkpoint::new(location, assembly, self))
    }

    pub(super) fn open_in(&self, folder: &Location, name: &str) -> Result<File> {
        self.or_salvaged(File::open_in(folder, name), &folder.join(name), name)
    }

    fn or_salvaged(&self, opened: Result<File>, location: &Location, name: &str) -> Result<File> {
        match opened {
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
        let is_plain = matches!(
            layout,
            Layout::Single | Layout::Sharded | Layout::Diffusers | Layout::TensorParallel
        );
        let misplaced = [
            (
                self.tag.is_some() && layout != Layout::DeepSpeed,
                "--tag is for a DeepSpeed run's folder",
            ),
            (
                self.weights.is_some() && layout != Layout::DeepSpeed,
                "--weights is for a DeepSpeed run's folder",
            ),
            (
                self.merge_rules.is_some()
                    && !matches!(layout, Layout::DeepSpeed | Layout::TensorParallel),
                "--merge-rules is for a tensor-parallel checkpoint",
            ),
            (
                self.variant.is_some() && !is_plain,
                "--variant is for a folder of ordinary weight files",
            ),
        ];
        misplaced
            .iter()
            .find(|(is, _)| *is)
            .map_or(Ok(()), |(_, rule)| Err(Error::invalid(format!("{rule}, and this is not one"))))
    }

    fn folder(&self, folder: &Location) -> Result<Assembly> {
        let listing = folder.list()?;
        if let Some(snapshot) = folder::hub_snapshot(folder, &listing)? {
            let note = Note::new(format!("opened the snapshot {}", snapshot.name()));
            return Ok(self.folder(&snapshot)?.with_notes([note]));
        }
        let layouts = [
            deepspeed::open,
            dcp::open,
            dcp::hugging_face::open,
            consolidated::open,
            per_rank::open,
            pipeline::open,
            ollama::open_store,
        ];
        let special = layouts.iter().find_map(|open| open(folder, &listing, self).transpose());
        let assembly = special.unwrap_or_else(|| {
            tensor_parallel::merge_if_split(folder::open(folder, &listing, self)?, self)
        });
        with_ledger(folder, &listing, assembly)
    }

    fn file(&self, location: &Location) -> Result<Assembly> {
        if self.variant.is_some() {
            return Err(Error::invalid(
                "--variant chooses among the files of a folder, and this is a file",
            ));
        }
        let (folder, name) = (location.parent(), location.name());
        // It would pass for the last of the zip archives that it is a run of.
        if name.ends_with(dcp::DATA_EXTENSION) {
            return Err(Error::invalid("this is one rank's part of a distributed checkpoint")
                .with_help("open its folder"));
        }
        let file = self.or_salvaged(File::open(location, &name), location, &name)?;
        if dcp::is_metadata(&file)
            && let Some(assembly) = dcp::open(&folder, &folder.list()?, self)?
        {
            return Ok(assembly);
        }
        if let Some(index) = Index::recognise(&file) {
            return tensor_parallel::merge_if_split(index.open(&folder, self)?, self);
        }
        if let Some(assembly) =
            ollama::open_manifest(&file).or_else(|| pipeline::open_index(&file, self))
        {
            return assembly;
        }
        file.require_not_an_error_reply()?;
        if split_gguf::is_part(&file) {
            return split_gguf::open(file, self);
        }
        let parsed = ShardName::parse(&name);
        let alone = note_if_alone(&file);
        let mut assembly = Assembly::single(file).with_notes(alone);
        // Any other file may merely happen to lie beside a config.
        if parsed.is_conventional() {
            assembly = assembly.at_home(&folder, &name);
        }
        match parsed.position.filter(|(_, total)| *total > 1) {
            Some((number, total)) => {
                assembly.description = format!("shard {number} of {total}, by itself");
                let note = format!(
                    "this is shard {number} of {total}; open the folder with all of them for the whole model"
                );
                Ok(assembly.with_notes([Note::new(note)]))
            }
            None => tensor_parallel::merge_if_split(assembly, self),
        }
    }
}

/// A warning for one rank's file that was opened by itself.
pub fn note_if_alone(file: &File) -> Option<Note> {
    [deepspeed::note_if_alone, consolidated::note_if_alone, per_rank::note_if_alone]
        .iter()
        .find_map(|note| note(file))
}

/// A conversion that was stopped as it gave the files their names may have mixed two models.
fn with_ledger(
    folder: &Location,
    listing: &Listing,
    assembly: Result<Assembly>,
) -> Result<Assembly> {
    const HELP: &str = "run it again with --resume";
    if !listing.has_folder(ledger::NAME) {
        return assembly;
    }
    let unfinished = format!("a conversion into {folder} is under way; if it was stopped, {HELP}");
    let mut assembly = assembly.map_err(|error| error.with_help(&unfinished))?;
    if folder.join(ledger::NAME).join(ledger::FINISHING).is_file() {
        let error = Error::new(ErrorKind::UnfinishedEdit, "a conversion into it has not finished");
        assembly.problems.insert(0, error.in_file(folder).with_help(HELP));
        return Ok(assembly);
    }
    Ok(assembly.with_notes([Note::warning(unfinished)]))
}

/// An unfinished edit explains a file that does not open, and casts doubt on one that does.
fn with_journals(location: &Location, assembly: Result<Assembly>) -> Result<Assembly> {
    let files = || assembly.iter().flat_map(|assembly| &assembly.files).map(|file| &file.location);
    let (own, others): (Vec<_>, Vec<_>) = journal::pending(location, files())
        .into_iter()
        .partition(|pending| assembly.is_err() || pending.concerns(files().chain([location])));
    let mut assembly = assembly.map_err(|error| own.first().map_or(error, Pending::error))?;
    if let (Some(pending), Err(_)) = (own.first(), &assembly.model) {
        assembly.model = Err(pending.error());
    }
    assembly.problems.splice(0..0, own.iter().map(Pending::error));
    Ok(assembly.with_notes(
        others
            .iter()
            .map(Pending::error)
            .map(|error| Note::warning(format!("{error}; {}", error.help().unwrap_or_default()))),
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
