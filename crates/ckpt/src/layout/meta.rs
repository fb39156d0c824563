//! The translator for Meta's and Mistral's consolidated files, and for torchtitan's saves.

use super::translation::Translation;
use super::{Checkpoint, Component, Foreign};
use crate::arch::framework::choose_config;
use crate::arch::meta::{self, PARAMS};
use crate::error::{Error, Result};
use crate::model::Value;
use crate::wording::{Setting, text};

pub fn translate(foreign: &Foreign<'_>) -> Result<Option<Translation>> {
    // A class with code of its own may have these names in transformers too.
    let has_own_code = foreign.config.is_some_and(|config| config.get("auto_map").is_some());
    if has_own_code || !meta::is_naming_of(foreign.entries) {
        return Ok(None);
    }
    let mut notes = Vec::new();
    let mut assumptions = Vec::new();
    let own = match params(foreign.checkpoint)? {
        Some(params) if foreign.only_tensors => meta::config(&params, foreign.entries, &mut Vec::new()),
        Some(params) => meta::require_understood(&params, foreign.config.is_some())
            .and_then(|()| meta::config(&params, foreign.entries, &mut assumptions)),
        None => Err(Error::invalid(format!(
            "it has torchtitan's or Meta's names and no {PARAMS}, so nothing states the number of heads"
        ))
        .with_help(text!("name the model's Hugging Face config with {}", Setting::Config))),
    };
    let config = choose_config(own, foreign.config, &mut notes)?;
    if foreign.config.is_none() {
        notes.extend(assumptions);
    }
    let (entries, of_reading) = meta::read(&config, foreign.entries)?;
    notes.extend(of_reading);
    Ok(Some(Translation { config, entries, files: Vec::new(), notes }))
}

/// A consolidated file's `params.json` is its own even if the file was opened by itself.
fn params(checkpoint: &Checkpoint) -> Result<Option<Value>> {
    let component = &checkpoint.components()[0];
    let first = checkpoint.files().first().filter(|file| file.name().starts_with("consolidated"));
    let home = component.home.clone().or(first.map(|file| file.location.parent()));
    Component { home, ..component.clone() }.json(PARAMS)
}
