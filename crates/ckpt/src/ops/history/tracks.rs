//! All the layers from save to save, and which of them stand out.

use std::collections::BTreeMap;

use ckpt_numeric::median;
use foldhash::HashMap;
use indexmap::IndexMap;

use super::LayerHistory;
use super::alarm::{Alarm, AlarmKind};
use super::layer::{LayerState, LayerTrack, Moment, Movement, Sums, TrackedWeight};
use super::pace::Pace;
use super::read::{Condition, read};
use crate::Place;
use crate::engine::Engine;
use crate::error::Result;
use crate::model::Entry;

/// Beyond this many, layers share a track, so that memory does not grow with tensors times saves.
const MAX_TRACKS: usize = 2000;
const OVERFLOW: &str = "all the others";
/// With fewer layers in a stack, there is no telling which is the odd one.
const MIN_PEERS: usize = 3;

#[derive(Default)]
pub struct Tracks {
    layers: IndexMap<String, LayerTrack>,
}

/// The figures of one save. The default is that of a save that does not open.
#[derive(Default)]
pub struct SaveFigures {
    pub complete: bool,
    pub norm: Option<f64>,
    pub update: Option<f64>,
    pub alarms: Vec<Alarm>,
}

impl Tracks {
    /// Reads the next save, and takes it in.
    pub fn follow(
        &mut self,
        now: Moment,
        entries: &[Entry],
        condition: &Condition<'_>,
        engine: &Engine,
    ) -> Result<SaveFigures> {
        let by_layer = self.read(entries, engine)?;
        let state = |(layer, weights): (usize, _)| {
            (layer, self.layers[layer].state(weights, now, condition))
        };
        let states: BTreeMap<usize, LayerState<'_>> = by_layer.into_iter().map(state).collect();
        for (layer, track) in self.layers.values_mut().enumerate() {
            if !states.contains_key(&layer) && !condition.is_damaged() {
                track.note_absence(now);
            }
        }

        let usual_stride = usual_stride(states.values());
        let mut outcome =
            SaveFigures { complete: !condition.has_problems, ..SaveFigures::default() };
        let mut movements = Vec::new();
        for (layer, state) in states {
            match state {
                LayerState::Diverged(tensor) => {
                    outcome.alarms.push(self.alarm(now, layer, tensor, AlarmKind::NonFinite, None));
                }
                LayerState::Partial => outcome.complete = false,
                LayerState::Whole(measured) => {
                    let track = &mut self.layers[layer];
                    movements.push((layer, track.advance(measured, now, usual_stride, condition)));
                }
            }
        }
        if outcome.complete && outcome.alarms.is_empty() && !movements.is_empty() {
            let mut total = Sums::default();
            movements.iter().for_each(|(_, movement)| total.add(movement.sums));
            outcome.norm = Some(total.norm);
            outcome.update = total.update();
        }
        outcome.alarms.extend(self.jumps(now, &movements));
        outcome.alarms.sort_by(Alarm::by_gravity);
        Ok(outcome)
    }

    pub fn into_layers(self, saves: usize) -> Vec<LayerHistory> {
        self.layers.into_iter().map(|(name, track)| track.into_history(name, saves)).collect()
    }

    /// The weights with their figures, by the index of their layer.
    fn read<'a>(
        &mut self,
        entries: &'a [Entry],
        engine: &Engine,
    ) -> Result<BTreeMap<usize, Vec<TrackedWeight<'a>>>> {
        let mut seen = HashMap::<&str, usize>::default();
        let mut placed = Vec::new();
        for entry in entries {
            let earlier = seen.entry(&entry.name).or_default();
            placed.push((self.layer_of(&entry.name), (entry.name.clone(), *earlier), entry));
            *earlier += 1;
        }
        let pairs: Vec<_> = placed
            .iter()
            .map(|(layer, id, entry)| (*entry, self.layers[*layer].baseline_of(id)))
            .collect();
        let readings = read(&pairs, engine)?;
        let mut by_layer = BTreeMap::<usize, Vec<TrackedWeight<'a>>>::new();
        for ((layer, id, entry), reading) in placed.into_iter().zip(readings) {
            by_layer.entry(layer).or_default().push(TrackedWeight { id, entry, reading });
        }
        Ok(by_layer)
    }

    /// The index of the track that a tensor counts in. Outside the layers, each module has one.
    fn layer_of(&mut self, tensor: &str) -> usize {
        let (mut name, mut stack) = match Place::of(tensor) {
            Some(Place { stack: "", layer, .. }) => (layer.to_string(), Some("")),
            Some(Place { stack, layer, .. }) => (format!("{stack}.{layer}"), Some(stack)),
            None => (tensor.rsplit_once('.').map_or(tensor, |(module, _)| module).to_owned(), None),
        };
        if self.layers.len() >= MAX_TRACKS && !self.layers.contains_key(&name) {
            name = OVERFLOW.to_owned();
            stack = None;
        }
        let entry = self.layers.entry(name);
        let index = entry.index();
        entry.or_insert_with(|| LayerTrack::in_stack(stack));
        index
    }

    fn jumps(&self, now: Moment, movements: &[(usize, Movement<'_>)]) -> Vec<Alarm> {
        let stack_of = |layer: usize| self.layers[layer].stack.as_deref();
        let mut by_stack = HashMap::<&str, Vec<Pace>>::default();
        for (layer, movement) in movements {
            if let Some((stack, pace)) = stack_of(*layer).zip(movement.pace) {
                by_stack.entry(stack).or_default().push(pace);
            }
        }
        let usual: HashMap<&str, Pace> =
            by_stack.iter().filter_map(|(stack, all)| Some((*stack, usual_pace(all)?))).collect();
        let jump = |(layer, movement): &(usize, Movement<'_>)| {
            let peers = stack_of(*layer).and_then(|stack| usual.get(stack).copied());
            let (kind, tensor, factor) = movement.jump(peers)?;
            Some(self.alarm(now, *layer, tensor, kind, Some(factor)))
        };
        movements.iter().filter_map(jump).collect()
    }

    fn alarm(
        &self,
        now: Moment,
        layer: usize,
        tensor: &Entry,
        kind: AlarmKind,
        factor: Option<f64>,
    ) -> Alarm {
        let layer = self.layers.keys()[layer].clone();
        Alarm { step: now.step, layer, tensor: tensor.name.clone(), kind, factor }
    }
}

/// How far the values of the median tensor moved, among those that did.
fn usual_stride<'a>(states: impl Iterator<Item = &'a LayerState<'a>>) -> f64 {
    let measured = states.flat_map(|state| match state {
        LayerState::Whole(measured) => &measured[..],
        _ => &[],
    });
    let strides = measured.filter_map(|own| Some(own.moved?.stride()));
    median(strides.filter(|stride| *stride > 0.0)).unwrap_or(0.0)
}

fn usual_pace(peers: &[Pace]) -> Option<Pace> {
    if peers.len() < MIN_PEERS {
        return None;
    }
    let update = median(peers.iter().map(|pace| pace.update))?;
    Some(Pace { update, span: median(peers.iter().map(|pace| pace.span))? })
}
