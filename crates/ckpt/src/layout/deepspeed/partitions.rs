//! Cutting parameters from the ranks' flat groups.
//!
//! In stages 1 and 2, a group is its parameters end to end, padded at the end to a multiple of
//! twice the number of ranks, and then cut into equal parts. A parameter can straddle ranks.
//! In stage 3, each parameter is padded and cut by itself, and a rank has a piece of every one.

use indexmap::IndexMap;

use super::agreement::rounds_to;
use super::experts::EXPERTS;
use super::model::{Group, Masters, ModelState};
use super::names::FileKind;
use super::ranks::Rank;
use super::{RankFiles, nvme};
use crate::error::{Error, Note, Result};
use crate::layout::{File, Tensors};
use crate::model::{Entry, Tensor, Value, element_count, key};
use crate::wording::{Setting, text};

pub struct Partitions<'a> {
    pub stage: u64,
    pub flats: Vec<Flat<'a>>,
}

/// One flat group with the ranks that it is cut over. A group of experts makes one of these for
/// each expert-parallel rank.
pub struct Flat<'a> {
    pub index: usize,
    pub parameters: Group,
    pub ranks: Vec<Rank<'a>>,
}

/// The first piece of a parameter in one rank's part of a group.
pub struct Start<'a> {
    pub file: &'a File,
    pub name: &'a str,
    /// Where it lies within the parameter.
    pub offset: u64,
    pub len: u64,
    /// Whether the file lists that piece among its own, or lists none.
    pub is_listed: bool,
}

/// Where each parameter starts and how much it takes: in the whole group, or in stage 3, on each rank.
struct Places {
    parameters: Vec<(u64, u64)>,
    end: u64,
    /// How much of the group each rank has.
    share: u64,
}

impl<'a> Partitions<'a> {
    pub fn of(files: &'a RankFiles<'_>, mp: u64, model: &ModelState<'a>) -> Result<Self> {
        if !model.is_zero() && !files.names.has_optimizer_files() {
            return Self::without_zero(model);
        }
        let own = |kind| match kind {
            FileKind::Optimizer { mp: its, dp } if its == mp => Some(dp),
            _ => None,
        };
        let (numbers, found): (Vec<u64>, Vec<_>) = files.tried(own).unzip();
        let ranks =
            found.iter().flatten().map(|file| Rank::of(file)).collect::<Result<Vec<_>>>()?;
        let counts = ranks.first().map(Rank::partition_counts).unwrap_or_default();
        let world_size =
            counts.iter().copied().max().or(model.counter("dp_world_size")).unwrap_or(1).max(1);
        files.names.require_ranks(&numbers, world_size, |dp| FileKind::Optimizer { mp, dp })?;
        // A file that did not open is known from the assembly, and a missing one only from here.
        let found = found.into_iter().collect::<Result<Vec<_>>>()?;
        model.require_each_rank()?;
        if let Some(other) = ranks.iter().find(|rank| {
            (rank.partition_counts(), rank.stage()) != (counts.clone(), ranks[0].stage())
        }) {
            return Err(other.file.damaged(format!(
                "it is from a run with another stage or number of ranks than {}",
                found[0].name()
            )));
        }

        nvme::require_in_files(&files.names.folder, model, &ranks)?;

        let groups = model.groups()?;
        if groups.len() != ranks[0].masters().len() {
            return Err(model.file.damaged(format!(
                "it lists {} groups, but the ranks have {}",
                groups.len(),
                ranks[0].masters().len()
            )));
        }
        let mut partitions = Self { stage: ranks[0].stage().unwrap_or(1), flats: Vec::new() };
        for (index, parameters) in groups.iter().cloned().enumerate() {
            let flat = Flat { index, parameters, ranks: ranks.clone() };
            match counts.get(index).filter(|&&count| count < world_size) {
                Some(&count) => partitions.add_experts(&flat, count as usize, &groups, model)?,
                None => partitions.flats.push(flat),
            }
        }
        Ok(partitions)
    }

    /// Mixed precision flattens each group too, and saves no shapes. But the 16-bit parameters of
    /// a group are views of one storage, in the group's order.
    fn without_zero(model: &ModelState<'a>) -> Result<Self> {
        let rank = Rank::of(model.file)?;
        let mut storages = IndexMap::<usize, std::collections::BTreeMap<u64, &Entry>>::new();
        for entry in &model.module {
            if let Some((storage, offset)) = entry.tensor.place() {
                storages.entry(storage).or_default().entry(offset).or_insert(entry);
            }
        }
        let flat = |index| {
            let master = rank.master(index)?;
            let is_its_storage = |views: &&std::collections::BTreeMap<u64, &Entry>| {
                let starts_alike = |first: &&Entry| {
                    master
                        .cut(0, first.tensor.shape())
                        .is_ok_and(|start| rounds_to(&start, &first.tensor) == Some(true))
                };
                views.values().map(|view| view.tensor.element_count()).sum::<u64>()
                    == master.element_count()
                    && views.values().take(1).all(starts_alike)
            };
            let views = storages.values().find(is_its_storage);
            let views = views.ok_or_else(|| {
                Error::unsupported(format!("nothing says which parameters make up group {index}"))
                    .in_file(&model.file.location)
            })?;
            Ok(Flat {
                index,
                parameters: views
                    .values()
                    .map(|view| (view.name.clone(), view.tensor.shape().to_vec()))
                    .collect(),
                ranks: vec![rank],
            })
        };
        Ok(Self { stage: 0, flats: (0..rank.masters().len()).map(flat).collect::<Result<_>>()? })
    }

    pub fn step(&self) -> Option<u64> {
        self.flats.first()?.ranks[0].step()
    }

    pub fn masters(&self) -> Result<Masters> {
        let cuts = self.flats.iter().map(|flat| self.cut(flat, |rank| rank.master(flat.index)));
        Ok(cuts.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    /// Every flat tensor of the inner optimizer, cut as the masters are.
    pub fn moments(&self) -> Result<Tensors> {
        let mut tensors = Tensors::default();
        for flat in &self.flats {
            let group = flat.index;
            let first = flat.ranks[0];
            for (field, value) in first.state(group).map(Value::entries).unwrap_or_default() {
                let (field, Some(moment)) = (field.as_key(), as_moment(value)) else { continue };
                if !self.is_flat_like_the_weights(flat, moment)? {
                    let message = text!(
                        "left out {field} of group {group}, which is not laid out as the weights are ({} has it)",
                        Setting::View.to("stored")
                    );
                    tensors.notes.push(Note::warning(message));
                    continue;
                }
                let cut = self.cut(flat, |rank| rank.moment(group, &field))?;
                tensors.entries.extend(
                    cut.into_iter()
                        .map(|(name, tensor)| Entry::new(key::join(&name, &field), tensor)),
                );
            }
        }
        Ok(tensors)
    }

    /// Some optimizers, such as Muon, keep a field in a layout of their own.
    pub fn is_flat_like_the_weights(&self, flat: &Flat<'_>, moment: &Tensor) -> Result<bool> {
        let least = flat.ranks[0].master(flat.index)?.element_count();
        Ok((least..=self.places(flat)?.share).contains(&moment.element_count()))
    }

    /// Where each rank's part starts. In stage 3 there is no 16-bit copy to hold it against.
    pub fn starts(&self) -> Vec<Start<'_>> {
        if self.stage == 3 {
            return Vec::new();
        }
        let mut starts = Vec::new();
        for flat in &self.flats {
            let Ok(places) = self.places(flat) else { continue };
            for (rank, number) in flat.ranks.iter().zip(0u64..) {
                let low = number * places.share;
                let at = places.parameters.partition_point(|(start, len)| start + len <= low);
                let Some((&(start, len), (name, _))) =
                    places.parameters.get(at).zip(flat.parameters.get(at))
                else {
                    continue;
                };
                let from = start.max(low);
                let len = (start + len).min(low + places.share).saturating_sub(from);
                let is_listed = name.contains(EXPERTS) || rank.lists(flat.index, name, len);
                starts.push(Start { file: rank.file, name, offset: from - start, len, is_listed });
            }
        }
        starts
    }

    fn places(&self, flat: &Flat<'_>) -> Result<Places> {
        let world_size = flat.ranks.len() as u64;
        let is_stage_3 = self.stage == 3;
        let gaps = flat.ranks[0].gaps(flat.index);
        let mut parameters = Vec::new();
        let mut end = 0u64;
        for (at, (_, shape)) in flat.parameters.iter().enumerate() {
            let len = element_count(shape)?.div_ceil(if is_stage_3 { world_size } else { 1 });
            parameters.push((end, len));
            end = end
                .saturating_add(len)
                .saturating_add(*gaps.as_ref().and_then(|gaps| gaps.get(at)).unwrap_or(&0));
            // As a shape, the group must be of a possible size too.
            element_count(&[end])?;
        }
        Ok(Places {
            parameters,
            end,
            share: if is_stage_3 { end } else { end.div_ceil(2 * world_size) * 2 },
        })
    }

    pub fn cut(
        &self,
        flat: &Flat<'_>,
        part_of: impl Fn(&Rank<'_>) -> Result<Tensor>,
    ) -> Result<Vec<(String, Tensor)>> {
        let parts = flat.ranks.iter().map(part_of).collect::<Result<Vec<_>>>()?;
        let world_size = parts.len() as u64;
        let is_stage_3 = self.stage == 3;
        let Places { parameters: places, end, share } = self.places(flat)?;
        for ((rank, part), number) in flat.ranks.iter().zip(&parts).zip(0u64..) {
            // The padding at a group's end is in some of its tensors and not in others.
            let least = if is_stage_3 {
                share
            } else {
                end.saturating_sub(share.saturating_mul(number)).min(share)
            };
            if part.fault().is_none() && !(least..=share).contains(&part.element_count()) {
                let message = format!(
                    "group {} should have {least} values on this rank, and has {}",
                    flat.index,
                    part.element_count()
                );
                return Err(rank
                    .file
                    .damaged(message)
                    .with_help("the file is from another model, or another run"));
            }
        }

        let whole = Tensor::chain(&parts)?;
        let cut = |((name, shape), (start, len)): (&(String, Vec<u64>), (u64, u64))| {
            let tensor = match is_stage_3 {
                true => whole
                    .strided(&[world_size, len], start, &[share as i64, 1])
                    .and_then(|pieces| pieces.cut(0, shape)),
                false => whole.cut(start, shape),
            };
            Ok((name.clone(), tensor.map_err(|error| error.at_key(name))?))
        };
        flat.parameters.iter().zip(places).map(cut).collect()
    }
}

/// A field of the optimizer's state, unless it is a counter or the like.
pub fn as_moment(field: &Value) -> Option<&Tensor> {
    field.as_tensor().filter(|moment| !moment.shape().is_empty())
}
