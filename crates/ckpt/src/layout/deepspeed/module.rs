//! The parts of a state dict that are saved outside `module`, in files of their own.

use foldhash::{HashMap, HashSet};

use super::RankFiles;
use super::names::FileKind;
use crate::error::Result;
use crate::layout::File;
use crate::model::{Entry, Value};

pub fn buffer_names(model: &File) -> &[Value] {
    model.root().child("buffer_names").and_then(Value::as_list).unwrap_or_default()
}

/// The layers of a pipeline that model-parallel rank `rank` answers for.
///
/// A layer is on the stage that lists its parameters or buffers. The first stage takes the rest.
pub fn layers(files: &RankFiles<'_>, rank: u64) -> Result<Vec<Entry>> {
    let Some(slices) = files.names.tensor_parallel_ranks() else { return Ok(Vec::new()) };
    let own_slice = rank % slices;
    let stages = files.picked(|kind| match kind {
        FileKind::Model { mp, .. } if mp % slices == own_slice => Some(mp),
        _ => None,
    })?;
    let layers = files.picked(|kind| match kind {
        FileKind::Layer { slice, layer } if slice == own_slice => Some(layer),
        _ => None,
    })?;

    let mut owners = HashMap::<u64, u64>::default();
    for (stage, file) in stages {
        let groups = file.root().child("param_shapes").and_then(Value::as_list).unwrap_or_default();
        let names =
            groups.iter().flat_map(Value::entries).map(|(name, _)| name).chain(buffer_names(file));
        let layer = |name: &Value| name.as_str()?.split('.').next()?.parse::<u64>().ok();
        owners.extend(names.filter_map(layer).map(|layer| (layer, stage)));
    }
    let is_missing = |listed: &&u64| !layers.iter().any(|(layer, _)| layer == *listed);
    if let Some(&layer) = owners.keys().filter(is_missing).min() {
        let kind = FileKind::Layer { slice: own_slice, layer };
        return Err(files.names.missing(kind, &format!("the file of layer {layer}")));
    }

    let own =
        layers.into_iter().filter(|(layer, _)| *owners.get(layer).unwrap_or(&own_slice) == rank);
    let numbered = |(layer, file): (u64, &File)| {
        file.stored().into_iter().map(move |entry| entry.renamed(format!("{layer}.{}", entry.name)))
    };
    Ok(own.flat_map(numbered).collect())
}

/// The experts, each of which is saved under its number among all of them.
pub fn experts(files: &RankFiles<'_>, rank: u64, model: &File) -> Result<Vec<Entry>> {
    let experts = files.picked(|kind| match kind {
        FileKind::Expert { mp, layer, expert } if mp == rank => Some((layer, expert)),
        _ => None,
    })?;
    let found: HashSet<_> = experts.iter().map(|(place, _)| *place).collect();
    let counts = model.root().child("num_experts").and_then(Value::as_sizes).unwrap_or_default();
    let mut expected =
        (0..).zip(counts).flat_map(|(layer, count)| (0..count).map(move |expert| (layer, expert)));
    let is_missing = |&(layer, expert): &(u64, u64)| {
        !found.contains(&(Some(layer), expert)) && !found.contains(&(None, expert))
    };
    if let Some((layer, expert)) = expected.find(is_missing) {
        let kind = FileKind::Expert { mp: rank, layer: Some(layer), expert };
        return Err(files.names.missing(kind, &format!("the file of expert {expert}")));
    }
    Ok(experts.iter().flat_map(|(_, file)| file.stored()).collect())
}
