//! `--layers`: dropping, repeating and moving layers.

use std::collections::BTreeMap;

use super::{edit_configs, whole_model};
use crate::arch::layers::{self, Stack};
use crate::arch::meta::PARAMS;
use crate::arch::{Config, llama_cpp};
use crate::engine::Engine;
use crate::error::{Note, Result};
use crate::export::{Export, Fingerprint, Item, Pass};
use crate::model::Value;
use crate::text::count;
use crate::wording::Setting;

pub struct Layers<'a> {
    /// As the user wrote it: `0..3,7`.
    pub list: &'a str,
    /// The keys that the result starts from, if both it and the source are for llama.cpp.
    pub source_keys: Option<&'a Value>,
}

impl Pass for Layers<'_> {
    fn apply(&self, export: &mut Export, _: &Engine) -> Result<()> {
        let entries = export.entries();
        let Export { models, keys, notes, .. } = export;
        let model = whole_model(models, &entries)?;
        let (stack, picks) = match self.source_keys {
            Some(source) => llama_cpp::rearrange_layers(source, &entries, self.list, keys)?,
            None => {
                let parameters = model.side_files.json(PARAMS)?.map(Config::new);
                let config = model.config.as_ref().or(parameters.as_ref());
                let stack = Stack::of(config, &entries)?;
                let picks = layers::select(self.list, stack.count)?;
                stack.require_movable(
                    &entries,
                    &picks,
                    config.is_none_or(layers::are_told_apart),
                )?;
                edit_configs(model, notes, |config| {
                    let source = config.clone();
                    let picks = Vec::from_iter(picks.iter().map(|layer| (&source, *layer)));
                    layers::follow(config, &picks).map(|()| None)
                })?;
                (stack, picks)
            }
        };
        export.items = rearranged(std::mem::take(&mut export.items), &stack, &picks)?;
        export.notes.push(Note::new(if picks.len() as u64 == stack.count {
            format!("the model's layers are now {}", self.list)
        } else {
            format!("the model has {} in place of {}", count(picks.len(), "layer"), stack.count)
        }));
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::Layers, self.list);
        Ok(())
    }
}

/// The picked layers go where the first layer was.
fn rearranged(items: Vec<Item>, stack: &Stack, picks: &[u64]) -> Result<Vec<Item>> {
    let mut by_layer = BTreeMap::<u64, Vec<Item>>::new();
    let mut others = Vec::new();
    let mut start = None;
    for item in items {
        match stack.layer_of(&item.entry.name) {
            Some(layer) => {
                start.get_or_insert(others.len());
                by_layer.entry(layer).or_default().push(item);
            }
            None => others.push(item),
        }
    }
    let predicting = by_layer.range(stack.count..).map(|(layer, _)| layer);
    let mut layers = Vec::new();
    for (place, layer) in picks.iter().chain(predicting).enumerate() {
        let is_a_repeat = picks.iter().take(place).any(|earlier| earlier == layer);
        for item in by_layer.get(layer).into_iter().flatten() {
            let mut entry = item.entry.renamed(stack.renumbered(&item.entry.name, place as u64));
            if is_a_repeat {
                // A tensor of its own, so that no format ties it to the first, and both can train.
                entry.tensor = entry.tensor.untied()?;
            }
            layers.push(item.with_entry(entry));
        }
    }
    let start = start.unwrap_or(0);
    others.splice(start..start, layers);
    Ok(others)
}
