use std::path::PathBuf;

use anyhow::ensure;
use ckpt::{ConvertOptions, DType, Engine, Format, Layout, OpenOptions, View, Weights};
use clap::{Args, ValueHint};

use crate::args::{Writing, parse};
use crate::console::Console;
use crate::interrupt::interruptible;
use crate::progress;
use crate::render::written::{self, Detail};

/// Export a DeepSpeed run in fp32, as its zero_to_fp32.py does
///
/// It takes the script's arguments and writes the same files, with no torch and in little memory.
/// Unlike the script, it keeps the frozen and tied weights of every stage, refuses ranks from
/// different steps, and replaces files only with --force.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt zero-to-fp32 checkpoint-12/ out/
  ckpt zero-to-fp32 run/ out/ --safe_serialization --max_shard_size 2GB --tag global_step900")]
pub struct ZeroToFp32 {
    /// The run's folder, which holds the tag folders
    #[arg(value_hint = ValueHint::DirPath)]
    checkpoint_dir: PathBuf,

    /// The folder to write; or one file, as older releases of the script took
    #[arg(value_hint = ValueHint::AnyPath)]
    output_dir: PathBuf,

    /// The largest shard [default: 5GB]
    #[arg(long = "max_shard_size", alias = "max-shard-size", value_name = "SIZE", value_parser = parse::shard_size)]
    max_shard_size: Option<u64>,

    /// Write safetensors, and not pytorch_model.bin
    #[arg(long = "safe_serialization", alias = "safe-serialization")]
    safe_serialization: bool,

    /// The save to export [default: the one that `latest` names]
    #[arg(short, long)]
    tag: Option<String>,

    /// Leave out the parameters that were not trained
    #[arg(long = "exclude_frozen_parameters", alias = "exclude-frozen-parameters")]
    exclude_frozen_parameters: bool,

    /// List every tensor that is written
    #[arg(short, long)]
    debug: bool,

    #[command(flatten)]
    writing: Writing,
}

impl ZeroToFp32 {
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        let mut opening = OpenOptions::default();
        opening.tag = self.tag;
        let mut checkpoint = opening.open(&self.checkpoint_dir)?;
        let path = ckpt::display_path(&self.checkpoint_dir);
        ensure!(
            checkpoint.layout() == Layout::DeepSpeed,
            "{path} is not a DeepSpeed run's folder; `ckpt convert` exports any checkpoint"
        );

        // Without ZeRO the default is the model's own weights, which may be 16-bit.
        if checkpoint.summary(View::Model)?.distribution.zero_stage == Some(0) {
            opening.weights = Some(Weights::Master);
            let with_masters = opening.open(&self.checkpoint_dir)?;
            match with_masters.tensors(View::Model) {
                Ok(_) => checkpoint = with_masters,
                Err(error) => console.warn(&format!(
                    "the model's own weights are exported, and no masters: {error}"
                )),
            }
        }

        let mut options = ConvertOptions::default();
        options.exclude_frozen = self.exclude_frozen_parameters;
        options.dtype = Some(DType::F32);
        options.format =
            Some(if self.safe_serialization { Format::Safetensors } else { Format::PyTorch });
        options.max_shard_size = self.max_shard_size;
        options.weights_only = true;
        options.dry_run = self.writing.dry_run;
        options.policy = self.writing.policy();
        // To the script, any name is a folder's: `llama.fp32` is no file of an unknown format.
        let is_a_file = self.output_dir.extension().is_some_and(|end| {
            ["bin", "pt", "pth", "safetensors"].iter().any(|known| end.eq_ignore_ascii_case(known))
        });
        if is_a_file && !self.safe_serialization {
            options.format = None;
        }
        let destination = if is_a_file { self.output_dir } else { self.output_dir.join("") };
        let engine = interruptible(Engine::default())?;
        let conversion = progress::with_bar(engine, console, |engine| {
            checkpoint.convert(&destination, &options, engine)
        })?;
        let detail = Detail::tensors_if(self.debug || self.writing.dry_run);
        Ok(written::print(console, &conversion, self.writing.verb(), detail)?)
    }
}
