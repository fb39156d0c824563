//! The files that a selection makes.

use std::collections::BTreeMap;

use serde_json::json;

use super::destination::Destination;
use super::select::{Item, Selection};
use super::side_files::SideFiles;
use super::{ConvertOptions, metadata};
use crate::error::{Error, Note, Result};
use crate::format::Format;
use crate::format::writer::{Blueprint, Manifest, Metadata, Writer};
use crate::layout::Checkpoint;
use crate::model::{Entry, key};

const DEFAULT_SHARD_BYTES: u64 = 5_000_000_000;

pub struct Output {
    /// The path from the destination's folder.
    pub name: String,
    pub content: Content,
}

pub enum Content {
    Tensors { manifest: Manifest, blueprint: Blueprint },
    Bytes(Vec<u8>),
}

impl Output {
    pub fn len(&self) -> u64 {
        match &self.content {
            Content::Tensors { blueprint, .. } => blueprint.len,
            Content::Bytes(bytes) => bytes.len() as u64,
        }
    }

    /// The tensors whose bytes are written.
    pub fn entries(&self) -> &[Entry] {
        if let Content::Tensors { manifest, .. } = &self.content { &manifest.entries } else { &[] }
    }

    /// The tensors that `writer`'s loaders find in it.
    pub fn loaded(&self, writer: &Writer) -> Vec<Entry> {
        let Content::Tensors { manifest, .. } = &self.content else { return Vec::new() };
        let aliases = manifest
            .aliases
            .iter()
            .filter(|_| writer.shares_tensors)
            .map(|(name, at)| manifest.entries[*at].renamed(name));
        manifest.entries.iter().cloned().chain(aliases).collect()
    }
}

/// The outputs in the order that they should appear: an index comes after its shards.
pub fn outputs(
    checkpoint: &Checkpoint,
    selection: &mut Selection,
    destination: &Destination,
    options: &ConvertOptions,
) -> Result<Vec<Output>> {
    let (Selection { items, notes }, writer) = (selection, destination.writer);
    if let Some(name) = &destination.file {
        let files = Files {
            writer,
            prefix: "",
            metadata: metadata::carried(checkpoint.files().iter(), notes),
        };
        return Ok(vec![files.one(name.clone(), &items.iter().collect::<Vec<_>>())?]);
    }
    let mut outputs = Vec::new();
    for (at, component) in checkpoint.components().iter().enumerate() {
        let own: Vec<&Item> = items.iter().filter(|item| item.component == at).collect();
        let sources = checkpoint.files().iter().filter(|file| file.prefix == component.prefix);
        // `--root unet` exports that one model of a pipeline, with no folder around it.
        let prefix = match options.scope.root {
            Some(_) if own.is_empty() => continue,
            Some(_) => "",
            None => &*component.prefix,
        };
        let subfolder = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        if !options.weights_only {
            let side_files =
                SideFiles { checkpoint, component, items: &own, is_cast: options.dtype.is_some() };
            outputs.extend(side_files.outputs(&subfolder, destination, notes)?);
        }
        if own.is_empty() {
            let message = format!(
                "the pipeline gets no weights for {prefix}; --root exports one of its models by itself"
            );
            notes.extend(sources.take(1).map(|_| Note::warning(&message)));
            continue;
        }
        let stem = if (writer.format, component.stem) == (Format::PyTorch, "model") {
            "pytorch_model"
        } else {
            component.stem
        };
        let shards = cut_into_shards(own, options.max_shard_size.unwrap_or(DEFAULT_SHARD_BYTES));
        outputs.extend(
            Files { writer, prefix, metadata: metadata::carried(sources, notes) }
                .all(&format!("{subfolder}{stem}"), &shards)?,
        );
    }
    Ok(outputs)
}

/// Fills shards in order, as huggingface_hub does, so that the same model gets the same files.
fn cut_into_shards(items: Vec<&Item>, limit: u64) -> Vec<Vec<&Item>> {
    let (mut shards, mut open, mut filled) = (Vec::new(), Vec::new(), 0u64);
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

/// The weight files of one model.
struct Files<'a> {
    writer: &'a Writer,
    /// The name of their folder in a pipeline, which the names in them do not repeat.
    prefix: &'a str,
    metadata: Metadata,
}

impl Files<'_> {
    fn all(&self, stem: &str, shards: &[Vec<&Item>]) -> Result<Vec<Output>> {
        let extension = self.writer.extensions[0];
        if let [only] = shards {
            return Ok(vec![self.one(format!("{stem}.{extension}"), only)?]);
        }
        let shard = |(at, items): (usize, &Vec<&Item>)| {
            self.one(format!("{stem}-{:05}-of-{:05}.{extension}", at + 1, shards.len()), items)
        };
        let mut outputs = shards.iter().enumerate().map(shard).collect::<Result<Vec<_>>>()?;

        let mut weight_map = BTreeMap::new();
        for output in &outputs {
            weight_map.extend(
                output
                    .loaded(self.writer)
                    .into_iter()
                    .map(|entry| (entry.name, output.name.rsplit('/').next())),
            );
        }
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
            name: format!("{stem}.{extension}.index.json"),
            content: Content::Bytes(index.into()),
        });
        Ok(outputs)
    }

    fn one(&self, name: String, items: &[&Item]) -> Result<Output> {
        let local = |name: &str| match self.prefix {
            "" => Ok(name.to_owned()),
            prefix => key::under(name, prefix).map(str::to_owned).ok_or_else(|| {
                Error::invalid(format!("in a pipeline's folder, its name must stay under {prefix}"))
                    .at_key(name)
                    .with_help(format!("export that model by itself, with --root {prefix}"))
            }),
        };
        let entries = items.iter().map(|item| Ok(item.entry.renamed(local(&item.entry.name)?)));
        let aliases = items
            .iter()
            .enumerate()
            .flat_map(|(at, item)| item.aliases.iter().map(move |alias| Ok((local(alias)?, at))));
        let manifest = Manifest {
            entries: entries.collect::<Result<_>>()?,
            aliases: aliases.collect::<Result<_>>()?,
            metadata: self.metadata.clone(),
        };
        Ok(Output {
            name,
            content: Content::Tensors { blueprint: self.writer.plan(&manifest)?, manifest },
        })
    }
}
