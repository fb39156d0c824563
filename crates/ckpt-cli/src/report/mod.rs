//! `ckpt report`: one self-contained page about a checkpoint, two of them, or a run.
//!
//! `reader` asks the library. `one`, `pair` and `run` turn its answers into sections, of which
//! `figure` has the parts, and into the `notice`s at the top. `page` puts those through the
//! templates, and is where text becomes HTML.

mod command;
mod figure;
mod flags;
mod notice;
mod one;
mod page;
mod pair;
mod reader;
mod run;
mod sections;

use std::path::PathBuf;

pub use self::command::ReportCommand;
use self::page::Page;
use self::reader::{Reader, holds_several};

/// The page that suits `paths`.
fn page(paths: &[PathBuf], reader: &Reader<'_>) -> anyhow::Result<Page> {
    let path = match paths {
        [path] => path,
        [a, b] => return pair::page([a, b], reader),
        _ => return run::page(paths, reader),
    };
    let mut steps = reader.options.steps(paths)?;
    steps.retain(|step| step.number.is_some());
    match &steps[..] {
        [_, _, ..] => run::page(paths, reader),
        [only] if reader.options.open(path).is_err_and(|error| holds_several(&error)) => {
            one::page(&only.path, reader)
        }
        _ => one::page(path, reader),
    }
}
