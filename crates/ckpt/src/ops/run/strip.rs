//! Taking the training state out of a save, and leaving its weights.

use super::SaveRow;
use crate::engine::Engine;
use crate::error::Result;
use crate::layout::{Checkpoint, OpenOptions, ShardName, View, is_data_file, optimizer};
use crate::model::{Matching, Patterns, Value, key};
use crate::ops::edit::{EditOptions, EditTarget};
use crate::source::Location;
use crate::source::removal::{Tally, Tree};

/// How a save loses its training state.
pub enum Stripping {
    /// The state is in files of its own.
    Files(Vec<Tree>),
    /// The state is under these keys of its one file, which is written anew.
    Keys { keys: Vec<String>, freed: u64 },
    /// It does not, for this reason.
    Not(&'static str),
}

const HAS_NONE: Stripping = Stripping::Not("it has no optimizer state");
/// How many dicts deep an optimizer is looked for.
const MAX_DEPTH: usize = 3;

pub fn plan(row: &SaveRow, options: &OpenOptions, engine: &Engine) -> Result<Stripping> {
    if !row.save.loads {
        return Ok(Stripping::Not("its weights are damaged, so its state may be all that is left"));
    }
    let checkpoint = options.open_at(&row.location)?;
    if checkpoint.assembly.optimizer().is_some() {
        return Ok(Stripping::Not("its state is in ranks' files, which ckpt leaves whole"));
    }
    let mut apart = row.companions.clone();
    if row.location.is_folder() {
        apart.extend(state_files(&row.location, &checkpoint)?);
    }
    if !apart.is_empty() {
        let trees = apart.iter().map(|location| Tree::at(location.path()));
        return trees.collect::<Result<_>>().map(Stripping::Files);
    }
    if checkpoint.format().row().is_read_only {
        return Ok(Stripping::Not("ckpt does not edit its format"));
    }
    let [file] = checkpoint.files() else {
        let is_shared = Stripping::Not("its files hold weights and state together");
        return Ok(if row.has_state { is_shared } else { HAS_NONE });
    };
    let keys = optimizer_keys(file.root(), "", MAX_DEPTH);
    if keys.is_empty() {
        return Ok(HAS_NONE);
    }
    if Tally::default().add(&Tree::at(file.location.path())?) == 0 {
        return Ok(Stripping::Not(
            "its file is a link or has another name, so nothing would be freed",
        ));
    }
    let after = checkpoint.edit(&deletion(&keys, true), engine)?.files;
    let after: u64 = after.iter().map(|file| file.bytes).sum();
    Ok(Stripping::Keys { keys, freed: file.require_bytes()?.len().saturating_sub(after) })
}

/// The keys under `value` that hold optimizers and nothing else.
fn optimizer_keys(value: &Value, path: &str, depth: usize) -> Vec<String> {
    let Some(depth) = depth.checked_sub(1) else { return Vec::new() };
    let mut keys = Vec::new();
    for (name, child) in value.entries() {
        let path = key::join(path, &name.as_key());
        match optimizer::is_within(child) {
            true => keys.push(path),
            false => keys.extend(optimizer_keys(child, &path, depth)),
        }
    }
    keys
}

/// The arguments are kept, since they are small and say how the weights came about.
fn state_files(folder: &Location, checkpoint: &Checkpoint) -> Result<Vec<Location>> {
    let listing = folder.list()?;
    let is_state = |name: &&String| {
        let parsed = ShardName::parse(name);
        parsed.is_training_state() && parsed.stem != "training_args" && parsed.variant.is_none()
    };
    // A pipeline's `scheduler` is no training state. An FSDP optimizer's folder has a number.
    let is_sharded = |name: &&String| name.starts_with("optimizer_");
    let files = listing.files.iter().filter(|name| is_data_file(name));
    let names = files.chain(listing.folders.iter().filter(is_sharded)).filter(is_state);
    let is_foreign = |place: &Location| {
        checkpoint.files().iter().all(|own| own.location.relative_to(place).is_none())
    };
    Ok(names.map(|name| folder.join(name)).filter(is_foreign).collect())
}

pub fn delete_keys(
    save: &Location,
    keys: &[String],
    options: &OpenOptions,
    engine: &Engine,
) -> Result<()> {
    options.open_at(save)?.edit(&deletion(keys, false), engine).map(drop)
}

fn deletion(keys: &[String], dry_run: bool) -> EditOptions {
    let exactly = keys.iter().map(|key| format!("^{}$", regex::escape(key)));
    EditOptions {
        scope: View::Stored.into(),
        delete: Patterns::new(exactly, Matching::Regex),
        target: EditTarget::InPlace,
        dry_run,
        ..EditOptions::default()
    }
}
