//! `--layers` and `--vocab-size`: a model of another depth or vocabulary, and its settings with it.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::arch::layers::{self, Stack};
use crate::arch::vocabulary::Vocabulary;
use crate::arch::{Config, llama_cpp, names};
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::export::{Export, Fingerprint, Item, Model, Pass};
use crate::model::{Entry, Tensor, Value};
use crate::text::count;
use crate::transform::rows;
use crate::wording::{Setting, text};

/// Far more than any tokenizer has. A GGUF gets a token in memory for each row.
const MAX_ROWS: u64 = 1 << 23;
/// What Meta's and Mistral's own code has in place of a config.
const PARAMETERS: &str = "params.json";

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
        let model = only_model(models, &entries)?;
        let (stack, picks) = match self.source_keys {
            Some(source) => llama_cpp::rearrange_layers(source, &entries, self.list, keys)?,
            None => {
                let parameters = model.side_files.json(PARAMETERS)?.map(Config::new);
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
        let layers = count(picks.len(), "layer");
        export.notes.push(Note::new(format!("the model has {layers} in place of {}", stack.count)));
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
                entry.tensor = entry.tensor.cut(0, entry.tensor.shape())?;
            }
            layers.push(item.with_entry(entry));
        }
    }
    let start = start.unwrap_or(0);
    others.splice(start..start, layers);
    Ok(others)
}

pub struct VocabSize<'a> {
    pub rows: u64,
    /// As for [`Layers`].
    pub source_keys: Option<&'a Value>,
    /// Whether trimming is left to [`TrimConverted`].
    pub only_grows: bool,
}

impl Pass for VocabSize<'_> {
    fn apply(&self, export: &mut Export, engine: &Engine) -> Result<()> {
        let rows = self.rows;
        if !(1..=MAX_ROWS).contains(&rows) {
            return Err(Error::invalid(text!("{} is from 1 to {MAX_ROWS}", Setting::VocabSize)));
        }
        let entries = export.entries();
        let Export { models, items, keys, notes, .. } = export;
        let model = only_model(models, &entries)?;
        let vocabulary = Vocabulary::of(model.config.as_ref(), &entries)?;
        let old = vocabulary.rows;
        if self.only_grows && rows < old {
            return Ok(());
        }
        if let Some(item) =
            items.iter().find(|it| it.is_quantized && vocabulary.owns(&it.entry.name))
        {
            let error = Error::invalid("it is quantized, and its rows go with their scales");
            return Err(error
                .at_key(&item.entry.name)
                .with_help(text!("add {}", Setting::Dequantize)));
        }
        match self.source_keys {
            Some(source) => notes.extend(llama_cpp::resize_vocabulary(source, rows, keys)?),
            None => {
                edit_configs(model, notes, |config| vocabulary.follow(config, rows))?;
                notes.extend(rowless_tokens(model, rows, old)?);
            }
        }

        // By identity, so that tied tensors stay tied.
        let mut resized = HashMap::<usize, Tensor>::default();
        for Item { entry, .. } in items.iter_mut().filter(|it| vocabulary.owns(&it.entry.name)) {
            let identity = entry.tensor.identity();
            let new = match (resized.get(&identity), entry.tensor.shape()) {
                (Some(new), _) => new.clone(),
                (None, &[1, columns]) if columns == old => {
                    let column = entry.tensor.cut(0, &[old])?;
                    rows::resized(&column, rows, engine)?.cut(0, &[1, rows])?
                }
                (None, &[first, ..]) if first == old => rows::resized(&entry.tensor, rows, engine)
                    .map_err(|error| error.at_key(&entry.name))?,
                (None, _) => {
                    notes.push(Note::warning(format!(
                        "{} is left as it is, since it is {} and the embedding has {old} rows",
                        entry.name, entry.tensor
                    )));
                    continue;
                }
            };
            resized.insert(identity, new.clone());
            entry.tensor = new;
        }
        let start = if rows > old { "; the new ones are the mean of the others" } else { "" };
        let rows = count(rows as usize, "row");
        notes.push(Note::new(format!("the vocabulary has {rows} in place of {old}{start}")));
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::VocabSize, self.rows);
        Ok(())
    }
}

/// Trims a model that has just been made llama.cpp's, whose tokens are by now among its keys.
pub struct TrimConverted {
    pub rows: u64,
}

impl Pass for TrimConverted {
    fn apply(&self, export: &mut Export, engine: &Engine) -> Result<()> {
        if Vocabulary::of(None, &export.entries())?.rows <= self.rows {
            return Ok(());
        }
        let keys = export.keys.to_value();
        VocabSize { rows: self.rows, source_keys: Some(&keys), only_grows: false }
            .apply(export, engine)
    }
}

fn rowless_tokens(model: &Model, rows: u64, old: u64) -> Result<Option<Note>> {
    if rows >= old || !model.side_files.has_tokenizer() {
        return Ok(None);
    }
    let how_many = match model.side_files.tokenizer()?.size {
        // Its files are of a kind that is not read here.
        0 => "any".to_owned(),
        size if size > rows => format!("its last {}", size - rows),
        _ => return Ok(None),
    };
    Ok(Some(Note::warning(format!(
        "the tokenizer is left as it is, and the model fails on {how_many} tokens, from the id {rows} up"
    ))))
}

fn only_model<'a>(models: &'a mut [Model], entries: &[Entry]) -> Result<&'a mut Model> {
    if names::are_of_an_adapter(entries) {
        return Err(Error::invalid(
            "an adapter must keep the layers and the vocabulary of its base",
        )
        .with_help(text!("fold it into the base with {}", Setting::MergeLora)));
    }
    match models {
        [model] => Ok(model),
        _ => Err(Error::invalid("a pipeline is several models")
            .with_help(text!("pick one with {}", Setting::Root))),
    }
}

/// Makes one change to each file of settings that the model has.
fn edit_configs(
    model: &mut Model,
    notes: &mut Vec<Note>,
    change: impl Fn(&mut Config) -> Result<Option<Note>>,
) -> Result<()> {
    let mut parameters = model.side_files.json(PARAMETERS)?.map(Config::new);
    if model.config.is_none() && parameters.is_none() {
        notes.push(Note::warning(text!(
            "only the tensors change, since there is no config to follow them ({} names one)",
            Setting::Config
        )));
    }
    for config in model.config.iter_mut().chain(&mut parameters) {
        notes.extend(change(config)?);
    }
    if let Some(parameters) = parameters {
        model.side_files.write(PARAMETERS, &parameters);
    }
    Ok(())
}
