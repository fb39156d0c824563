//! The opened files of a save.

use super::names::{FileKind, Names};
use crate::error::{Error, ErrorKind, Result};
use crate::format::pytorch::Hollow;
use crate::layout::{File, OpenOptions, shards};

/// In the order of [`Names::files`]. Only an optimizer file can have failed to open, since the
/// 16-bit weights can still be had without it.
pub struct RankFiles<'a> {
    pub names: &'a Names,
    pub opened: Vec<Result<File>>,
}

impl<'a> RankFiles<'a> {
    pub fn open(names: &'a Names, options: &OpenOptions) -> Result<Self> {
        let open = |(kind, name): &(FileKind, String)| {
            let file = File::open_in(&names.folder, name).and_then(shards::require_whole);
            let file = file.map_err(beyond_salvage);
            if kind.is_optimizer() { Ok(file) } else { file.map(Ok) }
        };
        // In stage 3, every rank's model file says much the same as the first. Only rank 0 lists
        // the tied parameters, so it is the second that the others may be copies of.
        let (leading, others) = names.files.split_at(names.files.len().min(2));
        let mut opened = leading.iter().map(open).collect::<Result<Vec<_>>>()?;
        let second = opened.get(1).and_then(|file| file.as_ref().ok());
        let hollow = second.and_then(|file| Hollow::of(file.bytes.as_ref()?, &file.contents));
        let open_copy = |name: &str| {
            let hollow = hollow.as_ref()?;
            let location = names.folder.join(name);
            let bytes = location.open().ok()?;
            let contents = hollow.read_copy(&bytes)?;
            Some(File::new(location, name, Some(bytes), contents))
        };
        let open_sharing = |entry: &(FileKind, String)| {
            if let FileKind::Model { .. } = entry.0
                && let Some(copy) = open_copy(&entry.1)
            {
                return Ok(Ok(copy));
            }
            let mut file = open(entry)?;
            if let (FileKind::Model { .. }, Ok(file), Ok(first)) = (entry.0, &mut file, &opened[0])
            {
                file.contents.root.share_with(first.root());
            }
            Ok(file)
        };
        let others = options.engine.map(others, open_sharing)?;
        opened.extend(others);
        Ok(Self { names, opened })
    }

    /// The files that `pick` has something to say about, with what it says.
    pub fn picked<T>(&self, pick: impl Fn(FileKind) -> Option<T>) -> Result<Vec<(T, &File)>> {
        self.tried(pick).map(|(said, file)| Ok((said, file?))).collect()
    }

    /// As [`Self::picked`], with those that did not open.
    pub fn tried<T>(
        &self,
        pick: impl Fn(FileKind) -> Option<T>,
    ) -> impl Iterator<Item = (T, Result<&File>)> {
        let all = self.names.files.iter().zip(&self.opened);
        all.filter_map(move |((kind, _), file)| {
            Some((pick(*kind)?, file.as_ref().map_err(Error::clone)))
        })
    }

    pub fn into_readable(self) -> Vec<File> {
        self.opened.into_iter().flatten().collect()
    }
}

/// A rank's file is of no use in part, whatever its reader suggests.
fn beyond_salvage(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Truncated => error.with_help(
            "a copy or a save was cut short; fetch the file again, or use an earlier save",
        ),
        _ => error,
    }
}
