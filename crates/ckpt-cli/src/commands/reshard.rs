use std::path::PathBuf;

use ckpt::{OpenOptions, ReshardOptions};
use clap::{Args, ValueHint};

use crate::args::{Threads, Writing};
use crate::console::Console;
use crate::interrupt::interruptible;
use crate::progress;
use crate::render::written::{self, Detail};

/// Rewrite a DeepSpeed save to resume on another number of ranks
///
/// ZeRO stages 1, 2 and 3, with the optimizer's state. DeepSpeed loads the result as any save of its
/// own, with no universal checkpoint between.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt reshard run/ run-16/ --world-size 16
  ckpt reshard run/ run-4/ --world-size 4 --tag global_step900")]
pub struct Reshard {
    /// The run's folder, or one of its saves
    #[arg(value_name = "SRC", value_hint = ValueHint::DirPath)]
    source: PathBuf,

    /// The folder to resume from
    #[arg(value_name = "DST", value_hint = ValueHint::DirPath)]
    destination: PathBuf,

    /// The number of data-parallel ranks to resume on
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    world_size: u32,

    /// The save to take [default: the one that `latest` names]
    #[arg(long, help_heading = "Input")]
    tag: Option<String>,

    #[command(flatten)]
    threads: Threads,

    #[command(flatten)]
    writing: Writing,
}

impl Reshard {
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        let mut opening = OpenOptions::default();
        opening.tag = self.tag;
        opening.engine = self.threads.engine();
        let checkpoint = opening.open(&self.source)?;

        let mut options = ReshardOptions::default();
        options.dry_run = self.writing.dry_run;
        options.policy = self.writing.policy();
        let world_size = self.world_size.try_into()?;
        let engine = interruptible(self.threads.engine())?;
        let resharded = progress::with_bar(engine, console, |engine| {
            checkpoint.reshard(&self.destination, world_size, &options, engine)
        })?;
        Ok(written::print(console, &resharded, self.writing.verb(), Detail::Files)?)
    }
}
