//! Writing tensors that a program has put together.

use std::path::Path;

use super::convert::{self, Conversion, ConvertOptions};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::export::{Given, Origin};
use crate::layout::{Checkpoint, Scope};
use crate::model::Entry;

/// Writes `entries` as [`Checkpoint::convert`] writes a view, even over the files that they are in.
///
/// `sources` are the checkpoints that some of them are read from, each with the scope that it was
/// opened in. The first gives the config and the tokenizer, and the metadata unless that is given.
pub fn save(
    entries: Vec<Entry>,
    sources: &[(&Checkpoint, &Scope)],
    metadata: Option<Vec<(String, String)>>,
    to: &Path,
    mut options: ConvertOptions,
    engine: &Engine,
) -> Result<Conversion> {
    let rooted = sources.iter().filter(|(_, scope)| scope.root.is_some());
    let rooted: Vec<&Checkpoint> = rooted.map(|&(source, _)| source).collect();
    let sources: Vec<&Checkpoint> = sources.iter().map(|&(source, _)| source).collect();
    let empty = Checkpoint::empty();
    let given = Given {
        entries,
        lead: sources.first().copied().unwrap_or(&empty),
        others: sources.get(1..).unwrap_or_default(),
        rooted,
        metadata: metadata.map(FromIterator::from_iter),
    };
    options.policy.replaces_input = given.may_replace(given.lead);
    convert::export(&given, to, &options, engine).map_err(|error| {
        let is_kept = |source: &&Checkpoint| is_about(&error, source) && !given.may_replace(source);
        if !sources.iter().any(is_kept) {
            return error;
        }
        error
            .with_message("it holds more than the model's state dict, and the rest would be lost")
            .with_help("write somewhere else, or edit it in place")
    })
}

/// Whether `error` is a refusal to replace one of the files of `source`.
fn is_about(error: &Error, source: &Checkpoint) -> bool {
    error.kind() == ErrorKind::AlreadyExists
        && error.file().is_some_and(|file| source.is_input(Path::new(file)))
}

impl Checkpoint {
    /// Whether one of its files has been changed, replaced or removed since it was opened.
    #[doc(hidden)]
    pub fn is_stale(&self) -> bool {
        self.spans().iter().any(|file| file.require_current().is_err())
    }
}
