//! The page for one checkpoint.

use std::collections::HashMap;
use std::path::Path;

use ckpt::{Entry, ErrorKind, Result, Statistics, Stats, Summary, Tensor, Tensors, Totals};
use indexmap::IndexSet;

use super::figure::{
    Axis, Cell, Chart, Column, Field, Grid, HeatMap, Line, Point, Swatch, Table, Treemap,
    keep_heaviest,
};
use super::flags::{self, Flagged};
use super::notice::Notice;
use super::page::{Block, Kind, Page, Section, Tile, short_name};
use super::reader::{Contents, Reader, Subject};
use super::{figure, sections};
use crate::render::flags::mark;
use crate::render::units::{counted, figure, grouped, listed, percent, rounded, size};

const BINS: u16 = 32;
const MAX_CHARTS: usize = 36;

pub fn page(path: &Path, reader: &Reader<'_>) -> anyhow::Result<Page> {
    let subject = reader.subject(path)?;
    subject.require_suited()?;
    // Such a file is most likely a slip of the hand. In a folder, it is damage.
    if let Err(error) = &subject.contents
        && error.kind() == ErrorKind::NotACheckpoint
        && !path.is_dir()
    {
        return Err(error.clone().into());
    }
    let Subject { checked, contents } = &subject;
    let title = short_name(&checked.path).to_owned();
    let mut page = Page::new(Kind::Checkpoint, title, checked.path.clone());
    let statistics = match contents {
        Ok(contents) => statistics(&contents.read.entries, reader)?,
        Err(_) => None,
    };
    let flagged = statistics.as_ref().map(|own| flags::flagged(own, checked)).unwrap_or_default();
    page.notices = page.judge(checked, &flagged, reader.quick);
    page.notices.extend(reader.quick.then(Notice::of_quick));
    page.sections.push(sections::summary("Summary", &[("", &subject)], &[]));
    page.sections.push(sections::findings(&[checked], reader.quick));
    if let Ok(Contents { checkpoint, summary, stored, read, .. }) = contents {
        let Summary { format, layout_detail, architecture, .. } = summary;
        page.subtitle =
            listed([architecture.family.as_ref(), Some(&format.to_string()), Some(layout_detail)]);
        page.tiles = tiles(summary);
        let sections = [
            bytes(stored),
            dtypes(&stored.entries, &summary.dtypes),
            statistics.as_ref().and_then(norms),
            tensors(read, statistics.as_ref(), &flagged),
            sections::metadata(checkpoint),
        ];
        page.sections.extend(sections.into_iter().flatten());
    }
    Ok(page)
}

/// Only the tensors that the table has room for get the second pass that a histogram takes.
fn statistics(entries: &[Entry], reader: &Reader<'_>) -> Result<Option<Statistics>> {
    if entries.len() <= Table::MAX_ROWS {
        return reader.statistics(entries, BINS);
    }
    let Some(mut all) = reader.statistics(entries, 0)? else { return Ok(None) };
    let mut shown: Vec<&mut Stats> = all.tensors.iter_mut().collect();
    keep_heaviest(&mut shown, Table::MAX_ROWS, |stats| importance(stats));
    let entry = |stats: &&mut Stats| Some(Entry::new(&stats.name, stats.tensor.clone()?));
    let again = reader.statistics(&Vec::from_iter(shown.iter().filter_map(entry)), BINS)?;
    take_histograms(shown, again.map(|again| again.tensors).unwrap_or_default());
    Ok(Some(all))
}

/// `again` is in the same order, but lacks any tensor that could not be read a second time.
fn take_histograms(shown: Vec<&mut Stats>, again: Vec<Stats>) {
    let mut again = again.into_iter().peekable();
    for stats in shown {
        // The stored view has a name once for each rank.
        let own = again.next_if(|again| again.name == stats.name && again.l2 == stats.l2);
        stats.histogram = own.and_then(|own| own.histogram);
    }
}

fn tiles(summary: &Summary) -> Vec<Tile> {
    let short = |number| rounded(number).unwrap_or_else(|| grouped(number));
    Tile::all([
        ("parameters", summary.parameters.map(short)),
        ("active for a token", summary.active_parameters.map(short)),
        ("size", summary.bytes.map(size)),
        ("bits per weight", summary.bits_per_weight.map(|bits| format!("{bits:.2}"))),
        ("tensors", Some(grouped(summary.tensor_count as u64))),
        ("layers", summary.architecture.layers.map(grouped)),
        ("step", summary.training.step.map(grouped)),
    ])
}

fn bytes(tensors: &Tensors) -> Option<Section> {
    let untied = tensors.entries.iter().zip(tensors.ties()).filter(|(_, tie)| tie.is_none());
    let treemap = Treemap::of(untied.map(|(entry, _)| (&*entry.name, entry.tensor.byte_len())))?;
    let caption =
        "Area is size. A tile is one kind of tensor, and the lines divide it into layers.";
    Some(Section::new("bytes", "Where the bytes are", caption).with(Block::Treemap(treemap)))
}

fn dtypes(entries: &[Entry], totals: &[Totals]) -> Option<Section> {
    let all: f64 = totals.iter().map(|dtype| dtype.bytes as f64).sum();
    if all == 0.0 {
        return None;
    }
    let swatch = |(rank, dtype): (usize, &Totals)| {
        let share = percent(dtype.bytes as f64 / all);
        Swatch::category(rank, format!("{}: {}, {share}", dtype.name, size(dtype.bytes)))
    };
    let swatches: Vec<Swatch> = totals.iter().enumerate().map(swatch).collect();
    let cell = |members: &[&Entry]| {
        let names: IndexSet<&str> =
            members.iter().map(|entry| entry.tensor.dtype().name()).collect();
        let rank = totals.iter().position(|dtype| names.len() == 1 && dtype.name == names[0]);
        let what = match members {
            [only] => only.tensor.to_string(),
            _ => format!(
                "{} of {}",
                counted(members.len(), "tensor"),
                listed(names.iter().map(Some))
            ),
        };
        let bytes =
            members.iter().map(|entry| entry.tensor.byte_len()).fold(0, u64::saturating_add);
        let swatch =
            rank.map_or_else(|| Swatch::mark("mixed", "", "mixed"), |at| swatches[at].clone());
        Cell::of(swatch, format!("{what}, {}", size(bytes)))
    };
    let grid = Grid::of(entries, |entry| &entry.name, |entry| entry.tensor.byte_len() as f64);
    let map = HeatMap::by_layer(&grid, cell).keyed_first(swatches.clone());
    let caption = "The dtype or quantization type of each kind of tensor, layer by layer.";
    Some(
        Section::new("dtypes", "Dtypes", caption)
            .with(Block::HeatMap(map))
            .omitting(grid.omitted("smallest")),
    )
}

/// Flagged tensors are the last to be left out, and then large ones.
fn importance(stats: &Stats) -> f64 {
    mark(stats, false).map_or(stats.count as f64, |_| f64::INFINITY)
}

fn norms(statistics: &Statistics) -> Option<Section> {
    let is_real = |stats: &&Stats| stats.tensor.as_ref().is_some_and(Tensor::has_a_norm);
    let real: Vec<&Stats> = statistics.tensors.iter().filter(is_real).collect();
    let grid = Grid::of(real, |stats| &stats.name, importance);
    let stacks = grid.stacks.iter().filter(|stack| stack.spans.len() > 1);
    let mut rows: Vec<_> =
        stacks.flat_map(|stack| stack.kinds.iter().map(move |row| (stack, row))).collect();
    if rows.is_empty() {
        return norms_without_depth(statistics, &grid);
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

fn norms_without_depth(statistics: &Statistics, grid: &Grid<'_, Stats>) -> Option<Section> {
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

fn tensors(
    tensors: &Tensors,
    statistics: Option<&Statistics>,
    flagged: &[Flagged<'_>],
) -> Option<Section> {
    let at_the_top: HashMap<&str, &String> =
        flagged.iter().map(|it| (it.name, &it.message)).collect();
    // The stored view has a name once for each rank, and the statistics come in the same order.
    let mut by_name = HashMap::<&str, Vec<&Stats>>::new();
    for stats in statistics.iter().flat_map(|statistics| statistics.tensors.iter().rev()) {
        by_name.entry(&stats.name).or_default().push(stats);
    }
    let mut rows: Vec<_> = (tensors.entries.iter().zip(tensors.ties()))
        .map(|(entry, tie)| {
            let own = by_name.get_mut(&*entry.name).filter(|_| entry.tensor.fault().is_none());
            (entry, tie, own.and_then(Vec::pop))
        })
        .collect();
    let dropped = keep_heaviest(&mut rows, Table::MAX_ROWS, |(entry, _, stats)| match stats {
        _ if at_the_top.contains_key(&*entry.name) => f64::INFINITY,
        Some(stats) => importance(stats),
        None if statistics.is_some() => f64::INFINITY,
        None => entry.tensor.element_count() as f64,
    });

    let mut columns = vec![
        Column::name(),
        Column::text("dtype"),
        Column::number("shape"),
        Column::number("size"),
    ];
    if statistics.is_some() {
        columns.push(Column::picture("histogram"));
        columns.extend(["min", "max", "mean", "std", "L2", "zeros"].map(Column::number));
    }
    columns.push(Column::remark("flags"));
    let row = |&(entry, tie, stats): &(&Entry, Option<usize>, Option<&Stats>)| {
        let (tensor, bytes) = (&entry.tensor, entry.tensor.byte_len());
        let mut fields = vec![Field::from(&*entry.name), tensor.dtype().name().into()];
        fields.extend(match tensor.has_shape() {
            true => [
                Field::ordered(format!("{:?}", tensor.shape()), tensor.element_count() as f64),
                Field::ordered(size(bytes), bytes as f64),
            ],
            false => Default::default(),
        });
        fields.extend(stats.into_iter().flat_map(figures));
        fields.resize_with(columns.len() - 1, Field::default);
        let flags = stats.iter().flat_map(|stats| &stats.flags).map(|flag| &flag.message);
        let flags: IndexSet<&String> = flags.chain(at_the_top.get(&*entry.name).copied()).collect();
        let flags = flags.into_iter().cloned().map(Some);
        let is_unread = tensor.fault().is_some() || statistics.is_some() && stats.is_none();
        let tie = tie.map(|first| format!("tied to {}", tensors.entries[first].name));
        fields.push(
            listed(flags.chain([is_unread.then(|| "cannot be read".to_owned()), tie])).into(),
        );
        fields
    };
    let caption = match statistics {
        Some(_) => {
            "A histogram's counts are on a log scale. Point at a bar, tap it or use the arrow keys \
            for its range and its count."
        }
        None => "With --quick no values are read, so there are no norms, statistics or histograms.",
    };
    let table = Table::of_layers(columns.clone(), rows.iter().map(row).collect());
    let dropped = (!dropped.is_empty()).then(|| {
        let count = counted(dropped.len(), "tensor");
        format!("{count}, the smallest of those that do not stand out; `ckpt stats` lists them all")
    });
    (!rows.is_empty()).then(|| {
        Section::new("tensors", "Tensors", caption).with(Block::Table(table)).omitting(dropped)
    })
}

fn figures(stats: &Stats) -> Vec<Field> {
    let histogram = stats.histogram.as_ref().map(Field::histogram).unwrap_or_default();
    let numbers = [stats.min, stats.max, stats.mean, stats.std, Some(stats.l2)];
    let zeros = Field::share(stats.share_of_zeros());
    [histogram]
        .into_iter()
        .chain(numbers.map(|number| figure(number).into()))
        .chain([zeros])
        .collect()
}

#[cfg(test)]
mod tests {
    use ckpt::{Engine, StatsOptions, View};

    use super::*;

    #[test]
    fn a_tensor_that_fails_the_second_pass_loses_only_its_own_histogram() {
        let run = ckpt::open("../../examples/tiny-llama-zero2").unwrap();
        let entries = &run.tensors(View::Model).unwrap().entries[..3];
        let read = |bins| {
            let mut options = StatsOptions::default();
            options.histogram = std::num::NonZero::new(bins);
            Engine::default().stats(entries, &options).unwrap().tensors
        };
        let (mut first, mut again) = (read(0), read(BINS));
        again.remove(1);
        take_histograms(first.iter_mut().collect(), again);
        let have = Vec::from_iter(first.iter().map(|stats| stats.histogram.is_some()));
        assert_eq!(have, [true, false, true]);
    }
}
