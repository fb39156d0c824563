//! What `HuggingFaceStorageWriter(save_distributed=True)` writes: `shard-RANK-model-….safetensors`.
//!
//! There is no `.metadata`. Each file's own metadata has the origin of each piece in it, and a
//! tensor reaches as far as its pieces do.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use crate::error::{Error, ErrorKind, Note, Result};
use crate::format::safetensors::METADATA;
use crate::layout::assembly::Assembly;
use crate::layout::{File, Layout, OpenOptions, Tensors, shards};
use crate::model::{Entry, Tensor, Value, key};
use crate::source::{Listing, Location};
use crate::text::{count, skeleton};
use crate::transform::replicas;

const ORIGINS: &str = "DCP_SHARDING_INFO";

/// A piece of a tensor, with its origin.
pub type PlacedPiece = (Vec<u64>, Tensor);

/// The tensors of one file, each with its origin.
pub fn placed_tensors(root: &Value) -> Result<Vec<(String, PlacedPiece)>> {
    #[derive(serde::Deserialize)]
    struct SavedOffsets {
        saved_offsets: Vec<u64>,
    }
    let text =
        root.child(METADATA).and_then(|metadata| metadata.child(ORIGINS)?.as_str()).unwrap_or("{}");
    let mut origins: IndexMap<String, SavedOffsets> = serde_json::from_str(text)
        .map_err(|error| Error::damaged(error.to_string()).at_key(ORIGINS))?;
    let placed = |entry: Entry| {
        let origin = origins.swap_remove(&entry.name).ok_or_else(|| {
            Error::damaged(format!("{ORIGINS} does not place it")).at_key(&entry.name)
        })?;
        Ok((entry.name, (origin.saved_offsets, entry.tensor)))
    };
    key::tensors(root).into_iter().map(placed).collect()
}

pub fn open(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    let is_a_shard = |name: &&String| skeleton(name).0 == "shard-#-model-#-of-#.safetensors";
    let names: Vec<String> = listing.files.iter().filter(is_a_shard).cloned().collect();
    let ranks: BTreeSet<u64> =
        names.iter().filter_map(|name| skeleton(name).1[0].parse().ok()).collect();
    let Some(&last) = ranks.last() else { return Ok(None) };
    let files = shards::open_all(folder, &names, options)?;
    let mut notes = vec![Note::new(
        "these files do not state the tensors' whole shapes, so a missing last rank would not show",
    )];
    let mut model = joined(&files).map(Tensors::from);
    // A rank with no items writes no file, so a file is known to be missing only by what it held.
    if let Some(absent) = (1..last).find(|rank| !ranks.contains(rank)) {
        let name = format!("shard-{absent:05}-model-*.safetensors");
        if model.as_ref().is_err_and(|error| error.kind() == ErrorKind::Damaged) {
            model = Err(shards::missing(folder, &name, "this rank's file"));
        }
        notes.push(Note::warning(format!(
            "there is no {name}: a rank with nothing to save writes no file, but if it had one, its tensors are lost"
        )));
    }
    let description =
        format!("torch.distributed.checkpoint as safetensors, {}", count(last as usize, "rank"));
    let assembly = Assembly::new(Layout::Dcp, description, files, model)
        .with_files_apart(None)
        .over_ranks(Some(last));
    Ok(Some(assembly.at_home(folder, "model").with_notes(notes)))
}

fn joined(files: &[File]) -> Result<Vec<Entry>> {
    let mut by_name = IndexMap::<String, Vec<PlacedPiece>>::new();
    for file in files {
        for (name, piece) in
            placed_tensors(file.root()).map_err(|error| error.in_file(&file.location))?
        {
            by_name.entry(name).or_default().push(piece);
        }
    }
    let join = |(name, pieces): (String, Vec<PlacedPiece>)| {
        let end = |axis: usize| {
            pieces
                .iter()
                .filter_map(|(origin, piece)| {
                    origin.get(axis)?.checked_add(*piece.shape().get(axis)?)
                })
                .max()
        };
        let shape: Vec<u64> = (0..).map_while(end).collect();
        let whole = replicas::tiled(pieces[0].1.dtype(), &shape, pieces)
            .map_err(|error| error.at_key(&name))?;
        Ok(Entry::new(name, whole))
    };
    by_name.into_iter().map(join).collect()
}
