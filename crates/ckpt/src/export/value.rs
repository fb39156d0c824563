//! What is to be written: tensors, and for each model its config and other files.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use ckpt_numeric::{Class, Loss};

use super::side_files::SideFiles;
use crate::arch::llama_cpp::Keys;
use crate::arch::{Config, peft};
use crate::error::Note;
use crate::model::{Entry, Value, key};
use crate::transform::quantized::Detection;

pub struct Export {
    /// Only a pipeline has more than one.
    pub models: Vec<Model>,
    pub items: Vec<Item>,
    /// What a GGUF's keys are to be set to.
    pub keys: Keys,
    pub distributed: Distributed,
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

/// What a framework needs in a distributed checkpoint besides the tensors.
#[derive(Clone, Default)]
pub struct Distributed {
    /// What the paths of the checkpoint's own files start with.
    pub subfolder: String,
    /// Plain values, each of which is pickled as an item under its name.
    pub values: Vec<(String, Value)>,
    /// Further files, by their paths from the destination. They come last.
    pub files: Vec<(String, Vec<u8>)>,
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

impl Model {
    pub(super) fn is_an_adapter(&self) -> bool {
        self.stem == peft::STEM
    }

    /// What the paths of its files start with.
    pub(super) fn subfolder(&self) -> String {
        if self.prefix.is_empty() { String::new() } else { format!("{}/", self.prefix) }
    }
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

    /// The items of the first model, with quantized weights and their scales marked.
    pub(super) fn detecting_quantized(entries: Vec<Entry>) -> Vec<Self> {
        let are_quantized = Detection::of(&entries).members();
        let item = |(entry, is_quantized)| Self { is_quantized, ..Self::new(entry, 0) };
        entries.into_iter().zip(are_quantized).map(item).collect()
    }

    pub(super) fn entries(items: &[Self]) -> Vec<Entry> {
        items.iter().map(|item| item.entry.clone()).collect()
    }

    /// Whether its values must be dequantized before anything computes with them.
    pub(super) fn has_codes(&self) -> bool {
        self.is_quantized
            || matches!(self.entry.tensor.dtype().class(), Class::Block | Class::Minifloat)
    }

    /// A tensor that is made from this one.
    pub(super) fn with_entry(&self, entry: Entry) -> Self {
        Self { is_quantized: self.is_quantized, ..Self::new(entry, self.model) }
    }
}

impl Export {
    pub(super) fn new(models: Vec<Model>, items: Vec<Item>, notes: Vec<Note>) -> Self {
        Self {
            models,
            items,
            notes,
            keys: Keys::default(),
            distributed: Distributed::default(),
            lost: Vec::new(),
        }
    }

    pub(super) fn entries(&self) -> Vec<Entry> {
        Item::entries(&self.items)
    }

    /// Makes `entries` all the tensors of the first model.
    pub(super) fn set_entries(&mut self, entries: Vec<Entry>) {
        self.items = entries.into_iter().map(|entry| Item::new(entry, 0)).collect();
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
}
