use std::io::Write;

use ckpt::{DType, ErrorKind, MemoryOptions};
use clap::Args;

use crate::args::{Input, parse};
use crate::console::Console;
use crate::render::{run, summary};

/// Say what a checkpoint or a run is, on one screen
///
/// Format and layout, architecture, parameters, bytes by dtype, and how far training had come.
/// An adapter, a diffusion model and an optimizer's state are named. Only headers are read. For a
/// run, a row for each save: step, loss, size, and whether it resumes.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt info model.gguf
  ckpt info run/                       A Trainer's saves; a distributed run, at its latest
  ckpt info run/ --saves               The saves of any run
  ckpt info pipeline/ --variant fp16
  ckpt info model/ --context 32k --fit 24GB
  ckpt info model/ --json | jq .parameters")]
pub struct Info {
    #[command(flatten)]
    input: Input,

    /// Show a row for each save of a run, even if its folder opens as a checkpoint
    #[arg(long, conflicts_with_all = ["context", "fit", "cache_dtype"])]
    saves: bool,

    /// Give the memory for the weights and the KV cache of N tokens, such as 8192 or 32k
    #[arg(long, value_name = "N", value_parser = parse::tokens, help_heading = "Memory")]
    context: Option<u64>,

    /// Give the largest context, or the best quantization, that fits in this much, such as 24GB
    #[arg(long, value_name = "SIZE", value_parser = parse::memory_size, help_heading = "Memory")]
    fit: Option<u64>,

    /// The type of the KV cache, such as q8_0 or f8_e4m3 [default: f16]
    #[arg(long, value_name = "DTYPE", value_parser = parse::dtype, help_heading = "Memory")]
    cache_dtype: Option<DType>,
}

impl Info {
    fn memory_options(&self) -> Option<MemoryOptions> {
        let mut options = MemoryOptions::default();
        options.context = self.context;
        options.fit = self.fit;
        options.cache_dtype = self.cache_dtype;
        (self.context.is_some() || self.fit.is_some() || self.cache_dtype.is_some())
            .then_some(options)
    }

    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        if self.saves {
            return Ok(run::print(console, &self.run_of_saves()?)?);
        }
        let checkpoint = match self.input.open_for_a_glance() {
            Ok(checkpoint) => checkpoint,
            Err(error) if self.memory_options().is_some() => return Err(error.into()),
            Err(error) => return Ok(run::print(console, &self.run_despite(error)?)?),
        };
        let summary = match self.memory_options() {
            Some(options) => checkpoint.summary_with_memory(self.input.scope(), &options)?,
            None => checkpoint.summary(self.input.scope())?,
        };
        if console.json {
            console.print_json(&summary)?;
        } else {
            summary::print(console, &ckpt::display_path(&self.input.path), &summary)?;
        }
        // A finished run has its last model beside its saves.
        if checkpoint.distribution().tag.is_none()
            && has_a_numbered_folder(&self.input.path)
            && !console.json
            && let Ok(saves) = self.run_of_saves()
        {
            writeln!(console.out())?;
            run::print(console, &saves)?;
        }
        console.notes(&summary.notes);
        console.problems(&checkpoint);
        console.faults(&checkpoint, &checkpoint.tensors(self.input.scope())?.entries);
        Ok(())
    }

    /// The run that a folder is, which failed to open as one checkpoint.
    fn run_despite(&self, error: ckpt::Error) -> ckpt::Result<ckpt::Run> {
        let holds_several = error.kind() == ErrorKind::InvalidRequest;
        if !(self.input.is_unqualified()
            && (holds_several || error.kind() == ErrorKind::NotACheckpoint))
        {
            return Err(error);
        }
        // Of several plain models, the user may have meant one.
        let is_meant =
            |run: &ckpt::Run| !holds_several || run.trainer.is_some() || run.resume_from.is_some();
        self.run_of_saves().ok().filter(is_meant).ok_or(error)
    }

    fn run_of_saves(&self) -> ckpt::Result<ckpt::Run> {
        ckpt::saves(&self.input.path, &self.input.options(), &self.input.engine())
    }
}

/// This spares opening every other folder a second time.
fn has_a_numbered_folder(path: &std::path::Path) -> bool {
    let is_numbered = |entry: &std::fs::DirEntry| {
        entry.file_name().as_encoded_bytes().iter().any(u8::is_ascii_digit)
    };
    let entries = path.read_dir().into_iter().flatten().flatten();
    entries.filter(is_numbered).any(|entry| entry.path().is_dir())
}
