//! A model in another ecosystem's naming, read as Hugging Face has it.
//!
//! Whatever works on models and not on bytes starts from this, so a naming that has a translator
//! can be exported, quantized, compared and merged with no code of its own.

use super::{Checkpoint, deepspeed, megatron, meta};
use crate::arch::llama_cpp::back::{Recovered, Stored};
use crate::arch::{Config, llama_cpp};
use crate::error::{Note, Result};
use crate::format::Format;
use crate::model::{Entry, Value};

/// What a translator is shown.
pub struct Foreign<'a> {
    pub checkpoint: &'a Checkpoint,
    /// The model view.
    pub entries: &'a [Entry],
    /// A Hugging Face config that the user has named, or that lies with the weights.
    pub config: Option<&'a Config>,
    /// Whether the tensors are only to be paired with another model's. The files may then be left
    /// out, and the config need only name the class.
    pub only_tensors: bool,
}

pub struct Translation {
    pub config: Config,
    /// The tensors, as `save_pretrained` names and arranges them.
    pub entries: Vec<Entry>,
    /// The name and text of each other file that belongs in the model's folder.
    pub files: Vec<(&'static str, String)>,
    pub notes: Vec<Note>,
}

/// What became of tensors that a translator took for its own.
pub struct Recognized {
    /// The same for all checkpoints of one naming.
    pub naming: usize,
    pub translation: Result<Translation>,
}

/// Each gives `None` for tensors that are not in its naming.
type Translator = fn(&Foreign<'_>) -> Result<Option<Translation>>;

const TRANSLATORS: &[Translator] =
    &[from_llama_cpp, meta::translate, deepspeed::neox::translate, megatron::translate];

impl Foreign<'_> {
    pub fn translate(&self) -> Result<Option<Translation>> {
        self.recognize().map(|recognized| recognized.translation).transpose()
    }

    pub fn recognize(&self) -> Option<Recognized> {
        TRANSLATORS.iter().enumerate().find_map(|(naming, translator)| {
            Some(Recognized { naming, translation: translator(self).transpose()? })
        })
    }
}

impl Checkpoint {
    /// Its keys, if it is a model for llama.cpp.
    pub(crate) fn llama_cpp_keys(&self) -> Option<&Value> {
        let keys = self.files().first()?.root();
        (self.format() == Format::Gguf && keys.child(llama_cpp::ARCHITECTURE).is_some())
            .then_some(keys)
    }

    /// The Hugging Face config that a training framework's own settings stand for.
    pub(crate) fn translated_config(&self, entries: &[Entry]) -> Option<Config> {
        if llama_cpp::is_naming_of(entries) {
            return None;
        }
        let foreign = Foreign { checkpoint: self, entries, config: None, only_tensors: true };
        match foreign.translate() {
            Ok(Some(translation)) => Some(translation.config),
            _ => megatron::sizes(self),
        }
    }
}

fn from_llama_cpp(foreign: &Foreign<'_>) -> Result<Option<Translation>> {
    let &Foreign { checkpoint, entries, config, only_tensors } = foreign;
    let (Some(keys), true) = (checkpoint.llama_cpp_keys(), llama_cpp::is_naming_of(entries)) else {
        return Ok(None);
    };
    let stored = Stored { keys, entries };
    let Recovered { config, entries, files, notes } =
        if only_tensors { stored.only_tensors()? } else { stored.recover(config)? };
    Ok(Some(Translation { config, entries, files, notes }))
}
