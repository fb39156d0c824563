//! Models that the `tensor_parallel` package split and saved without merging.
//!
//! Every name is `wrapped_model.module_shards.K.NAME`, with `tp_wrapped_module.` inserted wherever
//! a module was wrapped. Shapes do not say along which axis a tensor was cut: the family does.

use std::collections::BTreeMap;

use indexmap::IndexMap;

use super::assembly::Assembly;
use super::merge::{self, Rules, Split};
use super::{Layout, LayoutRow, OpenOptions, Tensors, consolidated};
use crate::arch::sizes::Size;
use crate::arch::{Anatomy, Config, Family, Sharding};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Tensor, Value};
use crate::text::count;
use crate::transform::merge::MergeRule;
use crate::wording::{Setting, text};

/// Meta's files are of this layout too.
pub static ROW: LayoutRow = LayoutRow {
    open_folder: consolidated::open,
    reassemble: merge_if_split,
    note_if_alone: consolidated::note_if_alone,
    has_ordinary_files: true,
    takes_merge_rules: true,
    ..LayoutRow::new(30)
};

const SHARDS: &str = "module_shards.";
const WRAPPER: &str = "tp_wrapped_module.";
/// An empty tensor for each device, which is there to notice a stray `.to()`.
const DEVICE_MARKER: &str = "_sanity_check_params.";
/// What the package writes into `config.json`, in place of the model's class.
const WRAPPER_CLASS: &str = "TensorParallelPreTrainedModel";

/// Merges the model view, if its names are `tensor_parallel`'s.
fn merge_if_split(assembly: Assembly, options: &OpenOptions) -> Result<Assembly> {
    let Ok(Tensors { entries, notes }) = assembly.model() else { return Ok(assembly) };
    if !entries.iter().any(|entry| locate(&entry.name).is_some()) {
        return Ok(assembly);
    }
    let config = assembly.components()[0].config().unwrap_or_default();
    let model_type = config.as_ref().and_then(|config| config.child("model_type")?.as_str());
    let pieces = Pieces::of(entries);
    let mut notes = notes.clone();
    let family = pieces.family(model_type);
    let devices = pieces.devices;
    if let (Some(family), None) = (family, model_type) {
        notes.push(Note::new(format!(
            "with no config.json, it is merged as {} because of its names",
            family.model_type
        )));
    }

    let sharding = family.and_then(|family| family.tensor_parallel.as_ref());
    let merged = pieces.merge(sharding, config.as_ref(), &options.rules()?);
    let class = config.as_ref().zip(merged.as_ref().ok()).and_then(|(config, entries)| {
        Some(Anatomy::fitting(&Config::new(config.clone()), entries)?.class_name()?.to_owned())
    });
    if class.is_none() && model_type.is_some() {
        notes.push(Note::warning(format!("the model's class is not known, so `architectures` in config.json stays {WRAPPER_CLASS}")));
    }
    let description = format!(
        "tensor_parallel over {}; {}",
        count(devices as usize, "device"),
        assembly.description()
    );
    Ok(assembly
        .in_layout(Layout::TensorParallel)
        .described_as(description)
        .with_model(merged.map(|entries| Tensors { entries, notes }))
        .with_real_class(class)
        .over_ranks(Some(devices)))
}

/// The device that a stored name belongs to, and what follows its number.
fn locate(name: &str) -> Option<(u64, &str)> {
    let (before, rest) = name.split_once(SHARDS)?;
    let (device, rest) = rest.split_once('.')?;
    let only_wrappers =
        before.split_terminator('.').all(|part| matches!(part, "wrapped_model" | "module"));
    only_wrappers.then_some((device.parse::<u32>().ok()?.into(), rest))
}

/// The stored tensors, sorted by the name that they had in the model.
struct Pieces {
    devices: u64,
    by_name: IndexMap<String, OnDevices>,
    /// What is on no device.
    others: Vec<Entry>,
    /// With no rules for a model, the package wraps each layer by itself, and never a block.
    layer_by_layer: bool,
}

struct OnDevices {
    pieces: BTreeMap<u64, Tensor>,
    wrapped: bool,
}

impl Pieces {
    fn of(stored: &[Entry]) -> Self {
        let (markers, stored): (Vec<&Entry>, Vec<_>) =
            stored.iter().partition(|entry| entry.name.contains(DEVICE_MARKER));
        let mut all = Self {
            devices: markers.len() as u64,
            by_name: IndexMap::new(),
            others: Vec::new(),
            layer_by_layer: true,
        };
        for entry in stored {
            let Some((device, name)) = locate(&entry.name) else {
                all.others.push(entry.clone());
                continue;
            };
            let inside_wrapper = name.rsplit_once(WRAPPER).map(|(_, inside)| inside);
            all.layer_by_layer &= !inside_wrapper.is_some_and(|inside| inside.contains('.'));
            all.devices = all.devices.max(device + 1);
            let new = || OnDevices { pieces: BTreeMap::new(), wrapped: inside_wrapper.is_some() };
            all.by_name
                .entry(name.replace(WRAPPER, ""))
                .or_insert_with(new)
                .pieces
                .insert(device, entry.tensor.clone());
        }
        all
    }

    fn family(&self, model_type: Option<&str>) -> Option<&'static Family> {
        let family = match model_type {
            None => Family::by_signs(self.by_name.keys().map(String::as_str)),
            Some(model_type) => Family::named(model_type),
        }?;
        // If blocks of a model with no rules were wrapped, its user wrote the rules.
        (!family.tensor_parallel.as_ref()?.is_borrowed || self.layer_by_layer).then_some(family)
    }

    fn merge(
        &self,
        family: Option<&Sharding>,
        config: Option<&Value>,
        rules: &Rules,
    ) -> Result<Vec<Entry>> {
        if let Some(packed) = self.others.iter().find(|entry| entry.name.contains("flat_shards.")) {
            let message = "saved with sharded=True, which packs the unsplit parameters into flat_shards in an order that is not saved";
            let help = text!(
                "no tool can place them: save again within tensor_parallel.save_tensor_parallel(); {} lists the pieces",
                Setting::View.to("stored")
            );
            return Err(Error::unsupported(message).at_key(&packed.name).with_help(help));
        }
        let head_size = config.and_then(|config| {
            let size = |name| Size::named(name)?.in_section(config);
            size("width")?.checked_div(size("heads")?)
        });
        let is_split_unwrapped = |family: &Sharding| {
            self.by_name
                .iter()
                .any(|(name, stored)| !stored.wrapped && family.rule(name) != MergeRule::Replicated)
        };
        let by_rules = !self.layer_by_layer
            || family.is_some_and(|family| family.wraps_only_layers && is_split_unwrapped(family));
        let token_embedding = family.and_then(|family| {
            self.by_name.iter().find(|(name, _)| family.is_token_embedding(name))
        });
        let cutter = Cutter {
            pieces: self,
            family,
            by_rules,
            head_size,
            token_embedding: token_embedding.map(|(_, stored)| stored),
        };
        let split = |(name, stored): (&String, &OnDevices)| {
            let missing = |device| {
                Error::damaged(format!(
                    "the piece of device {device}, of {}, is missing",
                    self.devices
                ))
                .at_key(name)
            };
            let pieces = (0..self.devices)
                .map(|device| stored.pieces.get(&device).cloned().ok_or_else(|| missing(device)));
            let pieces = pieces.collect::<Result<Vec<_>>>()?;
            let rule = rules.find(name).or_else(|| cutter.rule(name));
            Ok(Split { entry: Entry::new(name, pieces[0].clone()), pieces, rule })
        };
        let merged = merge::all(self.by_name.iter().map(split).collect::<Result<_>>()?)?;
        Ok([merged, self.others.clone()].concat())
    }
}

/// What can be known of how the package cut a model.
struct Cutter<'a> {
    pieces: &'a Pieces,
    family: Option<&'a Sharding>,
    /// Whether it followed the family's rules, and did not go layer by layer.
    by_rules: bool,
    head_size: Option<u64>,
    token_embedding: Option<&'a OnDevices>,
}

impl Cutter<'_> {
    fn rule(&self, name: &str) -> Option<MergeRule> {
        let is_tied_bias = || {
            name.strip_suffix(".bias")
                .is_some_and(|layer| self.is_tied_to_the_embedding(&format!("{layer}.weight")))
        };
        let first_piece = |stored: &OnDevices| stored.pieces.values().next().map(Tensor::identity);
        let own = first_piece(&self.pieces.by_name[name]);
        let is_also_unwrapped = || {
            self.pieces.by_name.values().any(|other| !other.wrapped && first_piece(other) == own)
        };
        match self.family {
            Some(family) if family.is_embedding(name) || self.is_tied_to_the_embedding(name) => {
                Some(MergeRule::Axis(1))
            }
            Some(family) if self.by_rules => match family.rule(name) {
                MergeRule::GroupedHeads { .. } => {
                    self.head_size.map(|head_size| MergeRule::GroupedHeads { head_size })
                }
                rule => Some(rule),
            },
            _ if !self.by_rules && !self.pieces.by_name[name].wrapped => {
                Some(MergeRule::Replicated)
            }
            // A tensor is cut by the rule of its first name, and a head may have its bias twice.
            Some(_) if is_also_unwrapped() => Some(MergeRule::Replicated),
            Some(_) if is_tied_bias() => Some(MergeRule::Summed),
            // Only a name tells a Linear, which is cut along axis 0, from an Embedding.
            Some(_) if !name.contains("emb") => Some(MergeRule::Axis(0)),
            _ => None,
        }
    }

    /// A head that is tied to the embedding was cut with it, whatever its own rule says. The tie
    /// does not survive a split into files, but pieces as tall as the vocabulary give it away.
    fn is_tied_to_the_embedding(&self, name: &str) -> bool {
        let shapes = |stored: &OnDevices| {
            stored.pieces.values().map(|piece| piece.shape().to_vec()).collect::<Vec<_>>()
        };
        self.token_embedding.is_some_and(|embedding| {
            self.pieces.by_name.get(name).map(shapes) == Some(shapes(embedding))
        })
    }
}
