//! Models of which some tie their head to their embedding, and others do not.

use super::Export;
use crate::arch::{Anatomy, Tie, Tying};
use crate::error::{Note, Result};
use crate::model::Entry;

/// A tie, under the names that transformers saves.
struct SavedTie {
    tie: Tie,
    copy: String,
    original: String,
}

/// Where one model keeps a tensor apart that another ties, that other gets a copy of its own, and a
/// config that says so. It computes what it did before.
pub fn untie_alike(exports: &mut [Export]) -> Result<()> {
    let ties = Vec::from_iter(exports.iter().map(ties_of));
    let mut apart = Vec::new();
    for (export, ties) in exports.iter().zip(&ties) {
        let untied = ties.iter().filter(|it| it.tie.tying == Tying::Untied);
        apart.extend(untied.map(|it| &it.copy).filter(|copy| position(export, copy).is_some()));
    }
    for (export, ties) in exports.iter_mut().zip(&ties) {
        let settable =
            || ties.iter().filter(|it| matches!(it.tie.tying, Tying::Tied | Tying::Unsure));
        // One setting decides all the ties of its section.
        let is_undone = |own: &&SavedTie| {
            settable().any(|other| apart.contains(&&other.copy) && other.tie.goes_with(&own.tie))
        };
        settable().filter(is_undone).try_for_each(|tie| untie(export, tie))?;
    }
    Ok(())
}

fn ties_of(export: &Export) -> Vec<SavedTie> {
    let [model] = &export.models[..] else { return Vec::new() };
    let Some(config) = &model.config else { return Vec::new() };
    let entries = export.entries();
    let anatomy = Anatomy::for_entries(config, &entries);
    let saved = |tie: Tie| SavedTie {
        copy: anatomy.naming.saved_name(&tie.copy),
        original: anatomy.naming.saved_name(&tie.original),
        tie,
    };
    anatomy.ties(entries.iter().map(|entry| &*entry.name)).into_iter().map(saved).collect()
}

fn position(export: &Export, name: &str) -> Option<usize> {
    export.items.iter().position(|item| item.entry.name == name)
}

fn untie(export: &mut Export, SavedTie { tie, copy, original }: &SavedTie) -> Result<()> {
    let own = position(export, copy);
    let Some(source) = own.or_else(|| position(export, original)) else { return Ok(()) };
    let source = &export.items[source];
    let item = source.with_entry(Entry::new(copy, source.entry.tensor.untied()?));
    match own {
        Some(at) => export.items[at] = item,
        None => export.items.push(item),
    }
    if let Some(config) = &mut export.models[0].config {
        tie.undo(config);
    }
    if own.is_none() || tie.tying == Tying::Tied {
        export.notes.push(Note::new(format!(
            "{copy} is untied from {original}, since another model has the two apart"
        )));
    }
    Ok(())
}
