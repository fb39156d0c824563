//! What a DeepSpeed engine saves.
//!
//! A run's folder has a *tag* folder for each save. In it, a model file has the 16-bit weights,
//! the buffers and the parameters' shapes, and each rank's optimizer file has that rank's part of
//! the fp32 master weights and of the moments, flattened into groups.

mod model;
mod names;
mod partitions;
mod tag;

use self::model::ModelState;
use self::names::Names;
use self::partitions::Partitions;
use super::assembly::Assembly;
use super::{Distribution, File, Layout, OpenOptions, shards};
use crate::error::{Error, Result};
use crate::source::{Listing, Location};
use crate::text::count;

pub fn open(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    let Some(save) = tag::find(folder, listing)? else { return Ok(None) };
    let names = Names::of(&save.folder)?;
    let model_file = File::open_in(&save.folder, &names.model)?;
    let ranks = shards::open_all(&save.folder, &names.optimizer_files(), options)?;

    let state = ModelState::of(&model_file)?;
    let partitions = Partitions::of(&ranks, &names, &state);
    let stage = partitions.as_ref().ok().map(|partitions| partitions.stage);
    let model = partitions
        .as_ref()
        .map_err(Error::clone)
        .and_then(|partitions| state.with_masters(partitions.masters()?));
    let optimizer = Some(partitions.and_then(|partitions| partitions.moments()));

    let world_size = ranks.len();
    let description = match stage {
        Some(stage) => format!("DeepSpeed ZeRO stage {stage}, {}", count(world_size, "rank")),
        None => "DeepSpeed".to_owned(),
    };
    let distribution = Distribution {
        world_size: Some(world_size as u64),
        zero_stage: stage,
        tag: save.tag,
        tags: save.tags,
    };
    let files = std::iter::once(model_file).chain(ranks).collect();
    let assembly = Assembly {
        files_apart: true,
        optimizer,
        distribution,
        ..Assembly::new(Layout::DeepSpeed, description, files, model)
    };
    Ok(Some(assembly.at_home(&save.home, "model").with_notes(save.notes)))
}
