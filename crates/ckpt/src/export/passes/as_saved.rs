//! `--as hf`: the tensors as transformers' `save_pretrained` writes them.

use foldhash::{HashMap, HashSet};

use super::rename::collision;
use crate::arch::names::{self, Wrappers};
use crate::arch::{Anatomy, Config, Fit, Tying};
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::export::{Export, Fingerprint, Item, Pass};
use crate::model::key;
use crate::text::{count, some_of};
use crate::transform::alike::{Equality, are_alike};
use crate::wording::{Setting, text};

/// How many of the first parts of the names a training script's own module may have added.
const MAX_OWN_WRAPPERS: usize = 3;

pub struct AsSaved;

impl Pass for AsSaved {
    fn apply(&self, export: &mut Export, engine: &Engine) -> Result<()> {
        for at in 0..export.models.len() {
            let mut items = export.items_of(at);
            if items.is_empty() {
                continue;
            }
            require_no_adapter(&items)?;
            let Export { models, notes, .. } = export;
            let config = models[at].config.as_mut().ok_or_else(|| {
                Error::invalid("it has no config.json, which says what model it is")
                    .with_help(text!("name one, or a folder with one, with {}", Setting::Config))
            })?;
            if config.model_type().is_none() && config.get("_class_name").is_none() {
                let error =
                    Error::invalid("its config has no model_type, so it is no model's config");
                return Err(
                    error.with_help(text!("name the model's config.json with {}", Setting::Config))
                );
            }
            unwrap(&mut items, config, notes);
            if config.model_type().is_some() {
                let anatomy = Anatomy::for_entries(config, &Item::entries(&items));
                drop_spares(&mut items, &anatomy, notes)?;
                drop_ties(&mut items, &anatomy, notes, engine)?;
                items = respelled(&items, &anatomy, notes)?;
                if let (None, Some(class)) = (config.class(), anatomy.class_name()) {
                    notes.push(Note::new(format!("the config names no class, so it gets {class}")));
                    config.set_class(class);
                }
            }
            export.set_items_of(at, items);
        }
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::As, "hf");
        Ok(())
    }
}

fn require_no_adapter(items: &[Item]) -> Result<()> {
    let Some(factor) = items.iter().find(|item| names::is_an_adapters(&item.entry.name)) else {
        return Ok(());
    };
    let error = Error::invalid("it is a LoRA's, and transformers' model has no place for it");
    let help = text!(
        "{} takes the adapter out, and {} folds one into its base",
        Setting::As.to("adapter"),
        Setting::MergeLora
    );
    Err(error.at_key(&factor.entry.name).with_help(help))
}

/// Takes off the usual wrappers' prefixes, and any other without which the names are the model's.
fn unwrap(items: &mut [Item], config: &Config, notes: &mut Vec<Note>) {
    let mut removed = Vec::new();
    let mut plain = Item::entries(items);
    let mut candidate = plain.clone();
    let mut pending = Vec::new();
    for _ in 0..=MAX_OWN_WRAPPERS {
        let wrappers = Wrappers::of(candidate.iter().map(|entry| &*entry.name));
        pending.extend(wrappers.list());
        candidate.iter_mut().for_each(|entry| entry.name = wrappers.strip(&entry.name));
        let fit = Fit::of(&Anatomy::for_entries(config, &candidate), &candidate);
        let has_the_models_names = fit.is_ok_and(|fit| fit.extra.len() * 2 <= candidate.len());
        if has_the_models_names || removed.is_empty() && pending == wrappers.list() {
            removed.append(&mut pending);
            plain.clone_from(&candidate);
        }
        // A script may keep a few tensors of its own beside the model, such as a loss's weights.
        let Some((first, _)) = candidate[candidate.len() / 2].name.split_once('.') else { break };
        let first = first.to_owned();
        let inside =
            candidate.iter().filter(|entry| key::under(&entry.name, &first).is_some()).count();
        if has_the_models_names || inside * 2 <= candidate.len() {
            break;
        }
        for entry in &mut candidate {
            *entry = entry.renamed(key::under(&entry.name, &first).unwrap_or(&entry.name));
        }
        pending.push(first + ".");
    }
    if !removed.is_empty() {
        notes.push(Note::new(format!("took {} out of the names", removed.join(" and "))));
    }
    items.iter_mut().zip(plain).for_each(|(item, entry)| item.entry = entry);
}

fn drop_spares(items: &mut Vec<Item>, anatomy: &Anatomy, notes: &mut Vec<Note>) -> Result<()> {
    let fit = Fit::of(anatomy, &Item::entries(items))?;
    let Fit { obsolete, spare: weights, .. } = fit;
    let class = anatomy.class_name().unwrap_or_default();
    let listed = |indices: &[usize]| some_of(indices.iter().map(|&at| &items[at].entry.name), 3);
    if !obsolete.is_empty() {
        notes.push(Note::new(format!(
            "left out what transformers no longer saves: {}",
            listed(&obsolete)
        )));
    }
    if !weights.is_empty() {
        notes.push(Note::warning(format!(
            "left out what only other classes than {class} have: {}",
            listed(&weights)
        )));
    }
    let spare: HashSet<usize> = obsolete.into_iter().chain(weights).collect();
    let mut indices = 0..;
    items.retain(|_| indices.next().is_some_and(|at| !spare.contains(&at)));
    Ok(())
}

/// Leaves each tied weight under the one name that transformers saves it by.
fn drop_ties(
    items: &mut Vec<Item>,
    anatomy: &Anatomy,
    notes: &mut Vec<Note>,
    engine: &Engine,
) -> Result<()> {
    let loaded =
        anatomy.naming.loaded_names(&Vec::from_iter(items.iter().map(|item| &*item.entry.name)))?;
    let mut index: HashMap<String, usize> =
        loaded.into_iter().enumerate().filter_map(|(at, name)| Some((name?, at))).collect();
    let ties = anatomy.ties(Vec::from_iter(index.keys().map(String::as_str)).into_iter());
    let mut dropped = Vec::new();
    for tie in ties.iter().filter(|tie| matches!(tie.tying, Tying::Tied | Tying::Always)) {
        let Some(&copy) = index.get(&tie.copy) else { continue };
        let Some(&original) = index.get(&tie.original) else {
            items[copy].entry.name = anatomy.naming.saved_name(&tie.original);
            index.insert(tie.original.clone(), copy);
            continue;
        };
        let [a, b] = [copy, original].map(|at| &items[at].entry);
        if copy != original && are_alike(&a.tensor, &b.tensor, Equality::Exact, engine)? {
            dropped.push(a.name.clone());
        } else if copy != original && tie.tying == Tying::Tied {
            let error = Error::invalid(format!(
                "the config ties it to {}, but their values differ",
                b.name
            ));
            let help = text!(
                "{} it to tie them, or give a config whose tie_word_embeddings is false with {}",
                Setting::Exclude,
                Setting::Config
            );
            return Err(error.at_key(&a.name).with_help(help));
        }
    }
    items.retain(|item| !dropped.contains(&item.entry.name));
    if !dropped.is_empty() {
        notes.push(Note::new(format!(
            "left out what transformers ties to another tensor: {}",
            some_of(dropped, 3)
        )));
    }
    Ok(())
}

fn respelled(items: &[Item], anatomy: &Anatomy, notes: &mut Vec<Note>) -> Result<Vec<Item>> {
    let saved = anatomy.naming.saved(&Item::entries(items))?;
    let mut owners = HashMap::default();
    let mut changed = Vec::new();
    for (at, entry) in &saved {
        let old = &items[*at];
        if let Some(first) = owners.insert(&entry.name, &old.entry) {
            return Err(collision(first, &old.entry, &entry.name));
        }
        let is_plain =
            entry.tensor.dtype().class() == ckpt_numeric::Class::Float && !old.is_quantized;
        if !is_plain && !entry.tensor.is_tied_to(&old.entry.tensor) {
            let error = Error::unsupported(
                "it is quantized, and would have to be cut apart from its scales",
            );
            return Err(error
                .at_key(&old.entry.name)
                .with_help(text!("add {}", Setting::Dequantize)));
        }
        if entry.name != old.entry.name {
            changed.push((&old.entry.name, &entry.name));
        }
    }
    if let Some((old, new)) = changed.first() {
        let tensors = count(changed.len(), "tensor");
        notes.push(Note::new(format!(
            "{tensors} got the names that transformers saves, as {old} became {new}"
        )));
    }
    Ok(saved.into_iter().map(|(at, entry)| items[at].with_entry(entry)).collect())
}
