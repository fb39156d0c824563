use std::io;
use std::path::PathBuf;

use ckpt::{DType, Engine, ExtractOptions, Extraction, KeptChange};
use clap::{Args, ValueHint};

use crate::args::{Decoding, Delivery, Filter, Reading, parse};
use crate::cluster::Host;
use crate::console::Console;
use crate::progress;
use crate::render::style;
use crate::render::table::{self, Column};
use crate::render::units::percent;
use crate::render::written::{self, Detail};

/// Make a LoRA adapter of what a fine-tune changed in its base
///
/// Each linear layer that changed gets the two factors that come nearest to its change, and the
/// share of the change that they keep is listed. Norms and embeddings that changed are saved whole.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt extract-lora base/ tuned/ -o adapter/ --rank 32
  ckpt extract-lora base/ run/ -o adapter/ --rank 16 --include '*_proj.weight' --dtype bf16")]
pub struct ExtractLora {
    /// The model before it was tuned
    #[arg(value_hint = ValueHint::AnyPath)]
    base: PathBuf,

    /// The fine-tune, in any format or layout
    #[arg(value_hint = ValueHint::AnyPath)]
    tuned: PathBuf,

    /// The adapter's folder, which PEFT loads
    #[arg(short, long, value_name = "OUT", value_hint = ValueHint::DirPath, help_heading = "Output")]
    output: PathBuf,

    /// The rank of each pair of factors
    #[arg(long, value_name = "N")]
    rank: u64,

    /// Take this config.json, or this folder's config and tokenizer, for both models
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    config: Option<PathBuf>,

    /// Cast the adapter to this [default: F32 for the factors]
    #[arg(long, value_parser = parse::float_dtype)]
    dtype: Option<DType>,

    #[command(flatten)]
    filter: Filter,

    #[command(flatten)]
    delivery: Delivery,

    #[command(flatten)]
    reading: Reading,

    #[command(flatten)]
    decoding: Decoding,
}

impl ExtractLora {
    pub fn run(self, console: &mut Console, host: &Host) -> anyhow::Result<()> {
        let engine = self.delivery.engine(self.reading.engine(), host)?;
        let extraction = progress::with_bar(engine, console, |engine| self.call(engine))?;
        if console.json {
            console.print_json(&extraction)?;
            console.notes(&extraction.conversion.notes);
            return Ok(());
        }
        list(console, &extraction.changes)?;
        Ok(written::print(
            console,
            &extraction.conversion,
            self.delivery.writing.verb(),
            Detail::Files,
        )?)
    }

    pub fn call(&self, engine: &Engine) -> ckpt::Result<Extraction> {
        let mut options = ExtractOptions::default();
        options.open = self.reading.options();
        options.output = self.delivery.options();
        options.output.scope = self.decoding.scope(&self.reading);
        options.output.config = self.config.clone();
        options.output.dtype = self.dtype;
        self.filter.apply(&mut options.output);
        ckpt::extract_lora(&self.base, &self.tuned, &self.output, self.rank, &options, engine)
    }
}

fn list(console: &mut Console, changes: &[KeptChange]) -> io::Result<()> {
    let row = |change: &KeptChange| {
        let kept = match change.kept {
            _ if change.whole => "whole".to_owned(),
            Some(share) => format!("{} kept", percent(share)),
            None => "factored".to_owned(),
        };
        [change.name.clone(), kept]
    };
    let rows = Vec::from_iter(changes.iter().map(row));
    table::print(console, [Column::Left(style::PLAIN), Column::Right(style::PLAIN)], &rows)
}
