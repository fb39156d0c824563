//! A row for each tensor.

use std::collections::HashMap;

use ckpt::{Entry, Statistics, Stats, Tensors};
use indexmap::IndexSet;

use super::importance;
use crate::render::units::{counted, figure, listed, size};
use crate::report::figure::{Column, Field, Table, keep_heaviest};
use crate::report::flags::Flagged;
use crate::report::page::{Block, Section};

pub fn section(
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
            let was_read = entry.tensor.fault().is_none();
            let own = if was_read { by_name.get_mut(&*entry.name) } else { None };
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
        let tensor = &entry.tensor;
        let bytes = entry.tensor.byte_len();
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
