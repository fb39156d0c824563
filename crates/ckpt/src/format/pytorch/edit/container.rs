//! Putting an edited pickle back in its file, with as little moved as the container allows.

use ckpt_pickle::{Graph, Node};
use foldhash::HashMap;

use super::{EditedPickle, emit};
use crate::error::{Error, Result};
use crate::format::Body;
use crate::format::pytorch::archive::TorchZip;
use crate::format::pytorch::build::Builder;
use crate::format::pytorch::legacy::Legacy;
use crate::format::pytorch::storage::{storage_ids, storage_keys};
use crate::format::pytorch::{Pickle, storage};
use crate::format::writer::Image;
use crate::source::{Overlay, Span, zip};
use crate::transform::elementwise;

const FREES_ROOM: &str = "the room of its old tensors is given back";

pub fn zip(
    file: &Span,
    archive: &TorchZip<'_>,
    old: &Pickle,
    edited: &EditedPickle,
) -> Result<Body> {
    let (before, after) = (storage_keys(&old.graph), storage_keys(&edited.pickle.graph));
    let big_endian = archive.is_big_endian()?;
    let mut added = Vec::new();
    for (key, tensor) in edited.storages.iter().filter(|(key, _)| after.contains(&**key)) {
        let stored = if big_endian { elementwise::swap_bytes(tensor)? } else { tensor.clone() };
        added.push((archive.path(&format!("data/{key}")), stored.bytes()));
    }
    if !before.is_subset(&after) {
        return Ok(Body::Rewritten(
            renumbered(archive, old, &edited.pickle, added)?,
            FREES_ROOM.to_owned(),
        ));
    }
    let record = archive.require("data.pkl")?;
    let new = &edited.pickle.bytes;
    let is_in_order = before.iter().eq(&after);
    if is_in_order && record.len() == new.len() && record.is_writable() {
        return Ok(Body::Patched(Overlay::after(file, Overlay::difference(record, new)?)?));
    }
    added.push((archive.path("data.pkl"), new.clone()));
    // This record promises that the storages lie in the order of their first use.
    let promise = (!is_in_order).then(|| archive.path(".format_version"));
    Ok(Body::Patched(zip::amend(file, &added, promise.as_deref())?))
}

/// The archive as torch would write it, with the storages numbered in the order of their first use.
fn renumbered(
    archive: &TorchZip<'_>,
    old: &Pickle,
    new: &Pickle,
    added: Vec<(String, Span)>,
) -> Result<Image> {
    let keys = storage_keys(&new.graph);
    let mut builder = Builder::new(new.graph.clone());
    for (id, key) in storage_ids(&new.graph) {
        let number = builder.text(&keys.get_index_of(key).unwrap_or_default().to_string());
        if let Node::Tuple(fields) = &mut builder.graph[id] {
            fields[2] = number;
        }
    }
    let (path, added) =
        (|key: &str| archive.path(&format!("data/{key}")), HashMap::from_iter(added));
    let storage = |(number, key): (usize, &&str)| {
        let bytes =
            added.get(&path(key)).map_or_else(|| archive.require(&format!("data/{key}")), Ok)?;
        Ok((path(&number.to_string()), bytes.clone()))
    };
    let mut storages = keys.iter().enumerate().map(storage).collect::<Result<Vec<_>>>()?;

    let stated = archive.record(".storage_alignment").map(|record| record.head(16)).transpose()?;
    let stated = stated.and_then(|text| str::from_utf8(&text).ok()?.trim().parse::<u16>().ok());
    let alignment = stated.filter(|size| size.is_power_of_two()).map_or(zip::ALIGNMENT, u64::from);
    let old_keys = storage_keys(&old.graph);
    let folder = path("");
    let mut records = Vec::new();
    // A record that nothing refers to stays, unless its name is needed.
    let is_storage = |key: &str| {
        old_keys.contains(key) || key.parse().is_ok_and(|number: usize| number < keys.len())
    };
    for (name, data) in archive.records {
        match name.strip_prefix(archive.folder) {
            _ if name.strip_prefix(&folder).is_some_and(is_storage) => {
                records.append(&mut storages)
            }
            Some("data.pkl") => {
                records.push((name.clone(), emit(&builder.graph, &new.bytes)?.bytes))
            }
            Some(".storage_alignment") => {
                records.push((name.clone(), Span::new_bytes(alignment.to_string().into_bytes())))
            }
            _ => records.push((name.clone(), data.clone())),
        }
    }
    Image::zip(&[records, storages].concat(), alignment)
}

pub fn legacy(file: &Span, legacy: &Legacy, edited: &EditedPickle) -> Result<Body> {
    let start = legacy.preamble.len();
    let used = storage_keys(&edited.pickle.graph);
    if used.len() == legacy.storages.len() && edited.storages.is_empty() {
        return in_a_row(file, start, &legacy.object, edited);
    }
    let mut storages = Vec::new();
    for (key, range) in legacy.storages.iter().filter(|(key, _)| used.contains(key.as_str())) {
        storages.push((key, file.slice(range.start, range.end - range.start)?));
    }
    for (key, tensor) in edited.storages.iter().filter(|(key, _)| used.contains(key.as_str())) {
        let count = Span::new_bytes(storage::count(tensor).to_le_bytes());
        storages.push((key, Span::concat("", [count, tensor.bytes()])));
    }
    let mut list = Builder::new(Graph::new(legacy.keys.graph.protocol()));
    let keys = storages.iter().map(|(key, _)| list.text(key)).collect();
    let root = list.graph.push(Node::List(keys));
    list.graph.set_root(root);
    let list = ckpt_pickle::emit(&list.graph).map_err(|error| Error::invalid(error.to_string()))?;

    let head = [legacy.preamble.clone(), edited.pickle.bytes.clone(), Span::new_bytes(list)];
    let parts = head
        .into_iter()
        .chain(storages.into_iter().map(|(_, bytes)| bytes))
        .chain([file.tail(legacy.end)?]);
    Ok(Body::Rewritten(Image::joined(parts)?, "its tensors have to move".to_owned()))
}

/// For a pickle at `start` that whatever follows it must follow directly.
pub fn in_a_row(file: &Span, start: u64, old: &Pickle, edited: &EditedPickle) -> Result<Body> {
    let (old, new) = (&old.bytes, &edited.pickle.bytes);
    if old.len() == new.len() {
        return Ok(Body::Patched(Overlay::after(file, Overlay::difference(old, new)?)?));
    }
    let why =
        format!("it is not a zip, and its pickle takes {} bytes and not {}", new.len(), old.len());
    Ok(Body::Rewritten(
        Image::joined([file.slice(0, start)?, new.clone(), file.tail(start + old.len())?])?,
        why,
    ))
}
