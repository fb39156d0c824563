//! Deciding what a path is.

use std::path::Path;

use super::assembly::Assembly;
use super::index::Index;
use super::{
    Checkpoint, File, ShardName, deepspeed, folder, ollama, pipeline, split_gguf, tensor_parallel,
};
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::model::key;
use crate::source::Location;

/// Opens a file, an index or a folder with the default options.
pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
    OpenOptions::default().open(path)
}

/// Choices about what to open where a folder holds several things.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// The variant of the weights, such as the `fp16` of `model.fp16.safetensors`.
    pub variant: Option<String>,
    /// What reads the files' headers side by side.
    pub engine: Engine,
}

impl OpenOptions {
    /// Opens a file, an index or a folder. Files are recognised by content, never by extension.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        let location = Location::local(path.as_ref());
        let assembly = match location.kind()? {
            Some(crate::source::Kind::Folder) => self.folder(&location),
            Some(_) => self.file(&location),
            None => Err(not_found(&location)),
        };
        let assembly = assembly.map_err(|error| error.in_file(&location))?;
        Ok(Checkpoint::new(location, assembly))
    }

    fn folder(&self, folder: &Location) -> Result<Assembly> {
        let listing = folder.list()?;
        if let Some(snapshot) = folder::hub_snapshot(folder, &listing)? {
            let note = Note::new(format!("opened the snapshot {}", snapshot.name()));
            return Ok(self.folder(&snapshot)?.with_notes([note]));
        }
        let layouts = [deepspeed::open, pipeline::open, ollama::open_store];
        let special = layouts.iter().find_map(|open| open(folder, &listing, self).transpose());
        special.unwrap_or_else(|| {
            folder::open(folder, &listing, self).and_then(tensor_parallel::merge_if_split)
        })
    }

    fn file(&self, location: &Location) -> Result<Assembly> {
        if self.variant.is_some() {
            return Err(Error::invalid(
                "--variant chooses among the files of a folder, and this is a file",
            ));
        }
        let (folder, name) = (location.parent(), location.name());
        let file = File::open(location, &name)?;
        if let Some(index) = Index::recognise(&file) {
            return tensor_parallel::merge_if_split(index.open(&folder, self)?);
        }
        if let Some(assembly) =
            ollama::open_manifest(&file).or_else(|| pipeline::open_index(&file, self))
        {
            return assembly;
        }
        if split_gguf::is_part(&file) {
            return split_gguf::open(file, self);
        }
        let parsed = ShardName::parse(&name);
        let mut assembly = Assembly::single(file);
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
            None => tensor_parallel::merge_if_split(assembly),
        }
    }
}

fn not_found(location: &Location) -> Error {
    // A link to nothing has a message of its own.
    let error =
        location.open().err().unwrap_or_else(|| Error::missing_file("no such file or folder"));
    if error.help().is_some() {
        return error;
    }
    if location.to_string().contains(":/") {
        return error
            .with_help("this version opens only local paths; download the checkpoint first");
    }
    let siblings = location.parent().list().unwrap_or_default();
    match key::nearest(&location.name(), siblings.files.iter().chain(&siblings.folders)) {
        Some(suggestion) => error.with_help(suggestion),
        None => error,
    }
}
