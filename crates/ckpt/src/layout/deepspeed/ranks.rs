//! One rank's optimizer state, under the keys that each of DeepSpeed's optimizers uses.

use indexmap::IndexMap;

use crate::error::Result;
use crate::layout::File;
use crate::model::{Tensor, Value};
use crate::text::some_of;

/// For stages 1 and 2, for stage 3, and for mixed precision without ZeRO.
const MASTERS: [&str; 3] =
    ["single_partition_of_fp32_groups", "fp32_flat_groups", "fp32_groups_flat"];
const INNER_OPTIMIZER: [&str; 2] = ["base_optimizer_state", "optimizer_state_dict"];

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
            file.damaged("it has no fp32 master weights")
                .with_help("the model may have been trained in fp32")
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

    pub fn step(&self) -> Option<u64> {
        self.state(0)
            .and_then(|state| state.child("step"))
            .or(self.fields.child("base_optimizer_state_step"))?
            .counter()
    }

    pub fn moment(&self, group: usize, field: &str) -> Result<Tensor> {
        let flat = self.state(group).and_then(|state| state.child(field)?.as_tensor());
        flat.cloned()
            .ok_or_else(|| self.file.damaged(format!("it has no {field} for group {group}")))
    }
}

/// What moves on with every step and is the same on every rank: the step, and all of it in words.
fn moment_in_training(file: &File) -> (Option<u64>, String) {
    let Ok(rank) = Rank::of(file) else {
        let step = file.root().child("global_steps").and_then(Value::counter);
        return (step, some_of(step.map(|step| format!("global_steps {step}")), 1));
    };
    let step = rank.step();
    let rate = rank.either(&INNER_OPTIMIZER).and_then(|inner| inner.at("param_groups.0.lr"));
    let others =
        [("loss-scaler step", rank.fields.at("loss_scaler.cur_iter")), ("learning rate", rate)];
    let others =
        others.into_iter().filter_map(|(name, value)| Some(format!("{name} {}", value?.number()?)));
    (step, some_of(step.map(|step| format!("step {step}")).into_iter().chain(others), 3))
}

/// No file holds a checksum or the name of its save, so the ranks are compared with each other.
pub fn require_one_step(files: &[&File], global_steps: Option<u64>) -> Result<()> {
    let mut by_moment = IndexMap::<_, Vec<&File>>::new();
    files.iter().for_each(|file| by_moment.entry(moment_in_training(file)).or_default().push(file));
    // Most ranks are right; in a tie, those that are nearest to the model file.
    let distance =
        |step: &Option<u64>| step.zip(global_steps).map(|(step, global)| step.abs_diff(global));
    by_moment
        .sort_by_cached_key(|(step, _), files| (std::cmp::Reverse(files.len()), distance(step)));
    match (by_moment.first(), by_moment.get_index(1)) {
        (Some(((_, usual), most)), Some(((_, odd), few))) => {
            Err(few[0].mixed_steps(odd, most[0], usual))
        }
        _ => Ok(()),
    }
}
