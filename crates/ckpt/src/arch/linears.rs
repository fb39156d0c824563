//! Which weights of a model a server keeps quantized: those of the linear layers in its language
//! model's blocks.
//!
//! A loader would take the codes of any other layer for its values, so only known names count.

use indexmap::IndexSet;

use super::{Anatomy, Place, names};
use crate::error::Result;
use crate::model::{Entry, key};

/// Besides those that end in `_proj`.
const LINEARS: &[&str] = &[
    "c_attn",
    "c_fc",
    "dense",
    "dense_4h_to_h",
    "dense_h_to_4h",
    "fc1",
    "fc2",
    "fc_in",
    "fc_out",
    "in_proj_qkv",
    "in_proj_z",
    "key",
    "kv_a_proj_with_mqa",
    "query",
    "query_key_value",
    "value",
    "w1",
    "w2",
    "w3",
];
/// These are not applied as plain linear layers.
const IRREGULAR: &[&str] = &["dt_proj", "o_a_proj", "x_proj"];
/// In the names of parts that are few in bytes and quick to spoil.
const KEPT: &[&str] = &[
    "audio",
    "connector",
    "embed",
    "image",
    "indexer",
    "merger",
    "mtp",
    "projector",
    "router",
    "video",
    "vision",
    "visual",
];
/// The layers that vLLM joins into one matrix.
const JOINED: &[&[&str]] = &[
    &["q_proj", "k_proj", "v_proj"],
    &["query", "key", "value"],
    &["q_a_proj", "kv_a_proj_with_mqa"],
    &["in_proj_qkv", "in_proj_z"],
    &["gate_proj", "up_proj"],
    &["w1", "w3"],
];

/// The path of the module, if `entry` is its weight and a matrix.
pub fn module_of(entry: &Entry) -> Option<&str> {
    if entry.tensor.shape().len() == 2 { entry.name.strip_suffix(".weight") } else { None }
}

pub fn is_served_quantized(entry: &Entry, anatomy: &Anatomy) -> bool {
    let Some(module) = module_of(entry) else { return false };
    let Some((_, layer)) = module.rsplit_once('.') else { return false };
    (layer.ends_with("_proj") && !IRREGULAR.contains(&layer) || LINEARS.contains(&layer))
        && Place::in_a_layer(&entry.name).is_some()
        && !KEPT.iter().any(|word| entry.name.contains(word))
        && anatomy.is_conv1d(module) != Some(true)
}

/// Whether several layers use one block's weights, as in Zamba. Loaders do not tie their scales.
pub fn is_shared_by_layers(entry: &Entry) -> bool {
    entry.name.contains(".shared_transf")
}

/// A name that the modules share which a server joins.
pub fn joined_name(module: &str) -> (&str, &str) {
    let (parent, layer) = key::split_leaf(module);
    (parent, JOINED.iter().find(|layers| layers.contains(&layer)).map_or(layer, |layers| layers[0]))
}

/// The tensors that transformers changes as it loads them, other than by stacking experts.
pub fn rearranged(entries: &[Entry], anatomy: &Anatomy) -> Result<Vec<bool>> {
    let stored = Vec::from_iter(entries.iter().map(|entry| &*entry.name));
    let loaded = anatomy.naming.loaded_names(&stored)?.into_iter().zip(stored);
    Ok(loaded.map(|(loaded, stored)| loaded.is_none() && !names::is_expert(stored)).collect())
}

/// The modules of the matrices among `kept`, and of those tied to them. vLLM knows them by their
/// names on disk, and transformers by those in memory.
pub fn modules(kept: &[Entry], anatomy: &Anatomy) -> Result<Vec<String>> {
    let stored = kept.iter().filter(|entry| module_of(entry).is_some()).map(|entry| &*entry.name);
    let links = anatomy.naming.links(stored.clone())?;
    let loaded = links.iter().flat_map(|link| &link.loaded).map(String::as_str);
    let tied = anatomy.ties(loaded.clone()).into_iter().map(|tie| tie.copy).chain(anatomy.head());
    let weights = stored.chain(loaded).map(str::to_owned).chain(tied);
    let modules = weights.filter_map(|name| Some(name.strip_suffix(".weight")?.to_owned()));
    Ok(Vec::from_iter(IndexSet::<_>::from_iter(modules)))
}
