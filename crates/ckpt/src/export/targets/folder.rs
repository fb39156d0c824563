//! A folder as Hugging Face's libraries lay it out.

use super::weight_files::WeightFiles;
use super::{Output, Target, metadata, side_files};
use crate::arch::file_names::CONFIG;
use crate::arch::peft;
use crate::error::{Note, Result};
use crate::export::{Export, Item};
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
        let subfolder = model.subfolder();
        if target.has_side_files() {
            if !own.is_empty() && !model.side_files.iter().any(|(name, _)| name.ends_with(CONFIG)) {
                notes.push(Note::new(text!("the source has no {CONFIG} to go with the weights; transformers needs one to load them, and {} names it", Setting::Config)));
            }
            notes.extend(side_files::not_copied(target, model));
            outputs.extend(side_files::outputs(target, model, &subfolder, notes)?);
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
