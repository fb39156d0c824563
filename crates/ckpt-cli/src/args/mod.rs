//! The top of the command line, and the arguments that commands share.

mod exporting;
mod help;
pub mod parse;
mod picking;
mod reading;
mod writing;

use std::ffi::OsString;
use std::path::Path;

use clap::{CommandFactory, FromArgMatches, Parser};

pub use self::exporting::Exporting;
pub use self::picking::{By, Filter, Selection, matching};
pub use self::reading::{Decoding, Input, Opening, Reading, Threads};
pub use self::writing::{Delivery, Writing};
use crate::commands::Command;

/// Inspect, check, edit and convert any model checkpoint, and run nothing from it
#[derive(Parser)]
#[command(name = "ckpt", version, max_term_width = 100, arg_required_else_help = true)]
#[command(override_usage = "ckpt <PATH>\n       ckpt <COMMAND> [OPTIONS]")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Output")]
    pub json: bool,

    /// Print no notes and no progress; warnings and errors still show
    #[arg(short, long, global = true, help_heading = "Output")]
    pub quiet: bool,

    /// Report the requests and bytes that crossed the network
    #[arg(short, long, global = true, help_heading = "Output")]
    pub verbose: bool,
}

impl Cli {
    /// The whole command line, with its help.
    pub fn definition() -> clap::Command {
        help::with_groups(Self::command())
    }

    fn parse_exactly(args: &[OsString]) -> Result<Self, clap::Error> {
        Self::from_arg_matches(&Self::definition().try_get_matches_from(args)?)
    }

    /// Parses the arguments, taking `ckpt PATH` for `ckpt info PATH`.
    pub fn from_args(args: Vec<OsString>) -> Result<Self, clap::Error> {
        Self::parse_exactly(&args).or_else(|error| {
            let command = Self::command();
            let words = args.get(1..).unwrap_or_default();
            let names_a_command =
                words.iter().any(|word| word == "help" || command.find_subcommand(word).is_some());
            if !error.use_stderr() || words.is_empty() || names_a_command {
                return Err(error);
            }
            let as_info = Self::parse_exactly(&[&args[..1], &["info".into()], words].concat());
            // `ckpt lss model.pt` is a mistyped command, and not a path with something after it.
            as_info.map_err(|as_info| if is_a_path(Path::new(&words[0])) { as_info } else { error })
        })
    }
}

fn is_a_path(word: &Path) -> bool {
    word.exists() || word.to_string_lossy().contains("://")
}
