//! Stores on the far side of a network.
//!
//! A [`Service`] knows one protocol: how to fetch a range and how to list a folder. The rest is
//! common to all, and turns those two into blocking reads that seldom wait:
//!
//! ```text
//! store    what is at a path, with every answer remembered
//! file     one file's reads, each held to the version that was first seen
//! cache    which ranges to ask for, and which to keep
//! session  the runtime and the connections of one process
//! client   one HTTP request, with its retries and redirects
//! retry    when to ask again
//! ```

mod bucket;
mod cache;
mod client;
mod file;
mod hub;
mod retry;
mod session;
mod store;
mod web;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use regex::{Captures, Regex};
use reqwest::Url;

pub use self::bucket::Uploads;
use self::store::Remote;
use super::{Kind, Store, sys};
use crate::error::{Error, ErrorKind, Result};
use crate::wording::Text;

/// One protocol. A key is a path from the top of the repository, the bucket or the site.
#[async_trait]
trait Service: Send + Sync {
    /// The start of `range`, and normally all of it that the file has.
    async fn fetch(&self, key: &str, range: Range<u64>) -> Result<FetchedRange>;

    /// As [`Self::fetch`], for all of a file that is known to have `len` bytes.
    async fn fetch_whole(&self, key: &str, len: u64) -> Result<FetchedRange> {
        self.fetch(key, 0..len).await
    }

    /// Fails with [`ErrorKind::MissingFile`] if there is no such folder.
    async fn list(&self, key: &str) -> Result<Folder>;

    /// Whether to learn of a file by listing its folder, and not by fetching its start.
    fn finds_by_listing(&self) -> bool {
        false
    }

    /// The URL of the empty key at the version that is being read, if there are versions.
    fn pinned_root(&self) -> Option<String> {
        None
    }

    /// Where the disk may have the same bytes, and their version.
    fn local_copy(&self, _key: &str) -> Option<(PathBuf, String)> {
        None
    }
}

struct FetchedRange {
    bytes: Bytes,
    file_len: u64,
    /// Anything that changes when the file does.
    version: Option<String>,
}

struct Folder {
    /// With the size, where the listing gives it.
    entries: BTreeMap<String, (Kind, Option<u64>)>,
    /// Whether what it leaves out is surely not there.
    is_complete: bool,
}

type Connect = dyn Fn() -> Result<Arc<dyn Service>> + Send + Sync;

/// What a URL says, with nothing asked of a server yet.
struct Address {
    /// The URL of the empty key, as messages show it.
    root: String,
    key: String,
    connect: Box<Connect>,
}

/// The store that a URL is in, and its path there, which is the URL less any secrets.
pub fn locate(scheme: &str, rest: &str) -> Result<(Arc<dyn Store>, PathBuf)> {
    let scheme = scheme.to_ascii_lowercase();
    let (address, names_a_folder) = match &*scheme {
        "hf" => return hub::open(hub::HubUrl::parse(rest)?),
        "http" | "https" => {
            let url = Url::parse(&format!("{scheme}://{rest}"))
                .map_err(|error| Error::invalid(format!("this URL is malformed: {error}")))?;
            if let Some(link) = hub::HubUrl::of_page(&url) {
                return hub::open(link);
            }
            (web::address(&url), url.path().ends_with('/'))
        }
        _ => (bucket::address(&scheme, rest)?, rest.ends_with('/')),
    };
    let path = address.path();
    Ok((Arc::new(Remote::new(address, names_a_folder)), path))
}

impl Address {
    fn path(&self) -> PathBuf {
        path_of(&self.root, &self.key)
    }
}

fn path_of(root: &str, key: &str) -> PathBuf {
    if key.is_empty() { root.into() } else { sys::with_slashes(Path::new(root).join(key)) }
}

/// The key that `path` spells, with no slash to spare.
fn key_of(path: &str) -> Result<String> {
    let names: Vec<&str> = path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    match names.contains(&"..") {
        true => Err(Error::invalid("a URL cannot have .. in its path")),
        false => Ok(names.join("/")),
    }
}

/// An environment variable that is set to something.
fn setting(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_true(setting: Option<String>) -> bool {
    setting.is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "on" | "yes" | "y"))
}

/// As [`setting`], for a path.
fn path_setting(name: &str) -> Option<PathBuf> {
    setting(name).map(|text| expanded(&text))
}

/// With `~`, `$NAME` and `${NAME}` replaced, as huggingface_hub and botocore have Python do it: a
/// variable that is not set stays as it is written.
fn expanded(path: &str) -> PathBuf {
    let variable = Regex::new(r"\$(?:([0-9A-Za-z_]+)|\{([^}]*)\})").expect("the pattern is valid");
    let path = variable.replace_all(path, |found: &Captures<'_>| {
        let (written, [name]) = found.extract();
        std::env::var(name).unwrap_or_else(|_| written.to_owned())
    });
    let path = Path::new(&*path);
    path.strip_prefix("~").map_or_else(|_| path.to_owned(), |rest| home().join(rest))
}

fn home() -> PathBuf {
    std::env::home_dir().unwrap_or_default()
}

fn network(message: impl Into<Text>) -> Error {
    Error::new(ErrorKind::Network, message)
}

fn denied(message: impl Into<Text>) -> Error {
    Error::new(ErrorKind::AccessDenied, message)
}

fn absent() -> Error {
    Error::missing_file("no such file or folder")
}

fn changed() -> Error {
    network("the file changed on the server while it was being read")
        .with_help("wait until whatever is writing it has finished, and try again")
}

fn ignores_ranges() -> Error {
    network("the server ignores Range requests, and would send the whole file")
        .with_help("download the file, and open that")
}
