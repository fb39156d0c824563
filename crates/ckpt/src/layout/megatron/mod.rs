//! What Megatron-LM, Megatron-Bridge and NeMo save.
//!
//! A run has a tracker and a folder for each save. A save is `torch_dist`, which is DCP with some
//! files beside it, or else a file for each rank. Either way, the model view has whole tensors under
//! the names of Megatron's `sharded_state_dict`.

mod common;
mod optimizer;
mod ranks;
mod release;
mod run;
mod torch_dist;

pub use self::release::release_files;
pub use self::run::{NEWER_TRACKER, RELEASE, TRACKER, named_by};
use super::assembly::Assembly;
use super::translation::{Foreign, Translation};
use super::{Checkpoint, Distribution, FileRole, Layout, LayoutRow, OpenOptions, newest};
use crate::arch::{Config, megatron};
use crate::error::{Error, Result};
use crate::source::{Listing, Location};

/// Where NeMo has the save, in its archive.
const NEMO_WEIGHTS: &str = "model_weights";

pub static ROW: LayoutRow = LayoutRow {
    open_folder,
    note_if_alone: ranks::note_if_alone,
    file_role,
    revise: common::revise,
    hidden_copies: optimizer::masters,
    audit: torch_dist::audit,
    pointers: run::pointers,
    // Where there is a `train_state.pt`, training resumes from its step.
    same_value: &["iteration", "step"],
    lifted_item: Some(common::LIFTED),
    has_whole_files: false,
    has_tags: true,
    takes_merge_rules: true,
    ..LayoutRow::new(15)
};

fn file_role(name: &str) -> Option<FileRole> {
    match name {
        run::TRACKER | run::NEWER_TRACKER => Some(FileRole::Pointer),
        ranks::WEIGHTS => Some(FileRole::RankWeights),
        ranks::OPTIMIZER => Some(FileRole::RankState),
        _ => None,
    }
}

fn open_folder(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    if listing.has_file(common::NEMO_CONFIG) && listing.has_folder(NEMO_WEIGHTS) {
        newest::require_this_one(folder, options.tag.as_deref())?;
        let mut assembly = require_save(&folder.join(NEMO_WEIGHTS), options)?;
        common::add_files(&mut assembly, folder, listing);
        return Ok(Some(with_parallelism(assembly, None, Vec::new()).at_home(folder, "model")));
    }
    if let Some(run) = run::find(folder, listing, options)? {
        let save = folder.join(&run.tag);
        let assembly = with_parallelism(require_save(&save, options)?, Some(run.tag), run.tags);
        return Ok(Some(assembly.at_home(&home(&save), "model").with_notes(run.notes)));
    }
    let Some(assembly) = open_save(folder, listing, options)? else { return Ok(None) };
    let tag = Some(folder.name()).filter(|name| run::is_a_tag(name));
    newest::require_this_one(folder, run::wanted(options).as_deref())?;
    Ok(Some(with_parallelism(assembly, tag, Vec::new()).at_home(&home(folder), "model")))
}

fn open_save(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    let assembly = match torch_dist::open(folder, listing, options)? {
        None => ranks::open(folder, listing, options)?,
        assembly => assembly,
    };
    match assembly {
        Some(mut assembly) => {
            common::add_files(&mut assembly, folder, listing);
            let model = assembly.model().as_ref().map_or(&[][..], |model| &model.entries);
            let state = optimizer::view(assembly.files(), model);
            Ok(Some(assembly.with_training_views(state, None)))
        }
        // Taken for an ordinary folder, its counters would pass for the model.
        None if run::is_a_tag(&folder.name()) && common::is_all_there_is(listing) => {
            Err(no_weights(folder))
        }
        None => Ok(None),
    }
}

fn require_save(folder: &Location, options: &OpenOptions) -> Result<Assembly> {
    let listing = folder.list()?;
    let assembly = match open_save(folder, &listing, options)? {
        // `torch_dcp` and `fsdp_dtensor` are plain DCP.
        None => super::dcp::open(folder, &listing, options)?,
        assembly => assembly,
    };
    assembly.map(|it| it.in_layout(Layout::Megatron)).ok_or_else(|| no_weights(folder))
}

fn no_weights(folder: &Location) -> Error {
    Error::missing_file("it has no weights: no .metadata, and no mp_rank folders")
        .in_file(folder)
        .with_help("the save may be unfinished; use an earlier one")
}

/// The folder with the save's tokenizer, and with any Hugging Face config that it was made from.
fn home(save: &Location) -> Location {
    Some(save.join("tokenizer")).filter(Location::is_folder).unwrap_or_else(|| save.clone())
}

fn with_parallelism(assembly: Assembly, tag: Option<String>, tags: Vec<String>) -> Assembly {
    let settings = common::settings(assembly.files());
    let size = |name| settings.as_ref()?.size(name);
    let distribution = Distribution {
        world_size: size("world_size").or(assembly.distribution().world_size),
        tensor_parallel: size("tensor_model_parallel_size"),
        pipeline_parallel: size("pipeline_model_parallel_size"),
        expert_parallel: size("expert_model_parallel_size"),
        tag,
        tags,
        ..Distribution::default()
    };
    let degrees = [
        ("TP", distribution.tensor_parallel),
        ("PP", distribution.pipeline_parallel),
        ("EP", distribution.expert_parallel.filter(|&ranks| ranks > 1)),
    ];
    let degrees =
        degrees.iter().filter_map(|(kind, ranks)| Some(format!(", {kind} {}", (*ranks)?)));
    let description = assembly.description().to_owned() + &String::from_iter(degrees);
    assembly.described_as(description).with_distribution(distribution)
}

/// A config that names no family, for a model that cannot be translated.
pub fn sizes(checkpoint: &Checkpoint) -> Option<Config> {
    Some(megatron::sizes(&common::settings(checkpoint.files())?))
}

pub fn translate(foreign: &Foreign<'_>) -> Result<Option<Translation>> {
    let Foreign { checkpoint, entries, config, .. } = *foreign;
    let is_a_save = checkpoint.assembly.layout() == Layout::Megatron
        && entries.iter().any(|entry| entry.name.ends_with("word_embeddings.weight"));
    if !is_a_save && !megatron::is_in_its_naming(entries) {
        return Ok(None);
    }
    let settings = common::settings(checkpoint.files());
    // No config says whether the rows of the queries and keys are interleaved.
    if let (None, Some(unread)) = (&settings, checkpoint.assembly.unread().first()) {
        return Err(unread.clone());
    }
    let entries =
        Vec::from_iter(entries.iter().map(|it| it.renamed(torch_dist::unwrapped(&it.name))));
    let (config, entries, notes) = megatron::to_hugging_face(settings.as_ref(), config, &entries)?;
    Ok(Some(Translation { config, entries, files: Vec::new(), notes }))
}
