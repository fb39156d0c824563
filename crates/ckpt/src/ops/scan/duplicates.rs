//! Which models have equal weights, whatever their formats and namings.
//!
//! Three sieves each pass only the models that are still alike: an outline from the headers, the
//! start of each tensor, and all of it.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;

use ckpt_numeric::{Class, DType};
use indexmap::IndexMap;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::arch::Place;
use crate::arch::names::{self, Wrappers};
use crate::engine::Engine;
use crate::error::{ErrorKind, Note, Result};
use crate::layout::{Discovery, Foreign, Inventory, OpenOptions, View};
use crate::model::{Budget, Entry, Tensor};
use crate::text::{count, some_of};
use crate::transform::elementwise::cast;

/// Whole blocks of every dtype.
const SAMPLE_ELEMENTS: u64 = 1024;

/// What equal models have in common in any naming.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sketch {
    /// That of most of the weights.
    dtype: DType,
    /// The elements of the matrices, but for those that may be stored twice.
    elements: u64,
}

impl Sketch {
    pub fn of(entries: &[Entry]) -> Option<Self> {
        let mut by_dtype = BTreeMap::<DType, u64>::new();
        let mut elements = 0u64;
        for Entry { name, tensor, .. } in entries {
            let sum = by_dtype.entry(tensor.dtype()).or_default();
            *sum = sum.saturating_add(tensor.element_count());
            if tensor.shape().iter().filter(|size| **size > 1).count() > 1 && !may_be_tied(name) {
                elements = elements.saturating_add(tensor.element_count());
            }
        }
        let (dtype, _) = by_dtype.into_iter().max_by_key(|(_, sum)| *sum)?;
        Some(Self { dtype, elements })
    }
}

/// One format has a tied weight under each of its names, and another under only one.
fn may_be_tied(name: &str) -> bool {
    names::is_head(name) || names::is_token_embedding(name) && Place::split(name).is_none()
}

/// The paths of each set of equal models.
pub fn among(
    sites: Vec<(&Discovery, Sketch)>,
    engine: &Engine,
    notes: &mut Vec<Note>,
) -> Result<Vec<Vec<String>>> {
    let opening = Inventory::options(engine);
    let all = Vec::from_iter(sites.iter().map(|(site, _)| *site));
    let mut sets = alike(sites);
    for is_whole in [false, true] {
        let digest_of = |site: &Discovery, engine: &Engine| {
            let entries = weights(site, &opening)?;
            digest(&if is_whole { entries } else { samples(&entries)? }, engine)
        };
        let mut narrowed = Vec::new();
        for set in sets {
            // Samples are small, so the threads take a model each. Whole models are read by all.
            let digests = match is_whole {
                false => engine.map(&set, |site| Ok(digest_of(site, &opening.engine)))?,
                true => set.iter().map(|site| digest_of(site, engine)).collect(),
            };
            let mut read = Vec::new();
            for (site, digest) in set.into_iter().zip(digests) {
                match digest {
                    Ok(digest) => read.push((site, digest)),
                    Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
                    Err(error) => notes
                        .push(Note::warning(format!("{} is not compared: {error}", site.location))),
                }
            }
            narrowed.extend(alike(read));
        }
        sets = narrowed;
    }
    for site in sets.iter().flatten() {
        notes.extend(not_compared(site, &all, &opening)?);
    }
    Ok(sets.iter().map(|set| set.iter().map(|site| site.location.to_string()).collect()).collect())
}

/// A warning of what else would be lost with `site`, such as an average of its weights.
fn not_compared(
    site: &Discovery,
    all: &[&Discovery],
    opening: &OpenOptions,
) -> Result<Option<Note>> {
    let checkpoint = site.open(opening)?;
    let mut others = Vec::new();
    if checkpoint.layout_row().stores_tensors_whole {
        let [stored, compared] = [View::Stored, View::Model].map(|view| checkpoint.tensors(view));
        let more = stored?.entries.len().saturating_sub(compared?.entries.len());
        if more > 0 {
            others.push(count(more, "other tensor"));
        }
    }
    let inside = all.iter().filter_map(|other| other.location.relative_to(&site.location));
    others.extend(inside.filter(|path| !path.is_empty()));
    Ok((!others.is_empty()).then(|| {
        Note::warning(format!(
            "{} also has what was not compared: {}",
            site.location,
            some_of(others, 3)
        ))
    }))
}

/// The sets of two or more that have one key.
fn alike<Key: Eq + Hash>(keyed: Vec<(&Discovery, Key)>) -> Vec<Vec<&Discovery>> {
    let mut sets = IndexMap::<Key, Vec<&Discovery>>::new();
    for (site, key) in keyed {
        sets.entry(key).or_default().push(site);
    }
    sets.into_values().filter(|set| set.len() > 1).collect()
}

/// The model's tensors under transformers' names, where it has others that are known. Narrow floats
/// are widened, since llama.cpp keeps some tensors of a 16-bit model as F32.
fn weights(site: &Discovery, opening: &OpenOptions) -> Result<Vec<Entry>> {
    let checkpoint = site.open(opening)?;
    let entries = checkpoint.tensors(View::Model)?.entries;
    let config = checkpoint.transformers_config();
    let config = config.as_ref();
    let foreign =
        Foreign { checkpoint: &checkpoint, entries: &entries, config, only_tensors: true };
    let entries = foreign.translate().ok().flatten().map_or(entries, |it| it.entries);

    let wrappers = Wrappers::of(entries.iter().map(|entry| &*entry.name));
    let mut budget = Budget::of(entries.iter().map(|entry| &entry.tensor));
    let widened = entries.iter().map(|Entry { name, tensor, .. }| {
        budget.admit(tensor).map_err(|error| error.at_key(name))?;
        let is_narrow = tensor.dtype().class() == Class::Float && tensor.dtype() != DType::F64;
        let tensor = if is_narrow { cast(tensor, DType::F32)? } else { tensor.clone() };
        Ok(Entry::new(wrappers.strip(name), tensor))
    });
    widened.collect()
}

fn samples(entries: &[Entry]) -> Result<Vec<Entry>> {
    let start = |tensor: &Tensor| tensor.cut(0, &[tensor.element_count().min(SAMPLE_ELEMENTS)]);
    entries.iter().map(|entry| Ok(Entry::new(&entry.name, start(&entry.tensor)?))).collect()
}

/// It does not depend on the order of the tensors, or on how often a tied one is named.
fn digest(entries: &[Entry], engine: &Engine) -> Result<u128> {
    let meter = engine.meter("comparing", entries);
    let digests = engine.map(entries, |entry| {
        let name = if may_be_tied(&entry.name) { "" } else { &entry.name };
        let mut hasher = Xxh3::new();
        hasher.update(format!("{name:?} {}", entry.tensor).as_bytes());
        engine.stream(entry, &meter, |bytes| hasher.update(bytes))?;
        Ok(hasher.digest128())
    })?;
    let distinct = BTreeSet::from_iter(digests);
    Ok(xxh3_128(&Vec::from_iter(distinct.into_iter().flat_map(u128::to_le_bytes))))
}
