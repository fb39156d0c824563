//! The `ckpt` command: arguments and rendering. All that it knows of checkpoints is the `ckpt` crate's.

mod args;
mod commands;
mod console;
mod progress;
mod render;

use std::ffi::OsString;
use std::io;

use ckpt::ErrorKind;

use crate::args::Cli;
use crate::console::Console;

/// How a command ended. Later ones are worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    Fine = 0,
    /// The answer is no: things differ, or nothing matches.
    Negative = 1,
    Trouble = 2,
    Interrupted = 130,
}

/// Runs the command with `args`, which start with the program's name, and returns its exit code.
pub fn run(args: impl IntoIterator<Item = OsString>) -> u8 {
    let cli = match Cli::from_args(args.into_iter().collect()) {
        Ok(cli) => cli,
        Err(usage) => {
            // If not even this can be printed, there is nobody to tell.
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let mut console = Console::new(cli.json, cli.quiet);
    let result = cli.command.run(&mut console).and_then(|()| Ok(console.flush()?));
    if let Err(error) = result {
        let is_closed_pipe = error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
        match error.downcast_ref::<ckpt::Error>() {
            Some(error) => console.error(error),
            None if is_closed_pipe => {}
            None => console.fail(Status::Trouble, &error.to_string(), None),
        }
    }
    console.status() as u8
}

impl From<ErrorKind> for Status {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::NoMatch => Self::Negative,
            ErrorKind::Cancelled => Self::Interrupted,
            _ => Self::Trouble,
        }
    }
}
