//! Two sets of one model's tensors, brought to the same one of transformers' spellings.

use ckpt_numeric::DType;
use foldhash::{HashMap, HashSet};

use super::transformers::Link;
use super::{Anatomy, Tying};
use crate::error::Result;
use crate::model::{Entry, Tensor};
use crate::transform::elementwise::cast;

/// Gives `saved`, which are as `save_pretrained` writes them, the spelling of `others`. Those may
/// be as in memory, with fused experts, or lack the trunk's name.
pub fn spell_like(anatomy: &Anatomy, saved: &[Entry], others: &[Entry]) -> Result<Vec<Entry>> {
    let by_name: HashMap<&str, &Entry> = saved.iter().map(|entry| (&*entry.name, entry)).collect();
    let their_names: HashSet<&str> = names(others).collect();
    let their_links = anatomy.naming.links(names(others))?;
    let by_loaded: HashMap<&[String], &Link> =
        their_links.iter().map(|link| (&link.loaded[..], link)).collect();
    let mut respelled = Vec::new();
    for link in anatomy.naming.links(names(saved))? {
        let own = Vec::from_iter(link.stored().map(|name| by_name[&**name]));
        let is_paired = own.iter().any(|entry| their_names.contains(&*entry.name));
        let theirs = if is_paired { None } else { by_loaded.get(&link.loaded[..]) };
        // What cannot be joined as theirs is, is left to show as it is.
        match theirs.and_then(|theirs| stored_as(theirs, &link, &own).ok()) {
            Some(entries) => respelled.extend(entries),
            None => respelled.extend(own.into_iter().cloned()),
        }
    }
    Ok(respelled)
}

/// `own` are what `link` stores.
fn stored_as(theirs: &Link, link: &Link, own: &[&Entry]) -> Result<Vec<Entry>> {
    let first = own[0].tensor.dtype();
    // Blocks, and unlike types, can be joined only as numbers.
    let is_widened = link.as_plain().and(theirs.as_plain()).is_none()
        && (first.block_elements() > 1 || own.iter().any(|entry| entry.tensor.dtype() != first));
    let by_name: HashMap<&str, &Tensor> =
        own.iter().map(|entry| (&*entry.name, &entry.tensor)).collect();
    let loaded = link.load(|name| match is_widened {
        true => cast(by_name[name], DType::F32),
        false => Ok(by_name[name].clone()),
    })?;
    let stored = theirs.store(loaded)?;
    Ok(theirs.stored().map(|name| Entry::new(name, stored[&**name].clone())).collect())
}

/// Gives `entries` the names of tied weights that only `others` spell out. With `is_whole`, a name
/// that they lack is tied whatever the config says.
pub fn add_tied(
    anatomy: &Anatomy,
    entries: &mut Vec<Entry>,
    others: &[Entry],
    is_whole: bool,
) -> Result<()> {
    let by_loaded_name = |entries: &[Entry]| -> Result<HashMap<String, usize>> {
        let loaded = anatomy.naming.loaded_names(&Vec::from_iter(names(entries)))?;
        Ok(loaded.into_iter().enumerate().filter_map(|(at, name)| Some((name?, at))).collect())
    };
    let own = by_loaded_name(entries)?;
    let theirs = by_loaded_name(others)?;
    for tie in anatomy.ties(own.keys().map(String::as_str)) {
        if tie.tying == Tying::Untied && !is_whole {
            continue;
        }
        for (lacking, twin) in [(&tie.copy, &tie.original), (&tie.original, &tie.copy)] {
            if let (None, Some(&twin), Some(&named)) =
                (own.get(lacking), own.get(twin), theirs.get(lacking))
            {
                entries.push(entries[twin].renamed(&others[named].name));
            }
        }
    }
    Ok(())
}

/// Takes out of `entries` those that are `spare`, unless `others` have them too. Returns their names.
pub fn drop_unpaired(
    entries: &mut Vec<Entry>,
    others: &[Entry],
    spare: &HashSet<String>,
) -> Vec<String> {
    let theirs: HashSet<&str> = names(others).collect();
    let goes = |entry: &mut Entry| spare.contains(&entry.name) && !theirs.contains(&*entry.name);
    entries.extract_if(.., goes).map(|entry| entry.name).collect()
}

fn names(entries: &[Entry]) -> impl Iterator<Item = &str> {
    entries.iter().map(|entry| &*entry.name)
}
