//! Range requests, for a web server and for the Hub.

use std::ops::Range;
use std::sync::Mutex;

use foldhash::HashMap;
use reqwest::header::{ACCEPT_ENCODING, HeaderValue, RANGE};
use reqwest::{StatusCode, Url};

use crate::error::{Error, Result};
use crate::source::lock;
use crate::source::remote::client::{Client, Reply, Request, host};
use crate::source::remote::{FetchedRange, ignores_ranges, network};

pub struct Ranges {
    pub client: Client,
    /// Where URLs were last redirected to. Going straight there saves a round trip on each read.
    targets: Mutex<HashMap<Url, Url>>,
}

impl Ranges {
    pub fn new(client: Client) -> Self {
        Self { client, targets: Mutex::default() }
    }

    /// Asks for all of a file of `len` bytes, with no `Range`.
    pub async fn ask_whole(&self, mut request: Request, len: u64) -> Result<Reply> {
        request.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        self.client.follow(Request { limit: len, ..request }).await
    }

    pub async fn ask(&self, mut request: Request, range: &Range<u64>) -> Result<Reply> {
        let bytes = format!("bytes={}-{}", range.start, range.end - 1);
        request.headers.extend(HeaderValue::try_from(bytes).map(|bytes| (RANGE, bytes)));
        request.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        request.limit = range.end - range.start;

        let url = request.url.clone();
        let known = lock(&self.targets).get(&url).cloned();
        if let Some(target) = known {
            let reply = self.client.follow(request.clone().moved_to(target)).await?;
            // Otherwise its signature may have expired.
            if reply.status.is_success() {
                return Ok(reply);
            }
        }
        let reply = self.client.follow(request).await?;
        if reply.url != url && reply.status.is_success() {
            lock(&self.targets).insert(url, reply.url.clone());
        }
        Ok(reply)
    }
}

/// The bytes in a reply, if they are those of `range`. `refusal` explains a status of 400 or more.
pub fn part(
    reply: &Reply,
    range: &Range<u64>,
    refusal: impl FnOnce() -> Error,
) -> Result<FetchedRange> {
    let version = reply.header("etag").or(reply.header("last-modified")).map(str::to_owned);
    let stated = reply.header("content-range").and_then(|text| {
        let (range, len) = text.strip_prefix("bytes ")?.split_once('/')?;
        let number = |text: &str| text.trim().parse::<u64>().ok();
        let ends = range.split_once('-').and_then(|(first, last)| number(first).zip(number(last)));
        Some((ends, number(len)?))
    });
    let is_encoded = reply.header("content-encoding").is_some_and(|name| name != "identity");
    // Otherwise a dropped connection looks like the end of the file.
    let is_framed = reply.header("content-length").or(reply.header("transfer-encoding")).is_some();
    let (bytes, file_len) = match (reply.status, reply.body.clone(), stated) {
        (
            StatusCode::PARTIAL_CONTENT | StatusCode::OK,
            Some(bytes),
            Some((Some((first, last)), len)),
        ) if first == range.start
            && last < len
            && (last + 1).checked_sub(first) == Some(bytes.len() as u64) =>
        {
            (bytes, len)
        }
        (StatusCode::PARTIAL_CONTENT, ..) | (StatusCode::OK, _, Some(_)) => {
            let message = format!("{} sent another range than was asked for", host(&reply.url));
            return Err(network(message).with_help("download the file, and open that"));
        }
        // A server may send a small file whole.
        (StatusCode::OK, Some(bytes), _) if range.start == 0 && !is_encoded && is_framed => {
            let len = bytes.len() as u64;
            (bytes, len)
        }
        (StatusCode::OK, ..) => return Err(ignores_ranges()),
        // The file is empty, or has shrunk.
        (StatusCode::RANGE_NOT_SATISFIABLE, ..) => Default::default(),
        _ => return Err(refusal()),
    };
    Ok(FetchedRange { bytes, file_len, version })
}
