//! Exporting a view.
//!
//! Everything is decided and checked before a byte is written: `steps` turns the options into an
//! export and the files that it makes.

mod conflicts;
mod destination;
mod output;
mod resume;
mod steps;
#[cfg(feature = "remote")]
mod upload;

use std::path::{Path, PathBuf};

use ckpt_numeric::DType;
use serde::Serialize;

use self::destination::Destination;
use self::resume::Job;
use self::steps::Steps;
use crate::engine::{Engine, Part};
use crate::error::{ErrorKind, Note, Result};
use crate::export::{Fingerprint, Origin, Output};
use crate::format::Format;
use crate::layout::{Checkpoint, Scope};
use crate::model::{Entry, Patterns};
use crate::ops::replace;
use crate::source::ledger::Ledger;
use crate::source::output::{Staging, WritePolicy};
use crate::source::{Span, url};
use crate::transform::rename::Rename;
use crate::wording::{Setting, text};

/// What to export, and how. The steps are applied in the order of the fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// The view or subtree.
    pub scope: Scope,
    /// A `config.json` to take in place of the source's, or a folder with one, whose tokenizer
    /// comes along. For [`ExportAs::Adapter`], an `adapter_config.json`.
    pub config: Option<PathBuf>,
    /// A folder with a tokenizer, or its `tokenizer.json` or `tokenizer.model`, to take in place
    /// of any other.
    pub tokenizer: Option<PathBuf>,
    /// LoRA adapters to fold into the weights.
    pub merge_lora: Vec<PathBuf>,
    /// What their updates are multiplied by: one number for all, or one for each. For
    /// [`ExportAs::Adapter`] with no config, the adapter's `lora_alpha / r`.
    pub lora_scales: Vec<f64>,
    /// Keep only what these match, by the names in the source. Each must match something.
    pub include: Patterns,
    /// Leave out what these match.
    pub exclude: Patterns,
    /// Leave out what is cut off, missing or corrupt, in place of failing. A zip archive with no
    /// directory must have been opened with [`OpenOptions::salvage`](crate::OpenOptions::salvage).
    pub salvage: bool,
    /// Leave out the parameters that the checkpoint marks as frozen.
    pub exclude_frozen: bool,
    /// Take each of these off the front of the names that have it.
    pub strip_prefixes: Vec<String>,
    /// Apply each of these to every name.
    pub renames: Vec<Rename>,
    /// Write what this library would have saved, or fail. By default the names stay as they are.
    pub export_as: Option<ExportAs>,
    /// The layers to keep, in their new order, such as `0..3,7`. A range includes both of its ends.
    pub layers: Option<String>,
    /// How many rows the embedding and the head are to have. New rows are the mean of the others.
    pub vocab_size: Option<u64>,
    /// For a GGUF, one of `llama-quantize`'s names for a mix of types, such as `Q4_K_M`, which
    /// implies [`ExportAs::LlamaCpp`]. For a folder, `fp8`, `fp8-block`, `int8`, `int4`, `nvfp4` or
    /// `mxfp4`, which implies [`ExportAs::HuggingFace`].
    pub quantize: Option<String>,
    /// The importance matrix to quantize by, as `llama-imatrix` writes it.
    pub imatrix: Option<PathBuf>,
    /// Regular expressions, each with the type that the tensors whose names it matches are
    /// quantized to in place of the mix's.
    pub tensor_types: Vec<(String, DType)>,
    /// Store equal tensors once, and their other names as aliases.
    pub dedup: bool,
    /// Cast `F64`, `F32`, `F16` and `BF16` tensors to this, which is one of them or an FP8 type.
    pub dtype: Option<DType>,
    /// The format. By default a file's extension decides, and a folder gets safetensors.
    pub format: Option<Format>,
    /// Put no config or tokenizer files in a folder.
    pub weights_only: bool,
    /// The most tensor bytes in one shard of a folder, or in one part of a GGUF. The default is
    /// 5 GB, but a GGUF is split only if this is set.
    pub max_shard_size: Option<u64>,
    /// Keep each file once it is finished, and skip those that an earlier call like this one has
    /// finished. It fails if the source or the options have changed. An executor implies it.
    pub resume: bool,
    /// Write only this share of the files, and the index if all others are finished. It implies
    /// `resume`.
    pub part: Option<Part>,
    /// Work everything out, and write nothing.
    pub dry_run: bool,
    /// Whether to replace and to sync.
    pub policy: WritePolicy,
}

/// The program that an export is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportAs {
    /// A model, as transformers' `save_pretrained` writes it.
    HuggingFace,
    /// Only the LoRA adapter in an adapted model's state dict, as PEFT writes it.
    Adapter,
    /// A GGUF that llama.cpp runs, with its settings and tokenizer inside.
    LlamaCpp,
    /// A distributed checkpoint that torchtitan starts training from.
    Torchtitan,
    /// A run that Megatron starts training from, at any parallelism.
    Megatron,
}

impl ExportAs {
    /// Whether it is for a training framework, which loads only a distributed checkpoint.
    fn is_for_training(self) -> bool {
        matches!(self, Self::Megatron | Self::Torchtitan)
    }
}

/// What a conversion wrote, or would write.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Conversion {
    /// Whether the whole output is there. It is not after a dry run, or a part that was not the last.
    pub complete: bool,
    /// The files.
    pub files: Vec<Written>,
    /// The tensors that salvaging had to leave out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lost: Vec<String>,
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
    /// Exports to a safetensors, PyTorch, GGUF or `.npz` file, or to a folder as Hugging Face's
    /// libraries lay it out.
    ///
    /// With the feature `remote`, `to` may be a URL in a bucket.
    ///
    /// The output appears under its name only when it is complete. With `resume`, each file does.
    /// Files that it replaces are replaced all or none.
    pub fn convert(
        &self,
        to: impl AsRef<Path>,
        options: &ConvertOptions,
        engine: &Engine,
    ) -> Result<Conversion> {
        export(self, to.as_ref(), options, engine)
    }
}

/// Writes what `origin` gives, as `options` ask.
pub(super) fn export(
    origin: &dyn Origin,
    to: &Path,
    options: &ConvertOptions,
    engine: &Engine,
) -> Result<Conversion> {
    // What is missing need not stand in the way of tensors that were picked by name.
    let problems = Vec::from_iter(checkpoints(origin).flat_map(Checkpoint::problems));
    let is_avoidable = |kind| {
        (options.salvage || !options.include.is_empty())
            && matches!(kind, ErrorKind::MissingFile | ErrorKind::Truncated)
    };
    if let Some(problem) = problems.iter().find(|problem| !is_avoidable(problem.kind())) {
        return Err(problem.clone());
    }
    let is_resumable = options.resume || options.part.is_some() || engine.is_shared();
    if is_resumable {
        let rule = "a conversion in parts keeps its state on a disk";
        url::require_local(to, rule, "convert at once, or write locally and upload")?;
    }
    let destination = Destination::parse(to, options)?;
    let mut steps = Steps::of(origin, options, &destination)?;
    if is_resumable && let Some(ledger) = Ledger::find(&destination.ledger()).unwrap_or_default() {
        steps.target.begun = Fingerprint::first_release_outputs(ledger.plan());
    }
    let fingerprint = steps.fingerprint()?;
    let inputs = inputs(origin, &fingerprint);
    let inputs: Vec<&Span> = inputs.iter().collect();
    let mut export = steps.export(engine)?;
    export.notes.extend(problems.first().map(|problem| Note::warning(problem.to_string())));
    let mut outputs = steps.target.outputs(&mut export)?;
    // Padding depends on the disk. The parts of a job must agree on every byte, and a merge
    // promises the same bytes on any machine.
    let is_written_here = !options.dry_run && !destination.location.is_remote();
    if is_written_here && !is_resumable && checkpoints(origin).count() == 1 {
        for output in &mut outputs {
            output.pad_for_sharing(&destination, options.max_shard_size);
        }
    }
    destination.require_no_shadow(origin.lead(), &outputs, options, &mut export.notes)?;
    for other in origin.others() {
        // Only that none of its files is replaced. The job sees to the rest, with the lead.
        let replaces_input = origin.may_replace(other);
        let forced = WritePolicy { force: true, replaces_input, ..options.policy };
        destination.check(other, &outputs, forced, &mut Vec::new())?;
    }
    let job = Job {
        checkpoint: origin.lead(),
        inputs: &inputs,
        fingerprint: &fingerprint,
        destination: &destination,
        options,
        outputs: &outputs,
    };
    let (own, complete) = match (is_resumable, options.dry_run, options.part) {
        (true, false, _) => job.run(&mut export, engine)?,
        (true, true, Some(part)) => (job.share(Some(part)), false),
        (true, true, None) => ((0..outputs.len()).collect(), false),
        (false, ..) => {
            write_at_once(&job, &mut export.notes, engine)?;
            ((0..outputs.len()).collect(), !options.dry_run)
        }
    };
    let written = |output: &Output| Written {
        path: destination.path_of(&output.name).display().to_string(),
        bytes: output.len(),
        tensors: output.loaded(destination.writer),
    };
    Ok(Conversion {
        complete,
        files: own.into_iter().map(|at| written(&outputs[at])).collect(),
        lost: std::mem::take(&mut export.lost),
        notes: export.into_notes(),
    })
}

pub(super) fn is_a_folder(to: &Path, options: &ConvertOptions) -> Result<bool> {
    Ok(Destination::parse(to, options)?.file.is_none())
}

fn checkpoints(origin: &dyn Origin) -> impl Iterator<Item = &Checkpoint> {
    [origin.lead()].into_iter().chain(origin.others())
}

/// The files that must not change before a conversion ends: the checkpoints' as they opened them,
/// and the others as they are now. A store on a server pins its files' versions by itself.
fn inputs(origin: &dyn Origin, fingerprint: &Fingerprint) -> Vec<Span> {
    let others = fingerprint.other_inputs().chain(checkpoints(origin).map(|it| &it.location));
    let others = others.filter(|file| !file.is_remote()).filter_map(|file| file.open().ok());
    checkpoints(origin).flat_map(Checkpoint::spans).cloned().chain(others).collect()
}

fn write_at_once(job: &Job<'_>, notes: &mut Vec<Note>, engine: &Engine) -> Result<()> {
    let Job { checkpoint, inputs, destination, options, outputs, .. } = *job;
    let replacement = destination.replacement(checkpoint, outputs, options.policy);
    if replacement.is_some() && !options.dry_run && !destination.location.is_remote() {
        replace::prepare(&destination.folder, engine)?;
    }
    #[cfg_attr(not(feature = "remote"), expect(unused_variables))]
    let obsolete =
        destination.check(checkpoint, outputs, options.policy, notes).map_err(|error| {
            match (options.policy.force, Ledger::find(&destination.ledger())) {
                (false, Ok(Some(_))) => error.with_help(text!(
                    "go on with {}, or start again with {}",
                    Setting::Resume,
                    Setting::Force
                )),
                _ => error,
            }
        })?;
    if options.dry_run {
        return Ok(());
    }
    #[cfg(feature = "remote")]
    if destination.location.is_remote() {
        job.verify_inputs(engine)?;
        return upload::all(&destination.folder, outputs, &obsolete, inputs, engine);
    }
    let total = outputs.iter().map(Output::len).fold(0, u64::saturating_add);
    let mut staging = Staging::new(&destination.folder, total, options.policy)?;
    let meter = engine.meter("writing", outputs.iter().flat_map(Output::entries));
    for output in outputs {
        output.write(&staging.create(&output.name)?, engine, &meter)?;
    }
    job.verify_inputs(engine)?;
    engine.require_running()?;
    match replacement {
        Some(replacement) => replacement.commit(staging, inputs, engine)?,
        None => staging.commit(inputs)?,
    }
    Ledger::discard(&destination.ledger())
}
