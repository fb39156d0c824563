//! The first questions about a checkpoint, answered from its headers.

mod identity;
mod memory;
mod structure;
mod training;

use std::borrow::Cow;
use std::cmp::Reverse;

use ckpt_numeric::DType;
use indexmap::IndexMap;
use serde::Serialize;

pub use self::identity::{Identity, ModelKind};
pub use self::memory::{Fitting, Memory, MemoryOptions, Quantization};
pub use self::structure::Mirror;
pub use self::training::Training;
pub use crate::arch::adapter::Adapter;
pub use crate::arch::diffusion::Diffusion;
pub use crate::arch::llama_cpp::inside::{Token, Tokenizer};
use crate::arch::names::{self, Wrappers};
pub use crate::arch::optimizer::Optimizer;
pub use crate::arch::{Architecture, LayerStack};
use crate::arch::{Config, sizes};
use crate::error::{Note, Result};
use crate::format::{Format, Graph};
use crate::layout::{Checkpoint, Distribution, File, Layout, Piece, Scope, Tensors, View};
use crate::model::{Entry, Role, Value, untied};
use crate::text::{count, some_of};
use crate::transform::quantized;

/// What a checkpoint is. A field is `None` where the checkpoint does not say.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// What it holds.
    pub kind: ModelKind,
    /// The format of its files.
    pub format: Format,
    /// Which form of the format, such as `version 3`.
    pub format_detail: Option<String>,
    /// How it is spread over files.
    pub layout: Layout,
    /// The same in words.
    pub layout_detail: String,
    /// As [`Checkpoint::pinned_url`].
    pub pinned_url: Option<String>,
    /// How many files it has.
    pub file_count: usize,
    /// The size of those that are there.
    pub file_bytes: u64,
    /// How many tensors those hold, whatever the view.
    pub stored_tensor_count: usize,
    /// The size of those tensors.
    pub stored_bytes: Option<u64>,
    /// The view that the figures below are of.
    pub view: View,
    /// The number of names in the view.
    pub tensor_count: usize,
    /// How many of them are second names of a tied tensor.
    pub tied_count: usize,
    /// The elements in the view, a tied tensor once. A quantized weight counts as the numbers
    /// that it stands for, and its scales do not count.
    pub parameters: Option<u64>,
    /// Of a mixture of experts, those that one token uses.
    pub active_parameters: Option<u64>,
    /// Their size.
    pub bytes: Option<u64>,
    /// `8 * bytes / parameters`.
    pub bits_per_weight: Option<f64>,
    /// The tensors by dtype, the largest share first.
    pub dtypes: Vec<Totals>,
    /// The tensors as `trainable`, `frozen`, `buffers` or just `weights`.
    pub roles: Vec<Totals>,
    /// How it is quantized, in words.
    pub quantization: Option<String>,
    /// The model's shape.
    pub architecture: Architecture,
    /// The computation, where the file has one.
    #[doc(hidden)]
    pub graph: Option<Graph>,
    /// The adapter that it is or has.
    #[doc(hidden)]
    pub adapter: Option<Adapter>,
    /// The diffusion model that it is, or that its adapter is for.
    #[doc(hidden)]
    pub diffusion: Option<Diffusion>,
    /// The optimizer whose state it is.
    #[doc(hidden)]
    pub optimizer: Option<Optimizer>,
    /// The tokenizer inside it.
    #[doc(hidden)]
    pub tokenizer: Option<Tokenizer>,
    /// What it needs to run, from [`Checkpoint::summary_with_memory`].
    pub memory: Option<Memory>,
    /// How far training had come.
    pub training: Training,
    /// How training was spread over processes.
    pub distribution: Distribution,
    /// How tensors are cut over files, if any is.
    pub spread: Option<Spread>,
    /// What wrappers such as `DataParallel` put in the names. One that starts with a dot is inside them.
    pub wrapper_prefixes: Vec<String>,
    /// Subtrees with the same names and shapes.
    pub mirrors: Vec<Mirror>,
    /// What was left out, inferred or could not be known.
    pub notes: Vec<Note>,
}

/// The tensors that are made from more than one file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Spread {
    /// How many there are.
    pub tensor_count: usize,
    /// The largest of those that are in the most files.
    pub widest: String,
    /// Its pieces.
    pub pieces: Vec<Piece>,
}

/// The totals of some tensors, a tied one once.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// What they have in common.
    pub name: String,
    /// How many there are.
    pub tensor_count: usize,
    /// Their elements.
    pub parameters: u64,
    /// Their size.
    pub bytes: u64,
}

impl Checkpoint {
    /// Sums up a view.
    pub fn summary(&self, scope: impl Into<Scope>) -> Result<Summary> {
        let scope = scope.into();
        let Tensors { entries, mut notes } = self.tensors(scope.clone())?;
        let config = self.config().unwrap_or_else(|error| {
            notes.push(Note::warning(error.text()));
            None
        });
        if let quoted @ [_, ..] = &config.map(sizes::quoted).unwrap_or_default()[..] {
            let keys = some_of(quoted, 3);
            notes.push(Note::warning(format!(
                "the config has a string for {keys}, where transformers needs a number"
            )));
        }
        // File by file, since a thousand ranks' tensors need never be listed all at once.
        let totals = self
            .files()
            .iter()
            .map(File::stored)
            .map(|stored| (stored.len(), size(&untied(&stored))));
        let add = |(count, bytes): (usize, Option<u64>), (more, size): (_, Option<u64>)| {
            (count + more, bytes.zip(size).map(|(a, b)| a.saturating_add(b)))
        };
        let (stored_tensor_count, stored_bytes) = totals.fold((0, Some(0)), add);
        let distinct = untied(&entries);
        // A config that cannot be read has been reported above.
        let (mut weights, inferred) = match self.quantized_weights(&entries, &scope) {
            Err(error) if error.is_remote() => return Err(error),
            found => found.unwrap_or_default(),
        };
        let stated = self
            .files()
            .first()
            .and_then(|file| (file.format().row().stated_quantization)(file.root()));
        let quantization = quantized::describe(&entries, &weights, stated, config);
        let undecoded: Vec<_> = weights.extract_if(.., |weight| weight.values.is_err()).collect();
        notes.extend(inferred.into_iter().chain(undecoded.first().and_then(|weight| {
            let reason = weight.values.as_ref().err()?.clone().at_key(&weight.name);
            Some(Note::warning(format!(
                "the parameters of {} are counted as stored, since {reason}",
                count(undecoded.len(), "quantized weight")
            )))
        })));
        let logical = match weights.is_empty() {
            true => Cow::Borrowed(&entries),
            false => Cow::Owned(quantized::dequantize(&entries, &weights)?),
        };
        let plain = if weights.is_empty() { distinct.clone() } else { untied(logical.iter()) };
        let parameters = elements(&plain);
        let bytes = size(&distinct);
        let mut architecture = self.architecture(config, &logical);
        let mut dtypes = group_by(&distinct, |entry| entry.tensor.dtype().name());
        dtypes.sort_by_key(|group| Reverse(group.bytes));
        let Identity { kind, adapter, diffusion, optimizer, tokenizer } =
            self.identity(&entries)?;
        // An optimizer numbers its tensors by parameter, and those numbers are no layers.
        if optimizer.is_some() && architecture.inferred {
            architecture = Architecture::default();
        }
        Ok(Summary {
            kind,
            format: self.format(),
            format_detail: self.files().first().and_then(|file| file.contents.form.clone()),
            layout: self.layout(),
            pinned_url: self.pinned_url(),
            layout_detail: self.assembly.description().to_owned(),
            file_count: self.files().iter().flat_map(File::locations).count(),
            file_bytes: self.file_bytes(),
            stored_tensor_count,
            stored_bytes,
            view: scope.view,
            tensor_count: entries.len(),
            tied_count: entries.len() - distinct.len(),
            parameters,
            active_parameters: parameters
                .and_then(|all| architecture.active_parameters(all, &plain)),
            bytes,
            bits_per_weight: bytes
                .zip(parameters)
                .filter(|pair| pair.1 > 0)
                .map(|(bytes, count)| 8.0 * bytes as f64 / count as f64),
            dtypes,
            roles: roles(&plain),
            quantization,
            architecture,
            adapter,
            diffusion,
            optimizer,
            tokenizer,
            memory: None,
            graph: self.files().first().and_then(|file| file.contents.graph.clone()),
            training: Training::of(self).or_stated_rate(self),
            distribution: self.distribution().clone(),
            spread: self.spread(&distinct),
            wrapper_prefixes: Wrappers::of(entries.iter().map(|entry| &*entry.name)).list(),
            mirrors: structure::mirrors(&entries),
            notes: [self.notes(), notes].concat(),
        })
    }

    pub(super) fn architecture(&self, config: Option<&Value>, entries: &[Entry]) -> Architecture {
        let is_for_transformers = config.is_some_and(|config| config.child("model_type").is_some());
        let translated = if is_for_transformers { None } else { self.translated_config(entries) };
        let config = translated.as_ref().map(Config::root).or(config);
        let mut found = Architecture::of(self.files().first().map(File::root), config, entries);
        if let Some(real) = self.assembly.real_class() {
            found.name = Some(real.to_owned());
        }
        found
    }

    fn spread(&self, entries: &[&Entry]) -> Option<Spread> {
        let joined = entries
            .iter()
            .filter(|entry| entry.file.is_none())
            .map(|entry| (entry, entry.tensor.bytes_by_file().len()));
        let cut: Vec<_> = joined.filter(|(_, files)| *files > 1).collect();
        let (widest, _) =
            cut.iter().min_by_key(|(entry, files)| Reverse((*files, entry.tensor.byte_len())))?;
        Some(Spread {
            tensor_count: cut.len(),
            widest: widest.name.clone(),
            pieces: self.pieces(&widest.tensor),
        })
    }
}

fn elements(entries: &[&Entry]) -> Option<u64> {
    let add = |sum: u64, entry: &&Entry| {
        entry.tensor.has_shape().then(|| sum.saturating_add(entry.tensor.element_count()))
    };
    entries.iter().try_fold(0, add)
}

fn size(entries: &[&Entry]) -> Option<u64> {
    let add = |sum: u64, entry: &&Entry| {
        (entry.tensor.dtype() != DType::Unknown)
            .then(|| sum.saturating_add(entry.tensor.byte_len()))
    };
    entries.iter().try_fold(0, add)
}

fn group_by(entries: &[&Entry], name: impl Fn(&Entry) -> &'static str) -> Vec<Totals> {
    let mut groups = IndexMap::<&str, Totals>::new();
    for entry in entries {
        let group = groups
            .entry(name(entry))
            .or_insert_with(|| Totals { name: name(entry).to_owned(), ..Totals::default() });
        group.tensor_count += 1;
        group.parameters = group.parameters.saturating_add(entry.tensor.element_count());
        group.bytes = group.bytes.saturating_add(entry.tensor.byte_len());
    }
    groups.into_values().collect()
}

fn roles(entries: &[&Entry]) -> Vec<Totals> {
    let mut groups = group_by(entries, |entry| match entry.role {
        Some(Role::Trainable) => "trainable",
        Some(Role::Frozen) => "frozen",
        Some(Role::Buffer) => "buffers",
        None if names::is_buffer(entry) => "buffers",
        None => "weights",
    });
    groups.sort_by_key(|group| Reverse(group.parameters));
    groups
}
