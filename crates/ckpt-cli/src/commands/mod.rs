//! One file for each command: its arguments, its help, and how its result is shown.
//!
//! `browse` and `report` are optional, so each has its file in a folder of its own beside this one.

mod check;
mod convert;
mod diff;
mod extract_lora;
mod get;
mod index;
mod info;
mod ls;
mod manual;
mod merge;
mod prune;
mod reshard;
mod scan;
mod set;
mod stats;
mod tree;
mod zero_to_fp32;

use clap::Subcommand;

use crate::cluster::Host;
use crate::console::Console;
use crate::render::pause;

#[derive(Subcommand)]
pub enum Command {
    Info(info::Info),
    Scan(scan::Scan),
    Ls(ls::Ls),
    Tree(tree::Tree),
    Get(get::Get),
    Stats(stats::StatsCommand),
    Diff(diff::DiffCommand),
    Check(check::Check),
    #[cfg(feature = "browse")]
    Browse(crate::browse::Browse),
    #[cfg(not(feature = "no-report"))]
    Report(crate::report::ReportCommand),
    Set(set::Set),
    Prune(prune::Prune),
    Convert(convert::Convert),
    Merge(merge::Merge),
    ExtractLora(extract_lora::ExtractLora),
    Reshard(reshard::Reshard),
    Index(index::Index),
    ZeroToFp32(zero_to_fp32::ZeroToFp32),
    Completions(manual::Completions),
    Man(manual::Man),
}

impl Command {
    /// For an executor's worker, makes the library call number `call`, and prints nothing.
    pub fn call(&self, call: usize, engine: &ckpt::Engine) -> ckpt::Result<()> {
        match self {
            Self::Stats(command) => command.call(engine),
            Self::Check(command) => command.call(call, engine),
            Self::Convert(command) => command.call(engine).map(drop),
            Self::Merge(command) => command.call(engine).map(drop),
            Self::ExtractLora(command) => command.call(engine).map(drop),
            _ => Ok(()),
        }
    }

    pub fn run(self, console: &mut Console, host: &Host) -> anyhow::Result<()> {
        ckpt::on_pause(pause::warn);
        match self {
            Self::Info(command) => command.run(console),
            Self::Scan(command) => command.run(console),
            Self::Ls(command) => command.run(console),
            Self::Tree(command) => command.run(console),
            Self::Get(command) => command.run(console),
            Self::Stats(command) => command.run(console, host),
            Self::Diff(command) => command.run(console),
            Self::Check(command) => command.run(console, host),
            #[cfg(feature = "browse")]
            Self::Browse(command) => command.run(console),
            #[cfg(not(feature = "no-report"))]
            Self::Report(command) => command.run(console),
            Self::Index(command) => command.run(console),
            Self::Set(command) => command.run(console),
            Self::Convert(command) => command.run(console, host),
            Self::Prune(command) => command.run(console),
            Self::Merge(command) => command.run(console, host),
            Self::ExtractLora(command) => command.run(console, host),
            Self::Reshard(command) => command.run(console),
            Self::ZeroToFp32(command) => command.run(console),
            Self::Completions(command) => command.run(console),
            Self::Man(command) => command.run(console),
        }
    }
}
