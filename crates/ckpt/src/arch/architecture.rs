//! The model's shape: from GGUF's keys or a config where there is one, and else from the tensors.

use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;
use serde::Serialize;

use super::llama_cpp::tokenizer_keys::TOKENS;
use super::sizes::SIZES;
use super::{Family, Place, llama_cpp, meta, names};
use crate::model::{Entry, Value};

/// A model's family and sizes.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Architecture {
    /// Such as `llama`.
    pub family: Option<String>,
    /// What the model calls itself, or its class.
    pub name: Option<String>,
    /// The number of layers.
    pub layers: Option<u64>,
    /// The size of the residual stream.
    pub width: Option<u64>,
    /// Attention heads.
    pub heads: Option<u64>,
    /// Key and value heads.
    pub kv_heads: Option<u64>,
    /// The size inside a feed-forward block.
    pub feed_forward: Option<u64>,
    /// Experts in a layer.
    pub experts: Option<u64>,
    /// Experts that one token uses.
    pub experts_used: Option<u64>,
    /// The longest sequence.
    pub context: Option<u64>,
    /// The size of the vocabulary.
    pub vocabulary: Option<u64>,
    /// The numbered lists of modules that hold most of the tensors.
    pub stacks: Vec<LayerStack>,
    /// Whether this comes from the tensors' names and shapes, for want of a config.
    pub inferred: bool,
}

/// A numbered list of modules, such as `model.layers`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerStack {
    /// The key of the list.
    pub name: String,
    /// How many modules it has.
    pub layers: u64,
}

impl Architecture {
    /// `keys` are the values at the top of the model's first file.
    pub(crate) fn of(keys: Option<&Value>, config: Option<&Value>, entries: &[Entry]) -> Self {
        let stacks = large_stacks(entries);
        let found = keys
            .and_then(Self::from_gguf)
            .or_else(|| config.and_then(Self::from_config))
            .unwrap_or_else(|| Self::from_tensors(entries, &stacks));
        Self { stacks, ..found }
    }

    pub(super) fn from_gguf(root: &Value) -> Option<Self> {
        let family = llama_cpp::architecture(root)?;
        let name = root.child("general.name").and_then(Value::as_str).map(str::to_owned);
        let mut found = Self { family: Some(family.to_owned()), name, ..Self::default() };
        for size in SIZES {
            let stated = root.child(&size.key_in(family));
            *(size.field)(&mut found) = stated.and_then(Value::as_u64).filter(|&size| size > 0);
        }
        let tokens = root.child(TOKENS).and_then(Value::list_len);
        found.vocabulary = found.vocabulary.or(tokens.map(|count| count as u64));
        Some(found)
    }

    fn from_config(config: &Value) -> Option<Self> {
        let text = |path| config.at(path).and_then(Value::as_str).map(str::to_owned);
        let name = text("architectures.0").or_else(|| text("_class_name"));
        let mut found = Self { family: text("model_type"), name, ..Self::default() };
        // A multimodal model keeps its language model's sizes one level down.
        let sections = [config.child("text_config"), Some(config)];
        for size in SIZES {
            *(size.field)(&mut found) =
                sections.iter().flatten().find_map(|section| size.in_section(section));
        }
        let knows_a_size = SIZES.iter().any(|size| (size.get)(&found).is_some());
        (knows_a_size || found.family.is_some() || found.name.is_some()).then_some(found)
    }

    fn from_tensors(entries: &[Entry], stacks: &[LayerStack]) -> Self {
        let Some(layers) = stacks.iter().map(|stack| stack.layers).max() else {
            return Self::default();
        };
        let width = commonest_matrix_side(entries);
        let shape_of = |end: &str| {
            entries.iter().find(|entry| entry.name.ends_with(end)).map(|entry| entry.tensor.shape())
        };
        let rows = |is_one: fn(&str) -> bool| {
            let named = entries.iter().filter(|entry| is_one(&entry.name));
            let mut shapes = named.map(|entry| entry.tensor.shape());
            shapes.find(|shape| shape.len() == 2 && Some(shape[1]) == width).map(|shape| shape[0])
        };
        let family = Family::by_signs(entries.iter().map(|entry| &*entry.name));
        let family = meta::model_type_of(entries).or(family.map(|family| family.model_type));
        // Llama rotates all of a head, with one frequency for each pair of values.
        let head_size = match (family, shape_of(".inv_freq")) {
            (Some("llama"), Some([frequencies, ..])) => frequencies.checked_mul(2),
            _ => None,
        };
        let heads = |end| shape_of(end)?.first()?.checked_div(head_size?);
        let mask = entries.iter().find_map(|entry| match entry.tensor.shape() {
            &[1, 1, rows, columns] if rows == columns && entry.name.ends_with(".bias") => {
                Some(rows)
            }
            _ => None,
        });
        let experts: HashSet<u64> =
            entries.iter().filter_map(|entry| Place::expert(&entry.name)).collect();
        Self {
            family: family.map(str::to_owned),
            layers: Some(layers),
            width,
            heads: heads("q_proj.weight"),
            kv_heads: heads("k_proj.weight"),
            experts: Some(experts.len() as u64).filter(|&count| count > 0),
            context: rows(names::is_position_embedding).or(mask),
            vocabulary: rows(names::is_token_embedding),
            inferred: true,
            ..Self::default()
        }
    }

    pub(crate) fn active_parameters(&self, all: u64, entries: &[&Entry]) -> Option<u64> {
        let experts = self.experts?;
        let used = self.experts_used?;
        let in_experts = entries
            .iter()
            .filter(|entry| names::is_expert(&entry.name))
            .map(|entry| entry.tensor.element_count());
        let in_experts =
            Some(in_experts.fold(0, u64::saturating_add)).filter(|&count| count > 0)?;
        Some(all - in_experts / experts * experts.checked_sub(used)?)
    }
}

/// The stacks that each have a tenth of the tensors or more.
fn large_stacks(entries: &[Entry]) -> Vec<LayerStack> {
    let mut stacks = IndexMap::<&str, (HashSet<u64>, usize), FixedState>::default();
    for (stack, layer, rest) in entries.iter().filter_map(|entry| Place::split(&entry.name)) {
        if !stack.is_empty() && !rest.is_empty() {
            let (layers, tensors) = stacks.entry(stack).or_default();
            layers.insert(layer);
            *tensors += 1;
        }
    }
    stacks
        .into_iter()
        .filter(|(_, (_, tensors))| tensors * 10 >= entries.len())
        .map(|(name, (layers, _))| LayerStack {
            name: name.to_owned(),
            layers: layers.len() as u64,
        })
        .collect()
}

/// Nearly every matrix of a transformer reads from or writes to the residual stream.
fn commonest_matrix_side(entries: &[Entry]) -> Option<u64> {
    let matrices: Vec<&[u64]> =
        entries.iter().map(|entry| entry.tensor.shape()).filter(|shape| shape.len() == 2).collect();
    let mut counts = HashMap::<u64, usize>::default();
    for shape in &matrices {
        shape
            .iter()
            .take(if shape[0] == shape[1] { 1 } else { 2 })
            .for_each(|&side| *counts.entry(side).or_default() += 1);
    }
    // An adapter's rank is in every matrix too, and says nothing of the model.
    let is_adapter = names::are_of_an_adapter(entries);
    let (side, count) = counts.into_iter().max_by_key(|&(side, count)| (count, side))?;
    (matrices.len() >= 4 && count * 4 >= matrices.len() * 3 && !is_adapter).then_some(side)
}
