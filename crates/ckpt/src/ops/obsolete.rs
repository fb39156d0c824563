//! The files of an earlier output that a new one supersedes. An old `model.safetensors`, left
//! there, would be loaded in place of new shards, and an old rank would spoil a smaller save.

use std::path::Path;

use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;

use crate::error::Result;
use crate::format::Format;
use crate::layout::{FileRole, ShardName, is_rank_file};
use crate::source::{Location, case, name};

/// Files that a loader takes together, or takes one in place of the other.
#[derive(PartialEq, Eq, Hash)]
pub enum Set {
    /// Under a name that Hugging Face's libraries look for.
    Weights(&'static str, Format),
    /// The parts of a format that splits a model by itself, by their stem.
    Split(String, Format),
    Ranks,
    Pieces,
}

impl Set {
    /// With the subfolder that the file at `path` is in.
    pub fn of(path: &str) -> Option<(&str, Self)> {
        let (subfolder, name) = split(path);
        if FileRole::of(name) == Some(FileRole::Pieces) {
            return Some((subfolder, Self::Pieces));
        }
        let parsed = ShardName::parse(name);
        let set = match parsed.format? {
            _ if is_rank_file(name) => Self::Ranks,
            format if format.row().has_own_split && parsed.position.is_some() => {
                Self::Split(parsed.stem, format)
            }
            format if parsed.is_conventional() && parsed.variant.is_none() => {
                Self::Weights(parsed.export_stem(), format)
            }
            _ => return None,
        };
        Some((subfolder, set))
    }
}

fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// The files that are already beside those `written` under `folder`: the ones that these
/// supersede, and the others.
pub fn beside(folder: &Path, written: &[&str]) -> Result<(Vec<String>, Vec<String>)> {
    let subfolders: IndexSet<&str> = written.iter().map(|path| split(path).0).collect();
    let mut found = Vec::new();
    for subfolder in subfolders {
        let there = Location::parse(&name::join(folder, subfolder))?;
        let names = if there.unless_cut_off(|| Ok(there.is_folder()))? {
            there.list()?.files
        } else {
            Vec::new()
        };
        found
            .extend(names.iter().map(|name| name::to_text(name::join(Path::new(subfolder), name))));
    }
    let sets: HashSet<_> = written.iter().filter_map(|path| Set::of(path)).collect();
    let own: HashSet<&str> = written.iter().copied().collect();
    let folded: HashMap<String, &str> =
        written.iter().map(|&path| (path.to_lowercase(), path)).collect();
    // On a disk that ignores case, a new file may replace one that is spelled otherwise.
    let is_respelled = |path: &str| {
        folded.get(&path.to_lowercase()).is_some_and(|new| {
            case::are_one_name(&name::join(folder, new), &name::join(folder, path))
        })
    };
    found.retain(|path| !own.contains(path.as_str()) && !is_respelled(path));
    found.sort();
    Ok(found.into_iter().partition(|path| Set::of(path).is_some_and(|set| sets.contains(&set))))
}
