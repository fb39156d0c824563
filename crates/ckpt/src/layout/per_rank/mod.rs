//! A `torch.save` from each rank, of DTensors or of FSDP1's ShardedTensors.
//!
//! The files are found by names that differ in one number, such as verl's
//! `model_world_size_8_rank_3.pt`, and recognised by what is in them.

mod pieces;
#[cfg(test)]
mod tests;

use foldhash::HashMap;
use indexmap::IndexMap;

use super::assembly::Assembly;
use super::newest::RunLayout;
use super::{File, Layout, LayoutRow, OpenOptions, ShardName, optimizer, shards, weights};
use crate::arch::names;
use crate::error::{ErrorKind, Note, Result};
use crate::model::{Entry, Tensor, Value, key};
use crate::source::{Listing, Location};
use crate::text::{around_number, count, skeleton, some_of, varying_position};
use crate::transform::replicas;

pub static ROW: LayoutRow = LayoutRow {
    open_folder: |folder, listing, options| VERL.open(folder, listing, options),
    note_if_alone,
    pointers: |tag| VERL.pointers(tag),
    has_tags: true,
    ..LayoutRow::new(40)
};

/// verl has a folder for each model of a step. The actor is the one that is being trained.
pub const ACTOR: &str = "actor";
const VERL: RunLayout = RunLayout {
    prefix: "global_step_",
    tracker: Some("latest_checkpointed_iteration.txt"),
    is_finished: |listing| listing.has_folder(ACTOR) || listing.has_file("fsdp_config.json"),
    open_step,
};

/// A folder with more series than this is something else, and is not worth opening them all for.
const MAX_SERIES: usize = 8;

/// Whether every rank must have the same at `key`, if its file is from the same step. A data
/// loader's counters, further down, may well be the rank's own.
fn is_a_counter(key: &str) -> bool {
    match key.split('.').collect::<Vec<_>>()[..] {
        ["step" | "steps" | "global_step" | "global_steps" | "iteration" | "epoch"] => true,
        [.., "last_epoch" | "_step_count"] => true,
        [ref above @ .., _, "step"] => above.contains(&"state"),
        _ => false,
    }
}

/// A warning for one rank's file that was opened by itself.
pub fn note_if_alone(file: &File) -> Option<Note> {
    let ranks = pieces::world_size(file.root()).filter(|&ranks| ranks > 1)?;
    Some(Note::warning(format!(
        "this holds one rank's pieces, of {ranks}; open the folder with all of them for whole tensors"
    )))
}

/// Files whose names differ only in the rank.
struct RankSeries {
    around: (String, String),
    digits: usize,
    ranks: Vec<u64>,
}

impl RankSeries {
    fn of(names: &[&String]) -> Option<Self> {
        let numbers: Vec<Vec<&str>> = names.iter().map(|name| skeleton(name).1).collect();
        let last = if names.len() == 1 { numbers[0].len().checked_sub(1) } else { None };
        let position = varying_position(&numbers).or(last)?;
        let ranks = numbers
            .iter()
            .map(|numbers| numbers[position].parse::<u32>().ok().map(u64::from))
            .collect::<Option<_>>()?;
        Some(Self {
            around: around_number(names[0], position),
            digits: numbers[0][position].len(),
            ranks,
        })
    }

    /// The number of the first rank: 1 only if the files are exactly 1 to `world_size`.
    fn first(&self, world_size: u64) -> u64 {
        u64::from(self.ranks.iter().copied().eq(1..=world_size))
    }

    fn name(&self, rank: u64) -> String {
        format!("{}{rank:02$}{}", self.around.0, self.around.1, self.digits)
    }

    fn open(&self, folder: &Location, world_size: u64, options: &OpenOptions) -> Result<Vec<File>> {
        let first = self.first(world_size);
        if let Some(rank) = (first..first + world_size)
            .find(|&rank| self.ranks.get((rank - first) as usize) != Some(&rank))
        {
            return Err(shards::missing(
                folder,
                &self.name(rank),
                &format!("the file of rank {rank}, of {world_size},"),
            ));
        }
        let names: Vec<String> = self.ranks.iter().map(|&rank| self.name(rank)).collect();
        shards::open_all(folder, &names, options)?.into_iter().map(shards::require_whole).collect()
    }
}

fn open_step(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    let is_a_step = || listing.has_folder(ACTOR) && folder.name().starts_with(VERL.prefix);
    match open(folder, listing, options)? {
        None if is_a_step() => {
            let actor = folder.join(ACTOR);
            let others = listing.folders.iter().filter(|name| *name != ACTOR);
            let others = Some(some_of(others, 5)).filter(|others| !others.is_empty());
            let note =
                others.map(|it| Note::choice(format!("opened {ACTOR}, and passed over {it}")));
            Ok(open(&actor, &actor.list()?, options)?.map(|assembly| assembly.with_notes(note)))
        }
        assembly => Ok(assembly),
    }
}

pub fn open(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    let mut by_skeleton = IndexMap::<String, Vec<&String>>::new();
    for name in listing.files.iter().filter(|name| {
        ShardName::parse(name).is_unpickled() && (name.contains("rank") || !name.contains("-of-"))
    }) {
        by_skeleton.entry(skeleton(name).0).or_default().push(name);
    }
    let mut all: Vec<RankSeries> =
        by_skeleton.values().filter_map(|names| RankSeries::of(names)).take(MAX_SERIES).collect();
    all.sort_by_key(|series| {
        (series.around.0.contains("optim"), !series.around.0.contains("model"))
    });
    let ranks_of = |series: &RankSeries| {
        let mut readable = series
            .ranks
            .iter()
            .take(2)
            .filter_map(|&rank| File::open_in(folder, &series.name(rank)).ok());
        pieces::world_size(readable.next()?.root())
    };
    let Some((at, spanned)) =
        all.iter().enumerate().find_map(|(at, series)| Some((at, ranks_of(series)?)))
    else {
        return Ok(None);
    };
    let series = all.remove(at);
    let world_size =
        spanned.max(series.ranks.last().map_or(0, |last| last + 1 - series.first(spanned)));

    let mut files = series.open(folder, world_size, options)?;
    let mut merged = vec![(series.around.0.clone(), merge_files(&files))];
    let mut notes = Vec::new();
    let mut model = merged[0].1.clone().map(|root| weights::of(&root));
    for other in all.iter().filter(|other| other.around.0.contains("rank") || other.ranks.len() > 1)
    {
        let opened = other.open(folder, world_size, options);
        let root = opened.as_ref().map_err(Clone::clone).and_then(|files| merge_files(files));
        match (&opened, &root) {
            // The weights are good without these files, but not if these show that saves were mixed.
            (Err(error), _) => notes.push(Note::warning(error.text())),
            (_, Err(error)) if error.kind() == ErrorKind::Damaged => {
                model = model.and(Err(error.clone()))
            }
            _ => {}
        }
        merged.push((other.around.0.clone(), root));
        files.extend(opened.into_iter().flatten());
    }

    let roots = merged.iter().filter_map(|(label, root)| {
        Some((label.trim_end_matches(['_', '-']), root.as_ref().ok()?))
    });
    let order = model.as_ref().ok().map(|model| model.entries.clone());
    let optimizer = optimizer::view(roots, order.as_slice()).map(Ok);
    let optimizer = optimizer
        .or_else(|| merged.iter().find_map(|(_, root)| root.as_ref().err().cloned().map(Err)));
    let description = format!("a torch.save from each of {}", count(world_size as usize, "rank"));
    let assembly = Assembly::new(Layout::PerRank, description, files, model)
        .with_files_apart(merged.swap_remove(0).1.ok())
        .with_training_views(optimizer, None)
        .over_ranks(Some(world_size));
    // verl keeps the config and the tokenizer in a subfolder.
    let home =
        if listing.has_folder("huggingface") { folder.join("huggingface") } else { folder.clone() };
    Ok(Some(assembly.at_home(&home, "model").with_notes(notes)))
}

fn merge_files(files: &[File]) -> Result<Value> {
    Joiner::default().merge("", &files.iter().map(|file| (file, file.root())).collect::<Vec<_>>())
}

/// What the ranks have at one key.
type Held<'a> = [(&'a File, &'a Value)];

#[derive(Default)]
struct Joiner {
    /// Whole tensors by their pieces, so that tied ones stay tied.
    known: HashMap<Vec<usize>, Tensor>,
}

impl Joiner {
    fn merge(&mut self, key: &str, held: &Held<'_>) -> Result<Value> {
        let (first_file, first) = held[0];
        if is_a_counter(key)
            && let Some((file, other)) =
                held.iter().find(|(_, other)| other.counter() != first.counter())
        {
            let words = |value: &Value| format!("{key} {}", value.counter().unwrap_or(0));
            return Err(file.mixed_steps(&words(other), first_file, &words(first)));
        }
        let joined = match first {
            Value::Tensor(tensor) => {
                let copies: Vec<Tensor> =
                    held.iter().filter_map(|(_, value)| value.as_tensor().cloned()).collect();
                // Batch statistics are each rank's own, and FSDP itself exports those of rank 0.
                let copies = if names::is_buffer(&Entry::new(key, tensor.clone())) {
                    &copies[..1]
                } else {
                    &copies
                };
                Some(
                    replicas::agreed(copies)
                        .map(|whole| (whole, copies.iter().map(Tensor::identity).collect())),
                )
            }
            _ => pieces::join(held),
        };
        if let Some(joined) = joined {
            // What cannot be joined spoils only itself, and may be no part of the model.
            return Ok(Value::Tensor(match joined {
                Ok((whole, identities)) => self.known.entry(identities).or_insert(whole).clone(),
                Err(error) => Tensor::undescribed(error),
            }));
        }
        if first.as_list().is_some_and(|items| !items.iter().any(Value::is_container))
            && !first.holds_tensors()
            || !first.is_container()
        {
            return Ok(first.clone());
        }

        // With pipeline parallelism, ranks have different keys.
        let mut children = IndexMap::<String, (Value, Vec<_>)>::new();
        for (file, value) in held {
            for (name, child) in value.children() {
                children
                    .entry(name.as_key().into_owned())
                    .or_insert_with(|| (name.into_owned(), Vec::new()))
                    .1
                    .push((*file, child));
            }
        }
        let merged = children.into_iter().map(|(name, (child_key, held))| {
            Ok((child_key, self.merge(&key::join(key, &name), &held)?))
        });
        let entries = merged.collect::<Result<Vec<_>>>()?;
        Ok(if first.as_list().is_some() {
            Value::List(entries.into_iter().map(|(_, item)| item).collect())
        } else {
            Value::map(entries)
        })
    }
}
