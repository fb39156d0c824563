//! GPT-NeoX, which saves through DeepSpeed and copies its settings into `configs/`.

use super::names::{FileKind, Names};
use crate::arch::framework::choose_config;
use crate::arch::neox::{self, Settings};
use crate::error::{Error, Result};
use crate::format::yaml;
use crate::layout::translation::Translation;
use crate::layout::{File, Foreign};
use crate::model::Value;

const SETTINGS_FOLDER: &str = "configs";

/// The run's settings, if GPT-NeoX saved `files`.
pub(super) fn settings<'a>(mut files: impl Iterator<Item = &'a File>) -> Result<Option<Settings>> {
    let is_a_rank =
        |file: &&File| matches!(FileKind::of(file.name()), Some(FileKind::Model { .. }));
    let Some(first) = files.find(is_a_rank) else { return Ok(None) };
    // Megatron-DeepSpeed has `args` too, as an object.
    let sizes = first.root().child("args").filter(|args| args.class().is_none());
    let Some(sizes) = sizes.filter(|args| args.child("padded_vocab_size").is_some()) else {
        return Ok(None);
    };
    let mut all = vec![sizes.clone()];
    // Published models have the folder beside the save, and not in it.
    let save = first.location.parent();
    let folders = [save.join(SETTINGS_FOLDER), save.parent().join(SETTINGS_FOLDER)];
    if let Some(folder) = save.unless_cut_off(|| Ok(folders.iter().find(|it| it.is_folder())))? {
        for name in folder.list()?.files {
            if [".yml", ".yaml", ".json"].iter().any(|end| name.ends_with(end)) {
                let file = folder.join(&name);
                let own = yaml::parse(&file.open()?)?;
                require_agreement(&all[1..], &own).map_err(|error| error.in_file(&file))?;
                all.push(own);
            }
        }
    }
    Ok(Some(Settings::of(&all)))
}

/// GPT-NeoX takes each setting from one file, so files that differ in one are of several runs.
fn require_agreement(others: &[Value], own: &Value) -> Result<()> {
    for (name, theirs) in others.iter().flat_map(Value::entries) {
        let name = name.as_key();
        let spellings = [name.replace('-', "_"), name.replace('_', "-")];
        let value = spellings.iter().find_map(|spelling| own.child(spelling));
        if let Some(value) = value.filter(|value| value.to_string() != theirs.to_string()) {
            let message = format!("its {name} is {value}, and a file beside it has {theirs}");
            return Err(Error::invalid(message).with_help("leave only this run's files there"));
        }
    }
    Ok(())
}

/// Nothing of DeepSpeed's own says how many files a pipeline's layers are in.
pub(super) fn require_all_layers(settings: &Settings, names: &Names) -> Result<()> {
    if names.tensor_parallel_ranks().is_none() {
        return Ok(());
    }
    let slices = settings.count("model_parallel_size").unwrap_or(1).max(1);
    for layer in settings.modules() {
        for slice in 0..slices {
            let kind = FileKind::Layer { slice, layer };
            if names.files.binary_search_by_key(&kind, |(kind, _)| *kind).is_err() {
                let what = format!("the file of layer {layer} on rank {slice}, of {slices},");
                return Err(names.missing(kind, &what));
            }
        }
    }
    Ok(())
}

pub fn translate(foreign: &Foreign<'_>) -> Result<Option<Translation>> {
    if !neox::is_naming_of(foreign.entries.iter().map(|entry| &*entry.name)) {
        return Ok(None);
    }
    let settings =
        settings(foreign.checkpoint.files().iter())?.unwrap_or_else(|| Settings::of(&[]));
    if !foreign.only_tensors {
        settings.require_counterpart()?;
    }
    let mut notes = Vec::new();
    let config = choose_config(settings.config(foreign.entries), foreign.config, &mut notes)?;
    let (entries, of_reading) = neox::read(&config, foreign.entries)?;
    notes.extend(of_reading);
    Ok(Some(Translation { config, entries, files: Vec::new(), notes }))
}
