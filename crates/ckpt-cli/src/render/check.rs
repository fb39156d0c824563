//! What a check found, as a list for each checkpoint.

use std::io::{self, Write};

use anstyle::Style;
use ckpt::{Checked, Finding, Pickles, Report, Safety, Severity};

use super::findings::{self, Repeats};
use super::style;
use crate::console::Console;

pub struct Printer {
    /// Whether only headers were read.
    pub quick: bool,
    /// Whether to list every finding and every global.
    pub all: bool,
}

impl Printer {
    pub fn print(&self, console: &mut Console, report: &Report) -> io::Result<()> {
        let mut repeats = Repeats::of(report, self.all);
        let mut pickles_before = Vec::new();
        for checked in &report.checkpoints {
            let colour = if checked.sound { style::VALUE } else { style::ERROR };
            let totals = findings::verdict(checked, self.quick);
            let path = console.paint(style::STRONG, &checked.path);
            let totals = console.paint(colour, &totals);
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
            let colour = match finding.severity {
                Severity::Error => style::ERROR,
                Severity::Warning => style::WARNING,
                _ => style::NOTE,
            };
            line(
                console,
                (colour, findings::label(finding.severity)),
                &repeats.say(checked, finding),
            )?;
            // Findings with one remedy have it once, after the last of them.
            if let Some(help) = &finding.help
                && shown.get(at + 1).is_none_or(|next| next.help != finding.help)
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
        if !self.all {
            return Ok(());
        }
        pickles.globals.iter().try_for_each(|(name, safety)| {
            let label = match safety {
                Safety::Inert => (style::FAINT, "inert"),
                Safety::Unsafe => (style::ERROR, "unsafe"),
                _ => (style::WARNING, "unknown"),
            };
            line(console, label, name)
        })
    }
}

fn line(console: &mut Console, (colour, label): (Style, &str), text: &str) -> io::Result<()> {
    let label = format!("{label:<7}");
    let label = console.paint(colour, &label);
    let text = console.paint(style::PLAIN, text);
    writeln!(console.out(), "  {label}  {text}")
}
