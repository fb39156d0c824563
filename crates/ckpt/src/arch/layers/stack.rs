//! The list of modules that is a model's layers.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;

use super::Sheet;
use crate::arch::{Config, Place};
use crate::error::{Error, Result};
use crate::model::{Entry, key};
use crate::text::some_of;
use crate::wording::{Setting, text};

/// Parts of the names of the models that sit beside a language model.
const OTHER_MODELS: &[&str] =
    &["vision", "visual", "audio", "speech", "projector", "connector", "resampler", "mtp"];

pub struct Stack {
    /// The key of the list, such as `model.layers`.
    pub name: String,
    /// How many layers the model computes with. Those that predict further tokens come after them.
    pub count: u64,
}

pub(super) fn is_of_another_model(stack: &str) -> bool {
    OTHER_MODELS.iter().any(|part| stack.contains(part))
}

impl Stack {
    /// The layers that `config` counts, or with none, the only long list among `entries`.
    pub fn of(config: Option<&Config>, entries: &[Entry]) -> Result<Self> {
        if config.is_some_and(|config| config.is_on("is_encoder_decoder")) {
            return Err(Error::unsupported(
                "an encoder and a decoder each have layers of their own",
            ));
        }
        let sheet = config.map(Sheet::of_config).transpose()?.flatten();
        Self::counted_by(sheet.as_ref(), entries)
    }

    pub(in crate::arch) fn counted_by(sheet: Option<&Sheet>, entries: &[Entry]) -> Result<Self> {
        // For each list, one more than its highest number, and how many tensors it has.
        let mut lists = IndexMap::<&str, (u64, usize)>::new();
        for (stack, layer, _) in entries.iter().filter_map(|entry| Place::split(&entry.name)) {
            let (length, tensors) = lists.entry(stack).or_default();
            *length = layer.saturating_add(1).max(*length);
            *tensors += 1;
        }
        if lists.keys().any(|name| !is_of_another_model(name)) {
            lists.retain(|name, _| !is_of_another_model(name));
        }
        let all = some_of(lists.iter().map(|(name, (length, _))| format!("{length} in {name}")), 4);
        lists.retain(|_, (length, tensors)| match sheet {
            Some(sheet) => (sheet.count..=sheet.count + sheet.predicting).contains(length),
            None => *tensors * 10 >= entries.len(),
        });
        match (&Vec::from_iter(lists)[..], sheet) {
            ([(name, (length, _))], _) => Ok(Self {
                name: (*name).to_owned(),
                count: sheet.map_or(*length, |sheet| sheet.count),
            }),
            ([], Some(sheet)) if !all.is_empty() => Err(Error::invalid(format!(
                "it is said to have {} layers, and the tensors have {all}",
                sheet.count
            ))),
            ([], _) => Err(Error::invalid("its tensors are in no numbered list of layers")),
            _ => Err(Error::invalid(format!("it has several lists of layers: {all}"))
                .with_help(text!("pick one model with {}", Setting::Root))),
        }
    }

    /// The number of the layer that the tensor `name` is in. It is `count` or more for a layer that
    /// predicts further tokens.
    pub fn layer_of(&self, name: &str) -> Option<u64> {
        Place::split(name).filter(|(stack, ..)| *stack == self.name).map(|(_, layer, _)| layer)
    }

    /// The name that a tensor of a layer has in layer `to`.
    pub fn renumbered(&self, name: &str, to: u64) -> String {
        let Some(layer) = Place::layer_name(name) else { return name.to_owned() };
        let before = layer.trim_end_matches(|letter: char| letter.is_ascii_digit());
        format!("{before}{to}{}", &name[layer.len()..])
    }

    /// Fails if a layer that is picked has no tensors. Unless a setting says which layer is of
    /// which kind, also if it has other tensors than the layer whose place it takes.
    pub fn require_movable(
        &self,
        entries: &[Entry],
        picks: &[u64],
        told_apart: bool,
    ) -> Result<()> {
        let mut kinds = BTreeMap::<u64, BTreeSet<(String, &[u64])>>::new();
        for entry in entries {
            if let Some(layer) = self.layer_of(&entry.name) {
                let kind = (key::kind(&entry.name), entry.tensor.shape());
                kinds.entry(layer).or_default().insert(kind);
            }
        }
        for (place, layer) in (0..).zip(picks) {
            let Some(own) = kinds.get(layer) else {
                return Err(Error::invalid(format!("layer {layer} has no tensors")));
            };
            let expected = kinds.get(&self.count.saturating_sub(1).min(place));
            let difference = expected.and_then(|it| it.symmetric_difference(own).next());
            if !told_apart && let Some((name, _)) = difference {
                return Err(Error::unsupported(format!(
                    "layer {layer} cannot become layer {place}: they differ in {name}, and no setting that ckpt knows says which layer is of which kind"
                )));
            }
        }
        Ok(())
    }
}
