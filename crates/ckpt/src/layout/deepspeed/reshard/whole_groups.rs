//! Stages 1 and 2: a group is its parameters end to end, padded, and cut into equal parts.

use super::{Emit, FIELDS, ShardState, ordered_dict, padded, revised};
use crate::error::{Note, Result};
use crate::layout::deepspeed::partitions::Flat;
use crate::model::{Tensor, Value, key};

/// `parameter_alignment` starts each parameter at a multiple of this many bytes.
const ALIGNMENT_BYTES: u64 = 16;

/// A flat group as the new ranks will have it.
struct Group<'a> {
    index: usize,
    /// Each parameter's name, start, length and the gap after it.
    parameters: Vec<(&'a str, u64, u64, u64)>,
    end: u64,
    share: u64,
}

pub fn reshard(job: &ShardState<'_>, emit: Emit<'_>) -> Result<Option<Note>> {
    // BF16_Optimizer states no stage. It never reorders, and saves its masters with their padding.
    let is_bf16_optimizer = job.template.stage().is_none();
    let is_round_robin = !is_bf16_optimizer && is_round_robin(job);
    let groups = job
        .partitions
        .flats
        .iter()
        .map(|flat| Group::new(job, flat, is_round_robin))
        .collect::<Result<Vec<_>>>()?;

    let names: Vec<Vec<&str>> = groups
        .iter()
        .map(|group| group.parameters.iter().map(|(name, ..)| *name).collect())
        .collect();
    let model = job.model.file;
    emit(model.name().to_owned(), model, revised(model, job.model_values(&names)?)?)?;
    for rank in 0..job.world_size {
        let part = |group: &Group<'_>| {
            let cut = |field: Option<&str>, is_padded| group.part(job, rank, field, is_padded);
            Ok((
                cut(None, is_bf16_optimizer)?,
                job.state(group.index, |field| cut(Some(field), !job.is_elastic()))?,
            ))
        };
        let padding = |group: &Group<'_>| match is_bf16_optimizer {
            true if rank + 1 == job.world_size => group.share * job.world_size - group.end,
            true => 0,
            false => group.share - group.unpadded_len(rank),
        };
        let gaps = |group: &Group<'_>| {
            Value::sizes(&Vec::from_iter(group.parameters.iter().map(|(.., gap)| *gap)))
        };
        let values = [
            ("group_paddings", Value::sizes(&Vec::from_iter(groups.iter().map(padding)))),
            ("param_alignment_paddings", Value::List(groups.iter().map(gaps).collect())),
            (
                "param_slice_mappings",
                Value::List(groups.iter().map(|group| group.pieces(job, rank)).collect()),
            ),
        ];
        let values = values.map(|(name, value)| (key::join(FIELDS, name), value)).into();
        job.emit_optimizer(rank, groups.iter().map(part).collect::<Result<_>>()?, values, emit)?;
    }
    // With no more parameters than ranks, dealing them out leaves their order as it is.
    let is_few = |flat: &Flat<'_>| flat.parameters.len() as u64 <= job.old_size;
    let is_hidden = job.old_size == 1 || job.partitions.flats.iter().all(is_few);
    Ok((!job.has_config() && !is_round_robin && !is_bf16_optimizer && is_hidden).then(|| {
        Note::warning("the save has no DeepSpeed config; it is resharded for a run without round_robin_gradients")
    }))
}

/// The config says so, or the ranks list their pieces in the order from before the shuffle.
fn is_round_robin(job: &ShardState<'_>) -> bool {
    let is_shuffled = |flat: &Flat<'_>| {
        let listed = flat
            .ranks
            .iter()
            .filter_map(|rank| rank.fields.at(&format!("param_slice_mappings.{}", flat.index)));
        let position = |(name, _): &(Value, Value)| {
            flat.parameters.iter().position(|(own, _)| name.as_key() == *own)
        };
        !listed.flat_map(Value::entries).filter_map(position).is_sorted()
    };
    match job.setting("round_robin_gradients") {
        Some(setting) => matches!(setting, Value::Bool(true)),
        None => !job.has_config() && job.partitions.flats.iter().any(is_shuffled),
    }
}

/// The original positions of `count` parameters, once they are dealt out to `ranks`.
fn dealt(count: usize, ranks: u64) -> impl Iterator<Item = usize> {
    (0..count.min(ranks as usize)).flat_map(move |first| (first..count).step_by(ranks as usize))
}

impl<'a> Group<'a> {
    fn new(job: &ShardState<'_>, flat: &'a Flat<'_>, is_round_robin: bool) -> Result<Self> {
        let mut names: Vec<&str> = flat.parameters.iter().map(|(name, _)| &**name).collect();
        if is_round_robin {
            let mut original = names.clone();
            dealt(names.len(), job.old_size).zip(&names).for_each(|(at, name)| original[at] = name);
            names = dealt(names.len(), job.world_size).map(|at| original[at]).collect();
        }
        let has_gaps =
            job.template.gaps(flat.index).is_some_and(|gaps| gaps.iter().any(|&gap| gap > 0));
        let is_aligned = has_gaps
            || job.template.stage().is_some()
                && matches!(job.setting("parameter_alignment"), Some(Value::Bool(true)));
        let width = names
            .iter()
            .find_map(|name| job.model.half_of(name))
            .map_or(2, |half| half.dtype().block_bytes());
        let alignment = if is_aligned { ALIGNMENT_BYTES.div_ceil(width.max(1)) } else { 1 };

        let mut parameters = Vec::new();
        let mut end = 0;
        for (at, name) in names.iter().enumerate() {
            let start = end;
            let len = job.values(name, None)?.element_count();
            end = (start + len).next_multiple_of(if at + 1 < names.len() { alignment } else { 1 });
            parameters.push((*name, start, len, end - start - len));
        }
        Ok(Self { index: flat.index, parameters, end, share: end.div_ceil(2 * job.world_size) * 2 })
    }

    fn unpadded_len(&self, rank: u64) -> u64 {
        self.end.saturating_sub(rank * self.share).min(self.share)
    }

    fn part(
        &self,
        job: &ShardState<'_>,
        rank: u64,
        field: Option<&str>,
        is_padded: bool,
    ) -> Result<Tensor> {
        let parts = self
            .parameters
            .iter()
            .map(|&(name, .., gap)| Ok((job.values(name, field)?.clone(), gap)));
        let whole = padded(parts.collect::<Result<Vec<_>>>()?)?;
        let len = self.unpadded_len(rank);
        padded([(
            whole.cut((rank * self.share).min(self.end), &[len])?,
            if is_padded { self.share - len } else { 0 },
        )])
    }

    /// Where the parameters are in a rank's part. Only `ds_to_universal` reads this.
    fn pieces(&self, job: &ShardState<'_>, rank: u64) -> Value {
        let listed = job
            .template
            .fields
            .child("param_slice_mappings")
            .and_then(Value::as_list)
            .unwrap_or_default();
        let model = listed.iter().flat_map(Value::entries).next().map(|(_, piece)| piece);
        let low = rank * self.share;
        let piece = |&(name, start, len, _): &(&str, u64, u64, u64)| {
            let (from, to) = (start.max(low), (start + len).min(low + self.share));
            // It is a dataclass or a named tuple, of the length and then the start.
            let keys = model?.entries().iter().map(|(key, _)| key.clone());
            let fields = keys.zip(
                [to.checked_sub(from).filter(|&len| len > 0)?, from - low]
                    .map(|n| Value::integer(n.into())),
            );
            Some((Value::text(name), Value::object(model?.class()?, fields)))
        };
        ordered_dict(self.parameters.iter().filter_map(piece))
    }
}
