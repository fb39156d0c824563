use std::path::PathBuf;

use anyhow::ensure;
use ckpt::{Assignment, EditOptions, EditTarget, Matching, Patterns, Rename};
use clap::{Args, ValueHint};

use crate::args::{Input, Writing, matching};
use crate::console::Console;
use crate::interrupt::interruptible;
use crate::progress;
use crate::render::edit::{print_changes, print_files, print_recoveries};

/// Change values and tensors, and leave the rest as it is
///
/// A key or a glob is set in every file that has it, all or none. It is looked for in the view,
/// and then in what is stored. A value keeps its type, unless you state another with KEY:TYPE:
/// int, float, bool, str, bytes, json, or a dtype such as u32 or bf16.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt set run/ '*.state.*.step=2600' --in-place
  ckpt set run/checkpoint-500 --lr 3e-4 --in-place
  ckpt set run/ '*.param_groups.*.weight_decay*=0.1' --in-place
  ckpt set run/ lm_head.weight=@w.npy -o edited/      In every rank and precision
  ckpt set model.gguf --eos '<|im_end|>' --template chat.jinja --in-place
  ckpt set model/config.json rope_theta=5e5 --in-place
  ckpt set model.gguf --add my.build:u32=5 --in-place
  ckpt set last.ckpt --delete optimizer_states --rename '^model\\.=>' -o small.ckpt
  ckpt set run/ --recover                             After an edit was killed")]
pub struct Set {
    #[command(flatten)]
    input: Input,

    /// A new value; @FILE reads text or a .npy, KEY[0:4] sets a slice, and *= and += do arithmetic
    #[arg(value_name = "KEY=VALUE")]
    assignments: Vec<Assignment>,

    /// The learning rate, as a trainer is given it, in every place that a resume reads. A schedule
    /// keeps its shape, and parameter groups their ratios
    #[arg(long, value_name = "RATE")]
    lr: Option<f64>,

    /// Make this token, by its text or its id, the EOS of a model's folder or a GGUF
    #[arg(long, value_name = "TOKEN")]
    eos: Option<String>,

    /// Give a model's folder or a GGUF the chat template in this file
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    template: Option<PathBuf>,

    /// Create the keys that do not exist. Without this, an unknown key is an error
    #[arg(long)]
    add: bool,

    /// Remove what matches: a key, a prefix that ends at a dot, or a glob. Repeatable
    #[arg(long, value_name = "PATTERN")]
    delete: Vec<String>,

    /// Read --delete as a regular expression
    #[arg(long)]
    regex: bool,

    /// Replace matches in names; $1 is the first group. Repeatable
    #[arg(long, value_name = "REGEX=>TEXT")]
    rename: Vec<Rename>,

    /// Write an edited copy: a file for a file, and a complete folder for a folder
    #[arg(short, long, value_name = "OUT", value_hint = ValueHint::AnyPath, help_heading = "Output")]
    output: Option<PathBuf>,

    /// Change the files themselves, through a journal
    #[arg(long, conflicts_with = "output", help_heading = "Output")]
    in_place: bool,

    /// Undo or finish an edit in place, or a replacement of files, that was cut short
    #[arg(long, conflicts_with_all = ["assignments", "lr", "eos", "template", "add", "delete", "rename", "output"])]
    recover: bool,

    #[command(flatten)]
    writing: Writing,
}

impl Set {
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        if self.recover {
            return self.recover(console);
        }
        let is_idle = self.assignments.is_empty()
            && self.lr.is_none()
            && self.eos.is_none()
            && self.template.is_none()
            && self.delete.is_empty()
            && self.rename.is_empty();
        ensure!(
            !is_idle,
            "there is nothing to change: give KEY=VALUE, --lr, --eos, --template, --delete or --rename"
        );
        let mut options = EditOptions::default();
        options.target = match self.output {
            Some(path) => EditTarget::Copy(path),
            None if self.in_place => EditTarget::InPlace,
            None => EditTarget::Nowhere,
        };
        ensure!(
            self.writing.dry_run || options.target != EditTarget::Nowhere,
            "say where the result goes: -o OUT for a copy, --in-place, or --dry-run to only look"
        );
        options.scope = self.input.scope();
        options.assignments = self.assignments;
        options.learning_rate = self.lr;
        options.add = self.add;
        options.eos = self.eos;
        options.template = self.template;
        options.delete = Patterns::new(self.delete, matching(self.regex, Matching::Strict));
        options.renames = self.rename;
        options.dry_run = self.writing.dry_run;
        options.policy = self.writing.policy();

        let checkpoint = self.input.open()?;
        let engine = interruptible(self.input.engine())?;
        let edited =
            progress::with_bar(engine, console, |engine| checkpoint.edit(&options, engine))?;
        if console.json {
            console.print_json(&edited)?;
        } else {
            let own = checkpoint.files().first().map(|file| file.name());
            let reaches_others =
                edited.changes.iter().any(|it| it.file.is_some() && it.file.as_deref() != own);
            print_changes(
                console,
                &edited.changes,
                checkpoint.files().len() > 1 || reaches_others,
            )?;
            print_files(console, &edited.files, self.writing.dry_run)?;
        }
        console.notes(&edited.notes);
        Ok(())
    }

    fn recover(&self, console: &mut Console) -> anyhow::Result<()> {
        let recoveries = match self.writing.dry_run {
            true => ckpt::plan_recovery(&self.input.path)?,
            false => ckpt::recover(&self.input.path)?,
        };
        if console.json {
            console.print_json(&serde_json::json!({"recovered": recoveries}))?;
        } else {
            print_recoveries(console, &recoveries, self.writing.dry_run)?;
        }
        Ok(())
    }
}
