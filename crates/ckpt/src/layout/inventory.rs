//! Finding everything under a folder that could be opened as a checkpoint.

use std::num::NonZero;

use foldhash::HashSet;

use super::folder::{self, Openable};
use super::{Checkpoint, File, FileRole, OpenOptions, ShardName, ollama, row};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::source::{Listing, Location};
use crate::text::skeleton;

/// Folders that hold no model, and can hold very many files.
const SKIPPED_FOLDERS: &[&str] = &[".git", "__pycache__", "node_modules", ".locks", ".no_exist"];
/// Files with these extensions are not looked into.
#[rustfmt::skip]
const SKIPPED_EXTENSIONS: &[&str] = &[
    "json", "jsonl", "jinja", "txt", "md", "yaml", "yml", "toml", "csv", "tsv", "log", "lock", "py", "pyc", "pyi",
    "so", "js", "html", "c", "h", "cpp", "rs", "o", "jpg", "jpeg", "png", "webp", "wav", "mp3", "flac", "mp4",
    "parquet", "arrow", "npy", "incomplete",
];

/// Where a checkpoint is.
pub struct Discovery {
    /// What to name it by: a folder, if opening that gives it, or else a file.
    pub location: Location,
    /// The optimizer's state and the like, which a training loop has saved beside it.
    pub training_files: Vec<Location>,
    /// The folder and the files in it, where the location alone does not lead to all of them.
    candidate: Option<(Location, Openable)>,
}

impl Discovery {
    fn at(location: Location) -> Self {
        Self { location, training_files: Vec::new(), candidate: None }
    }

    /// Its only file, its index or its first shard, where it has ordinary files.
    pub fn first_file(&self) -> Location {
        self.candidate.as_ref().map_or(self.location.clone(), |(folder, it)| folder.join(&it.name))
    }

    pub fn open(&self, options: &OpenOptions) -> Result<Checkpoint> {
        let Some((folder, candidate)) = &self.candidate else {
            return options.open_at(&self.location);
        };
        let assembly = options.reassemble(candidate.open(folder, options)?)?;
        Ok(Checkpoint::new(self.location.clone(), assembly, options))
    }
}

#[derive(Default)]
pub struct Inventory {
    pub sites: Vec<Discovery>,
    /// Why some folders could not be listed.
    pub errors: Vec<Error>,
    /// The links to folders, which are not followed.
    pub links: Vec<Location>,
}

/// What one folder has.
#[derive(Default)]
struct Visit {
    found: Inventory,
    subfolders: Vec<Location>,
    /// The files of a layout that has claimed the folder, which may lie in its subfolders.
    claimed: Vec<String>,
}

impl Inventory {
    /// Options for opening one checkpoint while others are opened beside it.
    pub fn options(engine: &Engine) -> OpenOptions {
        OpenOptions {
            engine: engine.clone().threads(NonZero::<usize>::MIN),
            ..OpenOptions::default()
        }
    }

    pub fn of(root: &Location, engine: &Engine) -> Result<Self> {
        let mut all = Self::default();
        if root.is_file() {
            all.sites.push(Discovery::at(root.clone()));
            return Ok(all);
        }
        root.list()?;
        let options = Self::options(engine);
        let mut claimed = HashSet::default();
        let mut level = vec![root.clone()];
        while !level.is_empty() {
            let visits = engine.map(&level, |folder| Ok(Visit::of(folder, &claimed, &options)))?;
            level.clear();
            for visit in visits {
                match visit {
                    Ok(visit) => {
                        all.sites.extend(visit.found.sites);
                        all.links.extend(visit.found.links);
                        level.extend(visit.subfolders);
                        claimed.extend(visit.claimed);
                    }
                    Err(error) => all.errors.push(error),
                }
            }
        }
        Ok(all)
    }
}

impl Visit {
    /// `claimed` are the files of checkpoints that were found further up.
    fn of(folder: &Location, claimed: &HashSet<String>, options: &OpenOptions) -> Result<Self> {
        let mut listing = folder.list()?;
        let mut visit = Self::default();
        if let Some(manifests) = ollama::manifests(folder, &listing)? {
            visit.found.sites = manifests.into_iter().map(Discovery::at).collect();
            return Ok(visit);
        }
        visit.take_subfolders(folder, &listing);

        let mut layouts = row::in_turn();
        match layouts.find_map(|row| (row.open_folder)(folder, &listing, options).transpose()) {
            Some(Ok(assembly)) => {
                let files = assembly.files().iter().flat_map(File::locations);
                visit.claimed = files.map(Location::to_string).collect();
                if !visit.claimed.iter().all(|file| claimed.contains(file)) {
                    visit.found.sites.push(Discovery::at(folder.clone()));
                }
            }
            Some(Err(_)) => visit.found.sites.push(Discovery::at(folder.clone())),
            None => {}
        }
        let own: HashSet<&String> = visit.claimed.iter().collect();
        let is_a_layouts = !visit.found.sites.is_empty() || !own.is_empty();
        let is_taken = |name: &mut String| {
            let path = folder.join(name).to_string();
            own.contains(&path)
                || claimed.contains(&path)
                || is_a_layouts && FileRole::of(name).is_some()
        };
        let has_taken_files = listing.files.extract_if(.., is_taken).count() > 0;
        let ordinary =
            Unclaimed { folder, listing: &listing, is_named: is_a_layouts || has_taken_files };
        match ordinary.sites(claimed, options) {
            Ok((sites, training_files)) => {
                visit.found.sites.extend(sites);
                if let Some(first) = visit.found.sites.first_mut() {
                    first.training_files = training_files;
                }
            }
            // Opening it says what is wrong.
            Err(_) if !is_a_layouts => visit.found.sites.push(Discovery::at(folder.clone())),
            Err(_) => {}
        }
        Ok(visit)
    }

    fn take_subfolders(&mut self, folder: &Location, listing: &Listing) {
        // In the Hugging Face cache, the snapshots have the names of the blobs.
        let is_a_repository = listing.has_folder("snapshots") && listing.has_folder("blobs");
        let is_skipped = |name: &&String| {
            SKIPPED_FOLDERS.contains(&&***name)
                || name.starts_with(".ckpt-")
                || is_a_repository && *name == "blobs"
        };
        let real = listing.folders.first().and_then(|_| folder.canonical());
        for inner in
            listing.folders.iter().filter(|name| !is_skipped(name)).map(|name| folder.join(name))
        {
            let unlinked =
                real.as_ref().zip(inner.path().file_name()).map(|(it, name)| it.join(name));
            match folder.is_remote() || inner.canonical().is_none_or(|real| Some(real) == unlinked)
            {
                true => self.subfolders.push(inner),
                false => self.found.links.push(inner),
            }
        }
    }
}

fn may_be_weights(name: &str) -> bool {
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    name.contains(".index.")
        || !SKIPPED_EXTENSIONS.iter().any(|it| it.eq_ignore_ascii_case(extension))
}

/// The files of a folder that no layout has claimed.
struct Unclaimed<'a> {
    folder: &'a Location,
    listing: &'a Listing,
    /// Whether opening the folder gives other files than these.
    is_named: bool,
}

impl Unclaimed<'_> {
    /// The checkpoints, from the one that a library would load, and the training state beside them.
    fn sites(
        &self,
        claimed: &HashSet<String>,
        options: &OpenOptions,
    ) -> Result<(Vec<Discovery>, Vec<Location>)> {
        let Self { folder, listing, is_named } = *self;
        let files = listing.files.iter().filter(|name| may_be_weights(name)).cloned();
        let (training, files): (Vec<String>, Vec<String>) = files.partition(|name| {
            let parsed = ShardName::parse(name);
            parsed.is_training_state() && parsed.format.is_some()
        });
        let weights = Listing { files, folders: Vec::new() };
        let mut candidates = folder::candidates(folder, &weights, options)?;
        if candidates.is_empty() && !is_named {
            let optimizers = training.iter().filter(|name| name.starts_with("optimizer"));
            return Ok((
                optimizers.map(|name| Discovery::at(folder.join(name))).collect(),
                Vec::new(),
            ));
        }
        // The index of a pipeline's model is none of the pipeline's files, though its shards are.
        let is_claimed = |shard: &str| claimed.contains(&folder.join(shard).to_string());
        candidates.retain(|candidate| !candidate.shards().any(is_claimed));
        candidates.sort_by_cached_key(Openable::rank);
        let is_the_folders = match &candidates[..] {
            [best, second, ..] if best.rank() == second.rank() => false,
            _ => !is_named && listing.files.iter().any(|name| name.ends_with("config.json")),
        };

        let mut sites = Vec::new();
        for (at, candidate) in candidates.into_iter().enumerate() {
            // Files that are numbered alike are shards only if they open as that.
            if candidate.is_a_series() && candidate.open(folder, options).is_err() {
                let kind = skeleton(&candidate.name).0;
                let members = weights.files.iter().filter(|name| skeleton(name).0 == kind);
                sites.extend(members.map(|name| Discovery::at(folder.join(name))));
                continue;
            }
            let location = if at == 0 && is_the_folders {
                folder.clone()
            } else {
                folder.join(&candidate.name)
            };
            sites.push(Discovery {
                candidate: Some((folder.clone(), candidate)),
                ..Discovery::at(location)
            });
        }
        Ok((sites, training.iter().map(|name| folder.join(name)).collect()))
    }
}
