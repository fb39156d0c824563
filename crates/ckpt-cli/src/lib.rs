//! The `ckpt` command: arguments and rendering. All that it knows of checkpoints is the `ckpt` crate's.

mod args;
#[cfg(feature = "browse")]
mod browse;
mod cluster;
mod commands;
mod console;
mod interrupt;
mod pipe;
mod progress;
mod render;
#[cfg(not(feature = "no-report"))]
mod report;
mod sides;

use std::ffi::OsString;
use std::io;
use std::sync::Arc;

use ckpt::{Engine, ErrorKind, Executor, Part};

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
    /// Nobody was reading the output, so the work was left unfinished. A shell gives SIGPIPE this.
    Unread = 141,
}

/// Runs the command with `args`, which start with the program's name, and returns its exit code.
pub fn run(args: impl IntoIterator<Item = OsString>) -> u8 {
    run_with(args, None)
}

/// As [`run`], with what `--executor` stands for. Its workers must call [`perform`].
#[doc(hidden)]
pub fn run_with(
    args: impl IntoIterator<Item = OsString>,
    executor: Option<Arc<dyn Executor>>,
) -> u8 {
    let args = Vec::from_iter(args);
    let cli = match Cli::from_args(args.clone()) {
        Ok(cli) => cli,
        Err(usage) => {
            // The message quotes arguments, and a URL may have a password in it.
            let shown = args.iter().map(|arg| ckpt::display_path(arg).into());
            let usage = Cli::from_args(shown.collect()).err().unwrap_or(usage);
            // If not even this can be printed, there is nobody to tell.
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let mut console = Console::new(cli.json, cli.quiet);
    ckpt::keep_many_files_open();
    let result = ckpt::signals::survive_size_limit()
        .map_err(anyhow::Error::from)
        .and_then(|()| cli.command.run(&mut console, &executor))
        .and_then(|()| Ok(console.flush()?));
    if let Err(error) = result {
        let is_closed_pipe = error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
        match error.downcast_ref::<ckpt::Error>() {
            Some(error) => console.error(error),
            None if is_closed_pipe => console.give_up(),
            None => console.fail(Status::Trouble, &error.to_string(), None),
        }
    }
    if cli.verbose {
        console.traffic(ckpt::traffic());
    }
    console.status() as u8
}

/// Does one part of a task of the command line `args`, as [`Engine::perform`] does.
#[doc(hidden)]
pub fn perform(
    args: Vec<OsString>,
    task: &[u8],
    part: Part,
    engine: &Engine,
) -> anyhow::Result<Vec<u8>> {
    let cli = Cli::from_args(args)?;
    let (call, task) = cluster::split(task)?;
    Ok(engine.perform(task, part, |engine| cli.command.call(call, engine))?)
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
