//! The files of one model's tensors, and their index.

use std::collections::BTreeMap;

use serde_json::json;

use super::{Content, Output};
use crate::error::{Error, Result};
use crate::export::Item;
use crate::format::gguf;
use crate::format::writer::{Manifest, Metadata, ShardPosition, Writer};
use crate::model::key;
use crate::wording::{Setting, text};

pub struct WeightFiles<'a> {
    writer: &'a Writer,
    /// The name of their folder in a pipeline, which the names in them do not repeat.
    prefix: &'a str,
    pub metadata: Metadata,
    pub typed_keys: gguf::ModelKeys,
}

impl<'a> WeightFiles<'a> {
    pub fn new(writer: &'a Writer, prefix: &'a str, metadata: Metadata) -> Self {
        Self { writer, prefix, metadata, typed_keys: gguf::ModelKeys::default() }
    }

    pub fn numbered(&self, stem: &str, shards: &[Vec<&Item>]) -> Result<Vec<Output>> {
        let count = shards.len();
        let tensors = shards.iter().map(Vec::len).sum();
        let shard = |(index, items): (usize, &Vec<&Item>)| {
            let name =
                format!("{stem}-{:05}-of-{count:05}.{}", index + 1, self.writer.extensions[0]);
            self.one(name, items, Some(ShardPosition { index, count, tensors }))
        };
        shards.iter().enumerate().map(shard).collect()
    }

    /// One file, or numbered ones and their index.
    pub fn with_index(&self, stem: &str, shards: &[Vec<&Item>]) -> Result<Vec<Output>> {
        let extension = self.writer.extensions[0];
        if let [only] = shards {
            return Ok(vec![self.one(format!("{stem}.{extension}"), only, None)?]);
        }
        let mut outputs = self.numbered(stem, shards)?;
        let mut weight_map = BTreeMap::new();
        for output in &outputs {
            let file = output.name.rsplit('/').next();
            weight_map
                .extend(output.loaded(self.writer).into_iter().map(|entry| (entry.name, file)));
        }
        let sizes = outputs.iter().flat_map(Output::entries).map(|entry| entry.tensor.byte_len());
        let total_size = sizes.fold(0, u64::saturating_add);
        let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
        let content = Content::Bytes(format!("{index:#}\n").into());
        outputs.push(Output { name: format!("{stem}.{extension}.index.json"), content });
        Ok(outputs)
    }

    pub fn one(
        &self,
        name: String,
        items: &[&Item],
        part: Option<ShardPosition>,
    ) -> Result<Output> {
        let manifest = self.manifest(items, part)?;
        Ok(Output {
            name,
            content: Content::Tensors { blueprint: self.writer.plan(&manifest)?, manifest },
        })
    }

    pub fn manifest(&self, items: &[&Item], part: Option<ShardPosition>) -> Result<Manifest> {
        let local = |name: &str| match self.prefix {
            "" => Ok(name.to_owned()),
            prefix => key::under(name, prefix).map(str::to_owned).ok_or_else(|| {
                Error::invalid(format!("in a pipeline's folder, its name must stay under {prefix}"))
                    .at_key(name)
                    .with_help(text!(
                        "export that model by itself, with {}",
                        Setting::Root.to(prefix)
                    ))
            }),
        };
        let entries = items.iter().map(|item| Ok(item.entry.renamed(local(&item.entry.name)?)));
        let aliases = items.iter().enumerate();
        let aliases = aliases
            .flat_map(|(at, item)| item.aliases.iter().map(move |alias| Ok((local(alias)?, at))));
        Ok(Manifest {
            entries: entries.collect::<Result<_>>()?,
            aliases: aliases.collect::<Result<_>>()?,
            metadata: self.metadata.clone(),
            typed_keys: self.typed_keys.clone(),
            part,
        })
    }
}
