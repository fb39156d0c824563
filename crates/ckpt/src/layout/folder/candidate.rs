//! Sorting the files of a folder into things that could each be opened as a checkpoint.

use foldhash::HashSet;
use indexmap::IndexMap;

use super::series::Series;
use crate::error::{Error, Result};
use crate::format::pytorch::PICKLE;
use crate::format::{self, Format, Signature};
use crate::layout::assembly::Assembly;
use crate::layout::index::Index;
use crate::layout::{File, OpenOptions, ShardName, shards, split_gguf};
use crate::source::{Listing, Location};
use crate::text::skeleton;

pub struct Openable {
    /// The index, or the first file.
    pub name: String,
    parsed: ShardName,
    format: Format,
    members: FileSet,
}

enum FileSet {
    One,
    Indexed {
        index: Index,
        has_shards: bool,
    },
    /// `-00001-of-00003` and the like.
    Numbered {
        total: u64,
    },
    Series(Series),
}

/// What a file turned out to be.
enum Recognition {
    Weights(Format),
    Index(Index),
}

pub fn candidates(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Vec<Openable>> {
    let names: Vec<&String> = listing.files.iter().filter(|name| !name.starts_with('.')).collect();
    let sightings = options.engine.map(&names, |name| sight(folder, name))?;
    let mut candidates = Vec::new();
    let mut loose = Vec::new();
    let mut unknown = Vec::new();
    let mut indexed = HashSet::default();
    for (name, sighting) in names.into_iter().zip(sightings) {
        match sighting {
            Some(Recognition::Weights(format)) => loose.push((name, format)),
            Some(Recognition::Index(index)) => {
                indexed.extend(
                    index.shards.keys().map(|shard| shard.trim_start_matches("./").to_owned()),
                );
                let is_there =
                    |shard: &str| folder.join_untrusted(shard).is_ok_and(|shard| shard.is_file());
                let has_shards = index.shards.keys().any(|shard| is_there(shard));
                candidates.push(Openable::new(
                    name,
                    index.format(),
                    FileSet::Indexed { index, has_shards },
                ));
            }
            None => unknown.push(name),
        }
    }
    // A save that is empty or damaged must not leave the one before it to stand for the run.
    let flax_saves = loose.iter().filter(|(name, format)| is_a_flax_save(name, *format));
    let flax_runs: HashSet<String> = flax_saves.map(|(name, _)| skeleton(name).0).collect();
    unknown.retain(|name| flax_runs.contains(&skeleton(name).0));
    loose.extend(unknown.into_iter().map(|name| (name, Format::Flax)));

    if loose.iter().any(|(name, _)| !name.contains('.')) {
        indexed.extend(data_files(folder, &loose));
    }

    let mut sets = IndexMap::<(String, Format), Vec<&String>>::new();
    for (name, format) in loose.into_iter().filter(|(name, _)| !indexed.contains(*name)) {
        let parsed = ShardName::parse(name);
        let set = match parsed.position {
            Some(_) => parsed.sibling(1),
            None if parsed.variant.is_some() => name.clone(),
            // `Q4_0` and `Q8_0` are choices, and the parts of a split GGUF have positions.
            None if format == Format::Gguf => name.clone(),
            None if is_a_flax_save(name, format) => name.clone(),
            None => skeleton(name).0,
        };
        sets.entry((set, format)).or_default().push(name);
    }
    for ((_, format), names) in sets {
        match (ShardName::parse(names[0]).position, Series::of(&names)) {
            (Some((_, total)), _) => {
                candidates.push(Openable::new(names[0], format, FileSet::Numbered { total }))
            }
            (None, Some(series)) => {
                candidates.push(Openable::new(names[0], format, FileSet::Series(series)))
            }
            (None, None) => candidates
                .extend(names.iter().map(|name| Openable::new(name, format, FileSet::One))),
        }
    }
    Ok(candidates)
}

/// Flax names each step's save by a prefix and the step, as in `checkpoint_1000`.
fn is_a_flax_save(name: &str, format: Format) -> bool {
    format == Format::Flax && !name.contains('.')
}

/// The files that only hold another's tensors. Raw values can start like any format.
fn data_files(folder: &Location, found: &[(&String, Format)]) -> Vec<String> {
    let headers = found.iter().filter(|(_, format)| format.row().read_in_folder.is_some());
    // One that does not open is reported if it is chosen.
    let headers = headers.filter_map(|(name, _)| File::open_in(folder, name).ok());
    headers.flat_map(|file| file.contents.data_files).map(|(at, _)| at.name()).collect()
}

/// The indexes in a folder.
pub fn indexes(folder: &Location) -> Result<Vec<Index>> {
    let names = folder.list()?.files;
    let index = |name: &String| match sight(folder, name) {
        Ok(Some(Recognition::Index(index))) => Some(Ok(index)),
        other => other.err().map(Err),
    };
    names.iter().filter(|name| !name.starts_with('.')).filter_map(index).collect()
}

fn sight(folder: &Location, name: &str) -> Result<Option<Recognition>> {
    let suggested = if name.ends_with(".json") { None } else { ShardName::parse(name).format };
    let location = folder.join(name);
    let bytes = location.open();
    let format = match bytes.as_ref().map_err(Error::clone).and_then(format::detect) {
        Ok(Signature::Bare(Format::Json)) if suggested.is_none() => {
            let claims_to_be_one = name.contains(".index.");
            if !claims_to_be_one && !starts_like_an_index(&bytes?.head(4096)?) {
                return Ok(None);
            }
            return match File::open(&location, name) {
                Err(error) if claims_to_be_one => Err(error),
                file => Ok(file.ok().as_ref().and_then(Index::recognise).map(Recognition::Index)),
            };
        }
        Ok(Signature::Zip | PICKLE) if !name.contains('.') => Some(Format::PyTorch),
        Ok(Signature::Zip | PICKLE) => suggested
            .map(|format| if format.row().zip.is_some() { format } else { Format::PyTorch }),
        Ok(Signature::Bare(format)) if format != Format::Json => Some(format),
        Err(error) if name.contains(".index.") => return Err(error),
        // A file that is named as weights and is not must be reported, and opening it does that.
        _ => suggested,
    };
    Ok(format.map(Recognition::Weights))
}

/// Spares the parsing of a tokenizer, which can be tens of megabytes of JSON.
fn starts_like_an_index(head: &[u8]) -> bool {
    let head = String::from_utf8_lossy(head);
    let mut pieces = head.split('"').skip(2);
    let first_value = pieces.next().filter(|between| between.trim() == ":").and(pieces.next());
    head.contains("\"weight_map\"")
        || first_value.is_some_and(|value| value.contains(char::is_alphabetic))
}

impl Openable {
    fn new(name: &str, format: Format, members: FileSet) -> Self {
        Self { name: name.to_owned(), parsed: ShardName::parse(name), format, members }
    }

    pub fn stem(&self) -> &str {
        &self.parsed.stem
    }

    pub fn is_training_state(&self) -> bool {
        self.parsed.is_training_state()
    }

    /// Whether only a number in their names says that its files belong together.
    pub fn is_a_series(&self) -> bool {
        matches!(self.members, FileSet::Series(_))
    }

    /// The files that its index names, if it has one.
    pub fn shards(&self) -> impl Iterator<Item = &str> {
        let index =
            if let FileSet::Indexed { index, .. } = &self.members { Some(index) } else { None };
        index.into_iter().flat_map(|index| index.shards.keys()).map(|shard| &**shard)
    }

    pub fn is_gguf(&self) -> bool {
        self.format == Format::Gguf
    }

    pub fn is_variant(&self, variant: Option<&str>) -> bool {
        self.parsed.variant.as_deref().map(str::to_lowercase) == variant.map(str::to_lowercase)
    }

    /// Whether it is a GGUF whose name has `word`, as `llama-Q4_K_M.gguf` has `Q4_K_M` and not `Q4_K`.
    pub fn is_quantization(&self, word: &str) -> bool {
        let name = self.name.to_lowercase();
        let word = word.to_lowercase();
        let stands_alone = |(at, _): (usize, &str)| {
            let after = &name[at + word.len()..];
            !name[..at].ends_with(char::is_alphanumeric) && after.starts_with(['-', '.'])
        };
        self.is_gguf() && name.match_indices(&word).any(stands_alone)
    }

    /// Lower is better. Between a file and an index of one name, transformers takes the file.
    pub fn rank(&self) -> impl Ord + use<> {
        let (lacks_shards, is_indexed) = match self.members {
            FileSet::Indexed { has_shards, .. } => (!has_shards, true),
            _ => (false, false),
        };
        let conventional = self.parsed.is_conventional();
        let form = match self.members {
            FileSet::One if conventional => 0,
            _ if is_indexed => 1,
            _ => 2,
        };
        (
            self.parsed.is_training_state(),
            lacks_shards,
            self.format,
            !conventional,
            self.parsed.variant.is_some(),
            form,
        )
    }

    pub fn open(&self, folder: &Location, options: &OpenOptions) -> Result<Assembly> {
        let assembly = match &self.members {
            FileSet::Indexed { index, .. } => index.open(folder, options)?,
            FileSet::Numbered { total }
                if !self.format.row().has_own_split
                    || self.parsed.position != Some((1, *total)) =>
            {
                shards::join(shards::open_numbered(folder, &self.parsed, *total, options)?)?
            }
            FileSet::One | FileSet::Numbered { .. } => match options.open_in(folder, &self.name)? {
                part if split_gguf::is_part(&part) => split_gguf::open(part, options)?,
                file => Assembly::single(file),
            },
            FileSet::Series(series) => series.open(folder, options)?,
        };
        Ok(assembly.at_home(folder, &self.name))
    }
}
