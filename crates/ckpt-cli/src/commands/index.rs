use std::path::PathBuf;

use ckpt::OpenOptions;
use clap::{Args, ValueHint};

use crate::args::Writing;
use crate::console::Console;
use crate::interrupt::interruptible;
use crate::render::written::{self, Detail};

/// Write a folder's index from the shards that are in it
///
/// The shards are the files named like model-00001-of-00003.safetensors. They must all be there.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt index model/
  ckpt index model/ --force                   Replace an index that is wrong")]
pub struct Index {
    /// The folder with the shards
    #[arg(value_name = "DIR", value_hint = ValueHint::DirPath)]
    folder: PathBuf,

    /// The variant of the weights to index, such as `fp16`
    #[arg(long, value_name = "NAME", help_heading = "Input")]
    variant: Option<String>,

    #[command(flatten)]
    writing: Writing,
}

impl Index {
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        let mut options = OpenOptions::default();
        options.variant = self.variant;
        options.engine = interruptible(options.engine)?;
        let index = match self.writing.dry_run {
            true => options.plan_index(&self.folder, self.writing.policy())?,
            false => options.write_index(&self.folder, self.writing.policy())?,
        };
        Ok(written::print(console, &index, self.writing.verb(), Detail::Files)?)
    }
}
