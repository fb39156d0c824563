//! Exporting to a bucket, which takes a file's bytes in order and never lets one be changed.

use std::borrow::Cow;
use std::path::Path;

use foldhash::HashSet;
use indexmap::IndexMap;

use crate::engine::{Engine, Meter};
use crate::error::Result;
use crate::export::{Content, Output};
use crate::format::writer::{Blueprint, Frame};
use crate::model::Entry;
use crate::source::{Location, Span, Uploads, name};

pub fn all(
    folder: &Path,
    outputs: &[Output],
    obsolete: &[String],
    inputs: &[&Span],
    engine: &Engine,
) -> Result<()> {
    let _watch = engine.watch();
    let mut uploads = Uploads::new(folder)?;
    let meter = engine.meter("writing", outputs.iter().flat_map(Output::entries));
    for output in outputs {
        let part_len = uploads.create(&output.name, output.len())?;
        let mut send = |part: &mut Vec<u8>| uploads.send(part);
        match &output.content {
            Content::Bytes(bytes) => {
                bytes.chunks(part_len as usize).try_for_each(|part| send(&mut part.to_vec()))?
            }
            Content::Tensors { manifest, blueprint } => {
                in_parts(&manifest.entries, blueprint, part_len, engine, &meter, &mut send)?
            }
        }
    }
    uploads.flush()?;
    let old = old_weights(folder, outputs, obsolete)?;
    inputs.iter().try_for_each(|input| input.require_unchanged())?;
    engine.require_running()?;
    uploads.commit(&old)
}

/// The files to remove before any new one appears, with the indexes first.
///
/// A bucket changes one object at a time. With the old weights gone first, and each new index
/// completed after its shards, a loader finds one whole model or none, and never parts of two.
fn old_weights(folder: &Path, outputs: &[Output], obsolete: &[String]) -> Result<Vec<String>> {
    // A lone file takes the place of the old one in a single step.
    if outputs.len() == 1 && obsolete.is_empty() {
        return Ok(Vec::new());
    }
    let is_an_index = |path: &str| path.ends_with(".index.json");
    let mut by_subfolder: IndexMap<&str, HashSet<&str>> = IndexMap::new();
    for output in outputs.iter().filter(|it| it.has_tensors() || is_an_index(&it.name)) {
        let (subfolder, name) = output.name.rsplit_once('/').unwrap_or(("", &output.name));
        by_subfolder.entry(subfolder).or_default().insert(name);
    }
    let mut old = obsolete.to_vec();
    for (subfolder, names) in by_subfolder {
        let there = Location::parse(&folder.join(subfolder))?;
        if there.unless_cut_off(|| Ok(there.is_folder()))? {
            let replaced = there.list()?.files.into_iter().filter(|name| names.contains(&**name));
            old.extend(
                replaced.map(|name| name::join(Path::new(subfolder), &name).display().to_string()),
            );
        }
    }
    old.sort_by_key(|path| !is_an_index(path));
    Ok(old)
}

fn in_parts(
    entries: &[Entry],
    blueprint: &Blueprint,
    part_len: u64,
    engine: &Engine,
    meter: &Meter,
    send: &mut dyn FnMut(&mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    let mut order: Vec<usize> = (0..entries.len()).collect();
    order.sort_by_key(|&at| blueprint.offsets[at]);
    let sorted: Vec<&Entry> = order.iter().map(|&at| &entries[at]).collect();
    let crcs = vec![0; entries.len()];
    let mut parts = Parts { blueprint, crcs, part_len, start: 0, bytes: Vec::new(), send };
    engine.in_order(&sorted, meter, |at, offset, bytes| parts.put(order[at], offset, bytes))?;
    while parts.start < blueprint.len {
        parts.send()?;
    }
    Ok(())
}

/// A file, of which one part is in memory.
struct Parts<'a> {
    blueprint: &'a Blueprint,
    /// Of as much of each entry as has been put. A frame has each only after its entry's data.
    crcs: Vec<u32>,
    part_len: u64,
    start: u64,
    bytes: Vec<u8>,
    send: &'a mut dyn FnMut(&mut Vec<u8>) -> Result<()>,
}

impl Parts<'_> {
    fn put(&mut self, entry: usize, offset: u64, mut bytes: &[u8]) -> Result<()> {
        if let Frame::Checksummed(_) = self.blueprint.frame {
            let mut hasher = crc32fast::Hasher::new_with_initial(self.crcs[entry]);
            hasher.update(bytes);
            self.crcs[entry] = hasher.finalize();
        }
        let mut position = self.blueprint.offsets[entry] + offset;
        loop {
            let taken = self.place(position, bytes);
            (position, bytes) = (position + taken as u64, &bytes[taken..]);
            if bytes.is_empty() {
                return Ok(());
            }
            self.send()?;
        }
    }

    /// Copies what falls in this part of `bytes`, which go at `position`, and returns how much.
    fn place(&mut self, position: u64, bytes: &[u8]) -> usize {
        let end = (self.start + self.part_len).min(self.blueprint.len);
        if self.bytes.is_empty() {
            self.bytes.resize((end - self.start) as usize, 0);
        }
        let from = position.max(self.start);
        let to = end.min(position + bytes.len() as u64);
        let len = to.saturating_sub(from) as usize;
        if len > 0 {
            self.bytes[(from - self.start) as usize..][..len]
                .copy_from_slice(&bytes[(from - position) as usize..][..len]);
        }
        len
    }

    /// Frames this part, sends it, and moves to the next.
    fn send(&mut self) -> Result<()> {
        let patches: Vec<(u64, Cow<'_, [u8]>)> = match &self.blueprint.frame {
            Frame::Fixed(header) => vec![(0, header.into())],
            Frame::Checksummed(frame) => {
                frame(&self.crcs).into_iter().map(|(at, bytes)| (at, bytes.into())).collect()
            }
        };
        for (position, bytes) in patches {
            self.place(position, &bytes);
        }
        self.start += self.part_len;
        (self.send)(&mut self.bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZero;

    use ckpt_numeric::DType;

    use super::*;
    use crate::format::writer::{Manifest, writers};
    use crate::model::Tensor;
    use crate::ops::write;
    use crate::source::output::Staging;

    #[test]
    fn parts_of_any_size_make_the_file_that_a_disk_gets() {
        let kinds = [(DType::I8, 301), (DType::F32, 0), (DType::F16, 7), (DType::F32, 260)];
        let entries = kinds.iter().enumerate().map(|(at, &(dtype, count))| {
            let bytes = (0..count * dtype.block_bytes()).map(|byte| (byte % 251) as u8 + 1);
            let tensor = Tensor::flat(dtype, &Span::new_bytes(Vec::from_iter(bytes))).unwrap();
            Entry::new(format!("w{at}"), tensor)
        });
        let (aliases, metadata, typed_keys, part) = Default::default();
        let manifest = Manifest { entries: entries.collect(), aliases, metadata, typed_keys, part };
        let engine = Engine::default().chunk_bytes(NonZero::new(20).unwrap());
        let entries = &manifest.entries;
        let meter = engine.meter_of("", 0);
        for writer in writers() {
            let blueprint = writer.plan(&manifest).unwrap();
            let folder = tempfile::tempdir().unwrap();
            let mut staging = Staging::new(folder.path(), 0, Default::default()).unwrap();
            write::tensors(entries, &blueprint, &staging.create("file").unwrap(), &engine, &meter)
                .unwrap();
            staging.commit(&[]).unwrap();
            let whole =
                Location::local(folder.path()).join("file").open().unwrap().to_vec().unwrap();
            for part_len in [1, 7, 64, 1000, 1 << 20] {
                let mut parts = Vec::new();
                let mut keep = |part: &mut Vec<u8>| {
                    parts.push(part.clone());
                    part.clear();
                    Ok(())
                };
                in_parts(entries, &blueprint, part_len, &engine, &meter, &mut keep).unwrap();
                assert!(parts.iter().eq(whole.chunks(part_len as usize)), "{}", writer.format);
            }
        }
    }
}
