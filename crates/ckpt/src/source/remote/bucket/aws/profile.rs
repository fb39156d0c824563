//! AWS's profiles, which `object_store` does not read.

use foldhash::HashMap;

use crate::error::Result;
use crate::source::remote::{denied, home, path_setting, setting};

type ProfileKeys = HashMap<String, String>;

pub struct Profile {
    pub name: String,
    /// Whether the environment names it. Otherwise it is `default`, and need not exist.
    pub is_named: bool,
    settings: ProfileKeys,
}

impl Profile {
    pub fn load() -> Result<Self> {
        let named = setting("AWS_PROFILE").or_else(|| setting("AWS_DEFAULT_PROFILE"));
        let is_named = named.is_some();
        let name = named.unwrap_or_else(|| "default".to_owned());
        let read = |variable, file| {
            let path = path_setting(variable).unwrap_or_else(|| home().join(".aws").join(file));
            std::fs::read_to_string(path).unwrap_or_default()
        };
        let config = read("AWS_CONFIG_FILE", "config");
        let credentials = read("AWS_SHARED_CREDENTIALS_FILE", "credentials");
        let settings = profile(&config, &credentials, &name);
        if is_named && settings.is_none() {
            return Err(denied(format!("there is no AWS profile {name}"))
                .with_help("check AWS_PROFILE against ~/.aws/config and ~/.aws/credentials"));
        }
        Ok(Self { name, is_named, settings: settings.unwrap_or_default() })
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.settings.get(key).map(String::as_str)
    }
}

/// What the two files say of a profile. A nested setting is named as `s3.endpoint_url`.
fn profile(config: &str, credentials: &str, name: &str) -> Option<ProfileKeys> {
    let sections = [
        if name == "default" { section(config, name) } else { None },
        section(config, &format!("profile {name}")),
        section(credentials, name),
    ];
    let mut profile = sections.into_iter().flatten().reduce(|mut all, more| {
        all.extend(more);
        all
    })?;
    let services =
        profile.get("services").and_then(|name| section(config, &format!("services {name}")));
    profile.extend(services.unwrap_or_default());
    Some(profile)
}

fn section(text: &str, title: &str) -> Option<ProfileKeys> {
    fn title_of(line: &str) -> Option<&str> {
        Some(line.trim().strip_prefix('[')?.split_once(']')?.0)
    }
    let words =
        |title: &str| title.replace('"', "").split_whitespace().collect::<Vec<_>>().join(" ");
    let mut lines = text.lines().filter(|line| !line.trim_start().starts_with(['#', ';']));
    lines.find(|line| title_of(line).is_some_and(|found| words(found) == title))?;
    let mut settings = ProfileKeys::default();
    let mut group = None;
    for line in lines.take_while(|line| title_of(line).is_none()) {
        let Some((key, value)) = line.split_once('=') else { continue };
        let key = key.trim().to_lowercase();
        let value = value.trim().to_owned();
        match &group {
            Some(group) if line.starts_with(char::is_whitespace) => {
                settings.insert(format!("{group}.{key}"), value);
            }
            _ if value.is_empty() => group = Some(key),
            _ => {
                group = None;
                settings.insert(key, value);
            }
        }
    }
    Some(settings)
}

#[cfg(test)]
mod tests {
    use super::profile;

    #[test]
    fn a_profile_is_gathered_from_both_files() {
        let config = "[default]\nregion = a\n[profile  lab] # ours\n; region = b\nRegion=c\n\
            aws_access_key_id = old\nservices = own\n[services own]\nsts =\n  endpoint_url = d\n\
            s3 =\n  endpoint_url = e\n";
        let credentials = "[lab]\r\n  aws_access_key_id = new==\r\n[other]\r\nregion = f\r\n";
        let lab = profile(config, credentials, "lab").unwrap();
        let found = ["region", "aws_access_key_id", "s3.endpoint_url"].map(|key| &*lab[key]);
        assert_eq!(found, ["c", "new==", "e"]);
        assert_eq!(profile(config, credentials, "default").unwrap()["region"], "a");
        assert!(profile(config, credentials, "own").is_none());
    }
}
