//! Exporting a view as safetensors.
//!
//! Everything is decided and checked before a byte is written: `select` says which tensors go
//! out and as what, `plan` says which files they make, and the engine then fills those in.

mod destination;
mod metadata;
mod plan;
mod select;
mod side_files;

use std::path::Path;

use ckpt_numeric::DType;
use serde::Serialize;

use self::destination::Destination;
use self::plan::{Content, Output};
use self::select::Selection;
use crate::engine::Engine;
use crate::error::{Note, Result};
use crate::layout::{Checkpoint, Scope};
use crate::model::{Entry, Patterns};
use crate::source::output::{Staging, WritePolicy};
use crate::transform::rename::Rename;

/// What to export, and how. The steps are applied in the order of the fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// The view or subtree.
    pub scope: Scope,
    /// Keep only what these match, by the names in the source. Each must match something.
    pub include: Patterns,
    /// Leave out what these match.
    pub exclude: Patterns,
    /// Take each of these off the front of the names that have it.
    pub strip_prefixes: Vec<String>,
    /// Apply each of these to every name.
    pub renames: Vec<Rename>,
    /// Store equal tensors once, and record their other names in the metadata.
    pub dedup: bool,
    /// Cast `F64`, `F32`, `F16` and `BF16` tensors to this, which must be one of them.
    pub dtype: Option<DType>,
    /// The most tensor bytes in one shard of a folder. The default is 5 GB.
    pub max_shard_size: Option<u64>,
    /// Work everything out, and write nothing.
    pub dry_run: bool,
    /// Whether to replace and to sync.
    pub policy: WritePolicy,
}

/// What a conversion wrote, or would write.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Conversion {
    /// The files.
    pub files: Vec<Written>,
    /// What was left out, left as it was, or lost.
    pub notes: Vec<Note>,
}

/// One file of a [`Conversion`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Written {
    /// Where it is.
    pub path: String,
    /// Its size.
    pub bytes: u64,
    /// The tensors in it. An index or a config has none.
    pub tensors: Vec<Entry>,
}

impl Checkpoint {
    /// Exports to a `.safetensors` file, or to a folder as Hugging Face's libraries lay it out.
    ///
    /// The output appears under its name only when it is complete.
    pub fn convert(
        &self,
        to: impl AsRef<Path>,
        options: &ConvertOptions,
        engine: &Engine,
    ) -> Result<Conversion> {
        if let Some(problem) = self.problems().into_iter().next() {
            return Err(problem);
        }
        let destination = Destination::parse(to.as_ref(), options)?;
        let mut selection = Selection::of(self, options, engine)?;
        let outputs = plan::outputs(self, &mut selection, &destination, options)?;
        let obsolete = destination.check(self, &outputs, options.policy)?;
        if !options.dry_run {
            write(&outputs, &destination, options.policy, engine)?.commit(&obsolete)?;
        }
        let written = |output: Output| Written {
            path: destination.path_of(&output.name).display().to_string(),
            bytes: output.len(),
            tensors: output.into_entries(),
        };
        Ok(Conversion {
            files: outputs.into_iter().map(written).collect(),
            notes: selection.into_notes(),
        })
    }
}

fn write(
    outputs: &[Output],
    destination: &Destination,
    policy: WritePolicy,
    engine: &Engine,
) -> Result<Staging> {
    let total = outputs.iter().map(Output::len).fold(0, u64::saturating_add);
    let mut staging = Staging::new(&destination.folder, total, policy)?;
    let meter = engine.meter("writing", outputs.iter().flat_map(Output::entries));
    for output in outputs {
        let sink = staging.create(&output.name, output.len())?;
        match &output.content {
            Content::Bytes(bytes) => sink.write_at(0, bytes)?,
            Content::Tensors { entries, layout } => {
                sink.write_at(0, &layout.header)?;
                engine.scatter(entries, &meter, |at, offset, bytes| {
                    sink.write_at(layout.offsets[at] + offset, bytes)
                })?;
            }
        }
    }
    engine.require_running().map(|()| staging)
}
