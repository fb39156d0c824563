//! A model in another ecosystem's naming, read as Hugging Face has it.
//!
//! Whatever works on models and not on bytes starts from this, so a naming that has a translator
//! can be exported, quantized, compared and merged with no code of its own.

use super::Checkpoint;
use crate::arch::Config;
use crate::error::{Note, Result};
use crate::model::Entry;

/// What a translator is shown.
pub struct Foreign<'a> {
    pub checkpoint: &'a Checkpoint,
    /// The model view.
    pub entries: &'a [Entry],
    /// A Hugging Face config that the user has named, or that lies with the weights.
    pub config: Option<&'a Config>,
}

pub struct Translation {
    pub config: Config,
    /// The tensors, as `save_pretrained` names and arranges them.
    pub entries: Vec<Entry>,
    /// The name and text of each other file that belongs in the model's folder.
    pub files: Vec<(&'static str, String)>,
    pub notes: Vec<Note>,
}

/// Each gives `None` for tensors that are not in its naming.
type Translator = fn(&Foreign<'_>) -> Result<Option<Translation>>;

const TRANSLATORS: &[Translator] = &[];

impl Foreign<'_> {
    pub fn translate(&self) -> Result<Option<Translation>> {
        TRANSLATORS.iter().find_map(|translator| translator(self).transpose()).transpose()
    }
}
