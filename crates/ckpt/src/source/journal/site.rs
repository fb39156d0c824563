//! Whether a file may be changed where it is.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::source::Location;
use crate::source::sys::Stat;
use crate::wording::{Setting, text};

/// A file that may be edited in place.
pub struct Site {
    /// With links resolved.
    pub(super) path: PathBuf,
    pub(super) stat: Stat,
}

impl Site {
    pub fn of(location: &Location) -> Result<Self> {
        let fail = |error| Error::io(error).in_file(location);
        let refuse = |message: &str| {
            Err(Error::invalid(message)
                .in_file(location)
                .with_help(text!("write an edited copy with {}", Setting::Output)))
        };
        if location.is_in_an_archive() {
            return refuse("it is inside an archive, which is not edited in place");
        }
        let path = fs::canonicalize(location.path()).map_err(fail)?;
        let stat = Stat::at(&path).map_err(fail)?;
        if is_content_addressed(&path) {
            return refuse(
                "it is a blob in a cache, named by its hash, which an edit in place would make false",
            );
        }
        if stat.metadata.permissions().readonly() {
            return refuse("it is read-only");
        }
        Ok(Self { path, stat })
    }

    /// Whether other names, as in a backup made with `cp -l`, would change with it.
    pub fn has_other_links(&self) -> bool {
        self.stat.links > 1
    }
}

/// Hugging Face has `blobs/HEX`, Ollama `blobs/sha256-HEX`, and an OCI image `blobs/sha256/HEX`.
fn is_content_addressed(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let digest = name.rsplit(['-', ':']).next().unwrap_or(name);
    matches!(digest.len(), 40 | 64)
        && digest.bytes().all(|byte| byte.is_ascii_hexdigit())
        && path
            .ancestors()
            .skip(1)
            .take(3)
            .any(|folder| folder.ends_with("blobs") || folder.ends_with("objects"))
}
