//! Any web server that honours `Range`.
//!
//! HTTP has no listings. A folder is read from its index page, or failing that, guessed at.

pub mod ranges;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use percent_encoding::percent_decode_str;
use regex::Regex;
use reqwest::{StatusCode, Url};

use self::ranges::Ranges;
use super::client::{Client, Reply, Request, host};
use super::{Address, FetchedRange, Folder, Service, absent, denied};
use crate::error::{Error, ErrorKind, Result};
use crate::source::Kind;

/// Index pages leave out hidden files, and a distributed checkpoint cannot do without this one.
const HIDDEN: &str = ".metadata";
/// Files that are a model or name its parts, and those that go with one.
const USUAL_NAMES: &[&str] = &[
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_config.json",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    HIDDEN,
];

pub(super) fn address(url: &Url) -> Address {
    let names: Vec<String> = segments(url).filter(|name| !name.is_empty()).collect();
    let given = url.clone();
    let key = names.join("/");
    Address {
        root: url.origin().ascii_serialization(),
        key: key.clone(),
        connect: Box::new(move || {
            Ok(Arc::new(WebSite {
                given: given.clone(),
                key: key.clone(),
                ranges: Ranges::new(Client::new()?),
            }))
        }),
    }
}

/// The parts of a URL's path, decoded.
pub fn segments(url: &Url) -> impl Iterator<Item = String> {
    let parts = url.path_segments().into_iter().flatten();
    parts.map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned())
}

/// `url` with more parts to its path, encoded.
pub fn extended<'a>(url: &Url, parts: impl IntoIterator<Item = &'a str>) -> Url {
    let mut url = url.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(parts);
    }
    url
}

struct WebSite {
    /// Its password and its query go with every request to its host.
    given: Url,
    key: String,
    ranges: Ranges,
}

impl WebSite {
    fn url(&self, key: &str) -> Url {
        let mut url = self.given.clone();
        // A signature covers the path as it was spelled.
        if key == self.key && !url.path().ends_with('/') {
            return url;
        }
        url.set_path("");
        extended(&url, key.split('/'))
    }

    async fn index(&self, key: &str) -> Result<BTreeMap<String, Kind>> {
        let reply = self.ranges.client.follow(Request::get(extended(&self.url(key), [""]))).await?;
        match reply.status.as_u16() {
            200..300 => {}
            // It serves files and nothing else.
            400 | 405 | 501 => return Err(absent()),
            _ => return Err(refusal(&reply)),
        }
        if !is_a_page(&reply) {
            return Ok(BTreeMap::new());
        }
        let page = reply.body.as_deref().unwrap_or_default();
        Ok(links(&reply.url, &String::from_utf8_lossy(page)))
    }

    async fn has(&self, folder: &str, name: &str) -> Result<bool> {
        let url = extended(&self.url(folder), [name]);
        let reply = self.ranges.ask(Request::get(url), &(0..1)).await?;
        Ok(reply.status.is_success() && !is_a_page(&reply))
    }
}

#[async_trait]
impl Service for WebSite {
    async fn fetch(&self, key: &str, range: Range<u64>) -> Result<FetchedRange> {
        let url = self.url(key);
        let reply = self.ranges.ask(Request::get(url.clone()), &range).await?;
        if reply.status.is_success() && is_a_page(&reply) {
            let asked = url.path();
            let answered = reply.url.path();
            if answered.strip_suffix('/') == Some(asked) {
                return Err(absent());
            }
            // A file that happens to be HTML is served by ranges, from where it was asked for.
            let is_a_file = answered == asked
                && (reply.status == StatusCode::PARTIAL_CONTENT || key.ends_with(".html"));
            if !is_a_file {
                let error =
                    denied(format!("{} sent a web page in place of the file", host(&reply.url)));
                return Err(error.with_help(
                    "it may want a login; use the direct link, which a download button has",
                ));
            }
        }
        ranges::part(&reply, &range, || refusal(&reply))
    }

    async fn list(&self, key: &str) -> Result<Folder> {
        let (mut names, refusal) = match self.index(key).await {
            Ok(names) => (names, None),
            Err(error) if error.kind() == ErrorKind::Network => return Err(error),
            Err(error) => (BTreeMap::new(), Some(error)),
        };
        let guesses = match names.is_empty() {
            true => USUAL_NAMES,
            false if names.keys().any(|name| name.ends_with(".distcp")) => &[HIDDEN],
            false => &[],
        };
        let found = try_join_all(guesses.iter().map(|name| self.has(key, name))).await?;
        let found = guesses.iter().zip(found).filter(|(_, is_there)| *is_there);
        names.extend(found.map(|(name, _)| (name.to_string(), Kind::File)));
        match refusal {
            _ if !names.is_empty() => {}
            _ if key != self.key && Path::new(&self.key).starts_with(key) => {}
            Some(error) if error.kind() == ErrorKind::AccessDenied => return Err(error),
            _ if key == self.key && self.given.path().ends_with('/') => {
                let error = Error::missing_file("the server lists no folder here");
                return Err(error.with_help("name a file or an index, or turn on its index pages"));
            }
            _ => return Err(absent()),
        }
        let entries = names.into_iter().map(|(name, kind)| (name, (kind, None))).collect();
        Ok(Folder { entries, is_complete: false })
    }
}

fn is_a_page(reply: &Reply) -> bool {
    reply.header("content-type").is_some_and(|kind| kind.starts_with("text/html"))
}

pub fn refusal(reply: &Reply) -> Error {
    match reply.status.as_u16() {
        404 | 410 => absent(),
        401 | 403 => denied(format!("{} refuses access: {}", host(&reply.url), reply.status))
            .with_help("check the password, or if the link is signed, that it has not expired"),
        _ => reply.unexpected(),
    }
}

/// What the page of the folder at `url` links to directly inside it.
fn links(url: &Url, page: &str) -> BTreeMap<String, Kind> {
    let link = Regex::new(r#"(?i)<a\s[^>]*?href=["']([^"']*)"#).expect("the pattern is valid");
    let folder: Vec<String> = segments(url).filter(|name| !name.is_empty()).collect();
    let child = |target: &str| {
        let target = url.join(&target.replace("&amp;", "&")).ok()?;
        let path: Vec<String> = segments(&target).collect();
        let (name, kind) = match path.strip_prefix(&folder[..])? {
            [name] => (name, Kind::File),
            [name, last] if last.is_empty() => (name, Kind::Folder),
            _ => return None,
        };
        let is_inside = target.origin() == url.origin() && !name.is_empty() && !name.contains('/');
        is_inside.then(|| (name.clone(), kind))
    };
    link.captures_iter(page).filter_map(|found| child(&found[1])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_lists_only_what_is_directly_inside() {
        let page = r#"<a href="?C=N;O=D">Name</a> <a href="../">up</a> <A HREF='./a%20b.pt'>
            <a class="dir" href="/runs/x/step1/"> <a href="deep/er.pt"> <a href="..%2Fout.pt">
            <a href="http://elsewhere/runs/x/c.pt"> <link href="style.css"> <a href="d&amp;e">"#;
        let found = links(&Url::parse("http://host/runs/x/").unwrap(), page);
        let expected = [("a b.pt", Kind::File), ("d&e", Kind::File), ("step1", Kind::Folder)];
        assert_eq!(found, expected.map(|(name, kind)| (name.to_owned(), kind)).into());
    }
}
