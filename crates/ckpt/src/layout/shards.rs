//! Files that each hold some of the tensors, with no index to say which.

use foldhash::HashMap;
use indexmap::IndexMap;

use super::assembly::Assembly;
use super::{Checkpoint, File, Layout, OpenOptions, ShardName, Tensors, weights};
use crate::error::{Error, Result};
use crate::source::Location;
use crate::text::{count, some_of};

/// Opens every shard of the set that `member`, named `…-00002-of-00005…`, is in.
pub fn open_numbered(
    folder: &Location,
    member: &ShardName,
    total: u64,
    options: &OpenOptions,
) -> Result<Vec<File>> {
    let mut names = Vec::new();
    for number in 1..=total {
        let name = member.sibling(number);
        if folder.join(&name).kind()?.is_none() {
            return Err(missing(folder, &name, &format!("shard {number} of {total}")));
        }
        names.push(name);
    }
    open_all(folder, &names, options)
}

impl OpenOptions {
    /// The numbered shards in `folder`, with no regard for an index, and the name that theirs has.
    pub(crate) fn open_shards(&self, folder: &Location) -> Result<(Checkpoint, String)> {
        let mut sets = IndexMap::<String, (ShardName, u64)>::new();
        for parsed in folder.list()?.files.iter().map(|name| ShardName::parse(name)) {
            let is_indexed = parsed.format.is_some_and(|format| format.row().is_for_hugging_face);
            if is_indexed
                && parsed.variant == self.variant
                && let Some((_, total)) = parsed.position
            {
                sets.insert(parsed.sibling(1), (parsed, total));
            }
        }
        let best = sets.values().map(|(parsed, _)| parsed.format).min();
        sets.retain(|_, (parsed, _)| Some(parsed.format) == best);
        let (first, (parsed, total)) = match (sets.first(), sets.len()) {
            (Some(only), 1) => only,
            (None, _) => {
                return Err(Error::invalid(
                    "it has no shards named like model-00001-of-00002.safetensors",
                ));
            }
            _ => {
                let error = Error::invalid(format!(
                    "it has several sets of shards: {}",
                    some_of(sets.keys(), 5)
                ));
                return Err(error.with_help("move away those that are left from another save"));
            }
        };
        let assembly = join(open_numbered(folder, parsed, *total, self)?)
            .map_err(|error| error.with_help("the shards may be from different saves"))?;
        let extension = first.rsplit('.').next().unwrap_or_default();
        let variant = parsed.variant.as_ref().map(|variant| format!(".{variant}"));
        let name = format!("{}.{extension}.index{}.json", parsed.stem, variant.unwrap_or_default());
        Ok((Checkpoint::new(folder.clone(), assembly, self), name))
    }
}

pub fn open_all(folder: &Location, names: &[String], options: &OpenOptions) -> Result<Vec<File>> {
    options.engine.map(names, |name| options.open_in(folder, name))
}

/// For a rank's file, which is of no use in part.
pub fn require_whole(file: File) -> Result<File> {
    file.contents.problem.clone().map_or(Ok(file), Err)
}

pub fn missing(folder: &Location, name: &str, which: &str) -> Error {
    let error = Error::missing_file(format!("{which} is missing")).in_file(folder.join(name));
    error.with_help("download or copy it into the folder")
}

/// Takes the files as one model, which they are only if no name is in two of them.
pub fn join(files: Vec<File>) -> Result<Assembly> {
    let mut model = Tensors::default();
    let mut holders = HashMap::<String, &str>::default();
    for file in &files {
        let Tensors { entries, notes } = weights::of_file(file)?;
        for entry in &entries {
            if let Some(other) = holders.insert(entry.name.clone(), file.name()) {
                let message = format!(
                    "{other} and {} both hold {:?}, so they are not shards of one model",
                    file.name(),
                    entry.name
                );
                return Err(Error::invalid(message).with_help("name the one file to open"));
            }
        }
        model.entries.extend(entries);
        // Every shard has much the same to say.
        if model.notes.is_empty() {
            model.notes.extend(notes.into_iter().next());
        }
    }
    let description = format!("{}, with no index", count(files.len(), "shard"));
    Ok(Assembly::new(Layout::Sharded, description, files, Ok(model)))
}
