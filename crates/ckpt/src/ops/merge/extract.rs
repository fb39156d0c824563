//! Making an adapter of a fine-tune.

use std::path::Path;
use std::sync::OnceLock;

use serde::Serialize;

use super::record;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::export::passes::Filter;
use crate::export::{Extract, TUNED};
use crate::layout::OpenOptions;
use crate::ops::convert::{self, Conversion, ConvertOptions};
use crate::source::url::display_path;
use crate::wording::{Setting, text};

/// Each round of the search takes time with the cube of the rank.
const MAX_RANK: u64 = 1024;

/// How to read the two models, and how to write the adapter.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ExtractOptions {
    /// How each model is opened.
    pub open: OpenOptions,
    /// `include` and `exclude` go by the models' names. The factors are `F32` unless `dtype` is set.
    pub output: ConvertOptions,
}

/// What [`extract_lora`] wrote, or would write.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Extraction {
    /// The files and the notes.
    #[serde(flatten)]
    pub conversion: Conversion,
    /// Each tensor that the fine-tune changed.
    pub changes: Vec<KeptChange>,
}

/// How much of one tensor's change an adapter has.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KeptChange {
    /// The tensor's name in the models.
    pub name: String,
    /// Whether the adapter has the tensor itself, in place of two factors.
    pub whole: bool,
    /// The share of the change's sum of squares. It is not known unless this process has worked
    /// the factors out, which it has not after a dry run, or with an executor.
    pub kept: Option<f64>,
}

/// Writes, in the folder `to`, the LoRA adapter of `rank` that brings `base` nearest to `tuned`.
///
/// It holds the change of one matrix at a time, as F32, and the adapter's factors.
pub fn extract_lora(
    base: impl AsRef<Path>,
    tuned: impl AsRef<Path>,
    to: impl AsRef<Path>,
    rank: u64,
    options: &ExtractOptions,
    engine: &Engine,
) -> Result<Extraction> {
    let (base, tuned, to) = (base.as_ref(), tuned.as_ref(), to.as_ref());
    if !(1..=MAX_RANK).contains(&rank) {
        return Err(Error::invalid(text!("{} is from 1 to {MAX_RANK}", Setting::Rank)));
    } else if !convert::is_a_folder(to, &options.output)? {
        let error = Error::invalid("PEFT loads an adapter from a folder, with its config");
        return Err(error.with_help("name a folder"));
    }
    let ConvertOptions { include, exclude, .. } = &options.output;
    let paths = [base, tuned].map(|path| (path.to_owned(), None));
    let extract = Extract {
        members: super::open(paths.into(), TUNED, to, &options.open, &options.output)?,
        filter: Filter { include, exclude, excludes_frozen: false, salvages: false },
        rank,
        base_name: display_path(base).trim_start_matches("hf://").to_owned(),
        record: record::of_extraction(base, tuned, rank),
        changes: OnceLock::new(),
    };
    let unfiltered = ConvertOptions {
        include: Default::default(),
        exclude: Default::default(),
        ..options.output.clone()
    };
    let conversion = convert::export(&extract, to, &unfiltered, engine)?;
    let changes = extract.changes.into_inner().unwrap_or_default().into_iter();
    let changes = changes.map(|(name, factored)| KeptChange {
        name,
        whole: factored.is_none(),
        kept: factored.map_or(Some(1.0), |factored| factored.kept()),
    });
    Ok(Extraction { conversion, changes: changes.collect() })
}
