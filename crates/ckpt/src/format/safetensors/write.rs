use std::cmp::Reverse;

use indexmap::IndexMap;
use serde::Serialize;

use super::{ALIASES, ALIASES_VERSION, Aliases, METADATA, can_hold};
use crate::error::{Error, Result};
use crate::model::Entry;
use crate::text::{count, some_of};

/// The reference reader refuses a longer header.
const MAX_HEADER_BYTES: usize = 100_000_000;

pub type Metadata = IndexMap<String, String>;

/// Where everything goes in a file. The engine then fills in the tensors, in any order.
pub struct Layout {
    /// The first bytes of the file.
    pub header: Vec<u8>,
    /// The position of each entry in the file.
    pub offsets: Vec<u64>,
    pub len: u64,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Field<'a> {
    Metadata(&'a Metadata),
    Tensor { dtype: &'static str, shape: &'a [u64], data_offsets: [u64; 2] },
}

/// Lays out a file for `entries`, whose names must differ.
pub fn layout(entries: &[Entry], metadata: &Metadata) -> Result<Layout> {
    require_storable(entries)?;
    // Wider types first keeps every tensor aligned for a reader that maps the file. Otherwise
    // the source's order stands, so that reading and writing both move forwards.
    let mut order: Vec<usize> = (0..entries.len()).collect();
    order.sort_by_key(|&at| Reverse(entries[at].tensor.dtype().block_bytes().trailing_zeros()));

    let mut fields = IndexMap::from([(METADATA, Field::Metadata(metadata))]);
    let (mut offsets, mut end) = (vec![0; entries.len()], 0u64);
    for at in order {
        let Entry { name, tensor, .. } = &entries[at];
        offsets[at] = end;
        end = end
            .checked_add(tensor.byte_len())
            .filter(|&end| end < 1 << 62)
            .ok_or_else(|| too_large("file"))?;
        let (dtype, shape) = (tensor.dtype().name(), tensor.shape());
        fields.insert(name, Field::Tensor { dtype, shape, data_offsets: [offsets[at], end] });
    }

    let mut json =
        serde_json::to_vec(&fields).map_err(|error| Error::invalid(error.to_string()))?;
    json.resize(json.len().next_multiple_of(8), b' ');
    if json.len() > MAX_HEADER_BYTES {
        return Err(too_large("header"));
    }
    let header = [&(json.len() as u64).to_le_bytes(), &json[..]].concat();
    offsets.iter_mut().for_each(|offset| *offset += header.len() as u64);
    Ok(Layout { len: header.len() as u64 + end, header, offsets })
}

/// Records names that are not stored, each with the name that it equals.
pub fn record_aliases(metadata: &mut Metadata, aliases: IndexMap<String, String>) {
    if !aliases.is_empty() {
        let record = serde_json::json!(Aliases { version: ALIASES_VERSION, aliases });
        metadata.insert(ALIASES.to_owned(), record.to_string());
    }
}

fn require_storable(entries: &[Entry]) -> Result<()> {
    if entries.iter().any(|entry| entry.name == METADATA) {
        return Err(Error::invalid("safetensors reserves this name")
            .at_key(METADATA)
            .with_help("use --rename"));
    }
    let unfit: Vec<&Entry> =
        entries.iter().filter(|entry| !can_hold(entry.tensor.dtype())).collect();
    if unfit.is_empty() {
        return Ok(());
    }
    let examples =
        some_of(unfit.iter().map(|entry| format!("{} ({})", entry.name, entry.tensor.dtype())), 3);
    Err(Error::unsupported(format!(
        "safetensors has no dtype for {}: {examples}",
        count(unfit.len(), "tensor")
    ))
    .with_help("leave them out with --exclude, or pick others with --include"))
}

fn too_large(what: &str) -> Error {
    Error::unsupported(format!("the {what} would be too large for safetensors"))
        .with_help("write a folder of shards with --max-shard-size")
}
