use std::cmp::Reverse;

use indexmap::IndexMap;
use serde::Serialize;

use super::{ALIASES, METADATA, StoredAliases};
use crate::error::{Error, Result};
use crate::format::writer::{Blueprint, Frame, Manifest, Metadata};
use crate::model::Entry;
use crate::wording::{Setting, text};

/// The reference reader refuses a longer header.
const MAX_HEADER_BYTES: usize = 100_000_000;

#[derive(Serialize)]
#[serde(untagged)]
enum HeaderField<'a> {
    Metadata(Metadata),
    Tensor { dtype: &'static str, shape: &'a [u64], data_offsets: [u64; 2] },
}

pub fn plan(manifest: &Manifest) -> Result<Blueprint> {
    plan_padded(manifest, 0)
}

/// With `spaces` more after the JSON, or as many beyond that as keep the tensors aligned.
pub fn plan_padded(manifest: &Manifest, spaces: u64) -> Result<Blueprint> {
    let entries = &manifest.entries;
    // Wider types first keeps every tensor aligned for a reader that maps the file. Otherwise
    // the source's order stands, so that reading and writing both move forwards.
    let mut order: Vec<usize> = (0..entries.len()).collect();
    order.sort_by_key(|&at| Reverse(entries[at].tensor.dtype().block_bytes().trailing_zeros()));

    let mut fields = IndexMap::from([(METADATA, HeaderField::Metadata(metadata(manifest)))]);
    let mut offsets = vec![0; entries.len()];
    let mut end = 0;
    for at in order {
        let Entry { name, tensor, .. } = &entries[at];
        (offsets[at], end) = (end, end + tensor.byte_len());
        let field = HeaderField::Tensor {
            dtype: tensor.dtype().name(),
            shape: tensor.shape(),
            data_offsets: [offsets[at], end],
        };
        if fields.insert(name, field).is_some() {
            return Err(Error::invalid("safetensors reserves this name")
                .at_key(name)
                .with_help(text!("use {}", Setting::Rename)));
        }
    }

    let mut header = header(&fields, 0)?;
    if spaces > 0 {
        let json_len = header.len() - size_of::<u64>();
        header = self::header(&fields, json_len + spaces.next_multiple_of(8) as usize)?;
    }
    offsets.iter_mut().for_each(|offset| *offset += header.len() as u64);
    Ok(Blueprint { len: header.len() as u64 + end, offsets, frame: Frame::Fixed(header) })
}

/// The length and the JSON, padded to `room` if they fit in that, and otherwise to a multiple of 8.
pub fn header(fields: &impl Serialize, room: usize) -> Result<Vec<u8>> {
    let mut json = serde_json::to_vec(fields).map_err(|error| Error::invalid(error.to_string()))?;
    json.resize(if json.len() <= room { room } else { json.len().next_multiple_of(8) }, b' ');
    if json.len() > MAX_HEADER_BYTES {
        let error =
            Error::unsupported("the header would be over the 100 MB that safetensors allows");
        return Err(
            error.with_help("write a folder of shards with `ckpt convert --max-shard-size`")
        );
    }
    Ok([&(json.len() as u64).to_le_bytes(), &json[..]].concat())
}

fn metadata(manifest: &Manifest) -> Metadata {
    let mut metadata = manifest.metadata.clone();
    // transformers refuses a file that does not name its framework.
    metadata.entry("format".to_owned()).or_insert_with(|| "pt".to_owned());
    metadata.shift_remove(ALIASES);
    if !manifest.aliases.is_empty() {
        let aliases = manifest
            .aliases
            .iter()
            .map(|(alias, at)| (alias.clone(), manifest.entries[*at].name.clone()));
        metadata.insert(ALIASES.to_owned(), StoredAliases::text(aliases.collect()));
    }
    metadata
}
