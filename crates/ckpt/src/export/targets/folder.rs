//! A folder as Hugging Face's libraries lay it out.

use super::weight_files::WeightFiles;
use super::{Content, Output, Target, metadata};
use crate::arch::{Config, peft};
use crate::error::{Note, Result};
use crate::export::side_files::{CONFIG, SideFile};
use crate::export::{Export, Item, Model};
use crate::format::{Safety, Vetted, json, vet};
use crate::layout::ShardName;
use crate::text::some_of;
use crate::wording::{Setting, text};

pub(super) const DEFAULT_SHARD_BYTES: u64 = 5_000_000_000;

pub fn outputs(target: &Target<'_>, export: &mut Export) -> Result<Vec<Output>> {
    let Export { models, items, notes, .. } = export;
    let mut outputs = Vec::new();
    for (at, model) in models.iter_mut().enumerate() {
        let own: Vec<&Item> = items.iter().filter(|item| item.model == at).collect();
        let component = &target.source.components()[model.component];
        let mut sources =
            target.source.files().iter().filter(|file| file.prefix == component.prefix);
        let subfolder =
            if model.prefix.is_empty() { String::new() } else { format!("{}/", model.prefix) };
        if target.has_side_files() {
            if !own.is_empty() && !model.side_files.iter().any(|(name, _)| name.ends_with(CONFIG)) {
                notes.push(Note::new(text!("the source has no {CONFIG} to go with the weights; transformers needs one to load them, and {} names it", Setting::Config)));
            }
            notes.extend(not_copied(target, model));
            outputs.extend(side_files(target, model, &subfolder, notes)?);
        }
        if own.is_empty() {
            if sources.next().is_some() {
                notes.push(Note::warning(text!(
                    "the pipeline gets no weights for {}; {} exports one of its models by itself",
                    &model.prefix,
                    Setting::Root
                )));
            }
            continue;
        }
        let stem = if model.stem == "model" { target.writer.model_stem } else { model.stem };
        let mut shards = cut_into_shards(own, target.max_shard_size.unwrap_or(DEFAULT_SHARD_BYTES));
        if shards.len() > 1 && stem == peft::STEM {
            notes.push(Note::new("the adapter is written as one file, since PEFT loads no shards"));
            shards = vec![shards.concat()];
        }
        if model.is_translated {
            shards.iter_mut().for_each(|shard| target.order_as_saved(shard));
        }
        let files = WeightFiles::new(
            target.writer,
            &model.prefix,
            if model.is_translated {
                target.metadata.cloned().unwrap_or_default()
            } else {
                metadata::carried(target, sources, notes)
            },
        );
        outputs.extend(files.with_index(&format!("{subfolder}{stem}"), &shards)?);
    }
    Ok(outputs)
}

/// Fills shards in order, as huggingface_hub does, so that the same model gets the same files.
pub(super) fn cut_into_shards(items: Vec<&Item>, limit: u64) -> Vec<Vec<&Item>> {
    let mut shards = Vec::new();
    let mut open = Vec::new();
    let mut filled = 0u64;
    for item in items {
        let len = item.entry.tensor.byte_len();
        if len > limit {
            shards.push(vec![item]);
            continue;
        }
        if filled.saturating_add(len) > limit {
            shards.push(std::mem::take(&mut open));
            filled = 0;
        }
        open.push(item);
        filled += len;
    }
    shards.extend((!open.is_empty()).then_some(open));
    shards
}

pub(super) fn side_files(
    target: &Target<'_>,
    model: &mut Model,
    subfolder: &str,
    notes: &mut Vec<Note>,
) -> Result<Vec<Output>> {
    if let Some(config) = &model.config {
        model.side_files.write(CONFIG, config);
    }
    let mut outputs = Vec::new();
    for (name, file) in model.side_files.iter() {
        let name = format!("{subfolder}{name}");
        let there = target.folder.join(&name).canonical();
        match &file.origin {
            _ if target.replaces_input => outputs.extend(vetted(name, file, notes)?),
            Some(origin) if origin.canonical() == there && file.is_edited() => notes.push(Note::warning(format!(
                "{origin} is the input's, and is left as it is, though it does not describe the new weights"
            ))),
            Some(origin) if origin.canonical() == there => {}
            _ => outputs.extend(vetted(name, file, notes)?),
        }
    }
    let code = outputs.iter().map(|output| &output.name).filter(|name| name.ends_with(".py"));
    if let code @ [_, ..] = &Vec::from_iter(code)[..] {
        notes.push(Note::warning(format!(
            "copied Python code, which ckpt has not examined and which trust_remote_code runs: {}",
            some_of(code, 8)
        )));
    }
    Ok(outputs)
}

/// The file as an output, unless it is a pickle that is not shown to be safe.
fn vetted(name: String, file: &SideFile, notes: &mut Vec<Note>) -> Result<Option<Output>> {
    let content = file.open()?;
    let mut bytes = content.to_vec()?;
    if let Vetted::Pickles(scan) = vet(&content)?
        && let Some((Safety::Unsafe | Safety::Unknown, reason)) = scan.reasons().into_iter().next()
    {
        notes.push(Note::warning(format!(
            "{name} is not copied, since it is a pickle and {reason}"
        )));
        return Ok(None);
    }
    if name.ends_with(CONFIG) && !is_json_to_python(&bytes) {
        match json::parse(&content) {
            Ok(root) => bytes = Config::new(root).to_json().into(),
            Err(error) => notes.push(Note::warning(format!("{error}; it is copied as it is"))),
        }
    }
    Ok(Some(Output { name, content: Content::Bytes(bytes) }))
}

/// ckpt reads more than Python does: a byte-order mark, comments, trailing commas.
fn is_json_to_python(bytes: &[u8]) -> bool {
    let finite = String::from_utf8_lossy(bytes).replace("Infinity", "0").replace("NaN", "0");
    serde_json::from_str::<serde::de::IgnoredAny>(&finite).is_ok()
}

/// A model can need more than what is known to go with one.
fn not_copied(target: &Target<'_>, model: &Model) -> Option<Note> {
    let checkpoint = target.source;
    let home = checkpoint.components()[model.component].home.as_ref();
    let own = checkpoint.files().iter().filter_map(|file| file.location.relative_to(home?));
    let own: Vec<String> = own.collect();
    let is_own = |name: &String| own.iter().any(|path| path.split('/').next() == Some(name));
    let is_read_folder = |name: &String| {
        is_own(name)
            || checkpoint.distribution().tags.contains(name)
            || checkpoint.components().iter().any(|it| it.prefix == *name)
    };
    let is_read_file = |name: &String| {
        let is_a_source = name.ends_with(".distcp")
            || name.trim_end_matches(".json").ends_with("metadata")
            || name.starts_with("latest");
        is_a_source && !checkpoint.layout_row().is_one_file
            || ShardName::parse(name).format.is_some()
            || is_own(name)
            || checkpoint.assembly.index().is_some_and(|index| index.name == *name)
    };
    let others = &model.side_files.passed_over;
    let folders =
        others.folders.iter().filter(|name| !is_read_folder(name)).map(|name| format!("{name}/"));
    let files = others.files.iter().filter(|name| !is_read_file(name)).cloned();
    let names: Vec<String> = folders.chain(files).filter(|name| !name.starts_with('.')).collect();
    (!names.is_empty()).then(|| Note::new(format!("not copied: {}", some_of(names, 8))))
}
