use std::num::NonZero;

use ckpt::{Checkpoint, Engine, Order, Stats, StatsOptions, Tensors};
use clap::{Args, ValueEnum};

use crate::args::{By, Selection};
use crate::cluster::{Cluster, Host};
use crate::console::Console;
use crate::progress;
use crate::render::units::{counted, grouped};
use crate::render::{csv, stats};

const DEFAULT_BINS: NonZero<u16> = NonZero::new(16).unwrap();

/// Measure each tensor's values, and flag those that stand out
///
/// It reads every value once, for the min, max, mean, std and L2, and the count of zeros, NaN and
/// Inf. It flags values that are not finite or would overflow F16, tensors that are all zero, and a
/// layer that is far from the others.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt stats model/ --flagged                 Only what stands out
  ckpt stats model.gguf attn --histogram
  ckpt stats run/ --by layer
  ckpt stats run/ --view optimizer --sort abs-max | head
  ckpt stats gptq/ --dequantize --csv > stats.csv")]
pub struct StatsCommand {
    #[command(flatten)]
    selection: Selection,

    /// Add a histogram, which takes a second pass
    #[arg(long)]
    histogram: bool,

    /// The number of its bins; implies --histogram [default: 16]
    #[arg(long, value_name = "N")]
    bins: Option<NonZero<u16>>,

    /// Sum the tensors up in groups
    #[arg(long, value_enum, ignore_case = true, value_name = "GROUP")]
    by: Option<By>,

    /// Show only the rows with a flag
    #[arg(long)]
    flagged: bool,

    /// The order. The most extreme come first
    #[arg(long, value_enum, ignore_case = true, default_value = "name")]
    sort: Sort,

    /// Print the table as CSV, with every digit
    #[arg(long, help_heading = "Output")]
    csv: bool,

    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Clone, Copy, ValueEnum)]
enum Sort {
    Name,
    Size,
    Min,
    Max,
    #[value(alias = "absmax")]
    AbsMax,
    Mean,
    Std,
    L2,
    Zeros,
    Nan,
    Inf,
}

impl Sort {
    fn of(self, row: &Stats) -> f64 {
        let figure = match self {
            Self::Name => None,
            Self::Size => Some(row.count as f64),
            Self::Min => row.min.map(|min| -min),
            Self::Max => row.max,
            Self::AbsMax => row.max_abs(),
            Self::Mean => row.mean.map(f64::abs),
            Self::Std => row.std,
            Self::L2 => Some(row.l2),
            Self::Zeros => Some(row.share_of_zeros()),
            Self::Nan => Some(row.nan as f64),
            Self::Inf => Some(row.inf as f64),
        };
        figure.unwrap_or(f64::NEG_INFINITY)
    }
}

impl StatsCommand {
    pub fn call(&self, engine: &Engine) -> ckpt::Result<()> {
        let (tensors, _) = self.select(&self.selection.input.open()?)?;
        engine.stats(&tensors.entries, &self.options()).map(drop)
    }

    /// With an error for each pattern that matches nothing.
    fn select(&self, checkpoint: &Checkpoint) -> ckpt::Result<(Tensors, Vec<ckpt::Error>)> {
        let (mut tensors, misses) = self.selection.of(checkpoint)?;
        tensors.sort(Order::Name);
        Ok((tensors, misses))
    }

    fn options(&self) -> StatsOptions {
        let mut options = StatsOptions::default();
        options.histogram = self.bins.or(self.histogram.then_some(DEFAULT_BINS));
        options.group_by = self.by.map(Into::into);
        options
    }

    pub fn run(self, console: &mut Console, host: &Host) -> anyhow::Result<()> {
        anyhow::ensure!(!(self.csv && console.json), "choose one of --csv and --json");
        let checkpoint = self.selection.input.open()?;
        let scope = self.selection.scope();
        let (tensors, misses) = self.select(&checkpoint)?;
        let options = self.options();
        let engine = self.cluster.engine(self.selection.input.engine(), host, 0)?;
        let mut statistics =
            progress::with_bar(engine, console, |engine| engine.stats(&tensors.entries, &options))?;
        let flagged = statistics.tensors.iter().filter(|row| !row.flags.is_empty()).count();
        let total = format!(
            "{}, {} flagged",
            counted(statistics.tensors.len(), "tensor"),
            grouped(flagged as u64)
        );
        for rows in [&mut statistics.tensors, &mut statistics.groups] {
            rows.retain(|row| !self.flagged || !row.flags.is_empty());
            rows.sort_by(|a, b| self.sort.of(b).total_cmp(&self.sort.of(a)));
        }
        let rows = if self.by.is_some() { &statistics.groups } else { &statistics.tensors };
        if console.json {
            console.print_json(&statistics)?;
        } else if self.csv {
            csv::write(console.out(), rows, options.histogram.is_some())?;
        } else if misses.is_empty() || !tensors.entries.is_empty() {
            stats::print(console, rows)?;
            console.aside(&total);
        }
        console.notes(
            checkpoint
                .notes()
                .iter()
                .chain(&tensors.notes)
                .chain(&checkpoint.quantization_note(&tensors.entries, &scope)),
        );
        console.problems(&checkpoint);
        statistics.errors.iter().chain(&misses).for_each(|error| console.error(error));
        Ok(())
    }
}
