//! Which paths lead into an archive.

use super::ShardName;
use crate::error::Result;
use crate::format::{self, Format, Signature, Vetted, vet};
use crate::source::compressed::Codec;
use crate::source::{Location, Span, zip};

/// Only behind these is a path that leads nowhere looked for inside a file.
const EXTENSIONS: [&str; 7] = [".nemo", ".tar", ".zip", ".gz", ".tgz", ".zst", ".tzst"];
/// Archives in archives, as a `.nemo` in a zip. One can be made to hold itself.
const MAX_LAYERS: usize = 3;

/// What `location` holds if it is an archive, or its place within the archive that it leads into.
/// Any other stays as it is.
pub fn entered(mut location: Location) -> Result<Location> {
    for _ in 0..MAX_LAYERS {
        let Some(inside) = one_layer_in(&location)? else { break };
        location = inside;
    }
    Ok(location)
}

fn one_layer_in(location: &Location) -> Result<Option<Location>> {
    if let Some(archive) = as_folder(location)? {
        return unwrapped(archive).map(Some);
    }
    let mut outer = location.clone();
    for _ in location.path().ancestors().skip(2) {
        outer = outer.parent();
        if EXTENSIONS.iter().any(|extension| outer.name().ends_with(extension))
            && let Some(archive) = as_folder(&outer)?
            && let Some(inside) = location.relative_to(&outer)
        {
            return Ok(Some(archive.join(&inside)));
        }
    }
    Ok(None)
}

/// An archive of one folder, or of one file, stands for that.
fn unwrapped(folder: Location) -> Result<Location> {
    let listing = folder.list()?;
    match (&listing.files[..], &listing.folders[..]) {
        ([], [only]) => unwrapped(folder.join(only)),
        // As a folder, a shard is held to its numbering.
        ([only], []) if ShardName::parse(only).position.is_none() => Ok(folder.join(only)),
        _ => Ok(folder),
    }
}

/// A file that is named as weights, or that Python would also take for a pickle, is judged as that.
fn as_folder(location: &Location) -> Result<Option<Location>> {
    let name = location.name();
    if ShardName::parse(&name).format.is_some() || name.ends_with(".json") || !location.is_file() {
        return Ok(None);
    }
    // Whatever keeps it from being opened is reported by what opens it next.
    let Ok(file) = location.open() else { return Ok(None) };
    match (format::detect(&file), Codec::of(&file.head(4)?)) {
        (Ok(Signature::Zip), _) if !is_a_zipped_folder(&file) => Ok(None),
        (Ok(Signature::Bare(Format::Safetensors)), Some(_)) => Ok(None),
        (Ok(Signature::Zip), _) | (_, Some(_)) => location.as_archive(&file),
        _ => match location.as_archive(&file)? {
            Some(folder) if matches!(vet(&file)?, Vetted::Sealed(_)) => Ok(Some(folder)),
            _ => Ok(None),
        },
    }
}

/// Several formats are zip archives themselves. One `.npy` among other weights makes no `.npz`.
fn is_a_zipped_folder(file: &Span) -> bool {
    let Ok(records) = zip::records(file) else { return false };
    let is_other_weights =
        |name: &String| ShardName::parse(name).format.is_some_and(|format| format != Format::Npy);
    match format::of_zip(&records) {
        Some(Format::Npz) => records.keys().any(is_other_weights),
        claimant => claimant.is_none(),
    }
}
