//! Statistics, as a table.

use std::io;

use ckpt::{Histogram, Stats};

use super::style;
use super::table::{self, Column};
use super::units::{counted, figure, listed, percent};
use crate::console::Console;

const MAX_FLAGS: usize = 3;

fn flags(row: &Stats) -> String {
    let more = row.flags.len().saturating_sub(MAX_FLAGS);
    let more = (more > 0).then(|| format!("and {more} more"));
    listed(row.flags.iter().take(MAX_FLAGS).map(|flag| Some(flag.message.clone())).chain([more]))
}

pub fn print(console: &mut Console, rows: &[Stats]) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let cells = |row: &Stats| {
        [
            row.name.clone(),
            row.tensor
                .as_ref()
                .map_or_else(|| counted(row.count as usize, "value"), ToString::to_string),
            figure(row.min),
            figure(row.max),
            figure(row.mean),
            figure(row.std),
            figure(Some(row.l2)),
            percent(row.share_of_zeros()),
            row.histogram.as_ref().map(sparkline).unwrap_or_default(),
            flags(row),
        ]
    };
    let head = ["name", "", "min", "max", "mean", "std", "L2", "zeros", "", ""].map(str::to_owned);
    let rows: Vec<_> = [head].into_iter().chain(rows.iter().map(cells)).collect();
    let [name, tensor, bars, flags] =
        [style::PLAIN, style::TENSOR, style::VALUE, style::EXCEPTION].map(Column::Left);
    let number = Column::Right(style::PLAIN);
    table::print(
        console,
        [name, tensor, number, number, number, number, number, number, bars, flags],
        &rows,
    )
}

/// A bin with anything in it shows, since the outliers are what one looks for.
fn sparkline(histogram: &Histogram) -> String {
    const BARS: [char; 9] = ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let most = histogram.bins.iter().copied().max().unwrap_or(0).max(1) as f64;
    histogram.bins.iter().map(|&count| BARS[(count as f64 / most * 8.0).ceil() as usize]).collect()
}
