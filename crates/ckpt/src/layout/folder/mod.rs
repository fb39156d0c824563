//! Choosing the model in an ordinary folder, which may hold it in several formats and variants.

mod candidate;
mod nested_save;
mod series;

pub use self::candidate::{Openable, candidates, indexes};
use super::OpenOptions;
use super::assembly::Assembly;
use crate::error::{Error, ErrorKind, Note, Result};
use crate::source::{Listing, Location};
use crate::text::some_of;
use crate::wording::{Setting, text};

const MAX_CHOICES: usize = 100;
/// Where Trainer and accelerate put the weights of a save when FSDP leaves them sharded.
const FSDP_WEIGHTS: &str = "pytorch_model_fsdp_0";

/// The current snapshot, if `folder` is a repository in the Hugging Face cache.
pub fn hub_snapshot(folder: &Location, listing: &Listing) -> Result<Option<Location>> {
    if !listing.has_folder("snapshots")
        || !(listing.has_folder("refs") || listing.has_folder("blobs"))
    {
        return Ok(None);
    }
    let snapshots = folder.join("snapshots");
    let main = folder.join("refs/main");
    let commits = snapshots.list()?.folders;
    let current = if main.is_file() { Some(main.read_line()?) } else { None };
    match (current.filter(|commit| commits.contains(commit)), &commits[..]) {
        (Some(commit), _) => Ok(Some(snapshots.join(&commit))),
        (None, [only]) => Ok(Some(snapshots.join(only))),
        (None, _) => {
            Err(Error::invalid(format!("refs/main names none of its {} snapshots", commits.len()))
                .with_help(format!("open one of the folders in {snapshots}")))
        }
    }
}

pub fn open(folder: &Location, listing: &Listing, options: &OpenOptions) -> Result<Assembly> {
    let candidates = candidates(folder, listing, options)?;
    let has_no_weights = candidates.iter().all(Openable::is_training_state);
    if has_no_weights && listing.has_folder(FSDP_WEIGHTS) {
        let inner = folder.join(FSDP_WEIGHTS);
        if let Some(assembly) = super::dcp::open(&inner, &inner.list()?, options)? {
            return Ok(assembly.at_home(folder, "model"));
        }
    }
    if has_no_weights && let Some(save) = nested_save::open(folder, listing, &candidates, options)?
    {
        return Ok(save);
    }
    if !candidates.is_empty() {
        return open_best(folder, candidates, options);
    }
    let error = Error::new(ErrorKind::NotACheckpoint, "there is no checkpoint in this folder")
        .in_file(folder);
    let subfolders: Vec<_> = subfolders(listing).collect();
    Err(match subfolders.is_empty() {
        true => {
            error.with_help("name a weight file or an index to learn why it was not taken for one")
        }
        false => error.with_help(format!(
            "open one of its subfolders: {}",
            some_of(subfolders, if folder.is_remote() { MAX_CHOICES } else { 10 })
        )),
    })
}

/// Opens the candidate that a library would load, and says what that passes over.
pub fn open_best(
    folder: &Location,
    candidates: Vec<Openable>,
    options: &OpenOptions,
) -> Result<Assembly> {
    let names = |candidates: &[&Openable]| {
        some_of(candidates.iter().map(|candidate| &candidate.name), MAX_CHOICES)
    };
    let all: Vec<&Openable> = candidates.iter().collect();
    let mut eligible = all.clone();
    if let Some(variant) = &options.variant {
        eligible.retain(|candidate| {
            candidate.is_variant(Some(variant)) || candidate.is_quantization(variant)
        });
    }
    let best_rank = eligible.iter().map(|candidate| candidate.rank()).min();
    eligible.retain(|candidate| Some(candidate.rank()) == best_rank);
    let best = match eligible[..] {
        [best] => best,
        [] => {
            let error = Error::missing_file(format!(
                "there is no variant {}",
                options.variant.as_deref().unwrap_or_default()
            ));
            return Err(error.with_help(format!("the folder has {}", names(&all))));
        }
        // There is no `ls` to see the rest with.
        _ if folder.is_remote() => return Err(choices(folder, &all)?),
        _ => {
            let error = Error::invalid(format!(
                "the folder holds several checkpoints: {}",
                names(&eligible)
            ));
            return Err(error.with_help(if eligible[0].is_gguf() {
                text!("name the one to open, or its quantization with {}", Setting::Variant)
            } else {
                "name the one to open".into()
            }));
        }
    };

    let others: Vec<&Openable> = all.into_iter().filter(|other| other.name != best.name).collect();
    let has_variants = others.iter().any(|other| !other.is_variant(None));
    let mut others: Vec<String> = others.iter().map(|other| other.name.clone()).collect();
    // A repository may keep its quantizations in folders, and only a projector beside them.
    if best.is_gguf() {
        others.extend(subfolders(&folder.list()?).map(|name| format!("{name}/")));
    }
    let note = (!others.is_empty()).then(|| {
        let how = if has_variants {
            text!("name a file, or use {}", Setting::Variant)
        } else {
            "name a file".into()
        };
        Note::choice(text!(
            "opened {}, and passed over {} ({})",
            &best.name,
            some_of(others, 10),
            how
        ))
    });
    Ok(best.open(folder, options)?.with_notes(note))
}

/// All that could be opened in a folder. The largest quantizations are often in subfolders.
fn choices(folder: &Location, candidates: &[&Openable]) -> Result<Error> {
    let listing = folder.list()?;
    let files = candidates.iter().map(|candidate| candidate.name.clone());
    let all =
        some_of(files.chain(subfolders(&listing).map(|name| format!("{name}/"))), MAX_CHOICES);
    Ok(Error::invalid(format!("the folder holds several checkpoints: {all}"))
        .with_help(format!("name the one to open, as in {}", folder.join(&candidates[0].name))))
}

fn subfolders(listing: &Listing) -> impl Iterator<Item = &String> {
    listing.folders.iter().filter(|name| !name.starts_with('.'))
}
