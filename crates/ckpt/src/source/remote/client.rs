//! One HTTP request, seen through: its retries, its redirects and all of its body.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use memchr::memmem;
use reqwest::header::{AUTHORIZATION, HeaderMap};
use reqwest::{Certificate, Method, StatusCode, Url};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::network;
use super::retry::{self, Failure, Retries};
use crate::error::{Error, Result};
use crate::source::{lock, pause, traffic};

const MAX_IN_FLIGHT: usize = 32;
pub const MAX_REDIRECTS: usize = 10;
/// A shorter pause than this is not worth a word.
const NOTICEABLE: Duration = Duration::from_secs(2);
/// After one request is given up, others to its host fail at once for this long. Otherwise a command
/// would wait out the same outage for each of a thousand tensors.
const OUTAGE: Duration = Duration::from_secs(3);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SILENCE: Duration = Duration::from_secs(60);
/// An upload shows no progress, so it is given time by its size.
const SLOWEST_UPLOAD_BYTES_PER_SECOND: u64 = 20_000;
const MAX_ERROR_BYTES: u64 = 64 << 10;
/// For a page of a listing, or any other reply that is not a range.
pub const MAX_PAGE_BYTES: u64 = 32 << 20;

#[derive(Clone)]
pub struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// A longer reply is not read.
    pub limit: u64,
    /// How long the first attempt waits for an answer. Each later one waits twice as long as the
    /// last, up to a minute.
    pub first_wait: Duration,
}

impl Request {
    pub fn get(url: Url) -> Self {
        let (headers, body) = Default::default();
        Self { method: Method::GET, url, headers, body, limit: MAX_PAGE_BYTES, first_wait: SILENCE }
    }

    /// The same request to another URL. Credentials stay with the scheme, host and port they are for.
    pub fn moved_to(mut self, url: Url) -> Self {
        if url.origin() != self.url.origin() {
            self.headers.remove(AUTHORIZATION);
        }
        Self { url, ..self }
    }
}

pub struct Reply {
    /// What answered, after any redirects.
    pub url: Url,
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// `None` if it was over the limit.
    pub body: Option<Bytes>,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Where it redirects to, if it does.
    pub fn redirect(&self) -> Option<Url> {
        if !self.status.is_redirection() {
            return None;
        }
        self.url.join(self.header("location")?).ok()
    }

    pub fn unexpected(&self) -> Error {
        network(format!("{} answered {}", host(&self.url), self.status))
    }

    fn is_transient(&self) -> bool {
        // S3 says so of an upload that stalled.
        let timed_out = |body: &Bytes| memmem::find(body, b"<Code>RequestTimeout</Code>").is_some();
        match self.status.as_u16() {
            400 => self.body.as_ref().is_some_and(timed_out),
            status => matches!(status, 408 | 429 | 500 | 502..=504 | 506..),
        }
    }
}

/// Why a request got no whole reply.
struct Dropped {
    cause: String,
    is_transient: bool,
}

pub struct Client {
    http: reqwest::Client,
    /// The variable that says which certificate authorities it trusts.
    roots_setting: &'static str,
    slots: Semaphore,
    has_been_answered: AtomicBool,
    /// For each host, when a request was last given up, and why.
    outages: Mutex<HashMap<String, (Instant, Error)>>,
    /// When the last pause that was announced ends.
    announced_until: Mutex<Option<Instant>>,
}

impl Client {
    pub fn new() -> Result<Self> {
        Self::trusting(None)
    }

    /// With `roots` in place of the system's certificate authorities.
    pub fn trusting(roots: Option<Vec<Certificate>>) -> Result<Self> {
        // This fails if the program has chosen a provider, and then that one serves.
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, and needs no long C build"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("ckpt/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT);
        let roots_setting = if roots.is_some() { "AWS_CA_BUNDLE" } else { "SSL_CERT_FILE" };
        if let Some(roots) = roots {
            builder = builder.tls_certs_only(roots);
        }
        let http = builder
            .build()
            .map_err(|error| network(format!("cannot use the network: {}", cause(error))))?;
        Ok(Self {
            http,
            roots_setting,
            slots: Semaphore::new(MAX_IN_FLIGHT),
            has_been_answered: AtomicBool::new(false),
            outages: Mutex::default(),
            announced_until: Mutex::default(),
        })
    }

    /// As [`Self::send`], through redirects.
    pub async fn follow(&self, mut request: Request) -> Result<Reply> {
        for _ in 0..=MAX_REDIRECTS {
            let reply = self.send(&request).await?;
            let Some(target) = reply.redirect() else { return Ok(reply) };
            traffic::REDIRECTS.fetch_add(1, Relaxed);
            request = request.moved_to(target);
        }
        Err(endless_redirects(&request.url))
    }

    /// The first reply that asking again would not change.
    pub async fn send(&self, request: &Request) -> Result<Reply> {
        let host = host(&request.url);
        let is_clearing_up = request.method == Method::DELETE;
        if let Some((since, error)) = lock(&self.outages).get(&host)
            && since.elapsed() < OUTAGE
            && !is_clearing_up
        {
            return Err(error.clone());
        }
        self.persist(request, Retries::new(is_clearing_up)).await.inspect_err(|error| {
            lock(&self.outages).insert(host, (Instant::now(), error.clone()));
        })
    }

    async fn persist(&self, request: &Request, mut retries: Retries) -> Result<Reply> {
        let mut first_failure = None;
        loop {
            let wait = SILENCE.min(request.first_wait * (1 << retries.attempts()));
            let (cause, asked_pause) = match self.attempt(request, wait).await {
                Ok(reply) if !reply.is_transient() => return Ok(reply),
                Ok(reply) => (reply.unexpected().to_string(), retry::asked_pause(&reply.headers)),
                Err(Dropped { cause, is_transient: true }) => (cause, None),
                Err(Dropped { cause, .. }) if cause.contains("certificate") => {
                    let help = format!(
                        "if a private authority signed it, name that in {}",
                        self.roots_setting
                    );
                    return Err(network(cause).with_help(help));
                }
                Err(Dropped { cause, .. }) => return Err(network(cause)),
            };
            let failure = Failure {
                cause,
                asked_pause,
                elapsed: first_failure.get_or_insert_with(Instant::now).elapsed(),
                has_been_answered: self.has_been_answered.load(Relaxed),
            };
            let pause = retries.after(&failure)?;
            if self.is_news(pause) {
                pause::announce(&failure.cause, pause);
            }
            sleep(pause).await;
            traffic::RETRIES.fetch_add(1, Relaxed);
        }
    }

    /// Whether to announce a pause that starts now. Requests that wait together share one message.
    fn is_news(&self, pause: Duration) -> bool {
        let end = Instant::now() + pause;
        let mut announced_until = lock(&self.announced_until);
        let is_news =
            pause >= NOTICEABLE && announced_until.is_none_or(|until| end >= until + NOTICEABLE);
        if is_news {
            *announced_until = Some(end);
        }
        is_news
    }

    async fn attempt(&self, request: &Request, wait: Duration) -> Result<Reply, Dropped> {
        let Request { method, url, headers, body, limit, .. } = request.clone();
        let host = host(&url);
        let silent = |_| Dropped { cause: format!("{host} stopped answering"), is_transient: true };
        let failed = |error: reqwest::Error| {
            let what =
                if error.is_connect() { "cannot connect to" } else { "lost the connection to" };
            let is_malformed = error.is_builder();
            let cause = cause(error);
            let is_transient = !is_malformed && !cause.contains("certificate");
            Dropped { cause: format!("{what} {host}: {cause}"), is_transient }
        };

        let _slot = self.slots.acquire().await;
        let sent = body.len() as u64;
        traffic::REQUESTS.fetch_add(1, Relaxed);
        let mut builder = self.http.request(method.clone(), url.clone()).headers(headers);
        if !matches!(method, Method::GET | Method::HEAD) {
            builder = builder.body(body);
        }
        let allowed = wait + Duration::from_secs(sent / SLOWEST_UPLOAD_BYTES_PER_SECOND);
        let mut response =
            timeout(allowed, builder.send()).await.map_err(silent)?.map_err(failed)?;
        traffic::BYTES_SENT.fetch_add(sent, Relaxed);
        self.has_been_answered.store(true, Relaxed);

        let status = response.status();
        let headers = response.headers().clone();
        let limit = if status.is_success() { limit } else { MAX_ERROR_BYTES };
        let stated = response.content_length().unwrap_or(0);
        let mut body = (stated <= limit).then(|| Vec::with_capacity(stated as usize));
        while let Some(bytes) = &mut body
            && let Some(chunk) =
                timeout(SILENCE, response.chunk()).await.map_err(silent)?.map_err(failed)?
        {
            traffic::BYTES_RECEIVED.fetch_add(chunk.len() as u64, Relaxed);
            bytes.extend_from_slice(&chunk);
            body.take_if(|bytes| bytes.len() as u64 > limit);
        }
        Ok(Reply { url, status, headers, body: body.map(Bytes::from) })
    }
}

pub fn endless_redirects(url: &Url) -> Error {
    network(format!("{} redirects without end", host(url)))
}

/// All of a URL that is safe to show: the rest may be signed.
pub fn host(url: &Url) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}{port}", url.host_str().unwrap_or("the server"))
}

fn cause(error: reqwest::Error) -> String {
    let error: &dyn std::error::Error = &error.without_url();
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
