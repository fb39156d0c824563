//! What becomes of the settings that go by a layer's number, when layers are dropped or moved.
//!
//! The tables have the names of configs and, after the architecture's, those of GGUFs.

use super::Sheet;
use super::defaults::{ENDING_IN_FULL, FULL, KINDS};
use crate::error::{Error, Result};
use crate::model::Value;

/// Settings that list the numbers of some layers.
#[rustfmt::skip]
const NUMBERS: &[&str] = &[
    "mlp_only_layers", "moe_layers", "full_attn_idxs", "attn_layer_indices", "cross_attention_layers",
    "local_layer_ids", "rope_scaling_layers", "global_attn_idx",
];
/// Settings that count the dense layers at the start.
const LEADING: &[&str] = &[
    "first_k_dense_replace",
    "num_dense_layers",
    "moe_layer_start_index",
    "leading_dense_block_count",
];
/// Settings that single out every nth layer, each with the one for the first of those. With
/// none, it is the nth.
const PERIODS: &[(&str, Option<&str>)] = &[
    ("attn_layer_period", Some("attn_layer_offset")),
    ("expert_layer_period", Some("expert_layer_offset")),
    ("moe_layer_interval", None),
    ("full_attention_interval", None),
    ("interleave_moe_layer_step", None),
    ("rope.skip_interval", None),
];
/// Settings that a list overrules, each with that list.
const OVERRULED: &[(&str, &str)] = &[
    ("full_attention_interval", KINDS),
    ("global_attn_every_n_layers", KINDS),
    ("interleave_moe_layer_step", "moe_layers"),
    ("no_rope_layer_interval", "no_rope_layers"),
    ("attn_layer_offset", "attn_layer_period"),
    ("expert_layer_offset", "expert_layer_period"),
];
/// Parts of the names of lists that have as many items as there are layers only by chance.
#[rustfmt::skip]
const NOT_BY_LAYER: &[&str] = &[
    "architectures", "token", "_limit", "_range", "mlp_multipliers", "ssm_multipliers", "mtp_", "vision_",
    "image_", "attention_types", "dimension_sections", "output_labels",
];
/// Parts of the names of settings that tie what a layer computes to its number or to other layers.
#[rustfmt::skip]
const BINDING: &[&str] = &[
    "layer_idx", "layer_id", "layer_ind", "every_n", "_every", "source_layer", "index_layers", "attn_res",
    "layer_period", "layer_freq", "layer_interval", "layer_step", "end_index", "hash_layer", "ple.layers",
];
/// Parts of the names of those that bind the number of layers too.
const BINDING_ALL: &[&str] = &["shared_layers", "shared_kv", "per_layer_input", "layers_per_stack"];
/// Families whose code computes with a layer's number.
const NUMBER_BOUND: &[&str] = &["diffllama", "minimax", "minimax-01", "zamba", "zamba2"];

/// For each new layer, the model that it is from and its number there.
type Picks<'a> = [(&'a Sheet, u64)];

enum PerLayerKey {
    /// A list with an item for each layer.
    Items,
    /// A string with a letter for each.
    Letters,
    Numbers,
    Overrides,
    Leading,
    Period(Option<&'static str>),
}

impl Sheet {
    fn rule(&self, name: &str, value: &Value) -> Option<PerLayerKey> {
        let is_one_each =
            |len: usize| [self.count, self.count + self.predicting].contains(&(len as u64));
        let period = PERIODS.iter().find(|row| row.0 == name);
        match value {
            _ if self.is_overruled(name) => None,
            Value::List(_) if NUMBERS.contains(&name) => Some(PerLayerKey::Numbers),
            Value::List(_) if NOT_BY_LAYER.iter().any(|part| name.contains(part)) => None,
            Value::List(items) if is_one_each(items.len()) => Some(PerLayerKey::Items),
            Value::Str(text) if name == "hybrid_override_pattern" && is_one_each(text.len()) => {
                Some(PerLayerKey::Letters)
            }
            Value::Map(_) if name == "per_layer_config" => Some(PerLayerKey::Overrides),
            Value::Int(1..) if LEADING.contains(&name) => Some(PerLayerKey::Leading),
            Value::Int(2..) => period.map(|row| PerLayerKey::Period(row.1)),
            _ => None,
        }
    }

    fn is_overruled(&self, name: &str) -> bool {
        OVERRULED.iter().any(|(own, list)| *own == name && self.settings.contains_key(*list))
    }

    pub fn tells_layers_apart(&self) -> bool {
        let has_rule =
            |(name, value): (&String, _)| self.is_on(name) && self.rule(name, value).is_some();
        self.settings.iter().any(has_rule)
    }

    /// The settings that change, but for the number of layers.
    pub fn rearranged(&self, picks: &Picks<'_>) -> Result<Vec<(String, Value)>> {
        let moves_any = (0..).zip(picks).any(|(place, (_, layer))| place != *layer);
        if moves_any && NUMBER_BOUND.contains(&&*self.family) {
            return Err(bound_by(&format!("the code of {}", self.family)));
        }
        let mut changes = Vec::new();
        for (name, value) in &self.settings {
            let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
            let is_every_layer = value.as_u64() == Some(1) && !name.contains("_id");
            let new = match self.rule(name, value) {
                Some(rule) => Some(self.carried(name, rule, picks)?),
                None if !self.is_on(name) || self.is_overruled(name) => None,
                None if has(BINDING_ALL) && !name.starts_with("vocab_size") => {
                    return Err(bound_by(name));
                }
                None if has(BINDING) && moves_any && !is_every_layer => return Err(bound_by(name)),
                None => self.dependent(name, value, picks),
            };
            changes.extend(new.map(|new| (name.clone(), new)));
        }
        if ENDING_IN_FULL.contains(&&*self.family)
            && let Some((sheet, layer)) = picks.last()
            && sheet.in_layer(KINDS, *layer).and_then(Value::as_str) != Some(FULL)
        {
            let message = format!(
                "layer {layer} cannot be the last, since transformers would give it full attention"
            );
            return Err(
                Error::unsupported(message).with_help("end with a layer that has full attention")
            );
        }
        Ok(changes)
    }

    fn carried(&self, name: &str, rule: PerLayerKey, picks: &Picks<'_>) -> Result<Value> {
        let lacking =
            || Error::invalid(format!("only some of the models have a {name} for each layer"));
        let placed = || (0u64..).zip(picks).map(|(place, (sheet, layer))| (place, *sheet, *layer));
        Ok(match rule {
            PerLayerKey::Items => {
                let items =
                    picks.iter().map(|(sheet, layer)| sheet.list(name)?.get(*layer as usize));
                let items: Vec<&Value> = items.collect::<Option<_>>().ok_or_else(lacking)?;
                let predicting =
                    self.list(name).unwrap_or_default().iter().skip(self.count as usize);
                Value::List(items.into_iter().chain(predicting).cloned().collect())
            }
            PerLayerKey::Letters => {
                let letter = |(sheet, layer): &(&Sheet, u64)| {
                    sheet.settings.get(name)?.as_str()?.chars().nth(*layer as usize)
                };
                Value::text(
                    &picks.iter().map(letter).collect::<Option<String>>().ok_or_else(lacking)?,
                )
            }
            PerLayerKey::Numbers => {
                let listed = placed().filter(|(_, sheet, layer)| {
                    sheet
                        .list(name)
                        .unwrap_or_default()
                        .iter()
                        .any(|it| it.as_u64() == Some(*layer))
                });
                Value::sizes(&Vec::from_iter(listed.map(|(place, ..)| place)))
            }
            PerLayerKey::Overrides => Value::map(placed().filter_map(|(place, sheet, layer)| {
                Some((Value::text(&place.to_string()), sheet.overrides(layer)?.clone()))
            })),
            PerLayerKey::Leading => {
                let is_dense = |(sheet, layer): &&(&Sheet, u64)| Some(*layer) < sheet.whole(name);
                let leading = picks.iter().take_while(is_dense).count();
                if let Some((_, layer)) = picks[leading..].iter().find(is_dense) {
                    return Err(Error::unsupported(format!(
                        "layer {layer} is dense, and by {name} such layers come before those with experts"
                    )));
                }
                Value::Int(leading as i64)
            }
            PerLayerKey::Period(offset) => {
                let period = self.whole(name).unwrap_or(1);
                let first =
                    offset.map_or(Some(period - 1), |offset| self.whole(offset)).unwrap_or(0);
                let stands_out = |layer: u64| layer % period == first;
                let misplaced =
                    placed().find(|(place, _, layer)| stands_out(*place) != stands_out(*layer));
                if let Some((place, _, layer)) = misplaced {
                    return Err(Error::unsupported(format!(
                        "layer {layer} cannot become layer {place}, since one in every {period} is of another kind ({name})"
                    ))
                    .with_help(format!("drop or repeat whole groups of {period} layers")));
                }
                Value::integer(period.into())
            }
        })
    }

    /// A setting that is no list of layers, and that must change with them all the same.
    fn dependent(&self, name: &str, value: &Value, picks: &Picks<'_>) -> Option<Value> {
        match name {
            // MiniCPM divides it by the root of the number of layers.
            "scale_depth" => Some(Value::Float(
                value.number()? * (picks.len() as f64 / self.count as f64).sqrt(),
            )),
            // GPT-Neo has groups of kinds, each with how often it is repeated.
            "attention_types" => {
                let kinds = self.carried("attention_layers", PerLayerKey::Items, picks).ok()?;
                Some(Value::List([Value::List([kinds, Value::Int(1)].into())].into()))
            }
            // Its list may have been worked out from a greater step.
            "decoder_sparse_step" => Some(value.clone()),
            _ => None,
        }
    }
}

fn bound_by(cause: &str) -> Error {
    Error::unsupported(format!(
        "these layers cannot be rearranged: by {cause}, what one computes depends on its place"
    ))
}
