//! A repository in `huggingface_hub`'s cache, which is read and never written.
//!
//! ```text
//! models--OWNER--NAME/refs/REVISION          the commit that it was at
//!                     snapshots/COMMIT/PATH  a link to each file that has been downloaded
//! ```

use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use async_trait::async_trait;

use super::{HubUrl, is_a_commit, settings};
use crate::error::{Error, Result};
use crate::source::local::Disk;
use crate::source::remote::{FetchedRange, Folder, Service, denied};
use crate::source::{Kind, Store};

#[derive(Clone)]
pub struct Cached(PathBuf);

impl Cached {
    pub fn of(link: &HubUrl) -> Self {
        Self(
            settings::cache().join(format!("{}/{}", link.kind, link.repository).replace('/', "--")),
        )
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.0.join("snapshots").join(commit)
    }

    /// What `revision` was when it was last downloaded.
    pub fn last_snapshot(&self, revision: &str) -> Option<Snapshot> {
        let saved = fs::read_to_string(self.0.join("refs").join(revision));
        let commit =
            Some(saved.as_deref().map_or(revision, str::trim)).filter(|it| is_a_commit(it));
        commit.map(|commit| self.snapshot(commit)).filter(|path| path.is_dir()).map(Snapshot)
    }
}

/// The Hub when it may not be asked.
#[derive(Clone)]
pub struct Snapshot(PathBuf);

#[async_trait]
impl Service for Snapshot {
    async fn fetch(&self, _: &str, _: Range<u64>) -> Result<FetchedRange> {
        Err(not_cached())
    }

    async fn list(&self, key: &str) -> Result<Folder> {
        let folder = self.0.join(key);
        // A link whose blob is gone is a file that has not been downloaded.
        let sized = |(name, kind): (String, Kind)| {
            let len = fs::metadata(folder.join(&name)).ok()?.len();
            Some((name, (kind, Some(len))))
        };
        let entries = Disk::default().list(&folder)?.into_iter().filter_map(sized).collect();
        // What it lacks may merely not have been downloaded.
        Ok(Folder { entries, is_complete: false })
    }

    fn finds_by_listing(&self) -> bool {
        true
    }

    fn local_copy(&self, key: &str) -> Option<(PathBuf, String)> {
        Some((self.0.join(key), self.0.file_name()?.to_str()?.to_owned()))
    }
}

pub fn not_cached() -> Error {
    denied("it is not in the Hub cache, and HF_HUB_OFFLINE is set")
        .with_help("unset HF_HUB_OFFLINE")
}
