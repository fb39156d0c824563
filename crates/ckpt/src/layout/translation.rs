//! A model in another ecosystem's naming, read as Hugging Face has it.
//!
//! Whatever works on models and not on bytes starts from this, so a naming that has a translator
//! can be exported, quantized, compared and merged with no code of its own.

use super::{Checkpoint, deepspeed, meta};
use crate::arch::{Architecture, Config, llama_cpp};
use crate::error::{Note, Result};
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

const TRANSLATORS: &[Translator] = &[from_llama_cpp, meta::translate, deepspeed::neox::translate];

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
    /// The Hugging Face config that a training framework's own settings stand for.
    pub(crate) fn translated_config(&self, entries: &[Entry]) -> Option<Config> {
        if llama_cpp::is_naming_of(entries) {
            return None;
        }
        let foreign = Foreign { checkpoint: self, entries, config: None, only_tensors: true };
        Some(foreign.translate().ok()??.config)
    }
}

fn from_llama_cpp(foreign: &Foreign<'_>) -> Result<Option<Translation>> {
    let keys = foreign.checkpoint.files().first().map(|file| file.root());
    let Some(keys) = keys.filter(|keys| keys.child(llama_cpp::ARCHITECTURE).is_some()) else {
        return Ok(None);
    };
    if !foreign.only_tensors || !llama_cpp::is_naming_of(foreign.entries) {
        return Ok(None);
    }
    let entries = llama_cpp::as_hugging_face(foreign.entries, keys, &[])?;
    let mut config = Config::derived(None);
    if let Some(family) = llama_cpp::family_of(&Architecture::of(Some(keys), None, &[])) {
        config.set("model_type", Value::text(family.model_type));
    }
    Ok(Some(Translation { config, entries, files: Vec::new(), notes: Vec::new() }))
}
