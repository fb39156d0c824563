//! `--layers` and `--vocab-size`: a model of another depth or vocabulary, and its settings with it.

mod layers;
mod vocab_size;

pub use self::layers::Layers;
pub use self::vocab_size::VocabSize;
use crate::arch::meta::PARAMS;
use crate::arch::{Config, names};
use crate::error::{Error, Note, Result};
use crate::export::Model;
use crate::export::one_model::only_model_mut;
use crate::model::Entry;
use crate::wording::{Setting, text};

/// The one model, which must not be an adapter.
fn whole_model<'a>(models: &'a mut [Model], entries: &[Entry]) -> Result<&'a mut Model> {
    if names::are_of_an_adapter(entries) {
        return Err(Error::invalid(
            "an adapter must keep the layers and the vocabulary of its base",
        )
        .with_help(text!("fold it into the base with {}", Setting::MergeLora)));
    }
    only_model_mut(models)
}

/// Makes one change to each file of settings that the model has.
fn edit_configs(
    model: &mut Model,
    notes: &mut Vec<Note>,
    change: impl Fn(&mut Config) -> Result<Option<Note>>,
) -> Result<()> {
    let mut parameters = model.side_files.json(PARAMS)?.map(Config::new);
    if model.config.is_none() && parameters.is_none() {
        notes.push(Note::warning(text!(
            "only the tensors change, since there is no config to follow them ({} names one)",
            Setting::Config
        )));
    }
    for config in model.config.iter_mut().chain(&mut parameters) {
        notes.extend(change(config)?);
    }
    if let Some(parameters) = parameters {
        model.side_files.write(PARAMS, &parameters);
    }
    Ok(())
}
