//! What a DeepSpeed engine saves.
//!
//! A run's folder has a *tag* folder for each save. In it, each model-parallel rank has a model
//! file, with the 16-bit weights, the buffers and the parameters' shapes. Under ZeRO, each of its
//! data-parallel ranks adds an optimizer file, with a part of the fp32 master weights and of the
//! moments, flattened into groups.

mod agreement;
mod audit;
mod copies;
mod experts;
mod files;
mod model;
mod module;
mod names;
pub mod neox;
mod nvme;
mod partitions;
mod ranks;
pub mod reshard;
mod tag;
#[cfg(test)]
mod tests;
mod universal;

use indexmap::IndexMap;

use self::files::RankFiles;
use self::model::ModelState;
use self::names::{FileKind, Names, is_deepspeed_rank};
use self::partitions::Partitions;
use super::assembly::Assembly;
use super::merge;
use super::{
    Distribution, File, FileRole, Layout, LayoutRow, OpenOptions, Tensors, Weights, optimizer,
};
use crate::arch::neox::{FRAMEWORK, Settings};
use crate::error::{Error, ErrorKind, Note, Result};
use crate::model::{Entry, Tensor};
use crate::source::{Listing, Location};
use crate::text::count;
use crate::transform::merge::MergeRule;
use crate::transform::replicas;
use crate::wording::text;

pub static ROW: LayoutRow = LayoutRow {
    open_folder: open,
    note_if_alone,
    file_role,
    hidden_copies: copies::of,
    audit: |checkpoint, _| Ok(audit::renamed_ranks(checkpoint.files())),
    pointers: |tag| vec![("latest", Some(tag.to_owned()))],
    has_tags: true,
    takes_merge_rules: true,
    rounded_copy_prefix: Some("module."),
    // A universal save has a folder for each parameter.
    bulk_prefix: Some("zero/"),
    ..LayoutRow::new(10)
};

fn file_role(name: &str) -> Option<FileRole> {
    match name {
        "latest" => Some(FileRole::Pointer),
        "zero_to_fp32.py" => Some(FileRole::Script),
        _ if !is_deepspeed_rank(name) => None,
        _ if name.contains("optim_states") => Some(FileRole::RankState),
        _ => Some(FileRole::RankWeights),
    }
}

/// A warning for one of a save's files that was opened by itself.
pub fn note_if_alone(file: &File) -> Option<Note> {
    FileKind::of(file.name())?;
    Some(Note::warning(
        "this is one file of a DeepSpeed save; open its folder for the whole model and its fp32 weights",
    ))
}

pub fn open(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    let Some(save) = tag::find(folder, listing, options.tag.as_deref())? else { return Ok(None) };
    let listing = save.folder.list()?;
    let names = Names::of(&save.folder, &listing)?;
    let assembly = match listing.has_folder(universal::FOLDER) {
        true => universal::open(&names, options)?,
        false => open_ranks(&names, options)?,
    };
    let distribution =
        Distribution { tag: save.tag, tags: save.tags, ..assembly.distribution().clone() };
    let assembly = assembly.with_files_apart(None).with_distribution(distribution);
    Ok(Some(assembly.at_home(&save.home, "model").with_notes(save.notes)))
}

/// What one model-parallel rank holds: all of the model, a pipeline's stage, or a slice of each layer.
struct ModelRank {
    model: Result<Tensors>,
    other_precision: Option<Result<Tensors>>,
    moments: Option<Result<Tensors>>,
    stage: Option<u64>,
    world_size: Option<u64>,
}

fn open_ranks(names: &Names, options: &OpenOptions) -> Result<Assembly> {
    let files = RankFiles::open(names, options)?;
    let first = ModelState::of(&files, 0)?;
    // Settings that cannot be read only cost the rules that they would have given.
    let (settings, unreadable) = match neox::settings(files.opened.iter().flatten()) {
        Err(error) if error.is_circumstantial() => return Err(error),
        Err(error) => (None, Some(error)),
        Ok(settings) => (settings, None),
    };
    let settings = settings.as_ref();
    settings.map_or(Ok(()), |settings| neox::require_all_layers(settings, names))?;
    let count_of_parts =
        first.counter("mp_world_size").unwrap_or(1).max(names.model_parallel_ranks());
    let in_step = agreement::require_one_optimizer_step(&files, first.counter("global_steps"));
    let states = std::iter::once(Ok(first))
        .chain((1..count_of_parts).map(|rank| ModelState::of(&files, rank)));
    let mut parts = states
        .zip(0..)
        .map(|(state, rank)| part(&files, rank, &state?, &in_step, options.weights))
        .collect::<Result<Vec<_>>>()?;
    let slices = names.tensor_parallel_ranks().unwrap_or(count_of_parts);
    let stage = parts[0].stage;
    let world_size = parts[0].world_size;
    let extras = [(count_of_parts / slices, "pipeline stage"), (slices, "tensor-parallel rank")];
    let extras = extras
        .into_iter()
        .filter(|(size, _)| *size > 1)
        .map(|(size, what)| format!(", {}", count(size as usize, what)));
    let description = format!(
        "{}DeepSpeed{}{}{}{}",
        settings.map(|_| format!("{FRAMEWORK} on ")).unwrap_or_default(),
        stage.map(|stage| format!(" ZeRO stage {stage}")).unwrap_or_default(),
        world_size.map(|size| format!(", {}", count(size as usize, "rank"))).unwrap_or_default(),
        extras.collect::<String>(),
        if names.has_experts() { ", with experts" } else { "" },
    );

    let others: Option<Vec<_>> = parts.iter_mut().map(|part| part.other_precision.take()).collect();
    let other_precision = others.map(|others| combine(others, slices, settings, options, false));
    let (models, moments): (Vec<_>, Vec<_>) =
        parts.into_iter().map(|part| (part.model, part.moments)).unzip();
    let with_cause = |error: Error| match &unreadable {
        Some(cause) if matches!(error.kind(), ErrorKind::Unsupported) => {
            let help = text!("{}; or mend the run's settings: {}", error.remedy(), cause.text());
            error.with_help(help)
        }
        _ => error,
    };
    let model = agreement::require_one_model_step(&files)
        .and_then(|()| combine(models, slices, settings, options, false).map_err(with_cause));
    let optimizer = match moments.into_iter().collect::<Option<Vec<_>>>() {
        Some(moments) => Some(combine(moments, slices, settings, options, true)),
        None => plain_optimizer(&files, model.as_ref().ok()),
    };
    let unread: Vec<Error> =
        files.opened.iter().filter_map(|file| file.as_ref().err()).cloned().collect();
    let left_out = unread.first().map(|error| Note::warning(format!("left out {error}")));
    let distribution = Distribution {
        world_size,
        zero_stage: stage,
        tensor_parallel: (count_of_parts > 1).then_some(slices),
        pipeline_parallel: (count_of_parts > 1).then_some(count_of_parts / slices),
        ..Distribution::default()
    };
    Ok(Assembly::new(Layout::DeepSpeed, description, files.into_readable(), model)
        .with_training_views(optimizer, other_precision)
        .with_distribution(distribution)
        .with_unread(unread)
        .with_notes(
            left_out.into_iter().chain(unreadable.map(|error| Note::warning(error.text()))),
        ))
}

/// `in_step` is whether the optimizer files of all parts are from one step.
fn part<'a>(
    files: &'a RankFiles<'_>,
    rank: u64,
    state: &ModelState<'a>,
    in_step: &Result<()>,
    weights: Option<Weights>,
) -> Result<ModelRank> {
    let partitions = Partitions::of(files, rank, state)
        .and_then(|partitions| in_step.clone().map(|()| partitions));
    let is_zero = state.is_zero();
    let offer_half = |error: Error| match state.is_partitioned() {
        true => error,
        false => {
            let help = text!(
                "{}; or take the 16-bit weights with `ckpt convert --weights half`",
                error.remedy()
            );
            error.with_help(help)
        }
    };
    let masters = || {
        if let Some(masters) = state.unflattened_masters() {
            return state.with_masters(masters);
        }
        let partitions = partitions.as_ref().map_err(Error::clone)?;
        let masters = partitions.masters()?;
        let doubt = agreement::check_weights(partitions, &masters, state, weights.is_some())?;
        state.with_masters(masters).map(|tensors| Tensors {
            notes: tensors.notes.into_iter().chain(doubt).collect(),
            ..tensors
        })
    };
    let half = || (!state.is_partitioned()).then(|| state.half());
    let (model, other_precision) = match (weights, is_zero) {
        (Some(Weights::Half), _) | (None, false) => {
            (state.half(), (is_zero || copies::keeps_masters(files)).then(masters))
        }
        (Some(Weights::Master), false) => (masters(), half()),
        (_, true) => (masters().map_err(offer_half), half()),
    };
    let stage = partitions
        .as_ref()
        .map(|partitions| partitions.stage)
        .ok()
        .or(state.stated_stage())
        .or((!is_zero).then_some(0));
    let moments = match partitions {
        Err(_) if !is_zero && !files.names.has_optimizer_files() => None,
        partitions => Some(partitions.and_then(|partitions| partitions.moments())),
    };
    Ok(ModelRank {
        model,
        other_precision,
        moments,
        stage,
        world_size: state.counter("dp_world_size"),
    })
}

/// Without ZeRO, the optimizer is torch's own, inside the model files or the `expp_rank` files.
fn plain_optimizer(files: &RankFiles<'_>, model: Option<&Tensors>) -> Option<Result<Tensors>> {
    let holders = match files.picked(|kind| {
        matches!(kind, FileKind::Model { .. } | FileKind::ExpertOptimizer).then_some(())
    }) {
        Ok(holders) => holders,
        Err(error) => return Some(Err(error)),
    };
    let roots =
        holders.iter().map(|((), file)| (file.name().trim_end_matches("_states.pt"), file.root()));
    optimizer::view(roots, model.map(|model| model.entries.clone()).as_slice()).map(Ok)
}

/// Puts the model-parallel ranks together. Every `slices`-th one has the same slice of its layers.
fn combine(
    parts: Vec<Result<Tensors>>,
    slices: u64,
    settings: Option<&Settings>,
    options: &OpenOptions,
    are_moments: bool,
) -> Result<Tensors> {
    let mut parts = parts.into_iter().collect::<Result<Vec<_>>>()?;
    if parts.len() == 1 {
        return Ok(parts.remove(0));
    }
    let (mut copies, mut notes) =
        (IndexMap::<String, (Entry, Vec<Vec<Tensor>>)>::new(), Vec::<Note>::new());
    for (rank, part) in parts.into_iter().enumerate() {
        notes.extend(
            part.notes.into_iter().filter(|note| !notes.contains(note)).collect::<Vec<_>>(),
        );
        for entry in part.entries {
            let new = || (entry.clone(), vec![Vec::new(); slices as usize]);
            copies.entry(entry.name.clone()).or_insert_with(new).1[rank % slices as usize]
                .push(entry.tensor);
        }
    }
    let rules = options.rules()?;
    // A sum of biases is a bias, but a sum of their moments is nothing.
    let rule = |Entry { name, tensor, .. }: &Entry| match rules
        .find(name)
        .or_else(|| settings?.rule(name, tensor.shape()))
    {
        _ if slices == 1 => Some(MergeRule::First),
        Some(MergeRule::Summed) if are_moments => Some(MergeRule::Replicated),
        rule => rule,
    };
    let mut splits = Vec::new();
    let mut by_first_copy = foldhash::HashMap::default();
    // Pipeline stages that share a tied layer each hold a copy of it. Its other name stays tied to it.
    let mut agreed = |copies: &Vec<Tensor>| {
        let whole = replicas::agreed(copies)?;
        Ok(by_first_copy
            .entry(copies[0].identity())
            .or_insert((whole, copies[0].clone()))
            .0
            .clone())
    };
    for (entry, by_slice) in copies.into_values() {
        let pieces = by_slice.iter().map(&mut agreed).collect::<Result<_>>();
        let rule = rule(&entry);
        let pieces = pieces.map_err(|error| error.at_key(&entry.name))?;
        splits.push(merge::Split { entry, pieces, rule });
    }
    Ok(Tensors { entries: merge::all(splits)?, notes })
}
