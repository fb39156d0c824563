use std::collections::HashMap;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::ensure;
use ckpt::{
    Assignment, Change, ChangeKind, EditOptions, EditTarget, EditedFile, Matching, Method, Outcome,
    Patterns, Rename, Value,
};
use clap::{Args, ValueHint};

use crate::args::{Input, Writing, matching};
use crate::console::Console;
use crate::progress;
use crate::render::style;
use crate::render::table::{self, Column};
use crate::render::units::{counted, size};

/// Files that were treated alike are listed one by one up to this many.
const MAX_LISTED_FILES: usize = 6;

/// Change values and tensors, and leave everything else exactly as it is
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

    /// Show the changes, and write nothing
    #[arg(short = 'n', long, help_heading = "Output")]
    dry_run: bool,

    /// Undo or finish an edit in place, or a replacement of files, that was cut short
    #[arg(long, conflicts_with_all = ["assignments", "lr", "eos", "template", "add", "delete", "rename", "output", "dry_run"])]
    recover: bool,

    #[command(flatten)]
    writing: Writing,
}

impl Set {
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        if self.recover {
            return recover(console, &self.input);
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
            self.dry_run || options.target != EditTarget::Nowhere,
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
        options.dry_run = self.dry_run;
        options.policy = self.writing.policy();

        let (checkpoint, engine) =
            (self.input.open()?, progress::interruptible(self.input.engine())?);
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
            print_files(console, &edited.files, self.dry_run)?;
        }
        console.notes(&edited.notes);
        Ok(())
    }
}

fn recover(console: &mut Console, input: &Input) -> anyhow::Result<()> {
    let recoveries = ckpt::recover(&input.path)?;
    if console.json {
        return Ok(console.print_json(&serde_json::json!({"recovered": recoveries}))?);
    }
    if recoveries.is_empty() {
        writeln!(console.out(), "there is no unfinished edit")?;
    }
    for recovery in &recoveries {
        let (done, state) = match recovery.outcome {
            Outcome::Completed => ("finished", "new"),
            _ => ("rolled back", "old"),
        };
        writeln!(
            console.out(),
            "{done} a change to {}; the checkpoint is in its {state} state",
            counted(recovery.files.len(), "file")
        )?;
    }
    Ok(())
}

/// A change that is the same in several files takes one line.
fn print_changes(console: &mut Console, changes: &[Change], names_files: bool) -> io::Result<()> {
    let (mut rows, mut seen) = (Vec::<([String; 2], Vec<&str>)>::new(), HashMap::new());
    for change in changes {
        let row = [change.key.clone(), describe(change)];
        let at = *seen.entry(row.clone()).or_insert(rows.len());
        if at == rows.len() {
            rows.push((row, Vec::new()));
        }
        rows[at].1.extend(change.file.as_deref());
    }
    let row = |([key, what], files): ([String; 2], Vec<&str>)| match files[..] {
        [only] if names_files => [key, what, format!("in {only}")],
        [] | [_] => [key, what, String::new()],
        _ => [key, what, format!("in {}", counted(files.len(), "file"))],
    };
    let columns = [style::PLAIN, style::VALUE, style::FAINT].map(Column::Left);
    table::print(console, columns, &rows.into_iter().map(row).collect::<Vec<_>>())
}

fn describe(change: &Change) -> String {
    let shown = |value: &Option<Value>, at: usize| {
        let (value, first) = (
            value.as_ref().unwrap_or(&Value::None),
            change.first_values.as_ref().map(|both| &both[at]),
        );
        let is_cut = |first: &Value| {
            value
                .as_tensor()
                .zip(first.as_list())
                .is_some_and(|(all, some)| all.element_count() > some.len() as u64)
        };
        match first {
            Some(first) if is_cut(first) => {
                format!("{value} {}", first.to_string().replace(']', ", …]"))
            }
            Some(first) => format!("{value} {first}"),
            None => value.to_string(),
        }
    };
    let (old, new) = (shown(&change.old, 0), shown(&change.new, 1));
    match change.kind {
        ChangeKind::Unchanged => format!("{old}, as it was"),
        ChangeKind::Add => format!("added → {new}"),
        ChangeKind::Delete => format!("{old} → deleted"),
        ChangeKind::Rename => {
            format!("renamed → {}", change.new.as_ref().and_then(Value::as_str).unwrap_or_default())
        }
        _ => format!("{old} → {new}"),
    }
}

fn print_files(console: &mut Console, files: &[EditedFile], is_dry_run: bool) -> io::Result<()> {
    let verbs = [
        (Method::Patched, "patched", "patch"),
        (Method::Rewritten, "rewrote", "rewrite"),
        (Method::Copied, "copied", "copy"),
    ];
    let mut rows = Vec::new();
    for (method, done, planned) in verbs {
        let verb = if is_dry_run { format!("would {planned}") } else { done.to_owned() };
        let alike: Vec<&EditedFile> = files.iter().filter(|file| file.method == method).collect();
        let is_folded =
            alike.len() > MAX_LISTED_FILES || method == Method::Copied && alike.len() > 1;
        for group in alike.chunks(if is_folded { alike.len() } else { 1 }) {
            let what = if is_folded { counted(group.len(), "file") } else { group[0].path.clone() };
            let detail = match &group[0].reason {
                Some(reason) => format!("because {reason}"),
                None if method == Method::Patched => {
                    format!("{} written", size(group.iter().map(|file| file.bytes_changed).sum()))
                }
                None => String::new(),
            };
            rows.push([
                format!("{verb} {what}"),
                size(group.iter().map(|file| file.bytes).sum()),
                detail,
            ]);
        }
    }
    table::print(
        console,
        [Column::Left(style::PLAIN), Column::Right(style::PLAIN), Column::Left(style::FAINT)],
        &rows,
    )
}
