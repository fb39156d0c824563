//! The pictures of how a run's layers move.

use std::collections::HashSet;
use std::ops::Range;

use ckpt::{AlarmKind, History, LayerHistory, Save};
use ckpt_numeric::median;

use super::unit;
use crate::render::units::{counted, figure};
use crate::report::figure::{
    Axis, Cell, Chart, HeatMap, Line, MAX_COLUMNS, Panel, Point, Swatch, keep_heaviest, span,
};
use crate::report::page::{Block, Section};

/// The deepest models have about 130 layers.
const MAX_LAYERS: usize = 160;
const MAX_HIGHLIGHTED: usize = 3;
/// On a narrower scale, the noise of a healthy run would have the colours of a blow-up.
const MIN_SCALE_RATIO: f64 = 10.0;

struct Layer<'a> {
    history: &'a LayerHistory,
    /// Its place among those that stand out.
    rank: Option<usize>,
}

pub fn sections(history: &History) -> Vec<Section> {
    let marked = history.saves.iter().position(|save| !save.alarms.is_empty());
    let alarms = marked.map_or(&[][..], |at| &history.saves[at].alarms);
    let layers = history.layers.iter().map(|history| {
        let rank = alarms.iter().take(MAX_HIGHLIGHTED).position(|it| it.layer == history.name);
        Layer { history, rank }
    });
    let mut layers: Vec<Layer<'_>> = layers.collect();
    let dropped = keep_heaviest(&mut layers, MAX_LAYERS, |layer| match layer.rank {
        Some(_) => f64::INFINITY,
        None => layer.history.updates.iter().flatten().copied().fold(0.0, f64::max),
    });
    if layers.is_empty() {
        return Vec::new();
    }
    let dropped = (!dropped.is_empty())
        .then(|| format!("{}, which moved least", counted(dropped.len(), "layer")));
    let caption = "How far each layer moved since the last save that has all of it, as a share of \
        its norm then. A tensor counts once it has moved.";
    let map = Section::new("updates", "Updates by layer", caption)
        .with(Block::HeatMap(map(&layers, history, marked)));
    let charts = Section::new("norms", "Norms and updates", "One line for each layer.");
    vec![map.omitting(dropped), charts.with(Block::Charts(self::charts(&layers, history, marked)))]
}

fn scale(layers: &[Layer<'_>]) -> Option<Axis> {
    let updates = layers.iter().flat_map(|layer| &layer.history.updates).flatten().copied();
    let updates: Vec<f64> = updates.filter(|update| *update > 0.0).collect();
    // Layers that have stopped learning would use up the colours that tell the rest apart.
    let floor = median(updates.clone()).unwrap_or(0.0) / 10.0;
    let shown = updates.iter().map(|update| update.max(floor));
    let least_top = shown.clone().reduce(f64::min).map(|least| least * MIN_SCALE_RATIO);
    Axis::logarithmic(shown.chain(least_top))
}

fn diverged_layers(save: &Save) -> HashSet<&str> {
    let alarms = save.alarms.iter().filter(|alarm| alarm.kind == AlarmKind::NonFinite);
    alarms.map(|alarm| &*alarm.layer).collect()
}

fn map(layers: &[Layer<'_>], history: &History, marked: Option<usize>) -> HeatMap {
    let saves = &history.saves;
    let width = saves.len().div_ceil(MAX_COLUMNS);
    let starts = (0..saves.len()).step_by(width);
    let columns: Vec<Range<usize>> = starts.map(|at| at..saves.len().min(at + width)).collect();
    let scale = scale(layers);
    let diverged: Vec<HashSet<&str>> = saves.iter().map(diverged_layers).collect();

    // Of the saves that share a column, the cell shows the worst.
    let cell = |layer: &LayerHistory, column: Range<usize>| {
        if column.clone().any(|at| diverged[at].contains(&*layer.name)) {
            return Some(Cell::of(Swatch::mark("bad", "!", "NaN or Inf"), "NaN or Inf"));
        }
        let measured = column.clone().filter(|&at| layer.norms[at].is_some());
        let Some(at) = measured.max_by_key(|&at| layer.updates[at].map(f64::to_bits)) else {
            let unread = Cell::of(Swatch::mark("odd", "?", "cannot be read"), "cannot be read");
            return saves[column].iter().any(|save| !save.complete).then_some(unread);
        };
        let norm = format!("norm {}", figure(layer.norms[at]));
        Some(match (layer.updates[at], &scale) {
            (Some(update), Some(scale)) if update > 0.0 => {
                Cell::on(scale, update, format!("update {}, {norm}", figure(Some(update))))
            }
            (Some(_), _) => {
                Cell::of(Swatch::mark("same", "", "unchanged"), format!("unchanged, {norm}"))
            }
            (None, _) => {
                Cell::of(Swatch::mark("blank", "", "nothing earlier to compare with"), norm)
            }
        })
    };
    let label =
        |column: &Range<usize>| span((saves[column.start].step, saves[column.end - 1].step));
    let row = |Layer { history, .. }: &Layer<'_>| {
        let cells = columns.iter().map(|column| cell(history, column.clone()));
        (history.name.clone(), cells.collect())
    };
    let labels = columns.iter().map(label).collect();
    let mut panel = Panel::new("", unit(history), labels, layers.iter().map(row).collect());
    panel.marked_column = marked.map(|at| at / width);
    panel.marked_rows = (0..layers.len()).filter(|&at| layers[at].rank.is_some()).collect();
    let map = HeatMap::new(vec![panel], Vec::new());
    match &scale {
        Some(scale) => map.scaled("update / norm", scale),
        None => map,
    }
}

/// Each norm against the first. Constants are left out, unless the layer has nothing else.
fn growth(layer: &LayerHistory) -> Vec<Option<f64>> {
    let against_first = |norms: &Vec<Option<f64>>| {
        let first = norms.iter().flatten().find(|norm| **norm > 0.0)?;
        Some(norms.iter().map(|norm| norm.map(|norm| norm / first)).collect())
    };
    against_first(&layer.moving_norms).or_else(|| against_first(&layer.norms)).unwrap_or_default()
}

fn charts(layers: &[Layer<'_>], history: &History, marked: Option<usize>) -> Vec<Chart> {
    let unit = unit(history);
    let lines = |values: fn(&LayerHistory) -> Vec<Option<f64>>| {
        let line = |layer: &Layer<'_>| {
            let name = &layer.history.name;
            let point = |(save, value): (&Save, Option<f64>)| {
                let y = value.filter(|y| y.is_normal())?;
                let tip = || format!("{name}\n{unit} {}: {}", save.step, figure(Some(y)));
                let tip = layer.rank.is_some().then(tip);
                Some(Point { x: save.step as f64, y, tip, stands_out: false })
            };
            let points = history.saves.iter().zip(values(layer.history)).filter_map(point);
            Line { name: name.clone(), highlight: layer.rank, points: points.collect() }
        };
        layers.iter().map(line).collect()
    };
    let steps: Vec<f64> = history.saves.iter().map(|save| save.step as f64).collect();
    let chart = |title, label, lines| Chart::large(title, [unit, label], &steps, marked, lines);
    let updates = lines(|layer| layer.updates.clone());
    vec![
        chart("Norm, against the first save", "times the first", lines(growth)),
        chart("Update since the save before", "share of the norm", updates),
    ]
}
