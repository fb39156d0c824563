use std::collections::BTreeSet;
use std::io;
use std::num::NonZero;

use ckpt::{Checkpoint, Engine, Flag, Grouping, Histogram, Order, Stats, StatsOptions, Tensors};
use clap::{Args, ValueEnum};

use crate::args::Selection;
use crate::cluster::{Cluster, Host};
use crate::console::Console;
use crate::progress;
use crate::render::escape::escaped;
use crate::render::style;
use crate::render::table::{self, Column};
use crate::render::units::{counted, figure, grouped, listed, percent};

/// Show the min, max, mean, std and L2 of each tensor, and count its zeros, NaN and Inf
///
/// It reads every value once. It flags values that are not finite or would overflow F16, tensors
/// that are all zero, and a layer that is far from the others.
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
pub enum By {
    /// All the tensors of a layer
    Layer,
    /// The same tensor of all layers
    Kind,
}

impl From<By> for Grouping {
    fn from(by: By) -> Self {
        match by {
            By::Layer => Self::Layer,
            By::Kind => Self::Kind,
        }
    }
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
        options.histogram = self.bins.or(NonZero::new(16).filter(|_| self.histogram));
        options.group_by = self.by.map(Into::into);
        options
    }

    pub fn run(self, console: &mut Console, host: &Host) -> anyhow::Result<()> {
        anyhow::ensure!(!(self.csv && console.json), "choose one of --csv and --json");
        let (checkpoint, scope) = (self.selection.input.open()?, self.selection.scope());
        let ((tensors, misses), options) = (self.select(&checkpoint)?, self.options());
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
        match (console.json, self.csv) {
            (true, _) => console.print_json(&statistics)?,
            (_, true) => print_csv(console, rows, options.histogram.is_some())?,
            _ => print(console, rows).map(|()| console.aside(&total))?,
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

fn flags(row: &Stats) -> String {
    const SHOWN: usize = 3;
    let more = row.flags.len().checked_sub(SHOWN + 1).map(|more| format!("and {} more", more + 1));
    listed(row.flags.iter().take(SHOWN).map(|flag| Some(flag.message.clone())).chain([more]))
}

fn print(console: &mut Console, rows: &[Stats]) -> io::Result<()> {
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
    let rows: Vec<_> =
        [head].into_iter().filter(|_| !rows.is_empty()).chain(rows.iter().map(cells)).collect();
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

/// As JSON names them, each once.
fn kinds(row: &Stats) -> String {
    let name = |flag: &Flag| Some(serde_json::to_value(flag.kind).ok()?.as_str()?.to_owned());
    Vec::from_iter(BTreeSet::from_iter(row.flags.iter().filter_map(name))).join(" ")
}

fn print_csv(console: &mut Console, rows: &[Stats], has_histograms: bool) -> io::Result<()> {
    // A spreadsheet would run a cell that starts like a formula.
    let text = |text: &str| {
        format!(
            "{}{}",
            if text.starts_with(['=', '+', '-', '@']) { "'" } else { "" },
            escaped(text)
        )
    };
    let head = [
        "name",
        "dtype",
        "shape",
        "count",
        "min",
        "max",
        "mean",
        "std",
        "l2",
        "zeros",
        "nan",
        "inf",
        "flags",
        "histogram",
    ];
    let columns = head.len() - usize::from(!has_histograms);
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record(&head[..columns])?;
    for row in rows {
        let (dtype, shape) = row
            .tensor
            .as_ref()
            .map(|tensor| (tensor.dtype().to_string(), format!("{:?}", tensor.shape())))
            .unzip();
        let figures = [row.min, row.max, row.mean, row.std, Some(row.l2)]
            .map(|figure| figure.map(|figure| format!("{figure:?}")));
        let bins = row.histogram.as_ref().map(|histogram| format!("{:?}", histogram.bins));
        let cells = [Some(text(&row.name)), dtype, shape, Some(row.count.to_string())]
            .into_iter()
            .chain(figures);
        let cells = cells
            .chain([row.zeros, row.nan, row.inf].map(|count| Some(count.to_string())))
            .chain([Some(kinds(row)), bins]);
        out.write_record(cells.take(columns).map(Option::unwrap_or_default))?;
    }
    io::Write::write_all(console.out(), &out.into_inner().map_err(csv::IntoInnerError::into_error)?)
}
