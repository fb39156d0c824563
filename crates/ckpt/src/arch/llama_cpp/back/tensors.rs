//! A GGUF's tensors, under the names and in the order that `save_pretrained` gives them.

use ckpt_numeric::DType;
use foldhash::HashSet;
use indexmap::{IndexMap, IndexSet};

use super::stated::{DRAFT_LAYERS, Stated};
use super::{Stored, joined};
use crate::arch::draft::Drafts;
use crate::arch::llama_cpp::changes::{Direction, unblocked};
use crate::arch::llama_cpp::names::{FROM_THE_CONFIG, STACKED};
use crate::arch::llama_cpp::tensors::{GgufLink, Links};
use crate::arch::{Anatomy, Config, Place};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Tensor};
use crate::text::{count, some_of};
use crate::wording::{Setting, text};

/// BERT's pooler has a million values.
const MAX_FILLED_ELEMENTS: u64 = 1 << 24;

type Unplaced<'a> = IndexMap<&'a str, Option<&'a Entry>>;

/// A tensor that the config has no slot for keeps its name, and a slot that has no tensor stays empty.
pub fn as_saved(gguf: Stored<'_>, config: &Config) -> Result<(Vec<Entry>, Vec<Note>)> {
    let links = Links::of(&Anatomy::of(config))?;
    let entries = joined::parted(gguf.entries, &links)?;
    let mut unplaced: Unplaced<'_> = entries.iter().map(|it| (&*it.name, Some(it))).collect();
    let mut saved = Vec::new();
    for link in &links.all {
        let tensors = match take(&mut unplaced, &link.names) {
            Some(stored) => {
                require_its_experts(link, &stored[0])?;
                links.make(link, &stored, Direction::Back)?
            }
            None if link.is_stacked() => {
                take(&mut unplaced, &each_expert(link)).unwrap_or_default()
            }
            None => continue,
        };
        saved.extend(link.slots.iter().zip(tensors).map(|(slot, it)| Entry::new(&slot.name, it)));
    }

    let stated = Stated::of(gguf.keys);
    let layers =
        if stated.count(DRAFT_LAYERS) > Some(0) { stated.count("block_count") } else { None };
    let mut drafts = Vec::new();
    for entry in unplaced.into_values().flatten() {
        let layer = Place::split(&entry.name).map(|(_, layer, _)| layer);
        if layers.is_some() && layer >= layers {
            drafts.push(&entry.name);
        } else if !FROM_THE_CONFIG.contains(&entry.name.trim_end_matches(".weight")) {
            saved.push(entry.clone());
        }
    }
    let note = (!drafts.is_empty()).then(|| {
        Note::new(format!("left out the layers that guess further tokens: {}", some_of(drafts, 3)))
    });
    Ok((saved, Vec::from_iter(note)))
}

/// All of them, or none.
fn take(unplaced: &mut Unplaced<'_>, names: &[String]) -> Option<Vec<Tensor>> {
    let found = names.iter().map(|name| Some((*unplaced.get(&**name)?)?.tensor.clone()));
    let found = found.collect::<Option<Vec<_>>>()?;
    for name in names {
        unplaced[&**name] = None;
    }
    Some(found)
}

/// Early GGUFs have a tensor for each expert, as in `blk.0.ffn_up.3.weight`.
fn each_expert(link: &GgufLink) -> Vec<String> {
    (0..link.slots.len()).map(|at| link.names[0].replace(STACKED, &format!(".{at}"))).collect()
}

fn require_its_experts(link: &GgufLink, stored: &Tensor) -> Result<()> {
    let experts = link.slots.len();
    if link.is_stacked() && stored.shape().first() != Some(&(experts as u64)) {
        let error =
            Error::invalid(format!("{stored} is not a stack of {}", count(experts, "expert")));
        return Err(error.at_key(&link.names[0]));
    }
    Ok(())
}

/// `saved`, which come from `gguf`, with numbers in place of ggml's blocks.
pub fn decoded(
    mut saved: Vec<Entry>,
    gguf: Stored<'_>,
    notes: &mut Vec<Note>,
) -> Result<Vec<Entry>> {
    let dtypes = gguf.entries.iter().map(|entry| entry.tensor.dtype());
    let blocked = Vec::from_iter(dtypes.filter(|dtype| dtype.block_elements() > 1));
    if !blocked.is_empty() {
        notes.push(Note::new(text!(
            "decoded {} of {} to F32, with the error that quantizing gave them; {} halves their size",
            count(blocked.len(), "tensor"),
            some_of(IndexSet::<DType>::from_iter(blocked), 5),
            Setting::DType.to("bf16")
        )));
    }
    for Entry { name, tensor, .. } in &mut saved {
        *tensor = unblocked(tensor).map_err(|error| error.at_key(name))?;
    }
    Ok(saved)
}

/// Every class of BERT has a pooler, and a GGUF for embeddings has none. transformers would make
/// up random weights for it, whose output could pass for a real one.
pub fn add_what_was_left_out(saved: &mut Vec<Entry>, config: &Config) -> Result<Option<Note>> {
    let Ok(links) = Links::of(&Anatomy::of(config)) else { return Ok(None) };
    let mut names = Vec::new();
    for slot in links.left_out.iter().filter(|slot| slot.role == "pooler") {
        let elements = slot.shape.iter().copied().fold(1, u64::saturating_mul);
        if elements <= MAX_FILLED_ELEMENTS {
            let zeros =
                Tensor::from_bytes(DType::F32, &slot.shape, vec![0; 4 * elements as usize])?;
            saved.push(Entry::new(&slot.name, zeros));
            names.push(&slot.name);
        }
    }
    Ok((!names.is_empty()).then(|| {
        Note::warning(format!(
            "the GGUF has no {}, so they are written as zeros",
            some_of(names, 2)
        ))
    }))
}

/// The names of those of a Hugging Face model's `entries` that no GGUF of it has.
pub fn unneeded(config: &Config, entries: &[Entry]) -> Result<HashSet<String>> {
    let anatomy = Anatomy::for_entries(config, entries);
    let links = Links::of(&anatomy)?;
    let left_out: HashSet<&str> = links.left_out.iter().map(|slot| &*slot.name).collect();
    let drafts = Drafts::among(entries);
    let saved = anatomy.naming.saved(entries)?;
    let unneeded =
        saved.iter().filter(|(_, it)| left_out.contains(&*it.name) || drafts.have(&it.name));
    Ok(unneeded.map(|(at, _)| entries[*at].name.clone()).collect())
}
