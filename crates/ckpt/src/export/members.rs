//! Several checkpoints that are read as one kind of model, so that their tensors pair up by name.

use std::path::PathBuf;

use ckpt_numeric::Class;
use foldhash::HashSet;

use super::passes::AsSaved;
use super::untie::untie_alike;
use super::{Export, ExportSource, Fingerprint, Item, MergeAdapters, Model, Pass};
use crate::arch::agreement::{self, Disagreement};
use crate::arch::file_names::CONFIG;
use crate::arch::names::Wrappers;
use crate::arch::{Config, meta, peft, tokenizer};
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::format::Format;
use crate::layout::Checkpoint;
use crate::model::{Entry, Tensor, Value};
use crate::text::some_of;
use crate::wording::{Setting, text};

pub struct Member {
    pub checkpoint: Checkpoint,
    /// One to fold into its weights, or none.
    pub adapters: Vec<PathBuf>,
}

pub struct Members {
    pub all: Vec<Member>,
    /// The one whose config and tokenizer the output gets, and that the others are held against.
    pub main: usize,
    /// Whether a later pass casts, so that nothing need be rounded before.
    pub is_cast_later: bool,
}

impl Members {
    pub fn name(&self, at: usize) -> String {
        self.all[at].checkpoint.location.to_string()
    }

    /// A GGUF's keys would carry over, and are untrue of what has been paired with another format.
    pub fn lead(&self) -> &Checkpoint {
        let mut order = [&self.all[self.main]].into_iter().chain(&self.all);
        let plain = order.find(|member| member.checkpoint.format() != Format::Gguf);
        &plain.unwrap_or(&self.all[self.main]).checkpoint
    }

    pub fn others(&self) -> Vec<&Checkpoint> {
        let all = self.all.iter().map(|member| &member.checkpoint);
        all.filter(|checkpoint| !std::ptr::eq(*checkpoint, self.lead())).collect()
    }

    /// Whether the tensors keep the names and the keys that they have for llama.cpp.
    pub(super) fn stay_in_a_gguf(&self, source: &ExportSource<'_>) -> bool {
        self.lead().format() == Format::Gguf && !source.translates
    }

    /// Tensors keep their names if all members have the same, and else get those that transformers
    /// saves. With `as_saved`, they get those in any case.
    pub(super) fn read(
        &self,
        source: &ExportSource<'_>,
        as_saved: bool,
        engine: &Engine,
    ) -> Result<Vec<Export>> {
        let mut exports =
            self.each(&ExportSource { translates: false, ..*source }, None, engine)?;
        if !have_the_same_names(&exports) {
            exports.iter_mut().for_each(unwrap);
        }
        let is_needed = as_saved || !have_the_same_names(&exports);
        if source.translates || is_needed && !self.stay_in_a_gguf(source) {
            let config = self.config_among(&exports);
            exports =
                self.each(&ExportSource { translates: true, ..*source }, config.as_ref(), engine)?;
            if as_saved || !have_the_same_names(&exports) {
                self.respell(&mut exports, engine)?;
            }
        }
        untie_alike(&mut exports)?;
        Ok(exports)
    }

    fn each(
        &self,
        source: &ExportSource<'_>,
        config: Option<&Config>,
        engine: &Engine,
    ) -> Result<Vec<Export>> {
        let read = |member: &Member| {
            let Member { checkpoint, .. } = member;
            let source = ExportSource { checkpoint, with_side_files: true, ..*source };
            // Its own settings come first, so that they are held against the others'.
            let export = match source.read() {
                Ok(export) if export.models[0].config.is_some() => Ok(export),
                _ if config.is_some() => source.read_like(config),
                alone => alone,
            };
            let mut export = export.map_err(|error| error.in_file(&checkpoint.location))?;
            if !member.adapters.is_empty() {
                self.adapters_of(member).apply(&mut export, engine)?;
            }
            Ok(export)
        };
        self.all.iter().map(read).collect()
    }

    fn adapters_of<'a>(&self, member: &'a Member) -> MergeAdapters<'a> {
        MergeAdapters { paths: &member.adapters, scales: &[], is_cast_later: self.is_cast_later }
    }

    /// The config that a member with none is taken to have.
    fn config_among(&self, exports: &[Export]) -> Option<Config> {
        let mut order = [&exports[self.main]].into_iter().chain(exports);
        order.find_map(|export| export.models[0].config.clone())
    }

    fn respell(&self, exports: &mut [Export], engine: &Engine) -> Result<()> {
        let config = self.config_among(exports).filter(|it| it.model_type().is_some());
        for (at, export) in exports.iter_mut().enumerate() {
            match (&mut export.models[..], &config) {
                ([model], Some(config)) if !model.is_an_adapter() => {
                    model.config.get_or_insert_with(|| config.clone());
                    AsSaved.apply(export, engine).map_err(|error| error.in_file(self.name(at)))?;
                }
                _ => unwrap(export),
            }
        }
        Ok(())
    }

    /// The export that the result starts from: the main member's, with no tensors. It has every
    /// member's notes, and another's config and tokenizer if it has none.
    pub(super) fn blank(&self, exports: &[Export]) -> Export {
        let mut models = exports[self.main].models.clone();
        if let [model] = &mut models[..] {
            for Model { config, side_files, .. } in exports.iter().map(|it| &it.models[0]) {
                if !model.side_files.has(CONFIG) && side_files.has(CONFIG) {
                    model.config.clone_from(config);
                    model.side_files.take(side_files, |name| {
                        name.ends_with(CONFIG) && !tokenizer::is_file_of_one(name)
                    });
                }
                if !model.side_files.has_tokenizer() {
                    model.side_files.take(side_files, tokenizer::is_file_of_one);
                }
            }
        }
        let mut notes = Vec::new();
        let mut seen = HashSet::default();
        for (at, export) in exports.iter().enumerate() {
            let new = export.notes.iter().filter(|note| seen.insert(&note.message));
            notes.extend(new.map(|note| note.clone().about(self.name(at))));
        }
        Export::new(models, Vec::new(), notes)
    }

    /// Fails if a setting that bears on what the weights mean differs from `own`'s. With
    /// `any_depth`, the members may have other layers.
    pub(super) fn require_like_settings(
        &self,
        own: &mut Export,
        exports: &[Export],
        any_depth: bool,
    ) -> Result<()> {
        for (at, export) in exports.iter().enumerate().filter(|(at, _)| *at != self.main) {
            let keys = |at: usize| {
                let file = self.all[at].checkpoint.files().first();
                file.filter(|file| file.format() == Format::Gguf).map(|file| file.root())
            };
            let mut found = Vec::new();
            if let (Some(ours), Some(theirs)) = (keys(self.main), keys(at)) {
                found.extend(agreement::of_keys(ours, theirs, any_depth));
            }
            for (ours, theirs) in own.models.iter().zip(&export.models) {
                for (ours, theirs) in settings(ours)?.iter().zip(settings(theirs)?) {
                    if let (Some(ours), Some(theirs)) = (ours, theirs) {
                        found.extend(agreement::of_configs(ours, &theirs, any_depth));
                    }
                }
            }
            let (harmless, binding): (Vec<Disagreement>, _) =
                found.into_iter().partition(|it| it.is_harmless);
            let differ = |settings: &[Disagreement]| {
                format!(
                    "its settings differ from those of {}: {}",
                    self.name(self.main),
                    some_of(settings, 4)
                )
            };
            if !binding.is_empty() {
                let help = text!(
                    "if they are one kind of model all the same, name the config for all with {}",
                    Setting::Config
                );
                return Err(Error::invalid(differ(&binding))
                    .in_file(self.name(at))
                    .with_help(help));
            } else if !harmless.is_empty() {
                own.notes.push(Note::new(differ(&harmless)).about(self.name(at)));
            }
        }
        Ok(())
    }

    /// The item that each of `members` has, or why they do not pair.
    pub(super) fn paired<'a>(
        &self,
        members: &[usize],
        items: &[Option<&'a Item>],
    ) -> Result<Vec<&'a Item>> {
        let Some(lacking) = items.iter().position(Option::is_none) else {
            return Ok(items.iter().flatten().copied().collect());
        };
        let having = items.iter().position(Option::is_some).unwrap_or(lacking);
        let [having, lacking] = [having, lacking].map(|at| self.name(members[at]));
        Err(Error::invalid(format!("{having} has it, and {lacking} does not")).with_help(text!(
            "{} leaves it out; if the models are in two namings, {} says what model they are",
            Setting::Exclude,
            Setting::Config
        )))
    }

    pub(super) fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        for (member, number) in self.all.iter().zip(1..) {
            let mut own = Fingerprint::default();
            own.checkpoint(&member.checkpoint);
            if !member.adapters.is_empty() {
                self.adapters_of(member).fingerprint(&mut own)?;
            }
            fingerprint.take_files(&format!("model {number}"), own);
        }
        Ok(())
    }
}

/// Each file of settings that a model may have.
fn settings(model: &Model) -> Result<[Option<Value>; 3]> {
    let config = model.config.as_ref().map(|config| config.root().clone());
    let of_adapter =
        if model.is_an_adapter() { model.side_files.json(peft::CONFIG)? } else { None };
    Ok([config, model.side_files.json(meta::PARAMS)?, of_adapter])
}

fn have_the_same_names(exports: &[Export]) -> bool {
    fn names(export: &Export) -> HashSet<&str> {
        export.items.iter().map(|item| &*item.entry.name).collect()
    }
    let first = names(&exports[0]);
    exports[1..].iter().all(|export| names(export) == first)
}

fn unwrap(export: &mut Export) {
    let wrappers = Wrappers::of(export.items.iter().map(|item| &*item.entry.name));
    for item in &mut export.items {
        item.entry.name = wrappers.strip(&item.entry.name);
    }
}

impl Item {
    /// Fails unless its values are those that the model computes with.
    pub(super) fn require_unquantized(&self) -> Result<()> {
        let dtype = self.entry.tensor.dtype();
        self.entry.tensor.require_data()?;
        if self.has_codes() {
            let error = Error::invalid(format!("it is quantized, as {dtype}"));
            return Err(error.with_help(text!("add {}", Setting::Dequantize)));
        } else if dtype.class() == Class::Complex {
            return Err(Error::unsupported("complex numbers are not merged"));
        }
        Ok(())
    }

    /// One that cannot be written, for `reason`. The filters may yet leave it out.
    pub(super) fn refused(&self, name: &str, reason: Error) -> Self {
        Self::new(Entry::new(name, Tensor::undescribed(reason)), self.model)
    }
}
