//! One rank's optimizer state, under the keys that each of DeepSpeed's optimizers uses.

use crate::error::{Error, Result};
use crate::layout::File;
use crate::model::{Tensor, Value};

/// For stages 1 and 2, for stage 3, and for mixed precision without ZeRO.
pub const MASTERS: [&str; 3] =
    ["single_partition_of_fp32_groups", "fp32_flat_groups", "fp32_groups_flat"];
pub const INNER_OPTIMIZER: [&str; 2] = ["base_optimizer_state", "optimizer_state_dict"];

#[derive(Clone, Copy)]
pub struct Rank<'a> {
    pub file: &'a File,
    pub fields: &'a Value,
}

impl<'a> Rank<'a> {
    /// The state in an optimizer file, or without ZeRO, in the model file.
    pub fn of(file: &'a File) -> Result<Self> {
        let fields =
            ["optimizer_state_dict", "optimizer"].iter().filter_map(|key| file.root().child(key));
        let rank =
            fields.map(|fields| Self { file, fields }).find(|rank| !rank.masters().is_empty());
        rank.ok_or_else(|| {
            Error::unsupported("it has no fp32 master weights").in_file(&file.location).with_help(
                "the model may have been trained in fp32, or by an optimizer that is not known",
            )
        })
    }

    fn either(&self, keys: &[&str]) -> Option<&'a Value> {
        keys.iter().find_map(|key| self.fields.child(key))
    }

    /// The stage is an enum, called with its number. BF16_Optimizer states none.
    pub fn stage(&self) -> Option<u64> {
        self.fields.child("zero_stage").and_then(|stage| stage.child("0").unwrap_or(stage).as_u64())
    }

    /// How many ranks each group is cut over. Stage 3 has one number for all.
    pub fn partition_counts(&self) -> Vec<u64> {
        let counts = self.fields.child("partition_count");
        counts
            .and_then(|counts| counts.as_sizes().or_else(|| Some(vec![counts.as_u64()?])))
            .unwrap_or_default()
    }

    pub fn masters(&self) -> &'a [Value] {
        self.either(&MASTERS).and_then(Value::as_list).unwrap_or_default()
    }

    pub fn master(&self, group: usize) -> Result<Tensor> {
        let flat = self.masters().get(group).and_then(Value::as_tensor);
        flat.cloned()
            .ok_or_else(|| self.file.damaged(format!("it has no master weights for group {group}")))
    }

    /// The inner optimizer's state for a group. An elastic checkpoint has a plain list of them.
    pub fn state(&self, group: usize) -> Option<&'a Value> {
        let inner = self.either(&INNER_OPTIMIZER)?;
        inner.child("state").unwrap_or(inner).child(&group.to_string())
    }

    /// Whether the rank's own list of its pieces, if it keeps one, has `len` elements of a parameter.
    pub fn lists(&self, group: usize, name: &str, len: u64) -> bool {
        let listed = self
            .fields
            .at(&format!("param_slice_mappings.{group}"))
            .filter(|listed| !listed.entries().is_empty());
        // A piece is a dataclass, and in older releases a named tuple.
        let len_of = |piece: &Value| piece.child("numel").or(piece.child("0"))?.as_u64();
        listed.is_none_or(|listed| listed.child(name).and_then(len_of) == Some(len))
    }

    /// What `parameter_alignment` puts after each parameter of a group.
    pub fn gaps(&self, group: usize) -> Option<Vec<u64>> {
        self.fields.child("param_alignment_paddings")?.as_list()?.get(group)?.as_sizes()
    }

    pub fn step(&self) -> Option<u64> {
        self.state(0)
            .and_then(|state| state.child("step"))
            .or(self.fields.child("base_optimizer_state_step"))?
            .counter()
    }

    pub fn learning_rate(&self) -> Option<&'a Value> {
        self.either(&INNER_OPTIMIZER)?.at("param_groups.0.lr")
    }

    pub fn moment(&self, group: usize, field: &str) -> Result<Tensor> {
        let flat = self.state(group).and_then(|state| state.child(field)?.as_tensor());
        flat.cloned()
            .ok_or_else(|| self.file.damaged(format!("it has no {field} for group {group}")))
    }
}
