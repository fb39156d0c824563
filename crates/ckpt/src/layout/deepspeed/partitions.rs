//! The ranks' optimizer files, and the parameters that are cut from their flat groups.
//!
//! In stages 1 and 2, a group is its parameters end to end, padded at the end to a multiple of
//! twice the number of ranks, and then cut into equal parts. A parameter can straddle ranks.

use indexmap::IndexMap;

use super::model::{Group, ModelState};
use super::names::Names;
use crate::error::{Error, Note, Result};
use crate::layout::{File, Tensors};
use crate::model::{Entry, Tensor, Value, element_count, key};
use crate::text::some_of;

const MASTERS: &str = "single_partition_of_fp32_groups";

pub struct Partitions<'a> {
    pub stage: u64,
    ranks: Vec<Rank<'a>>,
    groups: Vec<Group>,
}

struct Rank<'a> {
    file: &'a File,
    zero: &'a Value,
}

impl<'a> Rank<'a> {
    fn of(file: &'a File) -> Result<Self> {
        let zero = file
            .root()
            .child("optimizer_state_dict")
            .ok_or_else(|| file.damaged("it has no `optimizer_state_dict`"))?;
        Ok(Self { file, zero })
    }

    fn world_size(&self) -> Option<u64> {
        let count = self.zero.child("partition_count")?;
        count.as_u64().or_else(|| count.as_sizes()?.into_iter().max())
    }

    fn master(&self, group: usize) -> Result<Tensor> {
        let flat =
            self.zero.child(MASTERS).and_then(|groups| groups.as_list()?.get(group)?.as_tensor());
        flat.cloned()
            .ok_or_else(|| self.file.damaged(format!("it has no master weights for group {group}")))
    }

    /// The inner optimizer's state for a group. An elastic checkpoint has a plain list of them.
    fn state(&self, group: usize) -> Option<&'a Value> {
        let inner = self.zero.child("base_optimizer_state")?;
        inner.child("state").unwrap_or(inner).child(&group.to_string())
    }

    /// What moves on with every step and is the same on every rank, as words.
    fn moment_in_training(&self) -> (Option<u64>, String) {
        let step = self
            .state(0)
            .and_then(|state| state.child("step"))
            .or(self.zero.child("base_optimizer_state_step"));
        let step = step.and_then(Value::counter);
        let others = ["loss_scaler.cur_iter", "base_optimizer_state.param_groups.0.lr"];
        let others = others.iter().filter_map(|path| {
            Some(format!("{} {}", path.rsplit('.').next()?, self.zero.at(path)?.number()?))
        });
        (step, some_of(step.map(|step| format!("step {step}")).into_iter().chain(others), 3))
    }
}

impl<'a> Partitions<'a> {
    pub fn of(files: &'a [File], names: &Names, model: &ModelState<'_>) -> Result<Self> {
        let ranks = files.iter().map(Rank::of).collect::<Result<Vec<_>>>()?;
        let world_size = ranks
            .first()
            .and_then(Rank::world_size)
            .or(model.counter("dp_world_size"))
            .unwrap_or(1);
        names.require_ranks(world_size.max(1))?;
        if let Some(other) = ranks.iter().find(|rank| rank.world_size() != ranks[0].world_size()) {
            return Err(other.file.damaged(format!(
                "it is from a run with another number of ranks than {world_size}"
            )));
        }
        require_one_step(&ranks, model.counter("global_steps"))?;
        // The stage is an enum, called with its number. BF16_Optimizer states none, and is stage 1.
        let stage = ranks[0]
            .zero
            .child("zero_stage")
            .and_then(|stage| stage.child("0").unwrap_or(stage).as_u64());
        Ok(Self { stage: stage.unwrap_or(1), ranks, groups: model.groups()? })
    }

    pub fn masters(&self) -> Result<IndexMap<String, Tensor>> {
        let mut masters = IndexMap::new();
        for group in 0..self.groups.len() {
            let parts =
                self.ranks.iter().map(|rank| rank.master(group)).collect::<Result<Vec<_>>>()?;
            masters.extend(self.cut(group, &parts)?);
        }
        Ok(masters)
    }

    /// Every flat tensor of the inner optimizer, cut as the masters are.
    pub fn moments(&self) -> Result<Tensors> {
        let mut tensors = Tensors::default();
        for group in 0..self.groups.len() {
            let fields = self.ranks[0].state(group).map(Value::entries).unwrap_or_default();
            for (field, _) in fields
                .iter()
                .filter(|(_, value)| value.as_tensor().is_some_and(|flat| !flat.shape().is_empty()))
            {
                let field = field.as_key();
                let part = |rank: &Rank<'_>| {
                    let flat = rank.state(group).and_then(|state| state.child(&field)?.as_tensor());
                    flat.cloned().ok_or_else(|| {
                        rank.file.damaged(format!("it has no {field} for group {group}"))
                    })
                };
                match self.cut(group, &self.ranks.iter().map(part).collect::<Result<Vec<_>>>()?) {
                    Ok(cut) => tensors.entries.extend(cut.into_iter().map(|(name, tensor)| Entry::new(key::join(&name, &field), tensor))),
                    Err(_) => tensors.notes.push(Note::new(format!(
                        "left out {field} of group {group}, which has not one value for each weight (--view stored has it)"
                    ))),
                }
            }
        }
        Ok(tensors)
    }

    fn cut(&self, group: usize, parts: &[Tensor]) -> Result<Vec<(String, Tensor)>> {
        let gaps = self.ranks[0]
            .zero
            .child("param_alignment_paddings")
            .and_then(|gaps| gaps.as_list()?.get(group)?.as_sizes());
        let (mut starts, mut end) = (Vec::new(), 0u64);
        for (at, (_, shape)) in self.groups[group].iter().enumerate() {
            starts.push(end);
            let gap = gaps.as_ref().and_then(|gaps| gaps.get(at)).unwrap_or(&0);
            end = end.saturating_add(element_count(shape)?).saturating_add(*gap);
        }
        self.require_sizes(group, parts, end)?;
        let flat = Tensor::chain(parts)?;
        let cut = |((name, shape), start): (&(String, Vec<u64>), u64)| {
            Ok((name.clone(), flat.cut(start, shape).map_err(|error| error.at_key(name))?))
        };
        self.groups[group].iter().zip(starts).map(cut).collect()
    }

    /// Each part must be its share of `total`, with or without the padding that falls in it.
    fn require_sizes(&self, group: usize, parts: &[Tensor], total: u64) -> Result<()> {
        let world_size = parts.len() as u64;
        let share = total.div_ceil(2 * world_size).saturating_mul(2);
        for ((rank, part), number) in self.ranks.iter().zip(parts).zip(0u64..) {
            let unpadded = total.saturating_sub(share.saturating_mul(number)).min(share);
            if part.fault().is_none() && !(unpadded..=share).contains(&part.element_count()) {
                let found = part.element_count();
                let error = rank.file.damaged(format!(
                    "group {group} should have {unpadded} values on this rank, and has {found}"
                ));
                return Err(error.with_help("the file is from another model, or another run"));
            }
        }
        Ok(())
    }
}

/// No file holds a checksum or its own step's name, so the ranks are compared with each other.
fn require_one_step(ranks: &[Rank<'_>], global_steps: Option<u64>) -> Result<()> {
    let mut by_moment = IndexMap::<_, Vec<&File>>::new();
    ranks
        .iter()
        .for_each(|rank| by_moment.entry(rank.moment_in_training()).or_default().push(rank.file));
    // Most ranks are right; in a tie, those that are nearest to the model file.
    let distance =
        |step: &Option<u64>| step.zip(global_steps).map(|(step, global)| step.abs_diff(global));
    by_moment
        .sort_by_cached_key(|(step, _), files| (std::cmp::Reverse(files.len()), distance(step)));
    match (by_moment.first(), by_moment.get_index(1)) {
        (Some(((_, usual), most)), Some(((_, odd), few))) => {
            let error: Error = few[0].damaged(format!(
                "the ranks are from different steps: this has {odd}, but {} has {usual}",
                most[0].name()
            ));
            Err(error.with_help("a save was interrupted or files were mixed up; use another save"))
        }
        _ => Ok(()),
    }
}
