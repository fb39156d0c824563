//! The files that a selection makes.

use indexmap::IndexMap;
use serde_json::json;

use super::destination::Destination;
use super::select::{Item, Selection};
use super::{ConvertOptions, metadata, side_files};
use crate::error::Result;
use crate::format::safetensors::{self, Layout, Metadata};
use crate::layout::Checkpoint;
use crate::model::{Entry, key};

const DEFAULT_SHARD_BYTES: u64 = 5_000_000_000;

pub struct Output {
    /// The path from the destination's folder.
    pub name: String,
    pub content: Content,
}

pub enum Content {
    Tensors { entries: Vec<Entry>, layout: Layout },
    Bytes(Vec<u8>),
}

impl Output {
    pub fn len(&self) -> u64 {
        match &self.content {
            Content::Tensors { layout, .. } => layout.len,
            Content::Bytes(bytes) => bytes.len() as u64,
        }
    }

    pub fn entries(&self) -> &[Entry] {
        if let Content::Tensors { entries, .. } = &self.content { entries } else { &[] }
    }

    pub fn into_entries(self) -> Vec<Entry> {
        if let Content::Tensors { entries, .. } = self.content { entries } else { Vec::new() }
    }
}

/// The outputs in the order that they should appear: an index comes after its shards.
pub fn outputs(
    checkpoint: &Checkpoint,
    selection: &mut Selection,
    destination: &Destination,
    options: &ConvertOptions,
) -> Result<Vec<Output>> {
    let Selection { items, notes } = selection;
    if let Some(name) = &destination.file {
        let metadata = metadata::carried(checkpoint.files().iter(), notes);
        return Ok(vec![file(name.clone(), &items.iter().collect::<Vec<_>>(), "", &metadata)?]);
    }
    let mut outputs = Vec::new();
    for (at, component) in checkpoint.components().iter().enumerate() {
        let own: Vec<&Item> = items.iter().filter(|item| item.component == at).collect();
        // `--root unet` exports that one model of a pipeline, with no folder around it.
        if options.scope.root.is_some() && own.is_empty() {
            continue;
        }
        let prefix = if options.scope.root.is_some() { "" } else { &*component.prefix };
        let subfolder = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        outputs.extend(side_files::outputs(
            checkpoint,
            component,
            &own,
            &subfolder,
            destination,
            notes,
        )?);
        if !own.is_empty() {
            let metadata = metadata::carried(
                checkpoint.files().iter().filter(|file| file.prefix == component.prefix),
                notes,
            );
            let shards =
                cut_into_shards(&own, options.max_shard_size.unwrap_or(DEFAULT_SHARD_BYTES));
            outputs.extend(weight_files(
                &format!("{subfolder}{}", component.stem),
                &shards,
                prefix,
                &metadata,
            )?);
        }
    }
    Ok(outputs)
}

/// Fills shards in order. A tensor larger than the limit has a shard to itself.
fn cut_into_shards<'a>(items: &'a [&'a Item], limit: u64) -> Vec<&'a [&'a Item]> {
    let mut filled = items[0].entry.tensor.byte_len();
    let stays = |_: &&Item, next: &&Item| {
        let len = next.entry.tensor.byte_len();
        let fits = filled.saturating_add(len) <= limit;
        filled = if fits { filled + len } else { len };
        fits
    };
    items.chunk_by(stays).collect()
}

fn weight_files(
    stem: &str,
    shards: &[&[&Item]],
    prefix: &str,
    metadata: &Metadata,
) -> Result<Vec<Output>> {
    if let [only] = shards {
        return Ok(vec![file(format!("{stem}.safetensors"), only, prefix, metadata)?]);
    }
    let shard = |(at, items): (usize, &&[&Item])| {
        file(
            format!("{stem}-{:05}-of-{:05}.safetensors", at + 1, shards.len()),
            items,
            prefix,
            metadata,
        )
    };
    let mut outputs = shards.iter().enumerate().map(shard).collect::<Result<Vec<_>>>()?;

    let mut weight_map = IndexMap::new();
    for output in &outputs {
        weight_map.extend(
            output.entries().iter().map(|entry| (&entry.name, output.name.rsplit('/').next())),
        );
    }
    weight_map.sort_keys();
    let total_size = outputs
        .iter()
        .flat_map(Output::entries)
        .map(|entry| entry.tensor.byte_len())
        .fold(0, u64::saturating_add);
    let index = format!(
        "{:#}\n",
        json!({"metadata": {"total_size": total_size}, "weight_map": weight_map})
    );
    outputs.push(Output {
        name: format!("{stem}.safetensors.index.json"),
        content: Content::Bytes(index.into()),
    });
    Ok(outputs)
}

/// One file. `prefix` is its folder's name, which the names in it do not repeat.
fn file(name: String, items: &[&Item], prefix: &str, metadata: &Metadata) -> Result<Output> {
    let local = |name: &str| {
        key::under(name, prefix).filter(|_| !prefix.is_empty()).unwrap_or(name).to_owned()
    };
    let entries: Vec<Entry> =
        items.iter().map(|item| item.entry.renamed(local(&item.entry.name))).collect();
    let aliases = items
        .iter()
        .flat_map(|item| item.aliases.iter().map(|alias| (local(alias), local(&item.entry.name))));
    let mut metadata = metadata.clone();
    safetensors::record_aliases(&mut metadata, aliases.collect());
    let layout = safetensors::layout(&entries, &metadata)?;
    Ok(Output { name, content: Content::Tensors { entries, layout } })
}
