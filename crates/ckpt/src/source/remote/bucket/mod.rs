//! S3, Google Cloud Storage and Azure Blob Storage, through `object_store`.

mod aws;
mod transport;
mod upload;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use bytes::Bytes;
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, StaticCredentialProvider};
use reqwest::Url;

use self::transport::{Transport, ours};
pub use self::upload::Uploads;
use super::client::Client;
use super::{
    Address, FetchedRange, Folder, Service, absent, changed, denied, is_true, key_of, setting,
};
use crate::error::{Error, Result};
use crate::source::Kind;

#[derive(Clone, Copy)]
enum Cloud {
    Aws,
    Google,
    Azure,
}

impl Cloud {
    /// In one spelling, so that an output can be told from an input.
    fn root(self, bucket: &str) -> String {
        let scheme = match self {
            Self::Aws => "s3",
            Self::Google => "gs",
            Self::Azure => "az",
        };
        format!("{scheme}://{bucket}")
    }

    fn no_credentials(self) -> Error {
        let (ways, prefix) = match self {
            Self::Aws => ("AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", "AWS"),
            Self::Google => ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE"),
            Self::Azure => ("AZURE_STORAGE_ACCOUNT_KEY, or AZURE_USE_AZURE_CLI=true", "AZURE"),
        };
        denied("no credentials were found")
            .with_help(format!("set {ways}; for a public bucket, set {prefix}_SKIP_SIGNATURE=true"))
    }
}

/// The cloud, the bucket and the key.
fn parse(scheme: &str, rest: &str) -> Result<(Cloud, String, String)> {
    let cloud = match scheme {
        "s3" | "s3a" => Cloud::Aws,
        "gs" | "gcs" => Cloud::Google,
        "az" => Cloud::Azure,
        _ => {
            return Err(Error::unsupported(format!("this version cannot open {scheme}:// URLs"))
                .with_help("it opens paths, hf://, https://, s3://, gs:// and az://"));
        }
    };
    let (name, path) = rest.split_once('/').unwrap_or((rest, ""));
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.$".contains(c)) {
        return Err(Error::invalid("this does not name a bucket")
            .with_help(format!("the form is {scheme}://BUCKET/PATH")));
    }
    Ok((cloud, name.to_owned(), key_of(path)?))
}

pub(super) fn address(scheme: &str, rest: &str) -> Result<Address> {
    let (cloud, name, key) = parse(scheme, rest)?;
    Ok(Address {
        root: cloud.root(&name),
        key,
        connect: Box::new(move || Ok(Arc::new(Bucket::new(cloud, &name)?))),
    })
}

trait Objects: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Objects for T {}

struct Bucket {
    name: String,
    transport: Transport,
    objects: Arc<dyn Objects>,
    /// Takes the place of `objects` once the bucket has turned out to be in another region.
    moved: OnceLock<Result<Arc<dyn Objects>>>,
}

impl Bucket {
    fn new(cloud: Cloud, name: &str) -> Result<Self> {
        let roots = match cloud {
            Cloud::Aws => aws::roots()?,
            Cloud::Google | Cloud::Azure => None,
        };
        let client = Arc::new(Client::trusting(roots)?);
        let transport = Transport { cloud, client, region: Arc::default() };
        let objects = connect(name, &transport)?;
        Ok(Self { name: name.to_owned(), transport, objects, moved: OnceLock::new() })
    }

    /// Does `work` on the object at `key`, in the right region.
    async fn at<T, F>(&self, key: &str, work: impl Fn(Arc<dyn Objects>, Path) -> F) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let path = Path::parse(key).map_err(|error| Error::invalid(error.to_string()))?;
        let region = &self.transport.region;
        if region.get().is_none() {
            let result = work(self.objects.clone(), path.clone()).await;
            if result.is_ok() || region.get().is_none() {
                return result.map_err(ours);
            }
        }
        let moved = self.moved.get_or_init(|| connect(&self.name, &self.transport));
        work(moved.clone()?, path).await.map_err(ours)
    }
}

fn connect(name: &str, transport: &Transport) -> Result<Arc<dyn Objects>> {
    fn shared(objects: impl Objects) -> Arc<dyn Objects> {
        Arc::new(objects)
    }
    let http = transport.clone();
    let objects = match transport.cloud {
        Cloud::Aws => {
            let builder = aws::builder(name, &transport.client)?.with_http_connector(http);
            let region = transport.region.get().into_iter();
            region.fold(builder, |builder, region| builder.with_region(region)).build().map(shared)
        }
        Cloud::Google => {
            let mut builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(name);
            if is_true(setting("GOOGLE_SKIP_SIGNATURE")) {
                // `object_store` 0.14 would still read gcloud's file, and get a token for a write.
                let none = StaticCredentialProvider::new(GcpCredential { bearer: String::new() });
                builder = builder.with_skip_signature(true).with_credentials(Arc::new(none));
            }
            require_url(builder.get_config_value(&GoogleConfigKey::BaseUrl))?;
            builder.with_http_connector(http).build().map(shared)
        }
        Cloud::Azure => {
            let builder = MicrosoftAzureBuilder::from_env().with_container_name(name);
            require_url(builder.get_config_value(&AzureConfigKey::Endpoint))?;
            builder.with_http_connector(http).build().map(shared)
        }
    };
    objects.map_err(|error| {
        let error = denied(format!("the bucket's settings are incomplete: {}", ours(error)));
        error.with_help(match transport.cloud {
            Cloud::Aws => "check the AWS_ variables",
            Cloud::Google => "check the GOOGLE_ variables, and the file of credentials",
            Cloud::Azure => "set AZURE_STORAGE_ACCOUNT_NAME, and check the other AZURE_ variables",
        })
    })
}

/// `object_store` panics at an endpoint that is no URL.
fn require_url(endpoint: Option<String>) -> Result<()> {
    let is_one = |text: &str| {
        !text.contains(char::is_whitespace) && Url::parse(text).is_ok_and(|url| url.has_host())
    };
    match endpoint.as_deref().is_none_or(is_one) {
        true => Ok(()),
        false => Err(denied("the bucket's endpoint is not a URL")
            .with_help("write it as https://HOST or http://HOST:PORT")),
    }
}

#[async_trait]
impl Service for Bucket {
    async fn fetch(&self, key: &str, range: Range<u64>) -> Result<FetchedRange> {
        let options = &GetOptions { range: Some(range.clone().into()), ..GetOptions::default() };
        let get = |objects: Arc<dyn Objects>, path| async move {
            let found = objects.get_opts(&path, options.clone()).await?;
            Ok((found.meta.clone(), found.bytes().await?))
        };
        let head = |objects: Arc<dyn Objects>, path| async move { objects.head(&path).await };
        let (meta, bytes) = match self.at(key, get).await {
            // An empty object has no range to give.
            Err(error) if range.start == 0 && error == changed() => {
                (self.at(key, head).await?, Bytes::new())
            }
            found => found?,
        };
        Ok(FetchedRange { bytes, file_len: meta.size, version: meta.e_tag })
    }

    async fn list(&self, key: &str) -> Result<Folder> {
        let list = |objects: Arc<dyn Objects>, path| async move {
            objects.list_with_delimiter(Some(&path)).await
        };
        let found = self.at(key, list).await?;
        if found.objects.is_empty() && found.common_prefixes.is_empty() && !key.is_empty() {
            return Err(absent());
        }
        let files =
            found.objects.iter().map(|file| (&file.location, (Kind::File, Some(file.size))));
        let folders = found.common_prefixes.iter().map(|folder| (folder, (Kind::Folder, None)));
        // Consoles mark a folder with an empty object of its own name.
        let inside = files.chain(folders).filter(|(path, _)| path.as_ref() != key);
        let entries = inside.filter_map(|(path, entry)| Some((path.filename()?.to_owned(), entry)));
        Ok(Folder { entries: entries.collect(), is_complete: true })
    }
}
