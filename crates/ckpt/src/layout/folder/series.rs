//! Files whose names differ in one number. They may be shards, saves from different steps, or
//! different models, and nothing but their names and their tensors says which.

use foldhash::{HashMap, HashSet};

use crate::error::{Error, Note, Result};
use crate::layout::assembly::Assembly;
use crate::layout::{File, OpenOptions, shards};
use crate::model::key;
use crate::source::Location;
use crate::text::{around_number, series, some_of};

/// The number after one of these, or after no word at all, counts parts of one thing.
const SHARD_WORDS: &[&str] = &[
    "",
    "shard",
    "part",
    "chunk",
    "split",
    "piece",
    "layer",
    "block",
    "rank",
    "ckpt",
    "checkpoint",
    "model",
    "weights",
    "params",
];
/// The number after one of these tells different things apart.
const VERSION_WORDS: &[&str] = &["v", "ver", "version", "rev"];

pub struct Series {
    names: Vec<String>,
    numbers: Vec<u64>,
    is_named_as_shards: bool,
}

impl Series {
    /// `None` unless `names`, which have one skeleton, could be those of shards.
    pub fn of(names: &[&String]) -> Option<Self> {
        let (position, numbers) = series(names.iter().map(|name| name.as_str()))?;
        let before = around_number(names[0], position).0.to_lowercase();
        let before = before.trim_end_matches(['_', '-', '.', ' ']);
        let word = before.rsplit(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
        (!VERSION_WORDS.contains(&word)).then(|| Self {
            names: names.iter().copied().cloned().collect(),
            numbers,
            is_named_as_shards: SHARD_WORDS.contains(&word),
        })
    }

    pub fn open(&self, folder: &Location, options: &OpenOptions) -> Result<Assembly> {
        // Two files are enough to tell saves of one model from shards of it.
        shards::join(shards::open_all(folder, &self.names[..2], options)?)?;
        let files = shards::open_all(folder, &self.names, options)?;
        let adapters = files.iter().filter(|file| is_an_adapter(file)).count();
        let is_of_one_kind = adapters == 0 || adapters == files.len();
        if !(is_of_one_kind && (self.is_named_as_shards || have_modules_in_common(&files))) {
            let error = Error::invalid(format!(
                "the folder holds several checkpoints: {}",
                some_of(&self.names, 10)
            ));
            return Err(error.with_help(
                "name the one to open; if they are shards, name them as in model-00001-of-00002",
            ));
        }
        let expected = self.numbers[0].min(1)..;
        if let Some((_, gap)) = self.numbers.iter().zip(expected).find(|(found, at)| *found != at) {
            let error = Error::missing_file(format!(
                "among the shards like {}, number {gap} is missing",
                self.names[0]
            ));
            return Err(error.with_help("download or copy it into the folder"));
        }
        let note = Note::new(
            "nothing says how many shards there should be, so a missing last one would not show",
        );
        Ok(shards::join(files)?.with_notes([note]))
    }
}

fn is_an_adapter(file: &File) -> bool {
    let tensors = key::tensors(file.root());
    !tensors.is_empty() && tensors.iter().all(|entry| entry.name.contains("lora"))
}

/// Whether half of the files share a top module, such as `transformer`, with another. The first and
/// the last shard may hold only an embedding or a head.
fn have_modules_in_common(files: &[File]) -> bool {
    let top_modules = |file: &File| -> HashSet<String> {
        let top = |name: &str| key::kind(name.split('.').next().unwrap_or_default());
        key::tensors(file.root()).iter().map(|entry| top(&entry.name)).collect()
    };
    let modules: Vec<HashSet<String>> = files.iter().map(top_modules).collect();
    let mut holders = HashMap::<&str, usize>::default();
    for module in modules.iter().flatten() {
        *holders.entry(module).or_default() += 1;
    }
    let related = modules.iter().filter(|own| own.iter().any(|module| holders[&**module] > 1));
    2 * related.count() >= files.len()
}
