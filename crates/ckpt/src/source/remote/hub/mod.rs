//! The Hugging Face Hub.
//!
//! ```text
//! /api/models/REPO/revision/REVISION   the commit, which every later request names
//! /api/models/REPO/tree/COMMIT/FOLDER  names and sizes, in pages joined by Link headers
//! /REPO/resolve/COMMIT/FILE            the bytes, or a redirect to a signed URL on another host
//! ```

mod cached;
mod explanation;
mod link;
mod resolve;
mod settings;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use reqwest::Url;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use self::cached::Cached;
pub use self::link::HubUrl;
use self::resolve::Resolver;
use self::settings::AccessToken;
use super::client::{Client, Reply, Request, host};
use super::store::Remote;
use super::web::ranges::{self, Ranges};
use super::{Address, Connect, FetchedRange, Folder, Service, absent, denied, network, web};
use crate::error::{Error, ErrorKind, Result};
use crate::source::{Kind, Store};

const BAD_TOKEN: &str = "Invalid credentials in Authorization header";
const LOG_IN: &str = "set HF_TOKEN or run `hf auth login`";

pub fn open(link: HubUrl) -> Result<(Arc<dyn Store>, PathBuf)> {
    let root = link.root();
    let key = link.key.clone();
    let cached = Cached::of(&link);
    let connect: Box<Connect> = if settings::is_offline() {
        let snapshot = cached.last_snapshot(link.revision()).ok_or_else(cached::not_cached)?;
        Box::new(move || Ok(Arc::new(snapshot.clone())))
    } else {
        let endpoint = settings::endpoint()?;
        let token = settings::token();
        let repository =
            Arc::new(Repository { link, endpoint, token, cached, commit: OnceLock::new() });
        Box::new(move || {
            let ranges = Ranges::new(Client::new()?);
            Ok(Arc::new(Hub {
                repository: repository.clone(),
                ranges,
                resolver: Resolver::default(),
            }))
        })
    };
    let address = Address { root, key, connect };
    let path = address.path();
    Ok((Arc::new(Remote::new(address, false)), path))
}

struct Repository {
    link: HubUrl,
    endpoint: Url,
    token: Option<AccessToken>,
    cached: Cached,
    /// Pinned once, for this process and any that it forks.
    commit: OnceLock<String>,
}

struct Hub {
    repository: Arc<Repository>,
    ranges: Ranges,
    resolver: Resolver,
}

#[derive(Deserialize)]
struct Commit {
    sha: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    r#type: String,
    path: String,
    size: Option<u64>,
}

impl Repository {
    fn request<'a>(&self, path: impl IntoIterator<Item = &'a str>) -> Result<Request> {
        let parts = path.into_iter().filter(|part| !part.is_empty());
        let mut request = Request::get(web::extended(&self.endpoint, parts));
        if let Some(AccessToken { secret, origin }) = &self.token {
            let mut value = HeaderValue::try_from(format!("Bearer {secret}"))
                .map_err(|_| denied(format!("the token in {origin} is malformed")))?;
            value.set_sensitive(true);
            request.headers.insert(AUTHORIZATION, value);
        }
        Ok(request)
    }

    fn api(&self, route: &str, revision: &str, key: &str) -> Result<Request> {
        let start = ["api", self.link.kind].into_iter().chain(self.link.repository.split('/'));
        self.request(start.chain([route, revision]).chain(key.split('/')))
    }

    /// The Hub answers 401 for a repository that is missing, so as not to give away private ones.
    fn refusal(&self, reply: &Reply) -> Error {
        let Self { link, token, .. } = self;
        let said = explanation::of(reply, token.as_ref().map(|token| &*token.secret));
        let status = reply.status.as_u16();
        let is_the_hub = reply.url.origin() == self.endpoint.origin();
        let error = match (reply.header("x-error-code"), token) {
            _ if !is_the_hub => return reply.unexpected(),
            (Some("EntryNotFound"), _) => return absent(),
            (_, Some(AccessToken { origin, .. })) if said.as_deref() == Some(BAD_TOKEN) => {
                denied(format!("the Hub rejects the token in {origin}"))
                    .with_help("it may have expired or been revoked; make a new one")
            }
            (Some("RevisionNotFound"), _) => {
                Error::missing_file(format!("the repository has no revision {}", link.revision()))
                    .with_help("name a branch, a tag or a commit; write a / in it as %2F")
            }
            (Some("GatedRepo"), _) => {
                let page =
                    format!("{}/{}", self.endpoint.origin().ascii_serialization(), link.place());
                denied("the repository is gated").with_help(match token {
                    Some(_) => format!(
                        "ask for access at {page}, and let the token read gated repositories"
                    ),
                    None => format!("ask for access at {page}, and {LOG_IN}"),
                })
            }
            (code, _) if self.commit.get().is_some() && (code == Some("RepoNotFound") || status == 401) => {
                denied("the Hub no longer gives access to the repository")
                    .with_help(format!("a login may have expired; {LOG_IN}"))
            }
            (code, _)
                if code == Some("RepoNotFound")
                    || status == 401
                    || status == 404 && self.commit.get().is_none() =>
            {
                Error::missing_file("there is no such repository, or it is private").with_help(
                    match token {
                        Some(AccessToken { origin, .. }) => {
                            format!("check its name, and that the token in {origin} is current and may read it")
                        }
                        None => format!("check its name; for a private one, {LOG_IN}"),
                    },
                )
            }
            _ if matches!(status, 402 | 403) => {
                let said = said.map(|said| format!(": {said}")).unwrap_or_default();
                denied(format!("the Hub refuses access ({}){said}", reply.status))
            }
            _ if matches!(status, 404 | 410) => return absent(),
            _ => match said {
                Some(said) => network(format!("{}: {said}", reply.unexpected())),
                None => return reply.unexpected(),
            },
        };
        error.in_file(link.root())
    }
}

impl Hub {
    async fn json<T: DeserializeOwned>(&self, request: Request) -> Result<(T, Reply)> {
        let reply = self.ranges.client.follow(request).await?;
        if !reply.status.is_success() {
            return Err(self.repository.refusal(&reply));
        }
        let value = serde_json::from_slice(reply.body.as_deref().unwrap_or_default());
        Ok((value.map_err(|_| not_the_hub(&reply))?, reply))
    }

    async fn file_request(&self, key: &str) -> Result<Request> {
        let place = self.repository.link.place();
        let path = place.split('/').chain(["resolve", self.commit().await?]).chain(key.split('/'));
        self.repository.request(path)
    }

    fn part(&self, reply: &Reply, range: &Range<u64>) -> Result<FetchedRange> {
        let part = ranges::part(reply, range, || self.repository.refusal(reply))?;
        // A commit's files cannot change, whatever tags the servers that hold them give.
        Ok(FetchedRange { version: self.repository.commit.get().cloned(), ..part })
    }

    async fn commit(&self) -> Result<&str> {
        let Repository { link, commit, cached, .. } = &*self.repository;
        if let Some(commit) = commit.get() {
            return Ok(commit);
        }
        let mut request = self.repository.api("revision", link.revision(), "")?;
        request.url.set_query(Some("expand=sha"));
        let (Commit { sha }, reply) = self.json(request).await.map_err(|error| {
            match error.kind() == ErrorKind::Network
                && cached.last_snapshot(link.revision()).is_some()
            {
                true => error.with_help("the Hub cache has a copy, which HF_HUB_OFFLINE=1 opens"),
                false => error,
            }
        })?;
        if is_a_commit(&sha) { Ok(commit.get_or_init(|| sha)) } else { Err(not_the_hub(&reply)) }
    }
}

#[async_trait]
impl Service for Hub {
    async fn fetch(&self, key: &str, range: Range<u64>) -> Result<FetchedRange> {
        let request = self.file_request(key).await?;
        self.part(&self.resolver.ask(&self.ranges, request, &range).await?, &range)
    }

    /// No other range will be wanted, so the request that finds the file can fetch it too.
    async fn fetch_whole(&self, key: &str, len: u64) -> Result<FetchedRange> {
        let request = self.file_request(key).await?;
        self.part(&self.ranges.ask_whole(request, len).await?, &(0..len))
    }

    async fn list(&self, key: &str) -> Result<Folder> {
        let first = self.repository.api("tree", self.commit().await?, key)?;
        let (mut entries, mut seen, mut next) =
            (BTreeMap::new(), BTreeSet::new(), Some(first.url.clone()));
        while let Some(url) = next {
            let (page, reply) =
                self.json::<Vec<TreeEntry>>(first.clone().moved_to(url.clone())).await?;
            if !seen.insert(url) {
                return Err(not_the_hub(&reply));
            }
            for TreeEntry { r#type, path, size } in page {
                let name = path.strip_prefix(key).unwrap_or(&path).trim_start_matches('/');
                let kind = if r#type == "directory" { Kind::Folder } else { Kind::File };
                // A mirror may list all that is under the folder.
                match name.split_once('/') {
                    Some((folder, _)) => entries.insert(folder.to_owned(), (Kind::Folder, None)),
                    None => entries.insert(name.to_owned(), (kind, size)),
                };
            }
            next = next_page(&reply);
        }
        Ok(Folder { entries, is_complete: true })
    }

    fn finds_by_listing(&self) -> bool {
        true
    }

    fn pinned_root(&self) -> Option<String> {
        Some(self.repository.link.root_at(self.repository.commit.get()?))
    }

    fn local_copy(&self, key: &str) -> Option<(PathBuf, String)> {
        let commit = self.repository.commit.get()?;
        Some((self.repository.cached.snapshot(commit).join(key), commit.clone()))
    }
}

/// From `Link: <URL>; rel="next"`.
fn next_page(reply: &Reply) -> Option<Url> {
    let headers = reply.headers.get_all("link").into_iter().filter_map(|value| value.to_str().ok());
    let mut links =
        headers.flat_map(|links| links.split('<')).filter_map(|link| link.split_once('>'));
    let (target, _) = links.find(|(_, about)| about.replace('"', "").contains("rel=next"))?;
    reply.url.join(target).ok()
}

fn is_a_commit(text: &str) -> bool {
    text.len() >= 40 && text.chars().all(|c| c.is_ascii_hexdigit())
}

fn not_the_hub(reply: &Reply) -> Error {
    network(format!("{} does not answer as the Hub does", host(&reply.url)))
        .with_help("check HF_ENDPOINT, and any proxy")
}
