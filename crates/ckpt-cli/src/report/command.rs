//! The arguments of `ckpt report`, and what it prints.

use std::io::Write;
use std::path::PathBuf;

use ckpt::{OutputFile, Rename};
use clap::{Args, ValueHint};
use serde::Serialize;

use super::page::{Kind, Verdict};
use super::reader::Reader;
use super::run::Alarms;
use crate::args::{Decoding, Input, Writing};
use crate::console::Console;
use crate::interrupt::interruptible;
use crate::render::style;
use crate::render::units::size;

/// Write an HTML page about a checkpoint, two of them, or a run
///
/// One checkpoint gets its summary, findings, sizes, dtypes, norms, tensors and metadata. Two get a
/// map of where they differ. A folder of saves, or three or more paths, is a run, and gets each
/// layer's norm and update from step to step. The page needs no network and no server.
#[derive(Args)]
#[command(mut_arg("path", |path| path.index(1).help("A checkpoint, or a run")), after_help = "\
Examples:
  ckpt report model/ -o model.html
  ckpt report model.gguf --quick -o model.html    From the headers alone
  ckpt report base/ tuned/ -o changes.html        Where they differ
  ckpt report run/ -o run.html                    Where did training go wrong?")]
pub struct ReportCommand {
    #[command(flatten)]
    input: Input,

    /// One to compare it with, or the further saves of a run
    #[arg(index = 2, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    more: Vec<PathBuf>,

    #[command(flatten)]
    decoding: Decoding,

    /// Read only headers and pickles, and no tensor's values
    #[arg(long)]
    quick: bool,

    /// Of two checkpoints, pair up tensors whose names differ, as `diff` does. Repeatable
    #[arg(long, value_name = "REGEX=>TEXT")]
    rename: Vec<Rename>,

    /// The page to write
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Output")]
    output: PathBuf,

    #[command(flatten)]
    writing: Writing,
}

#[derive(Serialize)]
struct Json<'a> {
    path: &'a str,
    bytes: usize,
    kind: Kind,
    checkpoints: Vec<Soundness<'a>>,
    #[serde(flatten)]
    alarms: &'a Alarms,
    omitted: &'a [String],
}

#[derive(Serialize)]
struct Soundness<'a> {
    path: &'a str,
    sound: bool,
}

impl ReportCommand {
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        let paths = [vec![self.input.path.clone()], self.more].concat();
        anyhow::ensure!(
            self.rename.is_empty() || paths.len() == 2,
            "--rename is for two checkpoints"
        );
        let output = OutputFile::new(&self.output, &paths, self.writing.policy())?;
        let reader = Reader {
            options: self.input.options(),
            scope: self.decoding.scope(&self.input),
            renames: &self.rename,
            quick: self.quick,
            engine: self.input.engine(),
            output: &output,
            console,
        };
        let page = super::page(&paths, &reader)?;
        let html = page.html()?;
        if !self.writing.dry_run {
            // Until now Ctrl-C could just end the process. From here on it would leave a partial file.
            interruptible(reader.engine)?;
            output.write(html.as_bytes())?;
        }

        let path = self.output.display().to_string();
        let omitted = page.omitted();
        if console.json {
            let checkpoints = page.verdicts.iter();
            let checkpoints =
                checkpoints.map(|own| Soundness { path: &own.path, sound: own.sound }).collect();
            console.print_json(&Json {
                path: &path,
                bytes: html.len(),
                kind: page.kind,
                checkpoints,
                alarms: &page.alarms,
                omitted: &omitted,
            })?;
        } else {
            let path = console.paint(style::PLAIN, &path);
            writeln!(console.out(), "{} {path}  {}", self.writing.verb(), size(html.len() as u64))?;
        }
        console.notes(&page.warnings);
        omitted.iter().for_each(|what| console.note(&format!("left out of {what}")));
        for Verdict { path, words, .. } in page.verdicts.iter().filter(|verdict| !verdict.sound) {
            console.warn(&format!("{path}: {words}"));
        }
        page.banner.iter().for_each(|banner| console.aside(banner));
        Ok(())
    }
}
