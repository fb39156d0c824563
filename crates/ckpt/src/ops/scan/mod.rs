//! Every model under a folder, from headers alone.

mod duplicates;

use std::path::{Path, PathBuf};

use foldhash::HashMap;
use serde::Serialize;

use self::duplicates::Sketch;
use super::summary::{Identity, ModelKind};
use crate::arch::Architecture;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Note, Result};
use crate::format::{Format, Safety, Scan, Vetted, vet};
use crate::layout::{
    Checkpoint, Discovery, File, Inventory, OpenOptions, ShardName, Tensors, View,
};
use crate::model::Entry;
use crate::source::{Location, Span};
use crate::text::{count, natural_order, some_of};

/// What to look for.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ScanOptions {
    /// Find the models whose weights are equal. Only the likely ones are read in full.
    pub duplicates: bool,
}

/// What is under a folder.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Scanned {
    /// The models, in the order of their paths.
    pub models: Vec<ScannedModel>,
    /// The paths of each set of models whose weights are equal, if they were looked for.
    pub duplicates: Vec<Vec<String>>,
    /// What was passed over.
    pub notes: Vec<Note>,
}

/// One model of a [`Scanned`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ScannedModel {
    /// What to open.
    pub path: String,
    /// What it holds.
    pub kind: ModelKind,
    /// Its family, method or optimizer, such as `SDXL`.
    pub name: Option<String>,
    /// The format of its files, unless it does not open.
    pub format: Option<Format>,
    /// The size of those files.
    pub bytes: u64,
    /// The size of the optimizer's state and the like in other files beside it.
    pub training_bytes: u64,
    /// What the pickles in all of those files would do. With no pickle, it is inert.
    pub safety: Safety,
    /// The earlier model whose very files these are, through links.
    pub same_files_as: Option<String>,
    /// The first thing that is wrong with it, as far as its headers show.
    pub problem: Option<String>,
}

struct Examined {
    model: ScannedModel,
    /// Its files, with links resolved.
    files: Vec<PathBuf>,
    outline: Option<Sketch>,
}

/// Lists every model under `path`, also in the Hugging Face cache and in Ollama's store.
///
/// A damaged model is listed with its problem. Links to folders are not followed.
pub fn scan(path: impl AsRef<Path>, options: &ScanOptions, engine: &Engine) -> Result<Scanned> {
    let Inventory { sites, errors, links } =
        Inventory::of(&Location::parse(path.as_ref())?, engine)?;
    let opening = Inventory::options(engine);
    let examined = engine.map(&sites, |site| examine(site, &opening))?;
    let mut found =
        Vec::from_iter(sites.iter().zip(examined).filter_map(|(site, it)| Some((site, it?))));
    found.sort_by(|(_, a), (_, b)| natural_order(&a.model.path, &b.model.path));

    let mut owners = HashMap::<Vec<PathBuf>, String>::default();
    for (_, Examined { model, files, outline }) in
        found.iter_mut().filter(|it| !it.1.files.is_empty())
    {
        let owner = owners.entry(std::mem::take(files)).or_insert_with(|| model.path.clone());
        if *owner != model.path {
            model.same_files_as = Some(owner.clone());
            *outline = None;
        }
    }
    let mut notes = Vec::from_iter(errors.iter().map(|error| Note::warning(error.text())));
    if !links.is_empty() {
        let how_many = count(links.len(), "link");
        notes
            .push(Note::new(format!("{how_many} to a folder not followed: {}", some_of(links, 3))));
    }
    let mut duplicates = Vec::new();
    if options.duplicates {
        let outlined = found.iter().filter_map(|(site, it)| Some((*site, it.outline?)));
        duplicates = duplicates::among(outlined.collect(), engine, &mut notes)?;
    }
    Ok(Scanned { models: found.into_iter().map(|(_, it)| it.model).collect(), duplicates, notes })
}

/// `None` for what turns out to be no model, and no danger.
fn examine(site: &Discovery, opening: &OpenOptions) -> Result<Option<Examined>> {
    let training = Vec::from_iter(site.training_files.iter().filter_map(|file| file.open().ok()));
    let mut model = ScannedModel {
        path: site.location.to_string(),
        kind: ModelKind::Other,
        name: None,
        format: None,
        bytes: 0,
        training_bytes: training.iter().map(Span::len).sum(),
        safety: training.iter().map(safety_of).max().unwrap_or_default(),
        same_files_as: None,
        problem: None,
    };
    let checkpoint = match site.open(opening) {
        Ok(checkpoint) => checkpoint,
        Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
        Err(error) => return Ok(unopened(site, model, &error)),
    };

    let view = checkpoint.tensors(View::Model);
    let problem = checkpoint.problems().into_iter().next().or(view.as_ref().err().cloned());
    let Tensors { entries, .. } = view.unwrap_or_default();
    let identity = checkpoint.identity(&entries)?;
    model.kind = identity.kind;
    model.name = name_of(&checkpoint, identity, &entries);
    model.format = Some(checkpoint.format());
    model.bytes = checkpoint.file_bytes();
    model.safety = model.safety.max(safety_of_files(&checkpoint));
    model.problem = problem.as_ref().map(|error| error.message().with_flags().to_owned());

    let is_whole = problem.is_none() && entries.iter().all(|entry| entry.tensor.fault().is_none());
    let outline = if is_whole { Sketch::of(&entries) } else { None };
    let files = checkpoint.files().iter().filter_map(|file| file.location.canonical()).collect();
    let is_listed =
        model.kind != ModelKind::Other || problem.is_some() || model.safety == Safety::Unsafe;
    Ok(is_listed.then_some(Examined { model, files, outline }))
}

/// Many a `.bin` or `.pth` was never meant as a checkpoint, and is listed only if it is a danger.
fn unopened(site: &Discovery, mut model: ScannedModel, error: &Error) -> Option<Examined> {
    let file = site.first_file();
    let bytes = file.open().ok();
    model.bytes = bytes.as_ref().map_or(0, Span::len);
    model.safety = model.safety.max(bytes.as_ref().map_or(Safety::Unknown, safety_of));
    let name = ShardName::parse(&file.name());
    let is_in_doubt = name.is_unpickled() && !name.is_conventional();
    let is_no_model = error.kind() == ErrorKind::NotACheckpoint && is_in_doubt;
    model.problem = Some(error.message().with_flags().to_owned());
    (!is_no_model || model.safety == Safety::Unsafe).then_some(Examined {
        model,
        files: Vec::new(),
        outline: None,
    })
}

fn safety_of(file: &Span) -> Safety {
    match vet(file) {
        Ok(Vetted::Pickles(scan)) => scan.safety(),
        Ok(_) => Safety::Inert,
        Err(_) => Safety::Unknown,
    }
}

fn safety_of_files(checkpoint: &Checkpoint) -> Safety {
    let verdict = |scan: Result<Scan>| scan.map_or(Safety::Unknown, |scan| scan.safety());
    // The items in a distributed checkpoint's data files are files of their own.
    let has_items = checkpoint.files().iter().any(|file| file.describes_others);
    let whole = checkpoint.files().iter().filter(|file| file.describes_others || !has_items);
    let whole = whole.filter_map(|file| {
        Some(Scan::of(file.bytes.as_ref()?, ShardName::parse(&file.location.name()).is_unpickled()))
    });
    let items = checkpoint.embedded_files().into_iter().map(|(_, item)| Scan::of(&item?, true));
    let unread = checkpoint.assembly.unread().first().map(|_| Safety::Unknown);
    whole.chain(items).map(verdict).chain(unread).max().unwrap_or_default()
}

fn name_of(checkpoint: &Checkpoint, identity: Identity, entries: &[Entry]) -> Option<String> {
    let diffusion = identity.diffusion.map(|diffusion| diffusion.name);
    match (identity.kind, identity.adapter) {
        (ModelKind::Adapter, Some(adapter)) => Some(match diffusion.or(adapter.base) {
            Some(base) => format!("{} for {base}", adapter.method),
            None => adapter.method,
        }),
        (ModelKind::Optimizer, _) => identity.optimizer.map(|it| it.name.to_owned()),
        (ModelKind::Vae, _) => None,
        _ => diffusion.or_else(|| {
            let keys = checkpoint.files().first().map(File::root);
            Architecture::of(keys, checkpoint.config().ok().flatten(), entries).family
        }),
    }
}
