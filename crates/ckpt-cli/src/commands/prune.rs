use std::io::{self, BufRead, IsTerminal, Write};
use std::path::PathBuf;

use ckpt::{Fate, Keep, PruneOptions};
use clap::{Args, ValueHint};

use crate::args::Threads;
use crate::console::Console;
use crate::interrupt::interruptible;
use crate::progress;
use crate::render::run;
use crate::render::units::{counted, size};

/// Free the space of a run's old saves
///
/// It shows its plan, and changes nothing without --yes or a confirmation. Whatever the rules say,
/// it keeps the newest save that resumes, which it first reads in full, and every later one. It
/// leaves a save that is being written or is linked to, and it follows no link.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt prune run/ --keep best,last
  ckpt prune run/ --keep last:3,steps:10000 --yes
  ckpt prune run/ --strip-optimizer       Keep the weights of every save, and all of the last")]
pub struct Prune {
    /// The folder that has the saves in it
    #[arg(value_name = "RUN", value_hint = ValueHint::DirPath)]
    path: PathBuf,

    /// The saves to leave as they are: best, last, last:N, every:N (each Nth save) and steps:N
    /// (each step that is a multiple of N), with commas between
    #[arg(
        long,
        value_name = "RULES",
        value_delimiter = ',',
        required_unless_present = "strip_optimizer"
    )]
    keep: Vec<Keep>,

    /// Of the other saves, remove only the training state, and leave the weights
    #[arg(long)]
    strip_optimizer: bool,

    /// Carry the plan out without asking
    #[arg(short, long, help_heading = "Output")]
    yes: bool,

    /// Show what would be done, and change nothing
    #[arg(short = 'n', long, conflicts_with = "yes", help_heading = "Output")]
    dry_run: bool,

    #[command(flatten)]
    threads: Threads,
}

impl Prune {
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        let mut options = PruneOptions::default();
        options.keep = self.keep.clone();
        options.strip_optimizer = self.strip_optimizer;
        let engine = self.threads.engine();
        let mut plan = progress::with_bar(engine.clone(), console, |engine| {
            ckpt::prune(&self.path, &options, engine)
        })?;
        if !console.json {
            run::print_plan(console, &plan)?;
            // A plan that nobody could read is not carried out.
            console.flush()?;
        }
        let pruned = plan.saves.iter().filter(|save| save.fate != Fate::Keep).count();
        let verb = if self.strip_optimizer { "strip" } else { "remove" };
        let deed =
            format!("{verb} {} and free {}", counted(pruned, "save"), size(plan.bytes_freed));
        let may_ask = pruned > 0
            && !(self.dry_run || console.json)
            && io::stdin().is_terminal()
            && io::stderr().is_terminal();
        if self.yes || may_ask && confirms(&deed)? {
            let engine = interruptible(engine)?;
            progress::with_bar(engine, console, |engine| plan.apply(engine))?;
        }
        match (console.json, pruned, plan.applied) {
            (true, ..) => console.print_json(&plan)?,
            (_, 0, _) => writeln!(console.out(), "there is nothing to {verb}")?,
            (_, _, true) => writeln!(console.out(), "freed {}", size(plan.bytes_freed))?,
            (_, _, false) => writeln!(console.out(), "nothing was changed; --yes would {deed}")?,
        }
        Ok(())
    }
}

fn confirms(deed: &str) -> io::Result<bool> {
    write!(io::stderr(), "{deed}? This cannot be undone. [y/N] ")?;
    let mut answer = String::new();
    io::stdin().lock().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&&*answer.trim().to_lowercase()))
}
