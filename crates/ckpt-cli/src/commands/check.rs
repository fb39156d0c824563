use std::io::{self, Write};
use std::path::PathBuf;

use ckpt::{CheckOptions, Checked, Engine, Finding, Pickles, Report, Safety, Severity};
use clap::{Args, ValueHint};
use serde::Serialize;

use crate::args::Opening;
use crate::cluster::{Cluster, Host};
use crate::console::Console;
use crate::progress;
use crate::render::findings::{self, Repeats};
use crate::render::style;

/// Say all that is wrong with a checkpoint: damage, NaN, pickles that run code, and why it will not load
///
/// It reads every byte once. In a folder of steps it checks each, and names the newest that is
/// sound and resumes. The exit code is 0 if all are sound, 1 if not, and 2 if one could not be read, as for
/// want of a permission.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt check model/
  ckpt check run/                             Every step, and the one to resume from
  ckpt check adapter/ --base model/           Whether PEFT loads it into that model
  ckpt check --quick --strict downloads/*.pt
  ckpt check model.pt --all                   With every global that its pickle imports")]
pub struct Check {
    /// Files, indexes, folders, or folders of steps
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
        (options.quick, options.strict) = (self.quick, self.strict);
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
        let (options, mut reports) = (self.options(), Vec::new());
        for (call, path) in self.paths.iter().enumerate() {
            let engine = self.cluster.engine(self.opening.engine(), host, call)?;
            match progress::with_bar(engine, console, |engine| ckpt::check(path, &options, engine))
            {
                Ok(report) => {
                    if report.checkpoints.iter().any(|checked| !checked.sound) {
                        console.answer_no();
                    }
                    if !console.json {
                        self.print(console, &report)?;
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

    fn print(&self, console: &mut Console, report: &Report) -> io::Result<()> {
        let mut repeats = Repeats::of(report, self.all);
        let mut pickles_before = Vec::new();
        for checked in &report.checkpoints {
            let colour = if checked.sound { style::VALUE } else { style::ERROR };
            let totals = findings::verdict(checked, self.quick);
            let (path, totals) =
                (console.paint(style::STRONG, &checked.path), console.paint(colour, &totals));
            writeln!(console.out(), "{path}: {totals}")?;
            self.print_findings(console, checked, &mut repeats)?;
            for (label, text) in checked.loads.iter().flat_map(findings::of_loads) {
                line(console, (style::FAINT, label), &text)?;
            }
            if let Some(resumes) = &checked.resumes {
                line(console, (style::FAINT, "resumes"), &findings::of_resumes(checked, resumes))?;
            }
            if let Some(pickles) = &checked.pickles {
                // The steps of a run have the same pickles.
                let said = findings::of_pickles(checked, pickles);
                if self.all || said != pickles_before {
                    self.print_pickles(console, checked, pickles)?;
                }
                pickles_before = said;
            }
        }
        if let Some(path) = &report.newest_sound {
            let mut later = report.checkpoints.iter().skip_while(|it| it.path != *path).skip(1);
            let passes_over =
                later.any(|it| it.sound && it.resumes.as_ref().is_some_and(|own| !own.possible));
            let which = if passes_over { " that resumes" } else { "" };
            let path = console.paint(style::STRONG, path);
            writeln!(console.out(), "the newest sound step{which} is {path}")?;
        }
        console.flush()
    }

    fn print_findings(
        &self,
        console: &mut Console,
        checked: &Checked,
        repeats: &mut Repeats,
    ) -> io::Result<()> {
        let is_wanted = |finding: &&Finding| !console.quiet || finding.severity > Severity::Note;
        let mut shown: Vec<&Finding> = checked.findings.iter().filter(is_wanted).collect();
        shown.retain(|finding| !repeats.was_said(checked, finding));
        let left_out = if self.all { 0 } else { findings::abridge(&mut shown) };
        for (at, finding) in shown.iter().enumerate() {
            let (colour, label) = match finding.severity {
                Severity::Error => (style::ERROR, "error"),
                Severity::Warning => (style::WARNING, "warning"),
                _ => (style::NOTE, "note"),
            };
            line(console, (colour, label), &repeats.say(checked, finding))?;
            // Findings with one remedy have it once, after the last of them.
            if let Some(help) = finding
                .help
                .as_ref()
                .filter(|_| shown.get(at + 1).is_none_or(|next| next.help != finding.help))
            {
                line(console, (style::FAINT, "help"), help)?;
            }
        }
        match left_out {
            0 => Ok(()),
            more => line(
                console,
                (style::FAINT, ""),
                &format!("and {more} more like these (--all lists them)"),
            ),
        }
    }

    fn print_pickles(
        &self,
        console: &mut Console,
        checked: &Checked,
        pickles: &Pickles,
    ) -> io::Result<()> {
        for (label, text) in findings::of_pickles(checked, pickles) {
            line(console, (style::FAINT, label), &text)?;
        }
        pickles.globals.iter().filter(|_| self.all).try_for_each(|(name, safety)| {
            let label = match safety {
                Safety::Inert => (style::FAINT, "inert"),
                Safety::Unsafe => (style::ERROR, "unsafe"),
                _ => (style::WARNING, "unknown"),
            };
            line(console, label, name)
        })
    }
}

fn line(
    console: &mut Console,
    (colour, label): (anstyle::Style, &str),
    text: &str,
) -> io::Result<()> {
    let label = format!("{label:<7}");
    let (label, text) = (console.paint(colour, &label), console.paint(style::PLAIN, text));
    writeln!(console.out(), "  {label}  {text}")
}
