//! Credentials that expire, from a program or from a container's service.

use std::fmt;
use std::net::IpAddr;
use std::process::{Command, Stdio};
use std::sync::Arc;

use async_trait::async_trait;
use chrono::{DateTime, TimeDelta, Utc};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use reqwest::Url;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use serde::Deserialize;
use tokio::sync::Mutex;

use crate::error::{Error, Result};
use crate::source::remote::bucket::transport::METADATA_WAIT;
use crate::source::remote::client::{Client, Request};
use crate::source::remote::{denied, setting};

/// Credentials are renewed this long before they expire.
const MARGIN: TimeDelta = TimeDelta::minutes(2);
const ECS_HOST: &str = "169.254.170.2";
/// Besides loopback, the hosts that `ContainerMetadataFetcher` of botocore 1.45 asks without TLS.
const CONTAINER_HOSTS: [&str; 4] = [ECS_HOST, "169.254.170.23", "fd00:ec2::23", "localhost"];
const TOKEN_FILE: &str = "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE";

pub enum Issuer {
    /// A profile's own program, or for SSO and roles, the AWS CLI.
    Program {
        profile: String,
        words: Vec<String>,
    },
    Container {
        url: Url,
        client: Arc<Client>,
    },
}

impl Issuer {
    /// The container's service, if the environment names one. `object_store` would pass over one
    /// that has no token file, and take the instance's role.
    pub fn of_container(client: &Arc<Client>) -> Result<Option<Self>> {
        let relative = setting("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
        let text = relative.map(|path| format!("http://{ECS_HOST}{path}"));
        let Some(text) = text.or_else(|| setting("AWS_CONTAINER_CREDENTIALS_FULL_URI")) else {
            return Ok(None);
        };
        let url = Url::parse(&text).ok().filter(may_issue).ok_or_else(|| {
            denied("the container's credentials must come over https, or from this machine")
                .with_help("check AWS_CONTAINER_CREDENTIALS_FULL_URI")
        })?;
        Ok(Some(Self::Container { url, client: client.clone() }))
    }

    async fn issue(&self) -> Result<Issued> {
        match self {
            Self::Program { profile, words } => run(words).await.map_err(|how| {
                denied(format!("the AWS profile {profile} gives no credentials: {how}"))
                    .with_help("SSO and roles need the AWS CLI, and SSO needs `aws sso login`")
            }),
            Self::Container { url, client } => ask(client, url).await.map_err(|how| {
                denied(format!("the container gives no credentials: {how}"))
                    .with_help("check the container's role, and the AWS_CONTAINER_ variables")
            }),
        }
    }
}

fn may_issue(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    url.scheme() == "https"
        || CONTAINER_HOSTS.contains(&host)
        || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

async fn run(words: &[String]) -> Result<Issued, String> {
    let mut command = Command::new(&words[0]);
    // It may ask for a code, and it explains its own failures best.
    command.args(&words[1..]).stdin(Stdio::inherit()).stderr(Stdio::inherit());
    let output = tokio::task::spawn_blocking(move || command.output()).await;
    let output = output.unwrap_or_else(|error| Err(error.into()));
    let output = output.map_err(|error| format!("cannot run {}: {error}", words[0]))?;
    if !output.status.success() {
        return Err(format!("its program ended with {}", output.status));
    }
    Issued::parse(&output.stdout).ok_or_else(|| "its program printed none".to_owned())
}

async fn ask(client: &Client, url: &Url) -> Result<Issued, String> {
    let mut request = Request { first_wait: METADATA_WAIT, ..Request::get(url.clone()) };
    // The file is read each time, since the token in it is replaced as it ages.
    let saved = setting(TOKEN_FILE).map(std::fs::read_to_string).transpose();
    let saved = saved.map_err(|error| format!("cannot read {TOKEN_FILE}: {error}"))?;
    if let Some(token) = saved.or_else(|| setting("AWS_CONTAINER_AUTHORIZATION_TOKEN")) {
        let mut value =
            HeaderValue::try_from(token.trim()).map_err(|_| "its token is malformed")?;
        value.set_sensitive(true);
        request.headers.insert(AUTHORIZATION, value);
    }
    let reply = client.send(&request).await.map_err(|error| error.to_string())?;
    if !reply.status.is_success() {
        return Err(reply.unexpected().to_string());
    }
    let issued = Issued::parse(reply.body.as_deref().unwrap_or_default());
    issued.ok_or_else(|| "its reply has none".to_owned())
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Issued {
    access_key_id: String,
    secret_access_key: String,
    #[serde(alias = "Token")]
    session_token: Option<String>,
    expiration: Option<String>,
}

impl Issued {
    fn parse(json: &[u8]) -> Option<Self> {
        let issued: Self = serde_json::from_slice(json).ok()?;
        // They go into headers, where `object_store` panics at a control character.
        let token = issued.session_token.as_deref().unwrap_or_default();
        let is_malformed = issued.access_key_id.chars().chain(token.chars()).any(char::is_control);
        (!is_malformed).then_some(issued)
    }

    fn is_stale(&self) -> bool {
        let end =
            self.expiration.as_deref().and_then(|text| DateTime::parse_from_rfc3339(text).ok());
        end.is_some_and(|end| end.signed_duration_since(Utc::now()) < MARGIN)
    }
}

/// An issuer's latest credentials.
pub struct Temporary {
    issuer: Issuer,
    last: Mutex<Option<Issued>>,
}

impl Temporary {
    pub fn new(issuer: Issuer) -> Self {
        Self { issuer, last: Mutex::default() }
    }
}

#[async_trait]
impl CredentialProvider for Temporary {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let wrap =
            |error: Error| object_store::Error::Generic { store: "S3", source: error.into() };
        let mut last = self.last.lock().await;
        let issued = match last.take().filter(|issued| !issued.is_stale()) {
            Some(issued) => last.insert(issued),
            None => last.insert(self.issuer.issue().await.map_err(wrap)?),
        };
        Ok(Arc::new(AwsCredential {
            key_id: issued.access_key_id.clone(),
            secret_key: issued.secret_access_key.clone(),
            token: issued.session_token.clone(),
        }))
    }
}

impl fmt::Debug for Temporary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Temporary")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_leaves_the_machine_only_over_tls() {
        let may = |url| may_issue(&Url::parse(url).unwrap());
        assert!(may("https://example.com/") && may("http://[::1]:9/") && may("http://localhost/"));
        assert!(!may("http://example.com/") && !may("http://localhost@example.com/"));
    }
}
