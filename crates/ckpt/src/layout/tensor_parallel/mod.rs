//! Models that the `tensor_parallel` package split and saved without merging.
//!
//! Every name is `wrapped_model.module_shards.K.NAME`, with `tp_wrapped_module.` inserted wherever
//! a module was wrapped. Shapes do not say along which axis a tensor was cut: `rules` does.

mod rules;

use foldhash::HashMap;
use indexmap::IndexMap;

use self::rules::{Family, Merge};
use super::assembly::Assembly;
use super::{Layout, Tensors, family};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Tensor};
use crate::text::{count, some_of};
use crate::transform::replicas;

const SHARDS: &str = "module_shards.";
const WRAPPER: &str = "tp_wrapped_module.";
/// An empty tensor for each device, which is there to notice a stray `.to()`.
const DEVICE_MARKER: &str = "_sanity_check_params.";

/// One tensor of the model, in pieces.
struct Split {
    pieces: IndexMap<u64, Tensor>,
    /// Whether its own module was wrapped, and not just one further up.
    wrapped: bool,
}

/// Merges the model view, if its names are `tensor_parallel`'s.
pub fn merge_if_split(mut assembly: Assembly) -> Result<Assembly> {
    let Ok(Tensors { entries, notes }) = &assembly.model else { return Ok(assembly) };
    if !entries.iter().any(|entry| locate(&entry.name).is_some()) {
        return Ok(assembly);
    }
    let markers = entries.iter().filter(|entry| entry.name.contains(DEVICE_MARKER)).count() as u64;
    let devices =
        entries.iter().filter_map(|entry| Some(locate(&entry.name)?.0 + 1)).fold(markers, u64::max);
    let config = assembly.components[0].config().unwrap_or_default();
    let model_type = config.as_ref().and_then(|config| config.child("model_type")?.as_str());

    let merged = merge(entries, devices, model_type);
    assembly.class_correction = merged.as_ref().ok().and_then(|(tensors, family)| {
        Some(("TensorParallelPreTrainedModel", family.class(model_type, &tensors.entries)?))
    });
    assembly.model =
        merged.map(|(merged, _)| Tensors { notes: [&notes[..], &merged.notes].concat(), ..merged });
    assembly.description = format!(
        "tensor_parallel over {}; {}",
        count(devices as usize, "device"),
        assembly.description
    );
    (assembly.layout, assembly.distribution.world_size) = (Layout::TensorParallel, Some(devices));
    Ok(assembly)
}

/// The device that a stored name belongs to, and what follows its number.
fn locate(name: &str) -> Option<(u64, &str)> {
    let (before, rest) = name.split_once(SHARDS)?;
    let (device, rest) = rest.split_once('.')?;
    let only_wrappers =
        before.split_terminator('.').all(|part| matches!(part, "wrapped_model" | "module"));
    Some((device.parse::<u32>().ok().filter(|_| only_wrappers)?.into(), rest))
}

fn merge(
    stored: &[Entry],
    devices: u64,
    model_type: Option<&str>,
) -> Result<(Tensors, &'static Family)> {
    if let Some(packed) = stored.iter().find(|entry| entry.name.contains("flat_shards.")) {
        let message = "saved with sharded=True, which packs the unsplit parameters into flat_shards in an order that is not saved";
        let help = "no tool can place them: save again within tensor_parallel.save_tensor_parallel(); --view stored lists the pieces";
        return Err(Error::unsupported(message).at_key(&packed.name).with_help(help));
    }
    let (mut splits, mut whole) = (IndexMap::<String, Split>::new(), Vec::new());
    // With no rules for a model, the package wraps each layer by itself, and never a block.
    let mut layer_by_layer = true;
    for entry in stored.iter().filter(|entry| !entry.name.contains(DEVICE_MARKER)) {
        let Some((device, name)) = locate(&entry.name) else {
            whole.push(entry.clone());
            continue;
        };
        let inside_wrapper = name.rsplit_once(WRAPPER).map(|(_, inside)| inside);
        layer_by_layer &= !inside_wrapper.is_some_and(|inside| inside.contains('.'));
        let new = || Split { pieces: IndexMap::new(), wrapped: inside_wrapper.is_some() };
        splits
            .entry(name.replace(WRAPPER, ""))
            .or_insert_with(new)
            .pieces
            .insert(device, entry.tensor.clone());
    }

    let by_names = || family::from_names(splits.keys().map(String::as_str)).and_then(Family::named);
    let Some(family) = model_type.and_then(Family::named).or_else(by_names) else {
        let message = format!(
            "the axes that this model was cut along are not known: {}",
            some_of(splits.keys(), 5)
        );
        return Err(Error::unsupported(message).with_help("--view stored lists the pieces"));
    };
    let mut merged = Tensors::default();
    if model_type.is_none() {
        merged.notes.push(Note::new(format!(
            "with no config.json, it is merged as {} because of its names",
            family.model_type
        )));
    }

    let mut by_pieces = HashMap::<Vec<usize>, Tensor>::default();
    let embedding =
        splits.iter().find(|(name, _)| family.is_embedding(name)).map(|(_, split)| split);
    for (name, split) in &splits {
        let pieces = split.in_order(devices).map_err(|error| error.at_key(name))?;
        // A head that is tied to the embedding was cut with it, whatever its own rule says.
        let like_embedding = embedding.is_some_and(|embedding| split.has_shapes_of(embedding));
        let rule = match layer_by_layer {
            _ if family.is_embedding(name) || family.is_head(name) && like_embedding => {
                Merge::Axis(1)
            }
            true if split.wrapped => Merge::Axis(0),
            true => Merge::Replicated,
            false => family.rule(name),
        };
        let tensor = apply(rule, &pieces).map_err(|error| error.at_key(name))?;
        let tied = by_pieces.entry(pieces.iter().map(Tensor::identity).collect()).or_insert(tensor);
        merged.entries.push(Entry::new(name, tied.clone()));
    }
    merged.entries.extend(whole);
    Ok((merged, family))
}

impl Split {
    fn in_order(&self, devices: u64) -> Result<Vec<Tensor>> {
        let missing = |device| {
            Error::damaged(format!("the piece of device {device}, of {devices}, is missing"))
        };
        (0..devices)
            .map(|device| self.pieces.get(&device).cloned().ok_or_else(|| missing(device)))
            .collect()
    }

    fn has_shapes_of(&self, other: &Self) -> bool {
        self.pieces.iter().all(|(device, piece)| {
            other.pieces.get(device).is_some_and(|with| with.shape() == piece.shape())
        })
    }
}

fn apply(rule: Merge, pieces: &[Tensor]) -> Result<Tensor> {
    match rule {
        Merge::Axis(axis) => Tensor::concat(pieces, axis),
        Merge::Replicated => replicas::agreed(pieces),
    }
}
