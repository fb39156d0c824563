//! S3's settings and credentials, found as AWS's own tools find them.

mod profile;
mod temporary;

use std::net::IpAddr;
use std::sync::Arc;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use reqwest::{Certificate, Url};

use self::profile::Profile;
use self::temporary::{Issuer, Temporary};
use super::{Cloud, require_url};
use crate::error::Result;
use crate::source::remote::client::Client;
use crate::source::remote::{denied, expanded, is_true, path_setting, setting};

/// The certificate authorities that take the place of the system's, if any are named.
pub fn roots() -> Result<Option<Vec<Certificate>>> {
    let profile = Profile::load()?;
    let path = path_setting("AWS_CA_BUNDLE").or_else(|| profile.get("ca_bundle").map(expanded));
    let Some(path) = path else { return Ok(None) };
    let unusable = |why: String| {
        denied(format!("cannot use the certificates in {}: {why}", path.display()))
            .with_help("check AWS_CA_BUNDLE, and the profile's ca_bundle")
    };
    let text = std::fs::read(&path).map_err(|error| unusable(error.to_string()))?;
    match Certificate::from_pem_bundle(&text) {
        Ok(roots) if !roots.is_empty() => Ok(Some(roots)),
        _ => Err(unusable("it has none in PEM form".to_owned())),
    }
}

/// The environment's settings, and where it has none, the profile's.
pub fn builder(bucket: &str, client: &Arc<Client>) -> Result<AmazonS3Builder> {
    let profile = Profile::load()?;
    let mut builder = from_environment().with_bucket_name(bucket);
    let metadata = setting("AWS_EC2_METADATA_SERVICE_ENDPOINT");
    let metadata = metadata.as_deref().or(profile.get("ec2_metadata_service_endpoint"));
    for (key, value) in [
        (Key::Region, profile.get("region")),
        (Key::Endpoint, profile.get("s3.endpoint_url").or(profile.get("endpoint_url"))),
        (Key::MetadataEndpoint, metadata.map(|url| url.trim_end_matches('/'))),
    ] {
        if let (None, Some(value)) = (builder.get_config_value(&key), value) {
            builder = builder.with_config(key, value);
        }
    }
    for key in [Key::Endpoint, Key::S3Endpoint, Key::MetadataEndpoint] {
        require_url(builder.get_config_value(&key))?;
    }
    // They go into headers, where `object_store` panics at a control character.
    let mut in_headers = [Key::AccessKeyId, Key::Token, Key::Region]
        .into_iter()
        .filter_map(|key| builder.get_config_value(&key));
    if in_headers.any(|value| value.contains(char::is_control)) {
        return Err(denied("an AWS key, token or region has a line break in it"));
    }
    if profile.get("s3.addressing_style") == Some("virtual")
        && setting("AWS_VIRTUAL_HOSTED_STYLE_REQUEST").is_none()
    {
        builder = with_bucket_in_host(builder, bucket);
    }
    with_credentials(builder, &profile, client)
}

/// As `AmazonS3Builder::from_env`, which would take an empty variable or a line's end for a value.
fn from_environment() -> AmazonS3Builder {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let settings = names.filter(|name| name.starts_with("AWS_"));
    let settings =
        settings.filter_map(|name| Some((name.to_lowercase().parse().ok()?, setting(&name)?)));
    settings.fold(AmazonS3Builder::new(), |builder, (key, value)| builder.with_config(key, value))
}

/// As in botocore, the bucket stays in the path if it cannot be part of the host's name.
fn with_bucket_in_host(builder: AmazonS3Builder, bucket: &str) -> AmazonS3Builder {
    let given =
        [Key::S3Endpoint, Key::Endpoint].iter().find_map(|key| builder.get_config_value(key));
    let endpoint = given.and_then(|text| Url::parse(&text).ok());
    // A wildcard certificate covers one label.
    let may_have_dots = endpoint.as_ref().is_some_and(|url| url.scheme() == "http");
    if !(is_a_label(bucket) || may_have_dots && bucket.split('.').all(is_a_label)) {
        return builder;
    }
    let Some(mut url) = endpoint else { return builder.with_virtual_hosted_style_request(true) };
    let host = url.host_str().unwrap_or_default().to_owned();
    let is_an_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if is_an_address || url.set_host(Some(&format!("{bucket}.{host}"))).is_err() {
        return builder;
    }
    // `object_store` expects such an endpoint to name the bucket already.
    builder
        .with_config(Key::S3Endpoint, url.as_str().trim_end_matches('/'))
        .with_virtual_hosted_style_request(true)
}

fn is_a_label(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.trim_matches('-') == text
        && text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'))
}

/// `object_store` takes keys or a web identity from the builder, and with neither, asks the instance.
fn with_credentials(
    builder: AmazonS3Builder,
    profile: &Profile,
    client: &Arc<Client>,
) -> Result<AmazonS3Builder> {
    let has = |key| builder.get_config_value(&key).is_some();
    let has_web_identity = has(Key::WebIdentityTokenFile) && has(Key::RoleArn);
    if has(Key::AccessKeyId)
        || has_web_identity && !profile.is_named
        || is_true(setting("AWS_SKIP_SIGNATURE"))
    {
        return Ok(builder);
    }
    let needs_the_cli = ["role_arn", "sso_session", "sso_start_url", "login_session"]
        .iter()
        .any(|key| profile.get(key).is_some());
    let keys = profile.get("aws_access_key_id").zip(profile.get("aws_secret_access_key"));
    let program = |words: &[&str]| Issuer::Program {
        profile: profile.name.clone(),
        words: words.iter().map(|word| word.to_string()).collect(),
    };
    let issuer = if needs_the_cli {
        program(&["aws", "configure", "export-credentials", "--profile", &profile.name])
    } else if let Some((id, secret)) = keys {
        let builder = builder.with_access_key_id(id).with_secret_access_key(secret);
        return Ok(match profile.get("aws_session_token") {
            Some(token) => builder.with_token(token),
            None => builder,
        });
    } else if let Some(line) = profile.get("credential_process") {
        program(&["sh", "-c", line])
    } else if has_web_identity {
        return Ok(builder);
    } else if let Some(container) = Issuer::of_container(client)? {
        container
    } else if is_true(setting("AWS_EC2_METADATA_DISABLED")) {
        return Err(Cloud::Aws.no_credentials());
    } else {
        return Ok(builder);
    };
    Ok(builder.with_credentials(Arc::new(Temporary::new(issuer))))
}
