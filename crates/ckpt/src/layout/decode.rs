//! Reading a view's quantized weights as numbers, with each model's own config.

use std::borrow::Cow;

use ckpt_numeric::Class;

use super::{Checkpoint, Scope, Tensors};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, key};
use crate::text::some_of;
use crate::transform::quantized::{self, CONFIG_FILES, QuantizationSettings, Weight};
use crate::wording::{Setting, text};

impl Checkpoint {
    /// The quantized weights among `entries`, which are those of `scope`.
    pub(crate) fn quantized_weights(
        &self,
        entries: &[Entry],
        scope: &Scope,
    ) -> Result<(Vec<Weight>, Vec<Note>)> {
        let mut weights = Vec::new();
        let mut notes = Vec::new();
        let is_a_part = self.is_one_shard();
        for (at, component) in self.components().iter().enumerate() {
            let is_its_own = |entry: &&Entry| self.component_of(scope, &entry.name) == at;
            let own: Cow<'_, [Entry]> = match self.components().len() {
                1 => entries.into(),
                _ => entries.iter().filter(is_its_own).cloned().collect(),
            };
            let file = CONFIG_FILES
                .iter()
                .find_map(|name| component.json(name).transpose())
                .transpose()?;
            let config = if at == 0 { self.config()?.cloned() } else { component.config()? };
            let settings = QuantizationSettings {
                config: config.as_ref(),
                file: file.as_ref(),
                int8: scope.int8_as,
                is_a_part,
            };
            let (found, said) =
                self.location.unless_cut_off(|| Ok(quantized::weights(&own, &settings)))?;
            weights.extend(found);
            notes.extend(said);
        }
        Ok((weights, notes))
    }

    /// The index of the component that a tensor of `scope` is in.
    pub(crate) fn component_of(&self, scope: &Scope, name: &str) -> usize {
        let others = &self.components()[1..];
        if others.is_empty() {
            return 0;
        }
        let name = key::join(scope.root.as_deref().unwrap_or(""), name);
        others
            .iter()
            .position(|part| key::under(&name, &part.prefix).is_some())
            .map_or(0, |at| at + 1)
    }

    pub(super) fn dequantized(&self, tensors: Tensors, scope: &Scope) -> Result<Tensors> {
        let known =
            QuantizationSettings { config: self.config()?, ..QuantizationSettings::default() }
                .require_known();
        known.map_err(|error| error.in_file(&self.location))?;
        let (weights, mut notes) = self.quantized_weights(&tensors.entries, scope)?;
        let dropped = quantized::activation_scales(&tensors.entries, &weights);
        if !dropped.is_empty() {
            notes.push(Note::new(format!(
                "left out the scales of activations: {}",
                some_of(dropped, 3)
            )));
        }
        let is_narrow = |entry: &Entry| entry.tensor.dtype().class() == Class::Minifloat;
        if weights.is_empty() && tensors.entries.iter().any(is_narrow) {
            notes.push(Note::new("its narrow floats have no scales, and are only cast"));
        }
        let entries = quantized::dequantize(&tensors.entries, &weights)?;
        let is_unchanged = entries.len() == tensors.entries.len()
            && entries
                .iter()
                .zip(&tensors.entries)
                .all(|(new, old)| new.tensor.is_tied_to(&old.tensor));
        let declared =
            self.config()?.and_then(|config| config.at("quantization_config.quant_method"));
        // Its tensors are under names that no scheme knows, and would pass for plain ones.
        if is_unchanged
            && scope.view == super::View::Model
            && scope.root.is_none()
            && let Some(method) = declared
        {
            let message = format!(
                "the config names the quantization method {method}, but no tensor of a known scheme is here"
            );
            let help =
                text!("without {}, the tensors are read as they are stored", Setting::Dequantize);
            return Err(Error::unsupported(message).in_file(&self.location).with_help(help));
        }
        let idle = is_unchanged
            .then(|| Note::new(text!("{} found nothing that is quantized", Setting::Dequantize)));
        Ok(Tensors { entries, notes: tensors.notes.into_iter().chain(notes).chain(idle).collect() })
    }

    /// A note for `entries` of `scope` that are shown as their codes, where numbers may be wanted.
    #[doc(hidden)]
    pub fn quantization_note(&self, entries: &[Entry], scope: &Scope) -> Option<Note> {
        let has_codes = !scope.dequantize && quantized::Detection::of(entries).has_codes();
        has_codes.then(|| Note::new(text!("quantized weights are read as their stored codes; {} gives the numbers that they stand for", Setting::Dequantize)))
    }
}
