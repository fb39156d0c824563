//! What `huggingface_hub` would take from the environment.

use std::fs;
use std::path::PathBuf;

use reqwest::Url;

use crate::error::{Error, Result};
use crate::source::remote::{home, is_true, path_setting, setting};

pub fn endpoint() -> Result<Url> {
    let text = setting("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
    let url = Url::parse(&text).ok().filter(Url::has_host);
    url.ok_or_else(|| Error::invalid("HF_ENDPOINT is not a URL such as https://huggingface.co"))
}

pub fn is_offline() -> bool {
    is_true(setting("HF_HUB_OFFLINE").or_else(|| setting("TRANSFORMERS_OFFLINE")))
}

#[derive(Clone)]
pub struct AccessToken {
    pub secret: String,
    /// The variable or the file that it came from.
    pub origin: String,
}

pub fn token() -> Option<AccessToken> {
    let given = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]
        .into_iter()
        .find_map(|name| Some((setting(name)?, name.to_owned())));
    let (text, origin) = given.or_else(|| {
        let path = path_setting("HF_TOKEN_PATH").unwrap_or_else(|| hub_home().join("token"));
        Some((fs::read_to_string(&path).ok()?, path.display().to_string()))
    })?;
    let secret: String = text.split_whitespace().collect();
    let is_withheld = is_true(setting("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
    (!secret.is_empty() && !is_withheld).then_some(AccessToken { secret, origin })
}

pub fn cache() -> PathBuf {
    let given = path_setting("HF_HUB_CACHE").or_else(|| path_setting("HUGGINGFACE_HUB_CACHE"));
    given.unwrap_or_else(|| hub_home().join("hub"))
}

fn hub_home() -> PathBuf {
    let caches = || path_setting("XDG_CACHE_HOME").unwrap_or_else(|| home().join(".cache"));
    path_setting("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}
