use std::path::PathBuf;

use ckpt::ScanOptions;
use clap::{Args, ValueHint};

use crate::args::Threads;
use crate::console::Console;
use crate::progress;
use crate::render::scan::{print_duplicates, print_models};

/// List the models under a folder, with kind, size and safety
///
/// It knows the Hugging Face cache and Ollama's store. Only headers and pickles are read, and
/// links to folders are not followed.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt scan ~/models
  ckpt scan ~ --duplicates
  ckpt scan ~/.cache/huggingface --json | jq '.models[] | select(.safety != \"inert\")'")]
pub struct Scan {
    /// A folder, by its path or its URL
    #[arg(value_name = "DIR", value_hint = ValueHint::DirPath)]
    path: PathBuf,

    /// Find the models whose weights are equal, in any format. Only the likely ones are read in full
    #[arg(long)]
    duplicates: bool,

    #[command(flatten)]
    threads: Threads,
}

impl Scan {
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        let mut options = ScanOptions::default();
        options.duplicates = self.duplicates;
        let engine = self.threads.engine();
        let scanned =
            progress::with_bar(engine, console, |it| ckpt::scan(&self.path, &options, it))?;
        if console.json {
            console.print_json(&scanned)?;
        } else {
            print_models(console, &scanned.models)?;
            if self.duplicates {
                print_duplicates(console, &scanned)?;
            }
        }
        console.notes(&scanned.notes);
        Ok(())
    }
}
