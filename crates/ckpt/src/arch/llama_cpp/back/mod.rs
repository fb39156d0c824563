//! The way back: a GGUF as a Hugging Face model.
//!
//! It goes by the same family data as the way there. The config is solved from the keys' formulas,
//! and then sent the way there again. Whatever does not come out as the GGUF has it is refused.

mod bands;
mod config;
mod joined;
mod purpose;
mod rotary;
mod settings_compared;
mod stated;
mod tensors;
mod tokenizer;
mod tokenizers_compared;
mod vocabulary;

use std::fmt;

pub use self::config::WayBack;
use self::stated::Stated;
pub use self::tensors::unneeded;
use self::vocabulary::StoredVocabulary;
use crate::arch::Config;
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Value};
use crate::text::some_of;
use crate::wording::{Setting, text};

/// A model as a GGUF stores it.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    /// The values at the top of its first file.
    pub keys: &'a Value,
    pub entries: &'a [Entry],
}

pub struct Recovered {
    pub config: Config,
    /// As `save_pretrained` names and arranges them.
    pub entries: Vec<Entry>,
    /// The name and the text of each other file.
    pub files: Vec<(&'static str, String)>,
    pub notes: Vec<Note>,
}

/// A key that a GGUF has otherwise than its Hugging Face model implies.
pub struct Mismatch {
    pub key: String,
    pub implied: Option<Value>,
    pub found: Option<Value>,
}

#[derive(Default)]
pub struct Comparison {
    pub mismatches: Vec<Mismatch>,
    pub notes: Vec<Note>,
}

impl Stored<'_> {
    /// The tensors, still quantized, and as much of the config as places them.
    pub fn only_tensors(self) -> Result<Recovered> {
        let config = config::of_sizes(self)?;
        let (entries, notes) = tensors::as_saved(self, &config)?;
        Ok(Recovered { config, entries, files: Vec::new(), notes })
    }

    /// All that transformers needs to load it. A config that is `given` is taken at its word.
    pub fn recover(self, given: Option<&Config>) -> Result<Recovered> {
        let Recovered { config: own, entries, mut notes, .. } = self.only_tensors()?;
        let mut entries = tensors::decoded(entries, self, &mut notes)?;
        let vocabulary = StoredVocabulary::of(self.keys);
        let readable = vocabulary.as_ref().ok().and_then(Option::as_ref);
        let config = match given {
            Some(given) => {
                notes.extend(self.doubts_about(given));
                given.clone()
            }
            None => {
                let class = own.class().unwrap_or_default();
                notes.push(Note::new(format!(
                    "the config is made from the GGUF's keys, for {class}"
                )));
                config::completed(own, self, readable).map_err(with_the_original)?
            }
        };
        notes.extend(tensors::add_what_was_left_out(&mut entries, &config)?);

        let stated = Stated::of(self.keys);
        let mut files = purpose::pooling(&stated);
        if config::generates(&config) {
            files.push(purpose::generation(self.keys, readable));
        }
        let of_tokenizer =
            |it: StoredVocabulary<'_>| tokenizer::files(&it, stated.count("context_length"));
        match vocabulary.and_then(|it| it.map(of_tokenizer).transpose()) {
            Ok(Some(own)) => files.extend(own),
            Ok(None) => notes.push(Note::warning("the GGUF has no tokenizer")),
            Err(error) if given.is_none() => return Err(with_the_original(error)),
            Err(error) => {
                notes.push(Note::warning(format!("the GGUF's tokenizer is left out: {error}")))
            }
        }
        Ok(Recovered { config, entries, files, notes })
    }

    fn doubts_about(self, given: &Config) -> Option<Note> {
        match self.compare_settings(given) {
            Ok(Comparison { mismatches, .. }) => (!mismatches.is_empty()).then(|| {
                Note::warning(format!("the config is not the GGUF's: {}", some_of(mismatches, 3)))
            }),
            Err(error) => Some(Note::warning(format!(
                "the config was not held against the GGUF's keys: {error}"
            ))),
        }
    }
}

fn with_the_original(error: Error) -> Error {
    error.with_help(text!(
        "name a folder with the original model's config and tokenizer with {}",
        Setting::Config
    ))
}

impl Comparison {
    fn add(&mut self, key: impl Into<String>, implied: Option<Value>, found: Option<Value>) {
        self.mismatches.push(Mismatch { key: key.into(), implied, found });
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown =
            |value: &Option<Value>| value.as_ref().map_or("absent".into(), Value::to_string);
        let Self { key, implied, found } = self;
        write!(out, "{key} is {}, and would be {}", shown(found), shown(implied))
    }
}
