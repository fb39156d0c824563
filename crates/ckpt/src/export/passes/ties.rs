//! Storing one tensor under several names.

use foldhash::HashSet;

use crate::arch::names;
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::export::{Export, Fingerprint, Item, Pass};
use crate::format::writer::{Aliasing, Writer};
use crate::model::Entry;
use crate::text::count;
use crate::transform::dedup;
use crate::wording::{Setting, text};

/// Makes aliases of tied tensors where the format has them, or with `dedup`, of all equal ones.
pub struct Aliases<'a> {
    pub writer: &'a Writer,
    pub dedup: bool,
}

impl Pass for Aliases<'_> {
    fn apply(&self, export: &mut Export, engine: &Engine) -> Result<()> {
        match (self.dedup, self.writer.aliasing) {
            (true, Aliasing::Impossible) => {
                let error = Error::invalid(format!(
                    "{} cannot give one tensor two names",
                    self.writer.format
                ));
                Err(error.with_help(text!("leave out {}", Setting::Dedup)))
            }
            (true, aliasing) => {
                make_aliases(&mut export.items, |entries, scopes| {
                    dedup::originals(engine, entries, scopes)
                })?;
                export.notes.push(note(&export.items, aliasing));
                Ok(())
            }
            (false, Aliasing::Shared) => {
                make_aliases(&mut export.items, |entries, scopes| Ok(dedup::ties(entries, scopes)))
            }
            (false, _) => Ok(()),
        }
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::Dedup, self.dedup);
        Ok(())
    }
}

/// `originals` gives, for each entry, the index of the one to store in its place.
fn make_aliases(
    items: &mut Vec<Item>,
    originals: impl Fn(&[Entry], &[usize]) -> Result<Vec<usize>>,
) -> Result<()> {
    // Loaders tie the head to the embedding, never the other way, so the embedding is kept.
    let mut order: Vec<usize> = (0..items.len()).collect();
    order.sort_by_key(|&at| items[at].entry.name.ends_with(names::HEAD));
    let entries: Vec<Entry> = order.iter().map(|&at| items[at].entry.clone()).collect();
    let scope = |&at: &usize| 2 * items[at].model + usize::from(items[at].is_quantized);
    let scopes: Vec<usize> = order.iter().map(scope).collect();

    let mut dropped = HashSet::default();
    for (at, original) in originals(&entries, &scopes)?.into_iter().enumerate() {
        if at != original {
            items[order[original]].aliases.push(entries[at].name.clone());
            dropped.insert(&entries[at].name);
        }
    }
    items.retain(|item| !dropped.contains(&item.entry.name));
    Ok(())
}

fn note(items: &[Item], aliasing: Aliasing) -> Note {
    let pairs_of = |item: &Item| {
        Vec::from_iter(item.aliases.iter().map(|alias| format!("{alias} = {}", item.entry.name)))
    };
    let pairs: Vec<String> = items.iter().flat_map(pairs_of).collect();
    let aliases = count(pairs.len(), "tensor");
    match (pairs.first(), aliasing) {
        (None, _) => Note::new(text!("{} found no equal tensors", Setting::Dedup)),
        (Some(example), Aliasing::Shared) => {
            Note::new(format!("{aliases} stored as tied to an equal one, such as {example}"))
        }
        (Some(example), _) => Note::warning(format!(
            "{aliases} stored only as an alias in the metadata, such as {example}; ckpt restores aliases, but other loaders see one name"
        )),
    }
}
