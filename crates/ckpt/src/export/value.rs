//! What is to be written: tensors, and for each model its config and other files.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use ckpt_numeric::{Class, Loss};
use indexmap::IndexMap;

use super::side_files::SideFiles;
use crate::arch::llama_cpp::Keys;
use crate::arch::{Config, Place};
use crate::error::Note;
use crate::model::{Entry, key};
use crate::text::{count, some_of};

pub struct Export {
    /// Only a pipeline has more than one.
    pub models: Vec<Model>,
    pub items: Vec<Item>,
    /// What a GGUF's keys are to be set to.
    pub keys: Keys,
    pub notes: Vec<Note>,
    /// The tensors that salvaging had to leave out.
    pub lost: Vec<String>,
}

#[derive(Clone)]
pub struct Model {
    /// What its tensors' names start with, and the subfolder that it is written to.
    pub prefix: String,
    /// What its weight files are called: `model`, `adapter_model`, `diffusion_pytorch_model`.
    pub stem: &'static str,
    /// The index of the checkpoint's component that it comes from.
    pub component: usize,
    /// Its `config.json`, if it has one and anything needs it.
    pub config: Option<Config>,
    pub side_files: SideFiles,
    /// Whether it was in another ecosystem's naming, so that its files' metadata is no longer true.
    pub is_translated: bool,
}

#[derive(Clone)]
pub struct Item {
    pub entry: Entry,
    /// The other names of this tensor, which are not stored.
    pub aliases: Vec<String>,
    /// Whether it is a quantized weight or one of its scales.
    pub is_quantized: bool,
    /// The index of its model.
    pub model: usize,
    /// How many of its values a cast has found beyond its range so far.
    pub(super) overflows: Arc<AtomicU64>,
    /// What quantizing it has lost so far.
    pub(super) loss: Arc<Mutex<Loss>>,
    /// The scheme that it has the codes of, if its dtype does not say.
    pub(super) scheme: Option<&'static str>,
}

impl Item {
    pub fn new(entry: Entry, model: usize) -> Self {
        Self {
            entry,
            aliases: Vec::new(),
            is_quantized: false,
            model,
            overflows: Arc::default(),
            loss: Arc::default(),
            scheme: None,
        }
    }

    /// A tensor that is made from this one.
    pub(super) fn with_entry(&self, entry: Entry) -> Self {
        Self { is_quantized: self.is_quantized, ..Self::new(entry, self.model) }
    }
}

impl Export {
    pub(super) fn new(models: Vec<Model>, items: Vec<Item>, notes: Vec<Note>) -> Self {
        Self { models, items, notes, keys: Keys::default(), lost: Vec::new() }
    }

    pub(super) fn entries(&self) -> Vec<Entry> {
        self.items.iter().map(|item| item.entry.clone()).collect()
    }

    /// The tensors of one model, under the names that its own files have for them.
    pub(super) fn items_of(&self, model: usize) -> Vec<Item> {
        let prefix = &self.models[model].prefix;
        let local = |item: &Item| match key::under(&item.entry.name, prefix) {
            Some(name) if !prefix.is_empty() => {
                Item { entry: item.entry.renamed(name), ..item.clone() }
            }
            _ => item.clone(),
        };
        self.items.iter().filter(|item| item.model == model).map(local).collect()
    }

    /// The other way round from [`Self::items_of`].
    pub(super) fn set_items_of(&mut self, model: usize, mut items: Vec<Item>) {
        for item in &mut items {
            item.entry.name = key::join(&self.models[model].prefix, &item.entry.name);
        }
        self.items.retain(|item| item.model != model);
        self.items.extend(items);
    }

    /// How many values of each tensor the cast has found beyond its range so far, where it has any.
    pub fn overflows(&self) -> BTreeMap<String, u64> {
        self.overflowing().map(|(item, values)| (item.entry.name.clone(), values)).collect()
    }

    /// Takes in what another process has counted.
    pub fn add_overflows(&self, counts: &BTreeMap<String, u64>) {
        if counts.is_empty() {
            return;
        }
        for item in &self.items {
            item.overflows
                .fetch_max(*counts.get(&item.entry.name).unwrap_or(&0), Ordering::Relaxed);
        }
    }

    fn overflowing(&self) -> impl Iterator<Item = (&Item, u64)> {
        let counted = self.items.iter().map(|item| (item, item.overflows.load(Ordering::Relaxed)));
        counted.filter(|(_, values)| *values > 0)
    }

    /// The error of what this process has quantized, for each kind of tensor and type.
    fn losses(&self) -> Vec<Note> {
        let mut by_kind = IndexMap::<_, (usize, Loss)>::new();
        for Item { entry: Entry { name, tensor, .. }, loss, scheme, .. } in &self.items {
            let loss = *loss.lock().unwrap_or_else(PoisonError::into_inner);
            if loss.squared_values > 0.0 {
                let kind = Place::of(name).map_or_else(|| name.clone(), |place| place.kind);
                let (tensors, sum) =
                    by_kind.entry((kind, scheme.unwrap_or(tensor.dtype().name()))).or_default();
                *tensors += 1;
                *sum += loss;
            }
        }
        let note = |((kind, dtype), (tensors, loss)): ((String, _), (usize, Loss))| {
            let percent = 100.0 * (loss.squared_error / loss.squared_values).sqrt();
            Note::new(format!("{kind}: {} as {dtype}, {percent:.2}% off", count(tensors, "tensor")))
        };
        by_kind.into_iter().map(note).collect()
    }

    /// The notes, with what only came to light in writing.
    pub fn into_notes(mut self) -> Vec<Note> {
        let overflowing: Vec<(&Item, u64)> = self.overflowing().collect();
        if let Some((first, _)) = overflowing.first() {
            let values =
                count(overflowing.iter().map(|(_, values)| *values as usize).sum(), "value");
            let places =
                overflowing.iter().map(|(item, values)| format!("{} ({values})", item.entry.name));
            let dtype = first.entry.tensor.dtype();
            let fate = if dtype.class() == Class::Float { "infinite" } else { "its largest" };
            let message =
                format!("{values} overflowed {dtype} and became {fate}, in {}", some_of(places, 5));
            self.notes.push(Note::warning(message));
        }
        self.notes.extend(self.losses());
        self.notes
    }
}
