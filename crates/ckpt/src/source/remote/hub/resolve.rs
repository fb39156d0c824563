//! Finding where the Hub keeps a file's bytes.
//!
//! The Hub signs its redirect for the `Range` of the request, if that has one, and the link then
//! opens no other range. So a file is resolved with a `HEAD` that has none, as by
//! `get_hf_file_metadata` in huggingface_hub 2.8, and all its reads share that link.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use reqwest::{Method, Url};

use crate::error::Result;
use crate::source::remote::client::{Client, MAX_REDIRECTS, Reply, Request, endless_redirects};
use crate::source::remote::web::ranges::Ranges;
use crate::source::{lock, traffic};

/// A file's link. It is locked while it is fetched, so that reads side by side resolve it once.
type LinkCell = Arc<tokio::sync::Mutex<Option<Arc<Url>>>>;

#[derive(Default)]
pub struct Resolver {
    links: Mutex<HashMap<Url, LinkCell>>,
}

impl Resolver {
    /// Asks for `range` of the file that `request` names on the Hub.
    pub async fn ask(
        &self,
        ranges: &Ranges,
        request: Request,
        range: &Range<u64>,
    ) -> Result<Reply> {
        let link = self.link(&ranges.client, &request, None).await?;
        let reply = ranges.ask(request.clone().moved_to(Url::clone(&link)), range).await?;
        if reply.status.is_success() || *link == request.url {
            return Ok(reply);
        }
        // Its signature may have expired.
        let link = self.link(&ranges.client, &request, Some(&link)).await?;
        ranges.ask(request.moved_to(Url::clone(&link)), range).await
    }

    /// The link that is known, unless there is none or it is the one that was `refused`.
    async fn link(
        &self,
        client: &Client,
        request: &Request,
        refused: Option<&Arc<Url>>,
    ) -> Result<Arc<Url>> {
        let slot = lock(&self.links).entry(request.url.clone()).or_default().clone();
        let mut known = slot.lock().await;
        if let Some(link) = &*known
            && !refused.is_some_and(|refused| Arc::ptr_eq(refused, link))
        {
            return Ok(link.clone());
        }
        Ok(known.insert(Arc::new(resolve(client, request).await?)).clone())
    }
}

/// Follows redirects until one leaves the Hub. After a refusal, the link is the URL that refused:
/// a `GET` of it has a body that says why, and works on a mirror that takes no `HEAD`.
async fn resolve(client: &Client, request: &Request) -> Result<Url> {
    let mut request = Request { method: Method::HEAD, ..request.clone() };
    for _ in 0..=MAX_REDIRECTS {
        let reply = client.send(&request).await?;
        let Some(target) = reply.redirect() else { return Ok(request.url) };
        traffic::REDIRECTS.fetch_add(1, Relaxed);
        if target.origin() != request.url.origin() || reply.header("x-linked-etag").is_some() {
            return Ok(target);
        }
        request = request.moved_to(target);
    }
    Err(endless_redirects(&request.url))
}
