use ckpt::{OutlineOptions, View};
use clap::Args;

use crate::args::Input;
use crate::console::Console;
use crate::render::outline;

/// Show the nested structure, with repeated layers folded
///
/// Everything that is stored shows: tensors, counters, settings, and objects with their class and
/// fields. Layers that are alike share a line, and where one differs, the line says which.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt tree checkpoint.pt
  ckpt tree checkpoint.pt optimizer.param_groups
  ckpt tree run/ --depth 2
  ckpt tree run/ --view model    The reassembled model, and not the ranks' files")]
pub struct Tree {
    #[command(flatten)]
    input: Input,

    /// Show only what is under this key
    key: Option<String>,

    /// Show no more than this many levels
    #[arg(long, value_name = "N")]
    depth: Option<usize>,

    /// Show every layer by itself
    #[arg(long)]
    no_fold: bool,
}

impl Tree {
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        let checkpoint = self.input.open()?;
        let mut options = OutlineOptions::default();
        options.fold = !self.no_fold;
        options.depth = self.depth;
        let key = self.key.as_deref().unwrap_or("");
        let scope = self.input.scope_or(View::Stored);
        let (tree, notes) = checkpoint.outline(key, scope, &options)?;
        if console.json {
            console.print_json(&tree)?;
        } else {
            let path = ckpt::display_path(&self.input.path);
            outline::print(console, if key.is_empty() { &path } else { key }, &tree, options.fold)?;
        }
        console.notes(checkpoint.notes().iter().chain(&notes));
        console.problems(&checkpoint);
        Ok(())
    }
}
