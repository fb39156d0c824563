//! Keras's sharded weights: `model.weights.json` maps each group of variables to its files.

use foldhash::HashSet;
use indexmap::IndexMap;

use super::assembly::Assembly;
use super::{File, Layout, LayoutRow, OpenOptions, ShardName, shards, weights};
use crate::error::{Error, ErrorKind, Result};
use crate::format::{Contents, Format};
use crate::model::{Tensor, Value};
use crate::source::{Listing, Location};
use crate::text::{count, natural_order, some_of};

const MAP_SUFFIX: &str = ".weights.json";

pub static ROW: LayoutRow =
    LayoutRow { open_folder, open_file, is_shards: true, ..LayoutRow::ordinary(45) };

fn open_folder(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    let maps = || listing.files.iter().filter(|name| name.ends_with(MAP_SUFFIX));
    let is_preferred =
        |name: &String| ShardName::parse(name).format.is_some_and(|it| it < Format::Hdf5);
    let map = maps().find(|name| name.strip_suffix(MAP_SUFFIX) == Some("model"));
    let Some(map) = map.or(maps().next()) else { return Ok(None) };
    if options.variant.is_some() || listing.files.iter().any(is_preferred) {
        return Ok(None);
    }
    if !map.starts_with("model.") && maps().count() > 1 {
        let error = Error::invalid(format!(
            "the folder holds several checkpoints: {}",
            some_of(maps(), 10)
        ));
        return Err(error.with_help("name the one to open"));
    }
    open_file(&File::open_in(folder, map)?, options)
}

/// The groups in each file. Only Keras starts its keys with a slash.
fn groups_by_shard(map: &File) -> Option<IndexMap<&str, Vec<&str>>> {
    let mut shards = IndexMap::<&str, Vec<&str>>::new();
    for (group, files) in map.root().child("weight_map")?.entries() {
        let group = group.as_str()?.strip_prefix('/')?;
        for file in files.one_or_more() {
            shards
                .entry(file.as_str().filter(|name| name.ends_with(".h5"))?)
                .or_default()
                .push(group);
        }
    }
    shards.sort_by(|a, _, b, _| natural_order(a, b));
    (!shards.is_empty()).then_some(shards)
}

fn open_file(map: &File, options: &OpenOptions) -> Result<Option<Assembly>> {
    let Some(listed) = groups_by_shard(map) else { return Ok(None) };
    let listed = Vec::from_iter(listed);
    let folder = map.location.parent();
    let files = options.engine.map(&listed, |(name, groups)| {
        let location = folder.join_untrusted(name).map_err(|error| error.in_file(&map.location))?;
        match options.open_in(&folder, name) {
            Ok(shard) => Ok(held_to_the_map(shard, groups, map)),
            Err(error) if error.is_circumstantial() => Err(error),
            Err(error) => Ok(stand_in(location, name, groups, error)),
        }
    })?;
    let description = format!("{}, listed in {}", count(files.len(), "shard"), map.name());
    // A shard may hold nothing but the optimizer's variables, so the shards are judged together.
    let stored = Vec::from_iter(files.iter().flat_map(File::stored));
    let model = weights::without_training_state(Format::Hdf5, stored.into());
    let assembly = shards::join(files)?.in_layout(Layout::KerasShards).described_as(description);
    Ok(Some(assembly.with_model(Ok(model))))
}

fn held_to_the_map(mut shard: File, groups: &[&str], map: &File) -> File {
    let stored = shard.stored();
    let held: HashSet<&str> =
        stored.iter().filter_map(|entry| Some(entry.name.rsplit_once('/')?.0)).collect();
    // A group whose variables are all strings has its attributes, and no tensors.
    let is_there = |group: &str| held.contains(group) || !shard.contents.notes.is_empty();
    let lacking = some_of(groups.iter().filter(|group| !is_there(group)), 3);
    if !lacking.is_empty() && shard.contents.problem.is_none() {
        let message =
            format!("{} places {lacking} in this shard, which does not hold that", map.name());
        let help = "the map and the shard come from different saves; fetch both again";
        shard.contents.problem = Some(shard.damaged(message).with_help(help));
    }
    shard
}

/// What is known of a shard that does not open: the groups that have variables in it.
fn stand_in(location: Location, name: &str, groups: &[&str], mut fault: Error) -> File {
    if fault.kind() == ErrorKind::MissingFile && fault.help().is_none() {
        let which = format!("this shard, with the variables of {},", some_of(groups, 3));
        fault = shards::missing(&location.parent(), &location.name(), &which);
    }
    let unknown = |group: &&str| {
        (
            Value::text(&format!("{group}/({name})")),
            Value::Tensor(Tensor::undescribed(fault.clone())),
        )
    };
    let root = Value::map(groups.iter().map(unknown));
    File::new(
        location,
        name,
        None,
        Contents { problem: Some(fault), ..Contents::new(Format::Hdf5, root) },
    )
}
