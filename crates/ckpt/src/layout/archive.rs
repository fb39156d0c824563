//! Which paths lead into an archive.

use super::ShardName;
use crate::error::Result;
use crate::format::{Vetted, vet};
use crate::source::Location;

/// Only behind these is a path that leads nowhere looked for inside a file.
const EXTENSIONS: [&str; 2] = [".nemo", ".tar"];

/// `location` as a folder if it is an archive, or within the archive that it leads into. Any other
/// stays as it is.
pub fn entered(location: Location) -> Result<Location> {
    if let Some(archive) = as_folder(&location)? {
        // An archive of one folder stands for that folder.
        let listing = archive.list()?;
        return Ok(match (&listing.files[..], &listing.folders[..]) {
            ([], [only]) => archive.join(only),
            _ => archive,
        });
    }
    let mut outer = location.clone();
    for _ in location.path().ancestors().skip(2) {
        outer = outer.parent();
        if EXTENSIONS.iter().any(|extension| outer.name().ends_with(extension))
            && let (Some(archive), Some(inside)) =
                (as_folder(&outer)?, location.relative_to(&outer))
        {
            return Ok(archive.join(&inside));
        }
    }
    Ok(location)
}

/// A file that is named as weights, or that Python would also take for a pickle, is judged as that.
fn as_folder(location: &Location) -> Result<Option<Location>> {
    let name = location.name();
    if ShardName::parse(&name).format.is_some() || name.ends_with(".json") || !location.is_file() {
        return Ok(None);
    }
    // Whatever keeps it from being opened is reported by what opens it next.
    let Ok(file) = location.open() else { return Ok(None) };
    match location.as_archive(&file)? {
        Some(folder) if matches!(vet(&file)?, Vetted::Sealed(_)) => Ok(Some(folder)),
        _ => Ok(None),
    }
}
