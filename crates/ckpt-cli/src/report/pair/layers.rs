//! How far each layer of B is from that of A. A map of tensors draws the eye to a small one that
//! moved far, which may be in the layer that changed least.

use std::collections::{BTreeMap, HashMap};

use ckpt::{Entry, Place, Result, Statistics, Tensor};
use indexmap::{IndexMap, IndexSet};

use super::fate::{Fate, State};
use crate::render::units::{counted, figure, grouped, listed};
use crate::report::figure::{Chart, Column, Field, Line, MAX_COLUMNS, Point, Table, keep_heaviest};
use crate::report::page::{Block, Section, Tile};
use crate::report::reader::Reader;

const MAX_CHARTS: usize = 12;
/// The map of tensors comes next, and should not be far down.
const FIRST_ROWS: usize = 3;

/// By stack, and then by number.
pub struct Layers<'a>(IndexMap<&'a str, BTreeMap<u64, Layer<'a>>>);

#[derive(Default)]
struct Layer<'a> {
    name: String,
    /// The norms of `b - a` and of `a`, over the tensors that count.
    distance: f64,
    base: f64,
    counted: usize,
    tensors: usize,
    changed: usize,
    /// The tensor that adds most to `distance`, and how much.
    furthest: Option<(&'a str, f64)>,
    /// Why it has no figure.
    unknown: IndexSet<&'static str>,
    /// How many tensors differ in a way that the figure cannot show.
    uncounted: usize,
}

/// The L2 norms of tensors, by their identity.
struct Norms(HashMap<usize, f64>);

impl Norms {
    /// Reads only those of `fates` that are not `known`, such as a GGUF's under other names.
    fn of(fates: &[Fate<'_>], known: &[Statistics], reader: &Reader<'_>) -> Result<Self> {
        let mut norms = Self(HashMap::new());
        known.iter().for_each(|statistics| norms.learn(statistics));
        let is_missing = |tensor: &&Tensor| tensor.has_a_norm() && norms.get(tensor).is_none();
        let missing = fates.iter().filter_map(|fate| {
            Some(Entry::new(fate.name, measure_of(fate).filter(is_missing)?.clone()))
        });
        if let Some(statistics) = reader.statistics(&Vec::from_iter(missing), 0)? {
            norms.learn(&statistics);
        }
        Ok(norms)
    }

    fn learn(&mut self, statistics: &Statistics) {
        let tensors = statistics.tensors.iter();
        self.0.extend(tensors.filter_map(|it| Some((it.tensor.as_ref()?.identity(), it.l2))));
    }

    fn get(&self, tensor: &Tensor) -> Option<f64> {
        self.0.get(&tensor.identity()).copied()
    }
}

/// The tensor whose norm turns a relative distance into an absolute one: A's, unless it is all zero.
fn measure_of<'a>(fate: &Fate<'a>) -> Option<&'a Tensor> {
    match fate.state {
        State::Same(tensor) => Some(tensor),
        State::Changed(change) if change.rel_l2?.is_finite() => Some(&change.a),
        State::Changed(change) => Some(&change.b),
        _ => None,
    }
}

impl<'a> Layer<'a> {
    fn add(&mut self, fate: &Fate<'a>, norms: &Norms) {
        let is_same = matches!(fate.state, State::Same(_));
        self.tensors += 1;
        self.changed += usize::from(!is_same);
        if let Some(reason) = fate.why_unknown() {
            self.unknown.insert(reason);
            self.furthest = Some((fate.name, f64::INFINITY));
            return;
        }
        let measure = measure_of(fate).filter(|tensor| tensor.has_a_norm());
        let Some(norm) = measure.and_then(|tensor| norms.get(tensor)) else {
            self.uncounted += usize::from(!is_same);
            return;
        };
        let (distance, base) = match fate.state {
            State::Changed(change) => match change.rel_l2.filter(|share| share.is_finite()) {
                Some(share) => (share * norm, norm),
                None => (norm, 0.0),
            },
            _ => (0.0, norm),
        };
        self.counted += 1;
        self.distance = self.distance.hypot(distance);
        self.base = self.base.hypot(base);
        if distance > self.furthest.map_or(0.0, |(_, furthest)| furthest) {
            self.furthest = Some((fate.name, distance));
        }
    }

    /// `‖a - b‖ / ‖a‖`.
    fn figure(&self) -> Option<f64> {
        let share = if self.distance == 0.0 { 0.0 } else { self.distance / self.base };
        // "The rest is the same" is no figure for a layer that differs.
        let is_telling = self.counted > 0 && (share > 0.0 || self.uncounted == 0);
        (is_telling && self.unknown.is_empty()).then_some(share)
    }

    /// A layer with no figure is the first to look at.
    fn badness(&self) -> f64 {
        self.figure().unwrap_or(if self.changed > 0 { f64::INFINITY } else { 0.0 })
    }

    fn row(&self) -> Vec<Field> {
        let within = |name: &'a str| name.get(self.name.len() + 1..).unwrap_or(name);
        let uncounted = (self.uncounted > 0)
            .then(|| format!("{} not counted", counted(self.uncounted, "changed tensor")));
        let remarks = self.unknown.iter().map(|reason| Some((*reason).to_owned()));
        let changed =
            format!("{} of {}", grouped(self.changed as u64), grouped(self.tensors as u64));
        vec![
            self.name.clone().into(),
            figure(self.figure()).into(),
            changed.into(),
            self.furthest.map_or("", |(name, _)| within(name)).into(),
            listed(remarks.chain([uncounted])).into(),
        ]
    }
}

impl<'a> Layers<'a> {
    pub fn of(fates: &[Fate<'a>], known: &[Statistics], reader: &Reader<'_>) -> Result<Self> {
        let norms = Norms::of(fates, known, reader)?;
        let mut stacks = IndexMap::<&str, BTreeMap<u64, Layer<'a>>>::new();
        for fate in fates {
            if let Some(Place { stack, layer, .. }) = Place::of(fate.name) {
                let name = || format!("{stack}.{layer}").trim_start_matches('.').to_owned();
                let new = || Layer { name: name(), ..Layer::default() };
                stacks.entry(stack).or_default().entry(layer).or_insert_with(new).add(fate, &norms);
            }
        }
        Ok(Self(stacks))
    }

    fn worst_first(&self) -> Vec<&Layer<'a>> {
        let mut all: Vec<&Layer<'a>> = self.0.values().flat_map(BTreeMap::values).collect();
        all.sort_by(|a, b| b.badness().total_cmp(&a.badness()));
        all
    }

    /// The layer that changed most, unless one with no figure may have changed more.
    pub fn tile(&self) -> Option<Tile> {
        let [most, _, ..] = self.worst_first()[..] else { return None };
        let share = most.figure().filter(|share| *share > 0.0)?;
        let label = format!("the layer that changed most, by {}", figure(Some(share)));
        Some(Tile { value: most.name.clone(), label })
    }

    pub fn section(&self) -> Option<Section> {
        let all = self.worst_first();
        if all.iter().all(|layer| layer.changed == 0) {
            return None;
        }
        let mut caption =
            "The relative L2 of each layer: ‖B − A‖ / ‖A‖ over all its weights together."
                .to_owned();
        if all[0].badness().is_infinite() {
            caption += " A layer with no finite figure has no dot, and comes first in the table.";
        }
        let mut section = Section::new("layers", "How far each layer moved", caption);

        let mut stacks: Vec<_> = self.0.iter().filter(|(_, layers)| layers.len() > 1).collect();
        let undrawn = keep_heaviest(&mut stacks, MAX_CHARTS, |(_, layers)| {
            layers.values().map(Layer::badness).fold(0.0, f64::max)
        });
        let charts = stacks.into_iter().filter_map(|(stack, layers)| chart(stack, layers, all[0]));
        let charts: Vec<Chart> = charts.collect();
        if !charts.is_empty() {
            section = section.with(Block::Charts(charts));
        }
        if !undrawn.is_empty() {
            let lists = counted(undrawn.len(), "list");
            section.omitted.push(format!("the charts of {lists} of layers, the least changed"));
        }

        let columns = vec![
            Column::name(),
            Column::number("rel L2"),
            Column::number("tensors changed"),
            Column::text("most of all in"),
            Column::remark("remarks"),
        ];
        let rows = all.iter().take(Table::MAX_ROWS).map(|layer| layer.row()).collect();
        if all.len() > Table::MAX_ROWS {
            let layers = counted(all.len() - Table::MAX_ROWS, "layer");
            section.omitted.push(format!("{layers}, the least changed"));
        }
        Some(section.with(Block::Table(Table::of_layers(columns, rows).first_showing(FIRST_ROWS))))
    }
}

fn chart(stack: &str, layers: &BTreeMap<u64, Layer<'_>>, worst: &Layer<'_>) -> Option<Chart> {
    let point = |(number, layer): (&u64, &Layer<'_>)| {
        let y = layer.figure().filter(|y| y.is_finite())?;
        let stands_out = layer.name == worst.name;
        let has_a_dot = stands_out || layers.len() <= MAX_COLUMNS;
        let tip = has_a_dot.then(|| format!("layer {number}: {}", figure(Some(y))));
        Some(Point { x: *number as f64, y, tip, stands_out })
    };
    let points: Vec<Point> = layers.iter().filter_map(point).collect();
    let line = (!points.is_empty()).then(|| Line { points, ..Line::default() })?;
    Some(Chart::small(stack, "", ["layer", "rel L2"], line))
}
