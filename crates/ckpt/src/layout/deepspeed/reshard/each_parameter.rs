//! Stage 3: every parameter is padded and cut by itself.
//!
//! A flat group ends once a rank's pieces in it reach `sub_group_size`. So with another number of
//! ranks the groups end elsewhere, and the optimizer's state has to be numbered anew.

use super::{Emit, ShardState, padded, renumbered, revised};
use crate::error::{Error, Note, Result};
use crate::layout::File;
use crate::layout::deepspeed::RankFiles;
use crate::layout::deepspeed::names::FileKind;
use crate::model::{Tensor, Value, key};

const DEFAULT_SUB_GROUP_SIZE: f64 = 1e9;
const FROZEN: &str = "frozen_param_fragments";

/// The parameters of one optimizer group and one dtype, which only their size cuts into flat groups.
struct Subgroup<'a> {
    optimizer_group: usize,
    first_flat: usize,
    names: Vec<&'a str>,
}

pub fn reshard(
    job: &ShardState<'_>,
    files: &RankFiles<'_>,
    mp: u64,
    emit: Emit<'_>,
) -> Result<Option<Note>> {
    let limit =
        job.setting("sub_group_size").and_then(Value::number).unwrap_or(DEFAULT_SUB_GROUP_SIZE);
    let runs = runs(job)?;
    let flats = |ranks| {
        runs.iter()
            .flat_map(|run| run.flats(job, limit, ranks).into_iter().map(move |names| (run, names)))
            .collect::<Vec<_>>()
    };
    let old_lens = job.partitions.flats.iter().map(|flat| flat.parameters.len());
    if !flats(job.old_size).iter().map(|(_, names)| names.len()).eq(old_lens) {
        let message = format!(
            "a sub_group_size of {limit} does not give its flat groups, so those of other ranks cannot be worked out"
        );
        return Err(Error::unsupported(message).in_file(&job.model.file.location));
    }
    let (owners, flats): (Vec<&Subgroup<'_>>, Vec<Vec<&str>>) =
        flats(job.world_size).into_iter().unzip();

    let models = files.picked(|kind| {
        matches!(kind, FileKind::Model { mp: its, .. } if its == mp).then_some(())
    })?;
    let models: Vec<&File> = models.into_iter().map(|((), file)| file).collect();
    let frozen = frozen(&models)?;
    let mut members = vec![Vec::new(); owners.last().map_or(0, |run| run.optimizer_group + 1)];
    owners.iter().zip(0..).for_each(|(run, flat)| members[run.optimizer_group].push(flat));
    for rank in 0..job.world_size {
        // Each rank has buffers of its own, and whatever else the training script has saved.
        let model = models[rank as usize % models.len()];
        let mut values = job.model_values(&flats)?;
        for (key, whole) in &frozen {
            values
                .push((key.clone(), Value::Tensor(padded([piece(whole, rank, job.world_size)?])?)));
        }
        emit(renumbered(model, rank), model, revised(model, values)?)?;

        let group = |(run, names): (&&Subgroup<'_>, &Vec<&str>)| {
            let cut = |field: Option<&str>| {
                padded(
                    names
                        .iter()
                        .map(|name| piece(job.values(name, field)?, rank, job.world_size))
                        .collect::<Result<Vec<_>>>()?,
                )
            };
            Ok((cut(None)?, job.state(run.first_flat, |field| cut(Some(field)))?))
        };
        let listed = |(at, flats): (usize, &Vec<u64>)| {
            (format!("{}.param_groups.{at}.params", job.inner_key()), Value::sizes(flats))
        };
        let groups = owners.iter().zip(&flats).map(group).collect::<Result<_>>()?;
        job.emit_optimizer(rank, groups, members.iter().enumerate().map(listed).collect(), emit)?;
    }
    Ok((!job.has_config()).then(|| {
        Note::new(
            "the save has no DeepSpeed config; it is resharded for the default sub_group_size",
        )
    }))
}

fn runs<'a>(job: &'a ShardState<'_>) -> Result<Vec<Subgroup<'a>>> {
    let groups = job
        .template
        .file
        .root()
        .at(&key::join(&job.inner_key(), "param_groups"))
        .and_then(Value::as_list);
    let lists = |group: &Value, flat: usize| {
        group
            .child("params")
            .and_then(Value::as_sizes)
            .is_some_and(|flats| flats.contains(&(flat as u64)))
    };
    let dtype =
        |names: &[&str]| names.first().and_then(|name| job.model.half_of(name)).map(Tensor::dtype);
    let mut runs = Vec::<Subgroup<'_>>::new();
    for flat in &job.partitions.flats {
        let optimizer_group = groups.map_or(Some(flat.index), |groups| {
            groups.iter().position(|group| lists(group, flat.index))
        });
        let optimizer_group = optimizer_group
            .filter(|&group| runs.last().is_none_or(|run| run.optimizer_group <= group));
        let optimizer_group = optimizer_group.ok_or_else(|| {
            job.template
                .file
                .damaged(format!("its param_groups do not place flat group {}", flat.index))
        })?;
        let names: Vec<&str> = flat.parameters.iter().map(|(name, _)| &**name).collect();
        match runs.last_mut().filter(|run| {
            run.optimizer_group == optimizer_group && dtype(&run.names) == dtype(&names)
        }) {
            Some(run) => run.names.extend(names),
            None => runs.push(Subgroup { optimizer_group, first_flat: flat.index, names }),
        }
    }
    Ok(runs)
}

impl<'a> Subgroup<'a> {
    fn flats(&self, job: &ShardState<'_>, limit: f64, ranks: u64) -> Vec<Vec<&'a str>> {
        let size =
            |name: &&str| job.masters.get(*name).map_or(0, Tensor::element_count).div_ceil(ranks);
        if self.names.iter().map(size).sum::<u64>() as f64 <= limit {
            return vec![self.names.clone()];
        }
        let mut filled = 0;
        let ends_a_group = |name: &&str| {
            filled += size(name);
            let is_full = filled as f64 >= limit;
            filled = if is_full { 0 } else { filled };
            is_full
        };
        self.names.split_inclusive(ends_a_group).map(<[_]>::to_vec).collect()
    }
}

/// The frozen parameters, whole, each with the key of its piece in a model file.
fn frozen(models: &[&File]) -> Result<Vec<(String, Tensor)>> {
    let whole = |(name, shape): &(Value, Value)| {
        let key = format!("{FROZEN}{}", key::quote(&name.as_key()));
        let piece = |file: &&File| {
            key::lookup(file.root(), &key)
                .and_then(|piece| piece.as_tensor().cloned())
                .ok_or_else(|| file.damaged("its piece is missing").at_key(&name.as_key()))
        };
        let pieces = models.iter().map(piece).collect::<Result<Vec<_>>>()?;
        Ok((key.clone(), Tensor::chain(&pieces)?.cut(0, &shape.as_sizes().unwrap_or_default())?))
    };
    models[0]
        .root()
        .child("frozen_param_shapes")
        .map(Value::entries)
        .unwrap_or_default()
        .iter()
        .map(whole)
        .collect()
}

/// A rank's piece of `whole`, and how many zeros fill it out.
fn piece(whole: &Tensor, rank: u64, ranks: u64) -> Result<(Tensor, u64)> {
    let count = whole.element_count();
    let share = whole.element_count().div_ceil(ranks);
    let start = (rank * share).min(count);
    let len = (count - start).min(share);
    Ok((whole.cut(start, &[len])?, share - len))
}
