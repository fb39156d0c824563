//! The folder that Orbax saves one tree in.
//!
//! ```text
//! _METADATA        JSON: the keys of each leaf, and its kind
//! _strings.json    the leaves that are strings
//! checkpoint       in old saves, Flax's MessagePack: the tree, with its small arrays
//! manifest.ocdbt   a store of zarr arrays, each under its keys joined by dots; or else a folder for each
//! ```

mod store;
mod tree;

use self::store::TreeFiles;
use self::tree::Node;
use super::ocdbt::MANIFEST;
use super::zarr::Arrays;
use super::{Contents, Format, FormatRow, Signature, detect, flax, json, limits};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Note, Result};
use crate::model::Value;
use crate::source::{Listing, Location, Span};
use crate::text::some_of;

pub const METADATA: &str = "_METADATA";
const AGGREGATE: &str = "checkpoint";
/// Each process writes its chunks into such a folder, whose manifest has only those.
const PROCESS_PREFIX: &str = "ocdbt.process_";

pub static ROW: FormatRow = FormatRow {
    is_training_state: flax::is_training_state,
    nests_modules: true,
    ..FormatRow::read_only("Orbax", &[])
};

pub fn is_a_tree(folder: &Location, listing: &Listing) -> bool {
    if folder.name().starts_with(PROCESS_PREFIX) {
        return false;
    }
    // TensorFlow has a text file of that name.
    let is_aggregate = || {
        folder.join(AGGREGATE).open().and_then(|file| detect(&file))
            == Ok(Signature::Bare(Format::Flax))
    };
    [METADATA, MANIFEST, "_sharding"].iter().any(|name| listing.has_file(name))
        || listing.has_file(AGGREGATE) && is_aggregate()
}

/// Reads the tree in `folder`. Its `data_files` are all the files that it is read from.
pub fn read(folder: &Location, engine: &Engine) -> Result<Contents> {
    let mut store = TreeFiles::new(folder);
    let parsed = |name: &str, parse: fn(&Span) -> Result<Value>| {
        store.file(name)?.as_ref().map(parse).transpose()
    };
    let metadata = parsed(METADATA, json::parse)?;
    let strings = parsed("_strings.json", json::parse)?;
    // A tree may have a key of that name, and so a folder.
    let aggregate =
        if folder.join(AGGREGATE).is_file() { parsed(AGGREGATE, read_aggregate)? } else { None };
    let flag = |name: &str| metadata.as_ref().and_then(|metadata| metadata.flag(name));
    let is_ocdbt = flag("use_ocdbt").unwrap_or_else(|| {
        folder.join(MANIFEST).is_file() || folder.join(&format!("{PROCESS_PREFIX}0")).is_folder()
    });
    if is_ocdbt {
        store = store.in_ocdbt()?;
    }

    let mut notes = Vec::new();
    let tree = match (&metadata, aggregate) {
        (Some(metadata), aggregate) => {
            let [strings, aggregate] = [strings, aggregate].map(|it| it.unwrap_or(Value::None));
            let leaves = metadata.child("tree_metadata");
            let leaves = leaves.ok_or_else(|| Error::damaged("it has no tree_metadata"));
            let tree = leaves.and_then(|leaves| Node::of_metadata(leaves, &strings, &aggregate));
            tree.map_err(|error| error.in_file(folder.join(METADATA)))?
        }
        (None, Some(aggregate)) => Node::of_aggregate(&aggregate),
        (None, None) => {
            notes.push(Note::warning(format!(
                "{folder} has no {METADATA}, so nothing shows whether an array or a chunk is missing"
            )));
            Node::of_paths(store.arrays()?)
        }
    };

    let mut paths = Vec::new();
    tree.arrays(&mut paths);
    let reader = Arrays::new(&store, flag("store_array_data_equal_to_fill_value") == Some(true));
    let arrays = engine.map(&paths, |path| reader.read(path))?;
    let with_gaps = paths.iter().zip(&arrays).filter(|(_, array)| array.has_unexplained_gap);
    let with_gaps = some_of(with_gaps.map(|(path, _)| path), 3);
    if !with_gaps.is_empty() {
        notes.push(Note::warning(format!(
            "chunks of {with_gaps} are absent; they are read as zeros, as Orbax does, but may have been lost"
        )));
    }
    let problem = paths.iter().zip(&arrays).find_map(|(path, array)| {
        let damage = array.tensor.fault().filter(|fault| fault.kind() != ErrorKind::Unsupported)?;
        Some(damage.clone().at_key(path).in_file(folder))
    });
    let root = tree.into_value(&mut arrays.into_iter().map(|array| Value::Tensor(array.tensor)));
    let data_files = store.files();
    limits::require(&root, data_files.iter().map(|(_, file)| file.len()).sum())?;
    let contents = Contents { problem, notes, data_files, ..Contents::new(Format::Orbax, root) };
    Ok(contents.in_form(if is_ocdbt { "zarr in OCDBT" } else { "zarr in folders" }))
}

fn read_aggregate(file: &Span) -> Result<Value> {
    let contents = (flax::ROW.read)(file).map_err(|error| error.in_file(file.file()))?;
    contents.problem.map_or(Ok(contents.root), |problem| Err(problem.in_file(file.file())))
}
