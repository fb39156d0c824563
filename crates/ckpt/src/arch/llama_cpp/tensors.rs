//! Which of a GGUF's tensors each slot becomes, and how, in both directions.

use ckpt_numeric::DType;
use indexmap::IndexMap;

use super::changes::{Direction, Heads, WeightChange, swap_row_axes, unblocked};
use super::model::Convertible;
use super::names::{LAYERS, MODULES};
use crate::arch::Anatomy;
use crate::arch::slots::Slot;
use crate::arch::transformers::{stack, unstack};
use crate::error::{Error, Result};
use crate::model::{Tensor, key};
use crate::transform::elementwise::cast;

/// The roles that are no plain module to both, with the names of the tensors that they become.
const WHOLE_NAMES: &[(&str, &[&str])] = &[
    ("attention_sinks", &["attn_sinks.weight"]),
    ("latent_key_value_up", &["attn_k_b.weight", "attn_v_b.weight"]),
    ("linear_inputs", &["attn_qkv.weight", "attn_gate.weight"]),
    ("linear_decay", &["ssm_a"]),
    ("linear_step_bias", &["ssm_dt.bias"]),
    ("layer_gain", &["layer_output_scale.weight"]),
    ("router_gain", &["ffn_gate_inp.scale"]),
    ("experts_gain", &["ffn_down_exps.scale"]),
    ("fused_gate_up", &["ffn_gate_up_exps.weight"]),
    ("fused_down", &["ffn_down_exps.weight"]),
    ("router_correction", &["exp_probs_b.bias"]),
    ("experts_gate_up", &["ffn_gate_exps.weight", "ffn_up_exps.weight"]),
    ("experts_gate_up_bias", &["ffn_gate_exps.bias", "ffn_up_exps.bias"]),
    ("experts_down", &["ffn_down_exps.weight"]),
    ("experts_down_bias", &["ffn_down_exps.bias"]),
];

/// All the tensors that a config implies, as transformers saves them and as a GGUF has them.
pub(super) struct Links {
    pub all: Vec<GgufLink>,
    /// What llama.cpp has no use for.
    pub left_out: Vec<Slot>,
    changes: &'static [WeightChange],
    heads: Heads,
}

pub(super) struct GgufLink {
    pub role: &'static str,
    /// One, or one for each expert.
    pub slots: Vec<Slot>,
    /// The GGUF's: one, or two where the slot is cut apart.
    pub names: Vec<String>,
}

impl Links {
    pub fn of(anatomy: &Anatomy) -> Result<Self> {
        let Convertible { counterpart, settings, .. } = Convertible::of(anatomy)?;
        let mut by_names = IndexMap::<Vec<String>, Vec<Slot>>::new();
        let mut left_out = Vec::new();
        for slot in anatomy.slots()?.unwrap_or_default() {
            match counterpart.left_out.get(slot.role) {
                Some(formula) if settings.work_out(formula)?.is_true() => left_out.push(slot),
                _ => by_names.entry(names_of(&slot, &counterpart.modules)?).or_default().push(slot),
            }
        }
        let link = |(names, slots): (_, Vec<Slot>)| GgufLink { role: slots[0].role, slots, names };
        Ok(Self {
            all: by_names.into_iter().map(link).collect(),
            left_out,
            changes: counterpart.changes.as_deref().unwrap_or_default(),
            heads: Heads::of(&settings)?,
        })
    }

    /// From a tensor for each of the link's slots to one for each of its names, or back.
    pub fn make(
        &self,
        link: &GgufLink,
        given: &[Tensor],
        direction: Direction,
    ) -> Result<Vec<Tensor>> {
        let made = match direction {
            Direction::ToGguf => self.store(link, given),
            Direction::Back => self.load(link, given),
        };
        made.map_err(|error| error.at_key(&link.names[0]))
    }

    /// A LoRA's two factors, [rank, inputs] and [outputs, rank], as they fit the GGUF's weight.
    pub fn make_factors(&self, link: &GgufLink, [down, up]: [Tensor; 2]) -> Result<[Tensor; 2]> {
        // PEFT's factors have the outputs first, however the weight is stored.
        let changes = || self.changes.iter().filter(|change| **change != WeightChange::Transposed);
        let make = |factor, change: &WeightChange| {
            change.make(factor, link.role, self.heads, Direction::ToGguf)
        };
        // Only in this role do columns move, and not rows.
        Ok(match link.role {
            "linear_output" => [changes().try_fold(down, make)?, up],
            _ => [down, changes().try_fold(up, make)?],
        })
    }

    fn store(&self, link: &GgufLink, saved: &[Tensor]) -> Result<Vec<Tensor>> {
        if link.is_stacked() {
            return Ok(vec![stack(&of_one_dtype(saved)?)?]);
        }
        let make = |tensor, change: &WeightChange| {
            change.make(tensor, link.role, self.heads, Direction::ToGguf)
        };
        let tensor = self.changes.iter().try_fold(saved[0].clone(), make)?;
        // MXFP4 is published with the outputs first.
        let is_packed = tensor.dtype() == DType::MXFP4;
        match (link.role, tensor.shape()) {
            ("latent_key_value_up", &[rows, rank]) => {
                let Heads { of_queries: heads, latent_key_size: key_size, .. } = self.heads;
                let size = rows / heads.max(1);
                let by_head = unblocked(&tensor)?.cut(0, &[heads, size, rank])?;
                let keys = by_head.narrow(1, 0, key_size)?.permuted(&[0, 2, 1])?;
                Ok(vec![keys, by_head.narrow(1, key_size, size.saturating_sub(key_size))?])
            }
            ("linear_inputs", &[rows, width]) => {
                let gates =
                    self.heads.of_linear_values.saturating_mul(self.heads.linear_value_size);
                let others = rows.saturating_sub(gates);
                Ok(vec![
                    tensor.cut(0, &[others, width])?,
                    tensor.cut(others * width, &[gates, width])?,
                ])
            }
            ("experts_gate_up", &[experts, both, inputs]) if is_packed => {
                let rows = tensor.cut(0, &[experts * both, inputs])?;
                let apart = swap_row_axes(&rows, [1, experts * both / 2, 2])?;
                unstack(&apart.cut(0, &[2, experts, both / 2, inputs])?)
            }
            ("experts_gate_up", &[experts, inputs, both]) => {
                unstack(&tensor.cut(0, &[experts, inputs, both / 2, 2])?.permuted(&[3, 0, 2, 1])?)
            }
            ("experts_gate_up_bias", &[experts, both]) => {
                unstack(&tensor.cut(0, &[experts, both / 2, 2])?.permuted(&[2, 0, 1])?)
            }
            ("experts_down", _) if !is_packed => Ok(vec![tensor.permuted(&[0, 2, 1])?]),
            ("convolution" | "linear_convolution", &[channels, 1, kernel]) => {
                Ok(vec![tensor.cut(0, &[channels, kernel])?])
            }
            _ => Ok(vec![tensor]),
        }
    }

    fn load(&self, link: &GgufLink, stored: &[Tensor]) -> Result<Vec<Tensor>> {
        if link.is_stacked() {
            return unstack(&stored[0]);
        }
        let shape = &link.slots[0].shape;
        let plain = || of_one_dtype(&stored.iter().map(unblocked).collect::<Result<Vec<_>>>()?);
        let tensor = match link.role {
            "latent_key_value_up" => {
                let parts = plain()?;
                Tensor::concat(&[parts[0].permuted(&[0, 2, 1])?, parts[1].clone()], 1)?
            }
            "linear_inputs" => Tensor::concat(&plain()?, 0)?,
            "experts_gate_up" => stack(&plain()?)?.permuted(&[1, 3, 2, 0])?,
            "experts_gate_up_bias" => stack(&plain()?)?.permuted(&[1, 2, 0])?,
            "experts_down" => plain()?[0].permuted(&[0, 2, 1])?,
            _ => stored[0].clone(),
        };
        let undo = |tensor, change: &WeightChange| {
            change.make(tensor, link.role, self.heads, Direction::Back)
        };
        let tensor = self.changes.iter().rev().try_fold(tensor, undo)?;
        // What was cut apart has further axes, and the converter drops those of size 1.
        let is_reshaped = link.names.len() > 1 || shape.contains(&1);
        let fits = shape.iter().copied().fold(1, u64::saturating_mul) == tensor.element_count();
        Ok(vec![if is_reshaped && fits { tensor.cut(0, shape)? } else { tensor }])
    }
}

impl GgufLink {
    /// Whether each expert has a slot, and the GGUF one tensor for them all.
    pub fn is_stacked(&self) -> bool {
        self.role.starts_with("expert_")
    }
}

/// `own` has the modules that the family calls otherwise than most do.
fn names_of(slot: &Slot, own: &IndexMap<String, String>) -> Result<Vec<String>> {
    let layer = slot.layer.map(|layer| format!("{LAYERS}.{layer}")).unwrap_or_default();
    if let Some((_, names)) = WHOLE_NAMES.iter().find(|(role, _)| *role == slot.role) {
        return Ok(names.iter().map(|name| key::join(&layer, name)).collect());
    }
    let usual = MODULES.iter().find(|(role, _)| *role == slot.role).map(|(_, module)| *module);
    let module = own.get(slot.role).map(String::as_str).or(usual);
    let module = module
        .ok_or_else(|| Error::unsupported("llama.cpp has no place for it").at_key(&slot.name))?;
    let leaf = key::split_leaf(&slot.name).1;
    Ok(vec![key::join(&layer, &key::join(module, leaf))])
}

/// As they are, if they are of one dtype, and otherwise as F32.
pub(super) fn of_one_dtype(tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    match tensors.iter().all(|tensor| tensor.dtype() == tensors[0].dtype()) {
        true => Ok(tensors.to_vec()),
        false => tensors.iter().map(|tensor| cast(tensor, DType::F32)).collect(),
    }
}
