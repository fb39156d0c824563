//! An index: `{"weight_map": {name: file}}`, or that map with nothing around it.

use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexMap;

use super::assembly::{Assembly, IndexFile};
use super::{File, Layout, OpenOptions, ShardName, Tensors, weights};
use crate::error::{Error, ErrorKind, Note, Result};
use crate::format::{Contents, Format};
use crate::model::{Entry, Tensor, Value};
use crate::source::Location;
use crate::text::{count, natural_order, some_of};

pub struct Index {
    pub name: String,
    /// The tensors' names in each file, with the files in natural order.
    pub shards: IndexMap<Arc<str>, Vec<Arc<str>>>,
    total_size: Option<u64>,
}

impl Index {
    pub fn recognise(file: &File) -> Option<Self> {
        if file.format() != Format::Json {
            return None;
        }
        let root = file.root();
        let wrapped = root.child("weight_map");
        let mut shards = IndexMap::<Arc<str>, Vec<Arc<str>>>::new();
        for entry in wrapped.unwrap_or(root).entries() {
            let (Value::Str(name), Value::Str(shard)) = entry else { return None };
            shards.entry(shard.clone()).or_default().push(name.clone());
        }
        let folder = file.location.parent();
        let is_a_shard = |shard: &Arc<str>| {
            ShardName::parse(shard).format.is_some()
                || folder.join_untrusted(shard).is_ok_and(|shard| shard.is_file())
        };
        if shards.is_empty() || wrapped.is_none() && !shards.keys().all(is_a_shard) {
            return None;
        }
        for (shard, names) in &mut shards {
            // transformers joins the keys of a Flax model with slashes.
            if ShardName::parse(shard).format.is_some_and(|format| format.row().nests_modules) {
                names.iter_mut().for_each(|name| *name = name.replace('/', ".").into());
            }
        }
        shards.sort_by(|a, _, b, _| natural_order(a, b));
        let total_size = root.at("metadata.total_size").and_then(Value::counter);
        Some(Self { name: file.name().to_owned(), shards, total_size })
    }

    pub fn format(&self) -> Format {
        self.shards
            .keys()
            .find_map(|shard| ShardName::parse(shard).format)
            .unwrap_or(Format::PyTorch)
    }

    pub fn open(&self, folder: &Location, options: &OpenOptions) -> Result<Assembly> {
        let own = folder.join(&self.name);
        let locate = |shard: &Arc<str>| {
            Ok((folder.join_untrusted(shard).map_err(|e| e.in_file(&own))?, shard.clone()))
        };
        let locations = self.shards.keys().map(locate).collect::<Result<Vec<_>>>()?;
        let opened =
            options.engine.map(&locations, |(_, name)| Ok(options.open_in(folder, name)))?;

        let is_absent =
            |error: &Error| error.kind() == ErrorKind::MissingFile && error.help().is_none();
        let alone = opened.iter().all(|file| file.as_ref().is_err_and(is_absent));
        let mut files = Vec::new();
        let mut problems = Vec::new();
        for (file, (location, name)) in opened.into_iter().zip(locations) {
            files.push(file.unwrap_or_else(|error| {
                let fault = match (alone, is_absent(&error)) {
                    (true, _) => Error::new(ErrorKind::NoData, "an index has no values")
                        .in_file(&own)
                        .with_help("put its shards beside it"),
                    (_, true) => Error::missing_file(format!(
                        "this shard is missing; {} lists {} in it",
                        self.name,
                        count(self.shards[&name].len(), "tensor")
                    ))
                    .in_file(&location)
                    .with_help("download or copy it into the folder"),
                    _ => error,
                };
                if !alone {
                    problems.push(fault.clone());
                }
                self.stand_in(location, name, &fault)
            }));
        }

        let model = self.model(&files, &mut problems);
        let shards = count(files.len(), "shard");
        let description = if alone {
            format!("an index of {shards}, with none beside it")
        } else {
            format!("{shards}, listed in {}", self.name)
        };
        let assembly = Assembly::new(Layout::Sharded, description, files, model)
            .listed_in(IndexFile { name: self.name.clone(), total_size: self.total_size })
            .with_problems(problems);
        Ok(assembly.at_home(folder, &self.name).with_notes(alone.then(|| self.alone_note())))
    }

    fn alone_note(&self) -> Note {
        let total = self
            .total_size
            .map(|bytes| format!(", and that they take {bytes} bytes in all"))
            .unwrap_or_default();
        Note::new(format!(
            "the shards are not here: the index gives the tensors' names{total}, but no dtypes, shapes or values"
        ))
    }

    /// What is known of a shard that cannot be read: the names in it.
    fn stand_in(&self, location: Location, name: Arc<str>, fault: &Error) -> File {
        let unknown = |name: &Arc<str>| {
            (Value::Str(name.clone()), Value::Tensor(Tensor::undescribed(fault.clone())))
        };
        let contents =
            Contents::new(self.format(), Value::map(self.shards[&name].iter().map(unknown)));
        File::new(location, &name, None, contents)
    }

    /// The index decides where a name is. Loaders also take what it does not mention, so we do.
    fn model(&self, files: &[File], problems: &mut Vec<Error>) -> Result<Tensors> {
        let listed = self
            .shards
            .values()
            .enumerate()
            .flat_map(|(at, names)| names.iter().map(move |name| (&**name, at)));
        let homes: HashMap<&str, usize> = listed.collect();
        let mut entries = IndexMap::<String, Entry>::new();
        let mut unlisted = Vec::new();
        let mut notes = Vec::new();
        for (at, (file, names)) in files.iter().zip(self.shards.values()).enumerate() {
            let found = weights::of_file(file)?;
            // Every shard has much the same to say.
            if notes.is_empty() {
                notes.extend(found.notes.into_iter().next());
            }
            for entry in found.entries {
                let home = homes.get(&*entry.name);
                if home != Some(&at) && entry.file.is_some() {
                    unlisted.push(format!("{} in {}", entry.name, file.name()));
                }
                if home.is_none_or(|&home| home == at) {
                    entries.insert(entry.name.clone(), entry);
                }
            }
            let missing: Vec<_> =
                names.iter().filter(|name| !entries.contains_key(&***name)).collect();
            if !missing.is_empty() {
                let message = format!(
                    "{} places {} in this shard, which does not hold that",
                    self.name,
                    some_of(&missing, 3)
                );
                let fault = file.damaged(message).with_help(
                    "the index and the shard come from different saves; fetch both again",
                );
                let absent = |name: &&Arc<str>| {
                    (name.to_string(), Entry::new(&***name, Tensor::undescribed(fault.clone())))
                };
                entries.extend(missing.iter().map(absent));
                problems.push(fault);
            }
        }
        if !unlisted.is_empty() {
            notes.push(Note::warning(format!(
                "the shards also hold {}, which {} does not list there",
                some_of(&unlisted, 3),
                self.name
            )));
        }
        Ok(Tensors { entries: entries.into_values().collect(), notes })
    }
}
