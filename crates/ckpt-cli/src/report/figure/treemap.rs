//! Sizes as areas: modules such as attention, the kinds of tensor in each, and the layers of those.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Write;

use ckpt::Place;
use indexmap::IndexMap;
use serde::Serialize;

use super::{keep_heaviest, snapped};
use crate::render::units::{counted, percent, size};

/// Width over height on a wide screen and on a narrow one, as in the stylesheet.
const ASPECTS: [f64; 2] = [2.6, 0.8];
const MAX_AREAS: usize = 200;
/// A layer with a smaller share of the whole would be all outline.
const MIN_LAYER_SHARE: f64 = 3e-4;

#[derive(Serialize)]
pub struct Treemap {
    layouts: [Vec<Area>; 2],
}

#[derive(Serialize)]
struct Area {
    /// Left, top, width and height.
    place: [f64; 4],
    module: usize,
    label: String,
    amount: String,
    tip: String,
    /// The outlines of its layers, within it.
    lines: String,
}

/// The tensors whose names differ only in their numbers.
#[derive(Default)]
struct TensorKind {
    name: String,
    label: String,
    module: String,
    tensors: usize,
    layers: BTreeMap<u64, u64>,
}

#[derive(Clone, Copy, Debug)]
struct Rectangle {
    corner: [f64; 2],
    size: [f64; 2],
}

impl TensorKind {
    fn bytes(&self) -> u64 {
        self.layers.values().copied().fold(0, u64::saturating_add)
    }
}

impl Treemap {
    /// `None` if nothing has a size.
    pub fn of<'a>(tensors: impl Iterator<Item = (&'a str, u64)>) -> Option<Self> {
        let kinds = kinds(tensors);
        let total: f64 = kinds.iter().map(|kind| kind.bytes() as f64).sum();
        let mut modules = IndexMap::<&str, Vec<&TensorKind>>::new();
        kinds.iter().for_each(|kind| modules.entry(&kind.module).or_default().push(kind));
        let sum = |kinds: &[&TensorKind]| kinds.iter().map(|kind| kind.bytes() as f64).sum::<f64>();
        modules.sort_by(|_, a, _, b| sum(b).total_cmp(&sum(a)));
        let layout = |aspect: f64| {
            let whole = Rectangle { corner: [0.0; 2], size: [aspect, 1.0] };
            let areas = whole.divide(modules.values().map(|kinds| sum(kinds)).collect());
            let mut tiles = Vec::new();
            for (module, (kinds, area)) in modules.values().zip(areas).enumerate() {
                let areas = area.divide(kinds.iter().map(|kind| kind.bytes() as f64).collect());
                let placed = kinds.iter().zip(areas);
                tiles.extend(
                    placed.map(|(kind, area)| Area::new(kind, module, [area, whole], total)),
                );
            }
            tiles
        };
        (total > 0.0).then(|| Self { layouts: ASPECTS.map(layout) })
    }
}

/// The largest first.
fn kinds<'a>(tensors: impl Iterator<Item = (&'a str, u64)>) -> Vec<TensorKind> {
    let mut kinds = IndexMap::<(Option<&str>, String), TensorKind>::new();
    for (name, bytes) in tensors.filter(|(_, bytes)| *bytes > 0) {
        let (key, layer) = match Place::of(name) {
            Some(Place { stack, layer, kind, .. }) => ((Some(stack), kind), layer),
            None => ((None, name.to_owned()), 0),
        };
        let kind = kinds.entry(key).or_default();
        let sum = kind.layers.entry(layer).or_default();
        *sum = sum.saturating_add(bytes);
        kind.tensors += 1;
    }
    let first_stack = kinds.keys().find_map(|(stack, _)| *stack);
    let is_one_stack = kinds.keys().all(|(stack, _)| stack.is_none() || *stack == first_stack);
    let named = |((stack, own), kind): ((Option<&str>, String), TensorKind)| {
        let name = stack
            .map_or(own.clone(), |stack| format!("{stack}.*.{own}").trim_matches('.').to_owned());
        let label = if is_one_stack && !own.is_empty() { &own } else { &name };
        let label = label.strip_suffix(".weight").unwrap_or(label).to_owned();
        let module = match stack {
            Some(stack) => format!("{stack}.{}", module_of(&own)),
            None => own.split('.').next().unwrap_or("").to_owned(),
        };
        TensorKind { name, label, module, ..kind }
    };
    let mut kinds: Vec<TensorKind> = kinds.into_iter().map(named).collect();
    let rest = keep_heaviest(&mut kinds, MAX_AREAS, |kind| kind.bytes() as f64);
    if !rest.is_empty() {
        let name = counted(rest.len(), "smaller kind");
        let layers = [(0, rest.iter().map(TensorKind::bytes).fold(0, u64::saturating_add))].into();
        let tensors = rest.iter().map(|kind| kind.tensors).sum();
        kinds.push(TensorKind { label: name.clone(), module: name.clone(), name, tensors, layers });
    }
    kinds.sort_by_cached_key(|kind| Reverse(kind.bytes()));
    kinds
}

/// What shares a colour: `mlp` of `mlp.up_proj.weight`, and `ffn` of `ffn_up.weight`.
fn module_of(kind: &str) -> &str {
    kind.rsplitn(3, '.').nth(2).or_else(|| kind.split(['_', '.']).next()).unwrap_or(kind)
}

impl Area {
    fn new(kind: &TensorKind, module: usize, [area, whole]: [Rectangle; 2], total: f64) -> Self {
        let bytes = kind.bytes();
        let amount = format!("{} · {}", size(bytes), percent(bytes as f64 / total));
        let mut lines = String::new();
        if kind.layers.len() > 1
            && bytes as f64 / kind.layers.len() as f64 >= MIN_LAYER_SHARE * total
        {
            for layer in area.divide(kind.layers.values().map(|&bytes| bytes as f64).collect()) {
                let [left, top, width, height] = layer.within(area);
                let _ = write!(lines, "M{left} {top}m0 {height}v-{height}h{width}");
            }
        }
        let tip = format!("{}\n{amount} · {}", kind.name, counted(kind.tensors, "tensor"));
        Self { place: area.within(whole), module, label: kind.label.clone(), amount, tip, lines }
    }
}

impl Rectangle {
    fn within(self, outer: Self) -> [f64; 4] {
        let share =
            |length: f64, axis: usize| snapped((100.0 * length / outer.size[axis]).max(0.0));
        let offset = |axis: usize| share(self.corner[axis] - outer.corner[axis], axis);
        [offset(0), offset(1), share(self.size[0], 0), share(self.size[1], 1)]
    }

    /// Cuts it in proportion to `weights`, which are positive. It fills a strip along the shorter
    /// side for as long as that makes the strip's pieces squarer, and goes on with what is left.
    fn divide(mut self, weights: Vec<f64>) -> Vec<Self> {
        let unit = self.size[0] * self.size[1] / weights.iter().sum::<f64>();
        let areas: Vec<f64> = weights.iter().map(|weight| weight * unit).collect();
        let mut pieces = Vec::new();
        while pieces.len() < areas.len() {
            let rest = &areas[pieces.len()..];
            let along = usize::from(self.size[1] < self.size[0]);
            let across = 1 - along;
            let side = self.size[along].max(f64::MIN_POSITIVE);
            let depth = |count: usize| rest[..count].iter().sum::<f64>() / side;
            let worst = |count: usize| {
                let square = depth(count).powi(2);
                rest[..count]
                    .iter()
                    .map(|area| (square / area).max(area / square))
                    .fold(0.0, f64::max)
            };
            let count = (1..rest.len())
                .find(|&count| worst(count + 1) > worst(count))
                .unwrap_or(rest.len());
            let depth = depth(count).min(self.size[across]);
            let mut piece = self;
            let strip: f64 = rest[..count].iter().sum();
            piece.size[across] = depth;
            for area in &rest[..count] {
                piece.size[along] = side * area / strip;
                pieces.push(piece);
                piece.corner[along] += piece.size[along];
            }
            self.corner[across] += depth;
            self.size[across] -= depth;
        }
        pieces
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_have_their_share_of_the_area_and_do_not_overlap() {
        let whole = Rectangle { corner: [1.0, 2.0], size: [6.0, 4.0] };
        let weights = vec![6.0, 6.0, 4.0, 3.0, 2.0, 2.0, 1.0];
        let pieces = whole.divide(weights.clone());
        let common = |a: &Rectangle, b: &Rectangle| {
            let side = |axis: usize| {
                let end = (a.corner[axis] + a.size[axis]).min(b.corner[axis] + b.size[axis]);
                (end - a.corner[axis].max(b.corner[axis])).max(0.0)
            };
            side(0) * side(1)
        };
        for (at, (piece, weight)) in pieces.iter().zip(weights).enumerate() {
            assert!((common(piece, &whole) - weight).abs() < 1e-9, "{piece:?}");
            assert!(pieces[..at].iter().all(|other| common(piece, other) < 1e-9), "{piece:?}");
            assert!((1.0 / 3.0..3.0).contains(&(piece.size[0] / piece.size[1])), "{piece:?}");
        }
    }
}
