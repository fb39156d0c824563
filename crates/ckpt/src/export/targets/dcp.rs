//! A folder that `torch.distributed.checkpoint` loads, on any number of ranks.

use indexmap::IndexMap;

use super::weight_files::WeightFiles;
use super::{Content, Output, Target, folder, side_files};
use crate::error::{Error, Result};
use crate::export::{Export, Item};
use crate::format::pytorch;
use crate::format::pytorch::dcp::{
    self, ArchiveRange, Chunk, DATA_EXTENSION, METADATA, MetadataEntry,
};
use crate::model::Entry;

/// A rank that needs any of a chunk loads all of it, so this bounds its memory.
const MAX_CHUNK_BYTES: u64 = 128 << 20;

pub fn outputs(target: &Target<'_>, export: &mut Export) -> Result<Vec<Output>> {
    if let Some(name) = target.file {
        let error = Error::invalid("a distributed checkpoint is a folder").in_file(name);
        return Err(error.with_help("end the name with /"));
    }
    let distributed = std::mem::take(&mut export.distributed);
    let Export { models, items, notes, .. } = export;
    let subfolder = distributed.subfolder;
    let mut outputs = Vec::new();
    if target.has_side_files() {
        for model in models {
            let own = subfolder.clone() + &model.subfolder();
            outputs.extend(side_files::outputs(target, model, &own, notes)?);
        }
    }

    let limit = target.max_shard_size.unwrap_or(folder::DEFAULT_SHARD_BYTES);
    let mut chunks = Vec::new();
    let mut places = IndexMap::new();
    for (at, item) in items.iter().enumerate() {
        for (origin, entry) in cut(&item.entry, limit.min(MAX_CHUNK_BYTES))? {
            if places.insert(entry.name.clone(), (at, origin)).is_some() {
                return Err(Error::invalid("two tensors have this name").at_key(&entry.name));
            }
            chunks.push(Item::new(entry, item.model));
        }
    }
    let described = |Item { entry, .. }: &Item| {
        (entry.name.clone(), MetadataEntry::Tensor(entry.tensor.clone(), Vec::new()))
    };
    let mut listed: Vec<(String, MetadataEntry)> = items.iter().map(described).collect();
    let data_file = |number: usize| format!("__0_{number}{DATA_EXTENSION}");
    let shards = folder::cut_into_shards(chunks.iter().collect(), limit);
    let files = WeightFiles::new(target.writer, "", Default::default());
    for (number, shard) in shards.iter().enumerate() {
        outputs.push(files.one(subfolder.clone() + &data_file(number), shard, None)?);
        let mut offset = 0;
        for Item { entry, .. } in shard {
            let (at, origin) = places[&entry.name].clone();
            let extent =
                ArchiveRange { file: data_file(number), offset, len: dcp::archive_len(entry)? };
            offset += extent.len;
            if let MetadataEntry::Tensor(_, chunks) = &mut listed[at].1 {
                chunks.push(Chunk { origin, shape: entry.tensor.shape().to_vec(), extent });
            }
        }
    }

    let mut pickled = Vec::new();
    for (name, value) in &distributed.values {
        let bytes = pytorch::save(value)?;
        let offset = pickled.len() as u64;
        let extent =
            ArchiveRange { file: data_file(shards.len()), offset, len: bytes.len() as u64 };
        listed.push((name.clone(), MetadataEntry::Value(extent)));
        pickled.extend(bytes);
    }
    let mut rest = Vec::new();
    if !pickled.is_empty() {
        rest.push((subfolder.clone() + &data_file(shards.len()), pickled));
    }
    rest.push((subfolder + METADATA, dcp::metadata(&listed)?));
    rest.extend(distributed.files);
    outputs.extend(
        rest.into_iter().map(|(name, bytes)| Output { name, content: Content::Bytes(bytes) }),
    );
    Ok(outputs)
}

/// Boxes of at most `limit` bytes, or else of one row, each with its origin. Each is one run of the
/// tensor's bytes, and is named as the slice that it is.
fn cut(entry: &Entry, limit: u64) -> Result<Vec<(Vec<u64>, Entry)>> {
    let tensor = &entry.tensor;
    let shape = tensor.shape();
    if tensor.byte_len() <= limit || shape.len() < 2 || tensor.dtype().block_elements() > 1 {
        return Ok(vec![(vec![0; shape.len()], entry.clone())]);
    }
    let elements_within = |axis: usize| shape[axis + 1..].iter().product::<u64>();
    let bytes_within = |axis: usize| elements_within(axis) * tensor.dtype().block_bytes();
    let of_rows = shape.len() - 2;
    let axis = (0..of_rows).find(|&axis| bytes_within(axis) <= limit).unwrap_or(of_rows);
    let step = (limit / bytes_within(axis)).max(1);
    let mut boxes = Vec::new();
    let mut start = 0;
    while start < tensor.element_count() {
        let position = |at: usize| start / elements_within(at) % shape[at];
        let origin: Vec<u64> = (0..shape.len()).map(position).collect();
        let len = step.min(shape[axis] - origin[axis]);
        let sizes = [&vec![1; axis][..], &[len], &shape[axis + 1..]].concat();
        let slice = (0..=axis).map(|at| format!("{}:{}", origin[at], origin[at] + sizes[at]));
        let name = format!("{}[{}]", entry.name, Vec::from_iter(slice).join(","));
        boxes.push((origin, Entry::new(name, tensor.cut(start, &sizes)?)));
        start += len * elements_within(axis);
    }
    Ok(boxes)
}
