//! The size of each kind of tensor's values, layer by layer.

use ckpt::{Statistics, Stats, Tensor};

use super::importance;
use crate::render::flags::mark;
use crate::render::units::{counted, figure, listed};
use crate::report::figure::{
    self, Axis, Cell, Chart, Grid, HeatMap, Line, Point, Swatch, keep_heaviest,
};
use crate::report::page::{Block, Section};

const MAX_CHARTS: usize = 36;

pub fn section(statistics: &Statistics) -> Option<Section> {
    let is_real = |stats: &&Stats| stats.tensor.as_ref().is_some_and(Tensor::has_a_norm);
    let real: Vec<&Stats> = statistics.tensors.iter().filter(is_real).collect();
    let grid = Grid::of(real, |stats| &stats.name, importance);
    let stacks = grid.stacks.iter().filter(|stack| stack.spans.len() > 1);
    let mut rows: Vec<_> =
        stacks.flat_map(|stack| stack.kinds.iter().map(move |row| (stack, row))).collect();
    if rows.is_empty() {
        return without_depth(statistics, &grid);
    }
    let dropped = keep_heaviest(&mut rows, MAX_CHARTS, |(_, row)| {
        row.cells.iter().flatten().map(|stats| importance(stats)).sum()
    });
    let charts = rows.iter().map(|(stack, row)| {
        let has_values = row.cells.iter().flatten().any(|stats| stats.l2 > 0.0);
        let point = |(span, members): (&(u64, u64), &Vec<&Stats>)| {
            let alarm = members.iter().find_map(|stats| mark(stats, has_values));
            let y = Stats::joint_rms(members)?;
            let tip = format!("layer {}: {}", figure::span(*span), figure(Some(y)));
            let tip = listed([Some(&*tip), alarm]);
            Some(Point { x: span.0 as f64, y, tip: Some(tip), stands_out: alarm.is_some() })
        };
        let points = stack.spans.iter().zip(&row.cells).filter_map(point).collect();
        let within = if grid.stacks.len() > 1 { stack.name } else { "" };
        Chart::small(&row.kind, within, ["layer", "RMS"], Line { points, ..Line::default() })
    });
    let caption = "The root mean square (the L2 norm over √n) of each kind of tensor. Each chart \
        has its own scale, and a ring marks a tensor that is flagged in the table.";
    let dropped =
        (!dropped.is_empty()).then(|| format!("the {} smallest kinds of tensor", dropped.len()));
    let section =
        Section::new("norms", "Norms by depth", caption).with(Block::Charts(charts.collect()));
    Some(section.omitting(dropped.into_iter().chain(grid.omitted_from_layers("smallest"))))
}

fn without_depth(statistics: &Statistics, grid: &Grid<'_, Stats>) -> Option<Section> {
    let scale = Axis::logarithmic(grid.members().filter_map(Stats::rms))?;
    let cell = |members: &[&Stats]| match Stats::joint_rms(members) {
        Some(rms) if rms > 0.0 => Cell::on(&scale, rms, figure(Some(rms))),
        Some(_) => Cell::of(Swatch::mark("same", "", "all zero"), "0"),
        None => Cell::of(Swatch::mark("bad", "!", "no finite value"), "no finite value"),
    };
    let map = HeatMap::by_layer(grid, cell).scaled("RMS", &scale);
    let caption = format!(
        "The root mean square (the L2 norm over √n). The names of its {} give no depth.",
        counted(statistics.tensors.len(), "tensor")
    );
    Some(
        Section::new("norms", "Norms", caption)
            .with(Block::HeatMap(map))
            .omitting(grid.omitted("smallest")),
    )
}
