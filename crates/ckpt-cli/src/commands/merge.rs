use std::path::PathBuf;

use ckpt::{Conversion, Engine, MergeMethod, MergeOptions};
use clap::{Args, ValueHint};

use crate::args::{Decoding, Exporting, Reading};
use crate::cluster::Host;
use crate::console::Console;
use crate::progress;
use crate::render::written::{self, Detail};

/// Average a run's saves, or merge fine-tunes
///
/// The models may be in different formats, layouts and namings, and the result is written as
/// `convert` writes it. Sums are made in F32 and rounded once, and no tensor is held in memory.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt merge a/ b/ -o mean/
  ckpt merge a/ b/ -o mix/ --ratio 0.3,0.7
  ckpt merge run/ --last 3 -o model.gguf --config base/ --quantize Q4_K_M
  ckpt merge run/ --ema 0.9 -o ema/ --dtype bf16
  ckpt merge math/ code/ -o both/ --method ties --base base/ --density 0.3
  ckpt merge --recipe mergekit.yaml -o merged/")]
pub struct Merge {
    /// Checkpoints, by their paths or URLs; with --last or --ema, one path is a run
    #[arg(value_name = "MODEL", required_unless_present = "recipe", value_hint = ValueHint::AnyPath)]
    models: Vec<PathBuf>,

    /// A folder, or a file of any kind that `convert` writes
    #[arg(short, long, value_name = "OUT", value_hint = ValueHint::AnyPath, help_heading = "Output")]
    output: PathBuf,

    /// linear, slerp, nuslerp, task_arithmetic, ties, dare_linear, dare_ties, della, della_linear,
    /// breadcrumbs, breadcrumbs_ties, model_stock or passthrough [default: linear]
    #[arg(long, value_name = "NAME", help_heading = "Merging")]
    method: Option<MergeMethod>,

    /// A weight for each model, such as 0.3,0.7 [default: equal ones that add up to 1]
    #[arg(
        long,
        value_name = "X,...",
        value_delimiter = ',',
        allow_hyphen_values = true,
        help_heading = "Merging"
    )]
    ratio: Vec<f64>,

    /// The model that the others were tuned from
    #[arg(long, value_name = "MODEL", value_hint = ValueHint::AnyPath, help_heading = "Merging")]
    base: Option<PathBuf>,

    /// The share of each model's change that is kept, for the methods that prune [default: 1]
    #[arg(long, value_name = "X", help_heading = "Merging")]
    density: Option<f64>,

    /// Take the last N saves of a run
    #[arg(long, value_name = "N", help_heading = "Merging")]
    last: Option<usize>,

    /// Weigh a run's saves as a moving average with this decay does
    #[arg(long, value_name = "X", help_heading = "Merging")]
    ema: Option<f64>,

    /// For DARE and DELLA. One seed gives the same bytes on any machine
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Merging")]
    seed: u64,

    /// Take the models and the method from a YAML file, as mergekit reads it
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Merging")]
    recipe: Option<PathBuf>,

    #[command(flatten)]
    exporting: Exporting,

    #[command(flatten)]
    reading: Reading,

    #[command(flatten)]
    decoding: Decoding,
}

impl Merge {
    pub fn run(self, console: &mut Console, host: &Host) -> anyhow::Result<()> {
        let delivery = &self.exporting.delivery;
        let engine = delivery.engine(self.reading.engine(), host)?;
        let conversion = progress::with_bar(engine, console, |engine| self.call(engine))?;
        let detail = Detail::tensors_if(delivery.writing.dry_run);
        Ok(written::print(console, &conversion, delivery.writing.verb(), detail)?)
    }

    pub fn call(&self, engine: &Engine) -> ckpt::Result<Conversion> {
        let mut options = MergeOptions::default();
        options.recipe = self.recipe.clone();
        options.method = self.method;
        options.ratios = self.ratio.clone();
        options.base = self.base.clone();
        options.density = self.density;
        options.last = self.last;
        options.ema = self.ema;
        options.seed = self.seed;
        options.open = self.reading.options();
        options.output = self.exporting.options();
        options.output.scope = self.decoding.scope(&self.reading);
        ckpt::merge(&self.models, &self.output, &options, engine)
    }
}
