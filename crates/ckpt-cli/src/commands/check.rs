use std::path::PathBuf;

use ckpt::{CheckOptions, Checked, Engine, Finding};
use clap::{Args, ValueHint};
use serde::Serialize;

use crate::args::Opening;
use crate::cluster::{Cluster, Host};
use crate::console::Console;
use crate::progress;
use crate::render::check::Printer;

/// Say whether a checkpoint is whole and safe, loads and resumes
///
/// It reads every byte once, and reports damage, NaN, pickles that run code, and what keeps it from
/// loading. In a run it checks each save, and names the newest that is sound and resumes. The exit
/// code is 0 if all are sound, 1 if not, and 2 if one could not be read at all.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt check model/
  ckpt check run/                             Every step, and the one to resume from
  ckpt check adapter/ --base model/           Whether PEFT loads it into that model
  ckpt check --quick --strict downloads/*.pt
  ckpt check model.pt --all                   With every global that its pickle imports")]
pub struct Check {
    /// Files, indexes, folders, or runs
    #[arg(value_name = "PATH", required = true, value_hint = ValueHint::AnyPath)]
    paths: Vec<PathBuf>,

    /// Read only headers and pickles, and no tensor's values or checksum
    #[arg(long)]
    quick: bool,

    /// Fail on warnings too
    #[arg(long)]
    strict: bool,

    /// Hold the weights against this config, or a folder with one and a tokenizer
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    config: Option<PathBuf>,

    /// Hold an adapter against the model that it is for
    #[arg(long, value_name = "MODEL", value_hint = ValueHint::AnyPath)]
    base: Option<PathBuf>,

    #[command(flatten)]
    opening: Opening,

    /// List every finding, however many are alike, and every global
    #[arg(long, help_heading = "Output")]
    all: bool,

    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Serialize)]
struct Json<'a> {
    findings: Vec<Placed<'a>>,
    checkpoints: Vec<&'a Checked>,
    newest_sound: Vec<&'a str>,
}

#[derive(Serialize)]
struct Placed<'a> {
    checkpoint: &'a str,
    #[serde(flatten)]
    finding: &'a Finding,
}

impl Check {
    fn options(&self) -> CheckOptions {
        let mut options = CheckOptions::default();
        options.quick = self.quick;
        options.strict = self.strict;
        options.config.clone_from(&self.config);
        options.base.clone_from(&self.base);
        options.open = self.opening.options();
        options
    }

    pub fn call(&self, call: usize, engine: &Engine) -> ckpt::Result<()> {
        let check = |path| ckpt::check(path, &self.options(), engine).map(drop);
        self.paths.get(call).map_or(Ok(()), check)
    }

    pub fn run(self, console: &mut Console, host: &Host) -> anyhow::Result<()> {
        let options = self.options();
        let mut reports = Vec::new();
        for (call, path) in self.paths.iter().enumerate() {
            let engine = self.cluster.engine(self.opening.engine(), host, call)?;
            match progress::with_bar(engine, console, |engine| ckpt::check(path, &options, engine))
            {
                Ok(report) => {
                    if report.checkpoints.iter().any(|checked| !checked.sound) {
                        console.answer_no();
                    }
                    if !console.json {
                        Printer { quick: self.quick, all: self.all }.print(console, &report)?;
                    }
                    reports.push(report);
                }
                Err(error) => console.error(&error),
            }
        }
        if console.json {
            let checkpoints: Vec<&Checked> =
                reports.iter().flat_map(|report| &report.checkpoints).collect();
            let findings = checkpoints.iter().flat_map(|checked| {
                checked.findings.iter().map(|finding| Placed { checkpoint: &checked.path, finding })
            });
            let newest_sound =
                reports.iter().filter_map(|report| report.newest_sound.as_deref()).collect();
            console.print_json(&Json {
                findings: findings.collect(),
                checkpoints: checkpoints.clone(),
                newest_sound,
            })?;
        }
        Ok(())
    }
}
