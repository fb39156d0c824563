//! A state dict as `torch.save` writes it, which loads with `weights_only=True` and `mmap=True`.
//!
//! Each tensor has a storage of its own, with nothing else in it, and an alias is a second tensor
//! on the same storage. Storages are numbered in the order that the pickle first uses them, as the
//! `.format_version` record promises.

use ckpt_pickle::{Graph, NodeId};

use super::build::{Builder, Storage};
use crate::error::{Error, Result};
use crate::format::writer::{Blueprint, Frame, Manifest};
use crate::model::Value;
use crate::source::zip::{ALIGNMENT, ZipLayout};

pub fn plan(manifest: &Manifest) -> Result<Blueprint> {
    let storages = manifest.entries.iter().map(|entry| entry.tensor.byte_len());
    Ok(archive(pickle(manifest)?, &Vec::from_iter(storages)))
}

/// What `torch.save` writes for a value with no tensors and no objects in it.
pub fn save(value: &Value) -> Result<Vec<u8>> {
    let mut builder = Builder::new(Graph::new(2));
    let root = builder.plain(value)?;
    let Blueprint { len, frame, .. } = archive(emit(builder, root)?, &[]);
    let mut file = vec![0; len as usize];
    for (offset, bytes) in frame.patches(&[]) {
        file[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
    }
    Ok(file)
}

/// The zip around a pickle, with a place for each of its storages, whose sizes are given.
pub(super) fn archive(pickle: Vec<u8>, storages: &[u64]) -> Blueprint {
    let before = [
        ("data.pkl", pickle),
        (".format_version", b"1".to_vec()),
        (".storage_alignment", ALIGNMENT.to_string().into()),
        ("byteorder", b"little".to_vec()),
    ];
    let after = [("version", b"3\n".to_vec())];
    let size = |(name, bytes): &(&str, Vec<u8>)| ((*name).to_owned(), bytes.len() as u64);
    let tensors = before.len()..before.len() + storages.len();
    let storages = storages.iter().enumerate().map(|(key, &len)| (format!("data/{key}"), len));
    let records = before.iter().map(size).chain(storages).chain(after.iter().map(size));
    let zip =
        ZipLayout::new(records.map(|(name, len)| (format!("archive/{name}"), len)), ALIGNMENT);

    let (offsets, len) =
        (tensors.clone().map(|record| zip.data_offset(record)).collect(), zip.len());
    let frame = move |tensor_crcs: &[u32]| {
        let crc = |(_, bytes): &(&str, Vec<u8>)| crc32fast::hash(bytes);
        let crcs: Vec<u32> = before
            .iter()
            .map(crc)
            .chain(tensor_crcs.iter().copied())
            .chain(after.iter().map(crc))
            .collect();
        let small = (0..).zip(&before).chain((tensors.end..).zip(&after));
        small
            .map(|(record, (_, bytes))| (zip.data_offset(record), bytes.clone()))
            .chain(zip.frame(&crcs))
            .collect()
    };
    Blueprint { offsets, len, frame: Frame::Checksummed(Box::new(frame)) }
}

fn pickle(manifest: &Manifest) -> Result<Vec<u8>> {
    // Protocol 2 is all that `weights_only=True` knows.
    let mut builder = Builder::new(Graph::new(2));
    let names = manifest.entries.iter().map(|entry| &entry.name).zip(0..);
    let names = names.chain(manifest.aliases.iter().map(|(name, at)| (name, *at)));
    let item = |(name, at): (&String, usize)| {
        let storage = Storage { key: &at.to_string(), device: "cpu", is_legacy: false };
        let tensor = builder.tensor(&manifest.entries[at].tensor, &storage, false);
        Ok((builder.text(name), tensor.map_err(|error| error.at_key(name))?))
    };
    let items = names.map(item).collect::<Result<_>>()?;
    let root = builder.ordered_dict(items);
    emit(builder, root)
}

pub(super) fn emit(mut builder: Builder, root: NodeId) -> Result<Vec<u8>> {
    builder.graph.set_root(root);
    ckpt_pickle::emit(&builder.graph).map_err(|error| Error::invalid(error.to_string()))
}
