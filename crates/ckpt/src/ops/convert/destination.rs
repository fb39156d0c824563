//! Where the output goes, in which format, and whether it may.

use std::path::{Path, PathBuf};

use super::{ConvertOptions, ExportAs};
use crate::error::{Error, Note, Result};
use crate::export::{Output, is_side_file};
use crate::format::Format;
use crate::format::writer::{TRAINING_FORMAT, USUAL_FORMAT, Writer, writers};
use crate::layout::{Checkpoint, ShardName, View};
use crate::ops::obsolete::{self, Set};
use crate::ops::replace::{Replacement, path_in};
use crate::source::output::{self, WritePolicy};
use crate::source::{Location, case, ledger, url};
use crate::text::some_of;
use crate::wording::{Setting, text};

pub struct Destination {
    pub folder: PathBuf,
    /// The folder, in its store.
    pub location: Location,
    /// The one file to write, or `None` for a whole folder.
    pub file: Option<String>,
    pub writer: &'static Writer,
}

impl Destination {
    pub fn parse(path: &Path, options: &ConvertOptions) -> Result<Self> {
        let location = output::locate(path)?;
        let is_for_training = options.export_as.is_some_and(ExportAs::is_for_training);
        let format = options.format.or(is_for_training.then_some(TRAINING_FORMAT));
        if is_for_training && format != Some(TRAINING_FORMAT) {
            let error = Error::invalid("a training framework loads only a distributed checkpoint");
            return Err(error.with_help("name no other format"));
        }
        let has_slash = path.to_string_lossy().ends_with(std::path::is_separator);
        // A bucket's name often has a dot in it.
        let is_a_bucket = url::split(path).is_some_and(|(_, rest)| !rest.contains('/'));
        let is_folder =
            has_slash || is_a_bucket || location.unless_cut_off(|| Ok(location.is_folder()))?;
        // What follows the dot in `llama-3.1` or `v2.x-chat` is no extension.
        let is_a_word = |text: &&str| {
            text.starts_with(char::is_alphabetic) && text.chars().all(char::is_alphanumeric)
        };
        let extension = if is_folder {
            None
        } else {
            path.extension().and_then(|text| text.to_str()).filter(is_a_word)
        };
        let refuse = |message: &str| {
            let help = format!("name a {} file, or end the name with / for a folder", extensions());
            Error::invalid(message).in_file(path.display()).with_help(help)
        };
        let Some(extension) = extension else {
            if !is_folder && location.is_file() || path == "-" {
                return Err(refuse("its name does not say which format to write"));
            }
            return Ok(Self {
                folder: path.to_owned(),
                location,
                file: None,
                writer: writer_of(format.unwrap_or(USUAL_FORMAT))?,
            });
        };
        let named =
            writers().find(|writer| writer.extensions.contains(&&*extension.to_lowercase()));
        let writer = format.map(writer_of).or(named.map(Ok)).unwrap_or_else(|| {
            Err(refuse(&format!("this version cannot write .{extension} files")))
        })?;
        if options.max_shard_size.is_some() && !writer.format.row().has_own_split {
            return Err(refuse("one file cannot hold shards")
                .with_help(text!("name a folder, or leave out {}", Setting::MaxShardSize)));
        }
        output::split(path).map(|(folder, name)| Self {
            folder: folder.to_owned(),
            location: location.parent(),
            file: Some(name),
            writer,
        })
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        path_in(&self.folder, name)
    }

    /// The hidden folder that keeps the state of a conversion in parts.
    pub fn ledger(&self) -> PathBuf {
        self.folder.join(self.file.as_deref().map_or(ledger::NAME.into(), ledger::name_for))
    }

    /// The outputs as a set that takes an earlier one's place, or `None` for a file by itself.
    pub fn replacement<'a>(
        &'a self,
        source: &'a Checkpoint,
        outputs: &'a [Output],
        policy: WritePolicy,
    ) -> Option<Replacement<'a>> {
        let names = outputs.iter().map(|output| &*output.name).collect();
        let is_alone = self.file.is_some() && outputs.len() == 1;
        (!is_alone).then_some(Replacement { source, folder: &self.folder, names, policy })
    }

    /// A loader may take an output in place of the input beside it. This fails if that output is only
    /// a part of the input, and warns if it has other names or values.
    pub fn require_no_shadow(
        &self,
        checkpoint: &Checkpoint,
        outputs: &[Output],
        options: &ConvertOptions,
        notes: &mut Vec<Note>,
    ) -> Result<()> {
        let is_partial = !options.include.is_empty()
            || !options.exclude.is_empty()
            || options.exclude_frozen
            || options.layers.is_some()
            || options.scope.root.is_some()
            || options.scope.view != View::Model;
        let is_altered = options.dtype.is_some()
            || options.scope.dequantize
            || options.quantize.is_some()
            || options.vocab_size.is_some()
            || !options.merge_lora.is_empty()
            || options.export_as.is_some()
            || !options.renames.is_empty()
            || !options.strip_prefixes.is_empty();
        let is_meant_to = options.policy.replaces_input && self.file.is_none();
        if is_meant_to || !is_partial && !is_altered {
            return Ok(());
        }
        let Some(output) = outputs.iter().find(|output| self.shadows(&output.name, checkpoint))
        else {
            return Ok(());
        };
        let path = self.path_of(&output.name);
        // A file that was opened by its own name still opens by it.
        if is_partial && (checkpoint.location.is_folder() || !checkpoint.layout_row().is_one_file) {
            let message =
                "it would be loaded in place of the input beside it, of which it is only a part";
            return Err(Error::invalid(message)
                .in_file(path.display())
                .with_help("write it in another folder, or under another name"));
        }
        notes.push(Note::warning(format!(
            "whatever loads the folder takes {} in place of the input",
            path.display()
        )));
        Ok(())
    }

    /// Loaders prefer safetensors to PyTorch, and one file to shards.
    fn shadows(&self, output: &str, checkpoint: &Checkpoint) -> bool {
        let Some((subfolder, Set::Weights(stem, format))) = Set::of(output) else { return false };
        let Some(folder) = self.location.join(subfolder).canonical() else { return false };
        let is_passed_over = |file: &crate::File| {
            let name = ShardName::parse(&file.location.name());
            let is_a_rival = match name.is_conventional() {
                true => name.export_stem() == stem,
                false => checkpoint.location.is_folder(),
            };
            is_a_rival
                && name.variant.is_none()
                && format <= file.format()
                && file.location.parent().canonical().as_ref() == Some(&folder)
        };
        checkpoint.layout_row().has_ordinary_files && checkpoint.files().iter().any(is_passed_over)
    }

    /// Fails if the outputs may not be written, and otherwise names the files that they supersede.
    pub fn check(
        &self,
        checkpoint: &Checkpoint,
        outputs: &[Output],
        policy: WritePolicy,
        notes: &mut Vec<Note>,
    ) -> Result<Vec<String>> {
        let names: Vec<&str> = outputs.iter().map(|output| &*output.name).collect();
        if !self.location.is_remote() {
            case::require_distinct(&self.folder, &names)?;
        }
        let (obsolete, kept) = match (&self.file, outputs) {
            (Some(_), [_]) => Default::default(),
            _ => obsolete::beside(&self.folder, &names)?,
        };
        for name in outputs.iter().map(|output| &output.name).chain(&obsolete) {
            let path = self.path_of(name);
            if !policy.replaces_input {
                checkpoint.require_not_input(&path)?;
            }
            match self.location.is_remote() {
                true => output::require_no_object(&self.location.join(name), policy)?,
                false => output::require_vacant(&path, policy)?,
            }
        }

        let home = checkpoint.home().and_then(Location::canonical);
        let is_foreign = home.is_none() || home != self.location.canonical();
        let would_be_loaded = |path: &&String| Set::of(path).is_some() || is_side_file(path);
        let kept: Vec<&String> = kept.iter().filter(would_be_loaded).collect();
        if (is_foreign || policy.replaces_input) && self.file.is_none() && !kept.is_empty() {
            notes.push(Note::warning(format!(
                "the folder also has {}, which a loader may take for this model's",
                some_of(kept, 5)
            )));
        }
        Ok(obsolete)
    }
}

fn writer_of(format: Format) -> Result<&'static Writer> {
    let writer = format.row().writer.as_ref();
    writer.ok_or_else(|| Error::unsupported(format!("this version cannot write {format}")))
}

/// The extensions that name a format to write, in words.
fn extensions() -> String {
    let all = writers().flat_map(|writer| writer.extensions);
    let mut all: Vec<String> = all.map(|extension| format!(".{extension}")).collect();
    let last = all.pop().unwrap_or_default();
    format!("{} or {last}", all.join(", "))
}
