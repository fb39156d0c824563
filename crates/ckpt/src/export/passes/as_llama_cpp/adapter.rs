//! A PEFT adapter as the file that llama.cpp's `--lora` takes.

use std::path::Path;

use crate::arch::Config;
use crate::arch::file_names::CONFIG;
use crate::arch::llama_cpp::{self, GgufAdapter};
use crate::arch::peft::{self, PeftSettings};
use crate::error::{Error, Note, Result};
use crate::export::Export;
use crate::format::json;
use crate::model::Value;
use crate::source::Location;
use crate::wording::{Setting, text};

pub fn convert(export: &mut Export) -> Result<()> {
    let model = export.only_model()?;
    let root = model.side_files.json(peft::CONFIG)?.ok_or_else(|| {
        let message = format!("its {} is missing, and only that has its scale", peft::CONFIG);
        Error::missing_file(message).with_help("name the folder that PEFT's save_pretrained wrote")
    })?;
    let base = match model.config.clone() {
        Some(config) => config,
        None => {
            let (config, note) = named_base(&root)?;
            export.notes.push(note);
            config
        }
    };
    let GgufAdapter { keys, entries, notes } =
        llama_cpp::from_peft(&base, &PeftSettings::of(root)?, &export.entries())?;
    export.keys = keys;
    export.set_entries(entries);
    export.notes.extend(notes);
    Ok(())
}

/// The config of the model that the adapter's own names: a local folder, or else a model on the Hub.
/// The note says which.
fn named_base(adapter: &Value) -> Result<(Config, Note)> {
    let help =
        || text!("name the base model's folder, or its config.json, with {}", Setting::Config);
    let name = adapter.child("base_model_name_or_path").and_then(Value::as_str).unwrap_or_default();
    if name.is_empty() {
        return Err(Error::invalid("the adapter does not name its base model").with_help(help()));
    }
    let local = Location::local(Path::new(name)).join(CONFIG);
    let is_fetched = is_an_id_on_the_hub(name) && !local.is_file();
    let read = || {
        let file = match is_fetched {
            true => Location::parse(Path::new(&format!("hf://{name}")))?.join(CONFIG),
            false => local,
        };
        Ok((Config::new(json::parse(&file.open()?)?), file))
    };
    let (config, file) = read().map_err(|error: Error| {
        let fault = match is_fetched {
            true => "is no local folder, and its config cannot be fetched from the Hub",
            false => "cannot be read",
        };
        Error::missing_file(format!("its base model, {name}, {fault}: {error}")).with_help(help())
    })?;
    let note = match is_fetched {
        true => Note::new(text!(
            "took the config of its base model, {}, from the Hub; {} names a local one",
            name,
            Setting::Config
        )),
        false => Note::new(format!("the base model's config is {file}")),
    };
    Ok((config, note))
}

fn is_an_id_on_the_hub(name: &str) -> bool {
    let is_a_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_a_part)
}
