//! A checkpoint, as the export that passes start from.

use std::path::Path;

use super::side_files::SideFiles;
use super::{Export, Fingerprint, Item, Model};
use crate::arch::file_names::CONFIG;
use crate::arch::{Config, meta, peft, text_model, tokenizer};
use crate::error::{Error, Note, Result};
use crate::format::json;
use crate::layout::{Checkpoint, Component, Foreign, Scope, Tensors, Weights};
use crate::model::{Entry, Value, key};
use crate::source::Location;
use crate::text::count;
use crate::transform::quantized::{self, Int8};
use crate::wording::{Setting, text};

/// Names the weights' file in a config, which an export makes untrue.
const WEIGHTS_FILE_KEY: &str = "transformers_weights";

#[derive(Clone, Copy)]
pub struct ExportSource<'a> {
    pub checkpoint: &'a Checkpoint,
    pub scope: &'a Scope,
    /// A config, or a folder with one and a tokenizer, to take in place of the checkpoint's.
    pub config: Option<&'a Path>,
    /// Whether anything will look at the config and the other files. If not, they are not read.
    pub with_side_files: bool,
    /// Whether the result is to be an adapter, so that `config` is an adapter's.
    pub is_for_an_adapter: bool,
    /// Whether a model in another ecosystem's naming is to be read in Hugging Face's.
    pub translates: bool,
}

impl ExportSource<'_> {
    pub fn read(&self) -> Result<Export> {
        self.read_like(None)
    }

    /// `like` is the config of another model of the same kind, to translate by if it has none.
    pub(super) fn read_like(&self, like: Option<&Config>) -> Result<Export> {
        self.export(None, like)
    }

    /// With `entries` in place of the checkpoint's tensors.
    pub(super) fn read_with(&self, entries: Vec<Entry>) -> Result<Export> {
        self.export(Some(entries.into()), None)
    }

    fn export(&self, given: Option<Tensors>, like: Option<&Config>) -> Result<Export> {
        let checkpoint = self.checkpoint;
        let mut notes = checkpoint.notes();
        let mut models = Vec::new();
        for (at, component) in checkpoint.components().iter().enumerate() {
            // `--root unet` exports that one model of a pipeline, with no folder around it.
            if self.scope.root.is_none() || at == checkpoint.component_of(self.scope, "_") {
                models.push(self.model(at, component)?);
            }
        }
        if let Some(path) = self.config {
            let [model] = &mut models[..] else {
                let error = Error::invalid("a pipeline has a config for each of its models");
                return Err(error.with_help(text!(
                    "pick one with {}, or leave out {}",
                    Setting::Root,
                    Setting::Config
                )));
            };
            self.take_config(model, &Location::parse(path)?, &mut notes)?;
        }
        let Tensors { entries, notes: of_view } = match given.or(self.text_model(&mut models[0])?) {
            Some(tensors) => tensors,
            None => checkpoint.tensors(self.scope.clone())?,
        };
        notes.extend(of_view);
        let entries = match &mut models[..] {
            [model] if self.translates => self.translated(entries, like, model, &mut notes)?,
            _ => entries,
        };
        models.iter_mut().for_each(|model| self.correct(model));

        let mut items = Item::detecting_quantized(entries);
        for item in &mut items {
            let component = checkpoint.component_of(self.scope, &item.entry.name);
            item.model = models.iter().position(|model| model.component == component).unwrap_or(0);
        }
        Ok(Export::new(models, items, notes))
    }

    fn translated(
        &self,
        entries: Vec<Entry>,
        like: Option<&Config>,
        model: &mut Model,
        notes: &mut Vec<Note>,
    ) -> Result<Vec<Entry>> {
        let foreign = Foreign {
            checkpoint: self.checkpoint,
            entries: &entries,
            config: model.config.as_ref().or(like),
            only_tensors: false,
        };
        let Some(translation) = foreign.translate()? else { return Ok(entries) };
        let has_tokens = model.side_files.has_vocabulary();
        for (name, text) in translation.files {
            let is_overruled = has_tokens && tokenizer::is_file_of_one(name);
            if !is_overruled && !model.side_files.has(name) {
                model.side_files.set_text(name, text);
            }
        }
        // It would have a loader such as vLLM look for Meta's names.
        model.side_files.remove_where(|name| name == meta::PARAMS);
        model.side_files.set_text(CONFIG, translation.config.to_json());
        model.config = Some(translation.config);
        model.is_translated = true;
        notes.extend(translation.notes);
        Ok(translation.entries)
    }

    fn wants_the_text_model(&self) -> bool {
        self.scope.root.as_deref().map(|root| root.trim_end_matches('.')) == Some(text_model::ROOT)
    }

    fn model(&self, at: usize, component: &Component) -> Result<Model> {
        let mut model = Model {
            prefix: if self.scope.root.is_some() {
                String::new()
            } else {
                component.prefix.clone()
            },
            stem: component.stem,
            component: at,
            config: None,
            side_files: SideFiles::default(),
            is_translated: false,
        };
        // A model for llama.cpp has all inside it, and what lies beside it is often only a stub.
        let is_self_contained = self.translates && self.checkpoint.llama_cpp_keys().is_some();
        let are_wanted =
            (self.with_side_files || self.wants_the_text_model()) && !is_self_contained;
        if are_wanted && let Some(home) = &component.home {
            model.side_files = SideFiles::in_folder(home)?;
            model.config = model.side_files.json(CONFIG)?.map(Config::new);
        }
        if let (Some(config), Some(class)) =
            (&mut model.config, self.checkpoint.assembly.real_class())
        {
            config.set_class(class);
        }
        Ok(model)
    }

    fn config_name(&self) -> &'static str {
        if self.is_for_an_adapter { peft::CONFIG } else { CONFIG }
    }

    fn config_file(&self, given: &Location) -> Result<Location> {
        let is_folder = given.unless_cut_off(|| Ok(given.is_folder()))?;
        Ok(if is_folder { given.join(self.config_name()) } else { given.clone() })
    }

    fn take_config(
        &self,
        model: &mut Model,
        given: &Location,
        notes: &mut Vec<Note>,
    ) -> Result<()> {
        let file = self.config_file(given)?;
        if given.is_folder() {
            let theirs = SideFiles::in_folder(given)?;
            if model.side_files.has_tokenizer() && theirs.has_tokenizer() {
                notes.push(Note::new(format!(
                    "the tokenizer of {given} takes the place of the source's"
                )));
            }
            model.side_files.take_tokenizer(&theirs)?;
            model
                .side_files
                .take(&theirs, |name| name != peft::CONFIG && !tokenizer::is_file_of_one(name));
        }
        let root = json::parse(&file.open()?)?;
        if !matches!(root, Value::Map(_)) {
            return Err(Error::invalid("a config is a JSON object, and this is not").in_file(file));
        }
        model.side_files.copy(self.config_name(), file);
        if !self.is_for_an_adapter {
            model.config = Some(Config::new(root));
        }
        Ok(())
    }

    /// The language model of a vision-language model, whose config `model` then gets.
    fn text_model(&self, model: &mut Model) -> Result<Option<Tensors>> {
        if !self.wants_the_text_model() {
            return Ok(None);
        }
        let Some(config) = &model.config else { return Ok(None) };
        let whole = self.checkpoint.tensors(Scope { root: None, ..self.scope.clone() })?;
        let Some(text) = text_model::take(config, &whole.entries)? else { return Ok(None) };
        let mut tensors = Tensors { entries: text.entries, notes: whole.notes };
        tensors.notes.push(Note::new(format!(
            "the language model has {}, and a config of its own{}",
            count(tensors.entries.len(), "tensor"),
            text.config.class().map(|class| format!(" for {class}")).unwrap_or_default()
        )));
        model.config = Some(text.config);
        model.side_files.remove_processor()?;
        Ok(Some(tensors))
    }

    /// Takes out of the config what the export makes untrue.
    fn correct(&self, model: &mut Model) {
        if self.scope.dequantize {
            model.side_files.remove_where(|name| quantized::CONFIG_FILES.contains(&name));
        }
        let Some(config) = &mut model.config else { return };
        config.remove(WEIGHTS_FILE_KEY);
        if self.scope.dequantize {
            for section in config.sections(|_| true) {
                quantized::CONFIG_KEYS
                    .iter()
                    .for_each(|name| config.remove(&key::join(&section, name)));
            }
        }
    }

    pub fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        let Self { checkpoint, scope, .. } = self;
        fingerprint.checkpoint(checkpoint);
        if let Some(path) = &checkpoint.opened_with.merge_rules {
            fingerprint.option_file(Setting::MergeRules, Location::parse(path)?);
        }
        if let Some(path) = self.config {
            fingerprint.option_file(Setting::Config, self.config_file(&Location::parse(path)?)?);
        }
        let weights = checkpoint.opened_with.weights;
        fingerprint.option(Setting::View, scope.view);
        fingerprint.option(Setting::Root, &scope.root);
        fingerprint.option(Setting::Dequantize, scope.dequantize);
        fingerprint.option(
            Setting::Int8As,
            scope.int8_as.map(|it| if it == Int8::Fp8 { "fp8" } else { "int8" }),
        );
        fingerprint.option(
            Setting::Weights,
            weights.map(|it| if it == Weights::Half { "half" } else { "master" }),
        );
        Ok(())
    }
}
