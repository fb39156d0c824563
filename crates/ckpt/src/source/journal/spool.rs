//! The new bytes of an edit, read in full before the first is written.
//!
//! They can come from the very file that they go into, as when a view gets a storage of its own.

use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use tempfile::SpooledTempFile;

use crate::error::{Error, Result};
use crate::source::output::write_error;
use crate::source::{Overlay, Source, Span, Tick, lock};

/// More goes to a file that has no name, so a crash leaves nothing behind.
const MAX_IN_MEMORY: usize = 8 << 20;

struct Spool {
    folder: String,
    bytes: Mutex<SpooledTempFile>,
    len: u64,
}

/// The same overlays, with patches that no longer depend on any of the user's files.
pub fn detach(overlays: &[&Overlay], folder: &Path, tick: Tick<'_>) -> Result<Vec<Overlay>> {
    let mut bytes = tempfile::spooled_tempfile_in(MAX_IN_MEMORY, folder);
    for (_, patch) in overlays.iter().flat_map(|overlay| overlay.patches()) {
        patch.for_each_part(|_, part| {
            bytes.write_all(part).map_err(|error| write_error(error, folder)).and_then(|()| tick(0))
        })?;
    }
    let len = overlays.iter().map(|overlay| overlay.patched_bytes()).sum();
    let spool = Spool { folder: folder.display().to_string(), bytes: Mutex::new(bytes), len };
    let spool = Span::whole(Arc::new(spool));
    let mut position = 0;
    let copy = |&overlay: &&Overlay| {
        let mut copy = overlay.clone();
        for (offset, patch) in overlay.patches() {
            copy.write(offset, spool.slice(position, patch.len())?);
            position += patch.len();
        }
        Ok(copy)
    };
    overlays.iter().map(copy).collect()
}

impl Source for Spool {
    fn file(&self) -> &str {
        &self.folder
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let mut bytes = lock(&self.bytes);
        bytes
            .seek(SeekFrom::Start(offset))
            .and_then(|_| bytes.read_exact(buffer))
            .map_err(Error::io)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::Location;
    use crate::source::journal::{Site, transact};

    #[test]
    fn an_edit_can_swap_the_halves_of_its_own_file() {
        for half in [3, MAX_IN_MEMORY] {
            let folder = tempfile::tempdir().unwrap();
            let place = Location::local(&folder.path().join("file"));
            let first = vec![1; half];
            let second = vec![2; half];
            let len = half as u64;
            std::fs::write(place.path(), [&first[..], &second].concat()).unwrap();

            let file = place.open().unwrap();
            let mut overlay = Overlay::new(file.clone());
            overlay.write(0, file.slice(len, len).unwrap());
            overlay.write(len, file.slice(0, len).unwrap());
            let changes = [(Site::of(&place).unwrap(), Some(&overlay))];
            transact(&changes, &[&file], |_, _| unreachable!(), &|_| Ok(())).unwrap();

            assert!(std::fs::read(place.path()).unwrap() == [second, first].concat());
            assert_eq!(folder.path().read_dir().unwrap().count(), 1);
        }
    }
}
