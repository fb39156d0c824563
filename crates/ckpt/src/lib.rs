//! Open any model checkpoint, see what is inside, check it, edit it and convert it. Nothing from a file
//! ever runs.
//!
//! [`open`] reads headers and gives a [`Checkpoint`]: a tree of [`Value`]s with [`Tensor`]s at some
//! leaves. A tensor is only a description, so a 50 GB run opens in milliseconds, and reading one
//! element of it reads a few bytes.
//!
//! ```
//! # fn main() -> ckpt::Result<()> {
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
//! # let out = tempfile::tempdir().unwrap();
//! # let out = out.path().join("model");
//! use ckpt::{ConvertOptions, DType, Engine, View};
//!
//! let run = ckpt::open("examples/tiny-llama-zero2")?;
//! for entry in run.tensors(View::Model)?.entries {
//!     println!("{} {:?}", entry.name, entry.tensor.values(0..3)?);
//! }
//! assert_eq!(run.get("global_steps", View::Model)?[0].value.to_string(), "20");
//!
//! let mut options = ConvertOptions::default();
//! options.dtype = Some(DType::BF16);
//! run.convert(out, &options, &Engine::default())?;
//! # Ok(())
//! # }
//! ```
//!
//! # Reading
//!
//! Whatever reads values in bulk takes an [`Engine`], which has the threads, progress and cancellation.
//!
//! ```
//! # fn main() -> ckpt::Result<()> {
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
//! use ckpt::{Engine, Matching, Patterns, StatsOptions, View};
//!
//! let mut head = ckpt::open("examples/tiny-llama-zero2")?.tensors(View::Model)?;
//! head.keep(&Patterns::new(["lm_head"], Matching::Strict))?;
//!
//! let row = head.entries[0].tensor.slice(&"3, :".parse()?)?;
//! let mut bytes = vec![0; row.byte_len() as usize];
//! row.read(0, &mut bytes)?;
//!
//! let stats = Engine::default().stats(&head.entries, &StatsOptions::default())?;
//! assert_eq!((row.shape(), stats.tensors[0].nan), (&[16][..], 0));
//! # Ok(())
//! # }
//! ```
//!
//! # Editing, checking and comparing
//!
//! Options may gain fields, so start from their `default()`. To [`check`], damage is a finding and
//! not an [`Error`].
//!
//! ```
//! # fn main() -> ckpt::Result<()> {
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
//! # let out = tempfile::tempdir().unwrap();
//! # let out = out.path().join("run");
//! use ckpt::{CheckOptions, DiffOptions, EditOptions, EditTarget, Engine};
//!
//! let run = ckpt::open("examples/tiny-llama-zero2")?;
//! let engine = Engine::default();
//! let mut options = EditOptions::default();
//! options.assignments.push("global_samples=800".parse()?);
//! options.target = EditTarget::Copy(out.clone());
//! run.edit(&options, &engine)?;
//!
//! let report = ckpt::check(&out, &CheckOptions::default(), &engine)?;
//! assert!(report.checkpoints[0].sound);
//!
//! let diff = run.diff(&ckpt::open(&out)?, &DiffOptions::default(), &engine)?;
//! assert!(diff.changed.is_empty());
//! assert_eq!(diff.metadata[0].key, "global_samples");
//! # Ok(())
//! # }
//! ```
//!
//! # What stays
//!
//! Later releases keep all that is documented here. Items that are hidden from these pages, and the
//! crates `ckpt-numeric`, `ckpt-pickle` and `ckpt-cli` beyond what this one re-exports, may change.
//! A result that implements `Serialize` gives all of the command's JSON, with the fields hidden here.
//!
//! `ARCHITECTURE.md`, at the root of the repository, is the map of the code.

#![warn(unnameable_types)]

mod error;
#[cfg(test)]
mod testing;
mod text;
mod wording;

mod source;

mod model;

mod engine;

mod transform;

mod arch;

mod format;

mod layout;

mod export;

mod ops;

pub use ckpt_numeric::{Class, DType, Scalar};

pub use crate::engine::{Engine, Executor, Part, Progress};
pub use crate::error::{Error, ErrorKind, Note, Result, Severity};
pub use crate::format::Format;
pub use crate::format::pytorch::Safety;
pub use crate::layout::{
    Checkpoint, Distribution, File, Layout, OpenOptions, Piece, Scope, Tensors, View, Weights, open,
};
pub use crate::model::{Bytes, Entry, Map, Matching, Patterns, Slice, Tensor, Value};
pub use crate::ops::check::{
    CheckOptions, Checked, Finding, FindingKind, LoadVerdict, Loads, Pickles, Report, Resumes,
    check,
};
pub use crate::ops::convert::{Conversion, ConvertOptions, ExportAs, Written};
pub use crate::ops::diff::{Diff, DiffOptions, GroupChange, TensorChange, Transpose, ValueChange};
pub use crate::ops::edit::{
    Assignment, Change, ChangeKind, EditOptions, EditTarget, Edited, EditedFile, Method,
};
pub use crate::ops::get::Found;
pub use crate::ops::heat_map::HeatMap;
pub use crate::ops::history::{
    Alarm, AlarmKind, History, HistoryOptions, LayerHistory, Save, history,
};
pub use crate::ops::list::Order;
pub use crate::ops::merge::{
    ExtractOptions, Extraction, KeptChange, MergeMethod, MergeOptions, extract_lora, merge,
};
pub use crate::ops::outline::{Outline, OutlineOptions, OutlineValue};
pub use crate::ops::recover::{Recovery, recover};
pub use crate::ops::reshard::ReshardOptions;
pub use crate::ops::run::{Fate, Keep, PruneOptions, Pruned, Pruning, Run, RunSave, prune, saves};
pub use crate::ops::scan::{ScanOptions, Scanned, ScannedModel, scan};
pub use crate::ops::stats::{Flag, FlagKind, Grouping, Histogram, Statistics, Stats, StatsOptions};
pub use crate::ops::summary::{
    Architecture, Fitting, LayerStack, Memory, MemoryOptions, Mirror, ModelKind, Quantization,
    Spread, Summary, Totals, Training,
};
pub use crate::source::journal::Outcome;
pub use crate::source::output::WritePolicy;
pub use crate::source::traffic::{Traffic, traffic};
pub use crate::transform::quantized::Int8;
pub use crate::transform::rename::Rename;

// For the command and the Python package, which are released together with this crate.
#[doc(hidden)]
pub use crate::{
    arch::Place,
    format::{Graph, Port, pytorch::Pickled},
    model::packed_list::PackedList,
    ops::diff::Candidate,
    ops::output_file::OutputFile,
    ops::recover::plan_recovery,
    ops::save::save,
    ops::steps::Step,
    ops::summary::{Adapter, Diffusion, Optimizer, Token, Tokenizer},
    source::{keep_many_files_open, pause::on_pause, sys::signals, url::display_path},
    wording::{Mention, Setting, Text},
};
