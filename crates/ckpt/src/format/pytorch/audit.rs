//! The bytes of an archive that are in no tensor.

use foldhash::HashMap;

use crate::error::Error;
use crate::format::{Audited, Flaw};
use crate::model::untied;
use crate::text::some_of;

/// Less is not worth a line.
const MIN_UNUSED_BYTES: u64 = 64 << 10;

/// torch saves all of a storage, however little of it the tensors show.
pub fn unused_storage(file: &Audited<'_>) -> Vec<Flaw> {
    let flaw = |message: String| {
        let help = "`ckpt convert` writes only what the tensors use";
        Flaw::UnusedBytes(Error::invalid(message).in_file(file.location).with_help(help))
    };
    [behind_tensors(file), never_named(file)].into_iter().flatten().map(flaw).collect()
}

fn behind_tensors(file: &Audited<'_>) -> Option<String> {
    // A legacy file is all one source, with its pickle, and a sparse tensor is several.
    let is_countable = file.contents.has_storage_records
        && file.stored.iter().all(|entry| entry.tensor.encoding().is_none());
    // A rank's weights are views of a flat group, of which it may own only a part.
    if !is_countable || file.is_of_a_rank {
        return None;
    }
    let mut storages = HashMap::<usize, (u64, &str)>::default();
    for entry in untied(file.stored) {
        // What is in the pickle itself is no storage.
        if let Some(span) = entry.tensor.span().filter(|span| span.is_writable()) {
            let (left, _) =
                storages.entry(span.place().0).or_insert((span.source_len(), &entry.name));
            *left = left.saturating_sub(entry.tensor.byte_len());
        }
    }
    let total: u64 = storages.values().map(|(bytes, _)| bytes).sum();
    let (_, name) = storages.values().max()?;
    (total >= MIN_UNUSED_BYTES).then(|| {
        format!("{total} bytes of its storages are in no tensor, most of all behind {name}")
    })
}

fn never_named(file: &Audited<'_>) -> Option<String> {
    let orphans = &file.contents.unused_records;
    if orphans.is_empty() {
        return None;
    }
    let bytes: u64 = orphans.iter().map(|(_, len)| len).sum();
    let names = some_of(orphans.iter().map(|(name, _)| name), 3);
    Some(format!("its pickle never names {names}, of {bytes} bytes"))
}
