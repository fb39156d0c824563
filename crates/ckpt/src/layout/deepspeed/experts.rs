//! Groups of experts, which ZeRO cuts over only some of the ranks.

use foldhash::HashMap;

use super::agreement::rounds_to;
use super::model::{Group, ModelState};
use super::partitions::{Flat, Partitions};
use crate::error::Result;
use crate::model::Tensor;

pub const EXPERTS: &str = ".deepspeed_experts.";

impl<'a> Partitions<'a> {
    /// Each expert-parallel rank has experts of its own, which it numbers from 0, and cuts over
    /// `count` of the ranks: every so-manyth one, or by a setting, neighbours.
    pub fn add_experts(
        &mut self,
        all: &Flat<'a>,
        count: usize,
        groups: &[Group],
        model: &ModelState<'_>,
    ) -> Result<()> {
        let mut local_counts = HashMap::<&str, u64>::default();
        for (layer, number, _) in groups.iter().flatten().filter_map(|(name, _)| split_expert(name))
        {
            let local_count = local_counts.entry(layer).or_default();
            *local_count = (number + 1).max(*local_count);
        }
        let expert_ranks = all.ranks.len() / count.max(1);
        let flat = |expert_rank: usize, neighbours: bool| {
            let rename = |(name, shape): &(String, Vec<u64>)| match split_expert(name) {
                Some((layer, number, rest)) => (
                    format!(
                        "{layer}{EXPERTS}{}.{rest}",
                        expert_rank as u64 * local_counts[layer] + number
                    ),
                    shape.clone(),
                ),
                None => (name.clone(), shape.clone()),
            };
            let rank = |at: usize| {
                all.ranks[if neighbours {
                    expert_rank * count + at
                } else {
                    at * expert_ranks + expert_rank
                }]
            };
            Flat {
                index: all.index,
                parameters: all.parameters.iter().map(rename).collect(),
                ranks: (0..count).map(rank).collect(),
            }
        };
        // The setting is not always saved, but only the right order rounds to the experts' own files.
        let is_right = |flat: &Flat<'_>| {
            let masters = self.cut(flat, |rank| rank.master(flat.index)).unwrap_or_default();
            let agrees = |(name, master): &(String, Tensor)| {
                model.half_of(name).is_some_and(|half| rounds_to(master, half) != Some(false))
            };
            masters.first().is_some_and(agrees) && masters.last().is_some_and(agrees)
        };
        let orders = [false, true].map(|neighbours| {
            (0..expert_ranks).map(|rank| flat(rank, neighbours)).collect::<Vec<_>>()
        });
        let flats = orders.into_iter().find(|flats| count > 0 && flats.iter().all(is_right));
        self.flats.extend(flats.ok_or_else(|| {
            model.file.damaged(format!(
                "the master weights of group {} are not those of the experts' files",
                all.index
            ))
        })?);
        Ok(())
    }
}

/// The layer, the expert's number and the parameter in a name.
fn split_expert(name: &str) -> Option<(&str, u64, &str)> {
    let (layer, rest) = name.split_once(EXPERTS)?;
    let (number, rest) = rest.split_once('.')?;
    Some((layer, number.parse::<u32>().ok()?.into(), rest))
}
