//! One GGUF, or parts that are named and keyed as `llama-gguf-split` does it.

use ckpt_numeric::DType;

use super::weight_files::WeightFiles;
use super::{Output, Target, metadata};
use crate::arch::llama_cpp;
use crate::error::{Error, Note, Result};
use crate::export::{Export, Item};
use crate::format::writer::{Metadata, ShardPosition};
use crate::format::{Format, gguf};
use crate::model::Value;
use crate::wording::{Setting, text};

pub fn outputs(target: &Target<'_>, export: &mut Export) -> Result<Vec<Output>> {
    let Export { items, keys, notes, .. } = export;
    let mut files = WeightFiles::new(target.writer, "", Metadata::new());
    let first = target.source.files().first().and_then(|file| file.bytes.as_ref());
    match (target.source.format(), first) {
        (Format::Gguf, Some(source)) => files.typed_keys = gguf::ModelKeys::of(source)?,
        _ if !keys.is_empty() => {}
        _ => {
            files.metadata = metadata::carried(target, target.source.files().iter(), notes);
            notes.push(Note::warning(
                text!("this GGUF is only a container, and not a model that llama.cpp runs: it has the source's tensor names, and no architecture or tokenizer ({} makes those)", Setting::As.to("llama.cpp")),
            ));
        }
    }
    for (key, value, dtype) in keys.iter() {
        files.typed_keys.set(key, value, dtype)?;
    }
    // With no typed keys, these are among the metadata.
    if files.metadata.is_empty() {
        for (key, text) in target.metadata.into_iter().flatten() {
            files.typed_keys.set(key, &Value::text(text), None)?;
        }
        if let Some(record) = target.record {
            files.typed_keys.set(metadata::RECORD, &Value::text(record), None)?;
        }
    }
    let has_blocks = items.iter().any(|item| item.entry.tensor.dtype().block_elements() > 1);
    let floats = target.dtype.or(target.is_dequantized.then_some(DType::F32));
    if let Some(file_type) = floats.and_then(llama_cpp::file_type_of)
        && !has_blocks
        && files.typed_keys.has(llama_cpp::FILE_TYPE)
    {
        files.typed_keys.set(
            llama_cpp::FILE_TYPE,
            &Value::integer(file_type.into()),
            Some(DType::U32),
        )?;
    }
    if let Some(unfit) = items.iter().find(|item| !gguf::fits_ggml(&item.entry)) {
        notes.push(Note::warning(format!(
            "ggml's own reader will refuse the file, as it takes no name of 64 bytes and no more than 4 axes: see {}",
            unfit.entry.name
        )));
    }

    let name = target.file.unwrap_or("model.gguf");
    let whole = files.one(name.to_owned(), &Vec::from_iter(&*items), None)?;
    let Some(limit) = target.max_shard_size.filter(|limit| whole.len() > *limit) else {
        return Ok(vec![whole]);
    };
    if llama_cpp::is_an_adapter(&keys.to_value()) {
        let error = Error::invalid("llama.cpp reads an adapter from one file");
        return Err(error.with_help(text!("leave out {}", Setting::MaxShardSize)));
    }
    let parts = match target.begun {
        None => {
            let empty =
                |index| files.manifest(&[], Some(ShardPosition { index, count: 2, tensors: 0 }));
            let measures = [gguf::Measure::of(&empty(0)?)?, gguf::Measure::of(&empty(1)?)?];
            cut(items, limit, measures.map(|it| it.empty_len), |item| {
                measures[0].room_for(&item.entry)
            })
        }
        Some(_) => cut(items, limit, [0, 0], |item| item.entry.tensor.byte_len()),
    };
    if parts.len() == 1 {
        return Ok(vec![whole]);
    }
    let outputs = files.numbered(name.rsplit_once('.').map_or(name, |(stem, _)| stem), &parts)?;
    if let Some(large) = outputs.iter().find(|output| output.len() > limit) {
        let what = large.entries().first().map_or("the model's keys", |entry| &entry.name);
        notes.push(Note::new(text!(
            "{} is over {}, since it takes that much for {what}",
            &large.name,
            Setting::MaxShardSize
        )));
    }
    Ok(outputs)
}

/// Fills parts in order. `empty` has the sizes of a first part and of a later one with no tensors.
fn cut(
    items: &[Item],
    limit: u64,
    empty: [u64; 2],
    room_for: impl Fn(&Item) -> u64,
) -> Vec<Vec<&Item>> {
    let mut parts = vec![Vec::new()];
    let mut filled = empty[0];
    for item in items {
        let room = room_for(item);
        let is_untouched = parts.len() == 1 && parts[0].is_empty();
        // The first part is left with the keys alone only if that helps the first tensor to fit.
        let stays = is_untouched && empty[1].saturating_add(room) > limit;
        if filled.saturating_add(room) > limit && !stays {
            parts.push(Vec::new());
            filled = empty[1];
        }
        filled = filled.saturating_add(room);
        parts.last_mut().into_iter().for_each(|part| part.push(item));
    }
    parts
}
