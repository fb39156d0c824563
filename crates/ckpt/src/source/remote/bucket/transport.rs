//! Carrying `object_store`'s requests, so that they are retried, counted and explained as all others.
//!
//! Its own errors quote URLs and replies, which can hold a signature or a session's token.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use http_body_util::BodyExt;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use reqwest::header::AUTHORIZATION;
use reqwest::{StatusCode, Url};

use super::Cloud;
use crate::error::{Error, Result};
use crate::source::remote::client::{Client, MAX_PAGE_BYTES, Reply, Request, host};
use crate::source::remote::{absent, changed, denied, ignores_ranges, network};
use crate::wording::text;

/// On a cloud's machine the answer is instant, and elsewhere none comes.
pub const METADATA_WAIT: Duration = Duration::from_secs(1);
/// Each cloud's metadata service wants one of these, wherever it listens.
const METADATA_HEADERS: [&str; 4] = [
    "x-aws-ec2-metadata-token-ttl-seconds",
    "x-aws-ec2-metadata-token",
    "metadata-flavor",
    "metadata",
];

#[derive(Clone)]
pub struct Transport {
    pub cloud: Cloud,
    pub client: Arc<Client>,
    /// Where S3 has said that the bucket is, on being asked in another region.
    pub region: Arc<OnceLock<String>>,
}

impl Transport {
    async fn exchange(&self, request: HttpRequest) -> Result<HttpResponse> {
        let (head, body) = request.into_parts();
        let url = Url::parse(&head.uri.to_string())
            .map_err(|error| Error::invalid(format!("the endpoint is not a URL: {error}")))?;
        let body = body.collect().await.map_err(|error| network(error.to_string()))?.to_bytes();
        let range_len = head.headers.get("range").and_then(|range| {
            let (first, last) = range.to_str().ok()?.strip_prefix("bytes=")?.split_once('-')?;
            Some(last.parse::<u64>().ok()? + 1 - first.parse::<u64>().ok()?)
        });
        let limit = range_len.unwrap_or(MAX_PAGE_BYTES);
        let mut request = Request {
            method: head.method,
            headers: head.headers,
            body,
            limit,
            ..Request::get(url)
        };
        // An empty token stands for none, but a server would reject it.
        if request.headers.get(AUTHORIZATION).is_some_and(|value| value == "Bearer ") {
            request.headers.remove(AUTHORIZATION);
        }

        let reply = if METADATA_HEADERS.iter().any(|name| request.headers.contains_key(*name)) {
            self.ask_metadata(request).await?
        } else {
            self.client.send(&request).await?
        };
        if !reply.status.is_success() {
            return Err(self.refusal(&reply));
        }
        if range_len.is_some() && reply.status == StatusCode::OK {
            let is_empty = reply.body.is_some_and(|body| body.is_empty());
            return Err(if is_empty { changed() } else { ignores_ranges() });
        }
        let body = reply.body.ok_or_else(|| network("the server sent more than was asked for"))?;
        let mut response = HttpResponse::new(body.into());
        (*response.status_mut(), *response.headers_mut()) = (reply.status, reply.headers);
        Ok(response)
    }

    async fn ask_metadata(&self, request: Request) -> Result<Reply> {
        let why = match self.client.send(&Request { first_wait: METADATA_WAIT, ..request }).await {
            Ok(reply) if reply.status.is_success() => return Ok(reply),
            Ok(reply) => reply.unexpected(),
            Err(error) => error,
        };
        let error = self.cloud.no_credentials();
        let message = text!("{} (instance metadata: {why})", error.message());
        Err(error.with_message(message))
    }

    fn refusal(&self, reply: &Reply) -> Error {
        let body = String::from_utf8_lossy(reply.body.as_deref().unwrap_or_default());
        let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>"));
        let code = code.map_or(reply.status.to_string(), |(code, _)| code.to_owned());
        if let (301 | 307 | 400, Some(region)) =
            (reply.status.as_u16(), reply.header("x-amz-bucket-region"))
            && region.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        {
            self.region.get_or_init(|| region.to_owned());
        }
        let host = host(&reply.url);
        match (reply.status.as_u16(), &*code) {
            (_, "NoSuchBucket" | "ContainerNotFound") => {
                Error::missing_file(format!("{host} has no such bucket"))
                    .with_help("check its name, and the endpoint")
            }
            (
                _,
                "InvalidAccessKeyId"
                | "SignatureDoesNotMatch"
                | "ExpiredToken"
                | "InvalidToken"
                | "AuthenticationFailed",
            )
            | (401, _) => denied(format!("{host} rejects the credentials: {code}"))
                .with_help("check that they are whole, current, and for this service"),
            (403, _) => denied(format!("{host} refuses access: {code}"))
                .with_help("check the path, and what the credentials may do there"),
            (404, code) if code != "NoSuchUpload" => absent(),
            // The range starts past the end.
            (416, _) => changed(),
            _ => network(format!("{host} answered {code}")),
        }
    }
}

/// Recovers the error of ours that caused one of `object_store`'s, if there was one.
pub fn ours(error: object_store::Error) -> Error {
    let first: &dyn std::error::Error = &error;
    let causes = || std::iter::successors(Some(first), |error| error.source());
    let found = causes().find_map(|cause| cause.downcast_ref::<Error>()).cloned();
    found.unwrap_or_else(|| network(causes().last().unwrap_or(first).to_string()))
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        // Of that kind, it is not retried a second time.
        self.exchange(request).await.map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Transport")
    }
}
