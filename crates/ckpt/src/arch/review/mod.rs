//! What a model's consumer would say to it: transformers, PEFT, or llama.cpp.
//!
//! An error is what the consumer refuses, or loads as another model than was meant. A warning is
//! what may do no harm, or what a newer release may accept.

pub mod adapter;
mod editable;
mod kinds;
mod setting_types;
pub mod settings;
pub mod tokens;
pub mod weights;

use indexmap::IndexMap;

pub use self::editable::Editable;
use super::{Misfit, Place, chat_template};
use crate::error::{Error, Severity};
use crate::model::Entry;
use crate::text::some_of;

/// What to say where nothing can be mended.
pub const MIXED: &str =
    "the weights and the config may be of different models, or of different saves";

#[derive(Clone, Copy, PartialEq)]
pub enum Topic {
    Missing,
    Extra,
    Shape,
    Names,
    Settings,
    Quantization,
    Tokenizer,
    Template,
    Adapter,
}

#[derive(Default)]
pub struct Review {
    pub objections: Vec<(Severity, Topic, Error)>,
    /// What was held against the consumer's demands.
    pub checked: Vec<&'static str>,
    /// What was not, each with the reason.
    pub unchecked: Vec<String>,
    /// Whether the consumer may object to tensors that nothing is known of.
    pub is_partial: bool,
    /// Whether layers that are wholly absent have been reported, and need not be again.
    pub knows_absent_layers: bool,
    /// Whether the shapes have been dealt with, so that no looser check of them is due.
    pub knows_shapes: bool,
    /// The settings that an objection already names, each with its file.
    blamed: Vec<(String, String)>,
}

impl Review {
    pub fn add(&mut self, severity: Severity, topic: Topic, error: Error) {
        self.objections.push((severity, topic, error));
    }

    pub fn error(&mut self, topic: Topic, error: Error) {
        self.add(Severity::Error, topic, error);
    }

    pub fn warning(&mut self, topic: Topic, error: Error) {
        self.add(Severity::Warning, topic, error);
    }

    pub fn note(&mut self, topic: Topic, error: Error) {
        self.add(Severity::Note, topic, error);
    }

    /// Records that not every tensor could be held against the consumer's demands.
    pub fn leave_open(&mut self, what: String) {
        self.is_partial = true;
        self.unchecked.push(what);
    }

    /// One finding for each reason.
    pub fn misfits(
        &mut self,
        misfits: &[Misfit],
        entries: &[Entry],
        severity: Severity,
        help: &str,
    ) {
        let mut by_reason = IndexMap::<&str, Vec<&Entry>>::new();
        for Misfit { at, reason, .. } in misfits {
            by_reason.entry(reason).or_default().push(&entries[*at]);
        }
        for (reason, entries) in by_reason {
            let names = some_of(entries.iter().map(|entry| &entry.name), 2);
            let error = Error::invalid(reason.to_owned()).at_key(&names).with_help(help.to_owned());
            let error = match entries[0].tensor.file() {
                "" => error,
                file => error.in_file(file),
            };
            self.add(severity, Topic::Shape, error);
        }
    }

    /// Takes out of `missing` what is in a layer that has been reported as absent.
    pub fn drop_absent_layers(&self, missing: &mut Vec<String>, entries: &[Entry]) {
        if self.knows_absent_layers {
            let present = entries.iter().filter_map(|entry| Place::layer_name(&entry.name));
            let present: foldhash::HashSet<&str> = present.collect();
            missing
                .retain(|name| Place::layer_name(name).is_none_or(|layer| present.contains(layer)));
        }
    }

    /// `place` gives the error its file and key. `model` is what `ckpt set` takes.
    pub fn template(&mut self, text: &str, model: Editable<'_>, place: impl Fn(Error) -> Error) {
        self.checked.push("chat template");
        let Some(fault) = chat_template::fault(text) else { return };
        let error = Error::invalid(format!("the chat template does not parse: {}", fault.reason));
        let help = format!("`ckpt set {model} --template FILE --in-place` puts a mended one in");
        let severity = if fault.is_certain { Severity::Error } else { Severity::Warning };
        self.add(severity, Topic::Template, place(error).with_help(help));
    }
}

/// The one setting, and its new value, with which `fits` holds.
///
/// A candidate is scaled as the first of `misfits` is from what the settings imply.
pub fn mending<K>(
    misfits: &[Misfit],
    candidates: impl IntoIterator<Item = (K, u64)>,
    fits: impl Fn(&K, u64) -> bool,
) -> Option<(K, u64)> {
    let (found, implied) = misfits.first()?.axis?;
    let scaled = |(key, stated): (K, u64)| {
        if stated == implied {
            return Some((key, found));
        }
        // A count of heads divides a width, so it may have to go the other way.
        [(found, implied), (implied, found)]
            .into_iter()
            .find_map(|(times, over)| {
                let product = stated.checked_mul(times)?;
                (product.checked_rem(over)? == 0 && fits(&key, product / over))
                    .then_some(product / over)
            })
            .map(|value| (key, value))
    };
    candidates.into_iter().filter_map(scaled).find(|(key, value)| *value > 0 && fits(key, *value))
}
