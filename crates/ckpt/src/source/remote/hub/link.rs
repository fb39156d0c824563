//! The ways to spell a place on the Hub.

use percent_encoding::percent_decode_str;
use reqwest::Url;

use super::settings;
use crate::error::{Error, Result};
use crate::source::remote::{key_of, web};

const KINDS: [&str; 4] = ["models", "datasets", "spaces", "kernels"];

#[derive(Clone, Debug, PartialEq)]
pub struct HubUrl {
    /// One of [`KINDS`].
    pub kind: &'static str,
    pub repository: String,
    revision: Option<String>,
    pub key: String,
}

impl HubUrl {
    /// From `[KIND/]OWNER/NAME[@REVISION][/PATH]`.
    pub fn parse(text: &str) -> Result<Self> {
        let parts: Vec<&str> = text.split('/').filter(|part| !part.is_empty()).collect();
        let (kind, parts) = kind_of(&parts);
        // The oldest models go by a name alone.
        let has_owner = parts.len() > 1 && !parts[0].contains('@');
        let (repository, rest) = parts.split_at(parts.len().min(1 + usize::from(has_owner)));
        let repository = repository.join("/");
        match repository.split_once('@') {
            None => Self::new(kind, &repository, None, rest),
            Some((repository, revision)) => {
                let revision = percent_decode_str(revision).decode_utf8_lossy();
                Self::at_revision(kind, repository, &[&[&*revision], rest].concat())
            }
        }
    }

    /// From the address of a repository, a folder or a file, as a browser shows it.
    pub fn of_page(url: &Url) -> Option<Self> {
        let endpoint = settings::endpoint().ok().filter(|own| own.origin() == url.origin());
        let is_the_hub =
            matches!(url.host_str()?, "huggingface.co" | "www.huggingface.co" | "hf.co");
        let names = |url| web::segments(url).filter(|part| !part.is_empty()).collect::<Vec<_>>();
        let (prefix, all) =
            (endpoint.as_ref().map(names).or(is_the_hub.then(Vec::new))?, names(url));
        let parts: Vec<&str> = all.strip_prefix(&prefix[..])?.iter().map(String::as_str).collect();
        let is_a_view = |part| matches!(part, "blob" | "resolve" | "tree" | "raw");
        let link = match kind_of(&parts) {
            (kind, [owner, name, view, rest @ ..]) if is_a_view(view) => {
                Self::at_revision(kind, &format!("{owner}/{name}"), rest)
            }
            (kind, [name, view, rest @ ..]) if is_a_view(view) => {
                Self::at_revision(kind, name, rest)
            }
            (kind, parts @ ([_] | [_, _])) => Self::new(kind, &parts.join("/"), None, &[]),
            _ => return None,
        };
        link.ok()
    }

    /// `parts` are the revision and then the path. Only a few revisions have bare slashes.
    fn at_revision(kind: &'static str, repository: &str, parts: &[&str]) -> Result<Self> {
        let len = match parts {
            ["refs", "pr" | "convert", _, ..] => 3,
            _ => parts.len().min(1),
        };
        Self::new(kind, repository, Some(parts[..len].join("/")), &parts[len..])
    }

    fn new(
        kind: &'static str,
        repository: &str,
        revision: Option<String>,
        path: &[&str],
    ) -> Result<Self> {
        let is_a_name = |name: &str| {
            !name.trim_matches('.').is_empty()
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        if repository.starts_with("buckets/") {
            return Err(Error::unsupported(
                "this version reads repositories, and not the Hub's buckets",
            ));
        }
        if !repository.split('/').all(is_a_name) {
            return Err(Error::invalid("this does not name a repository")
                .with_help("the form is hf://OWNER/NAME[@REVISION][/PATH]"));
        }
        let revision = revision.as_deref().map(key_of).transpose()?;
        let revision = revision.filter(|revision| !matches!(&**revision, "" | "main"));
        Ok(Self {
            kind,
            repository: repository.to_owned(),
            revision,
            key: key_of(&path.join("/"))?,
        })
    }

    pub fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }

    /// The repository's place in a file's URL.
    pub fn place(&self) -> String {
        match self.kind {
            "models" => self.repository.clone(),
            kind => format!("{kind}/{}", self.repository),
        }
    }

    pub fn root_at(&self, commit: &str) -> String {
        format!("hf://{}@{commit}", self.place())
    }

    /// The top of the repository at this revision.
    pub fn root(&self) -> String {
        let revision = self.revision.as_ref().map(|name| format!("@{}", name.replace('/', "%2F")));
        format!("hf://{}{}", self.place(), revision.unwrap_or_default())
    }
}

fn kind_of<'a, 'b>(parts: &'a [&'b str]) -> (&'static str, &'a [&'b str]) {
    match KINDS.into_iter().find(|kind| parts.first() == Some(kind)) {
        Some(kind) => (kind, &parts[1..]),
        None => (KINDS[0], parts),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_names_the_same_place() {
        for (short, page, root, key) in [
            ("a/b/", "a/b", "hf://a/b", ""),
            ("models/a/b@main/c/d.pt", "a/b/blob/main/c/d.pt", "hf://a/b", "c/d.pt"),
            ("a/b/c d@e.pt", "a/b/resolve/main/c%20d@e.pt?download=true", "hf://a/b", "c d@e.pt"),
            ("a/b@refs/pr/3/c", "a/b/tree/refs%2Fpr%2F3/c", "hf://a/b@refs%2Fpr%2F3", "c"),
            ("a/b@x%2Fy", "a/b/tree/x%2Fy", "hf://a/b@x%2Fy", ""),
            ("gpt2@v1/c", "gpt2/blob/v1/c", "hf://gpt2@v1", "c"),
            ("datasets/a/b/c", "datasets/a/b/tree/main/c", "hf://datasets/a/b", "c"),
        ] {
            let link = HubUrl::parse(short).unwrap();
            assert_eq!((&*link.root(), &*link.key), (root, key));
            let page = Url::parse(&format!("https://huggingface.co/{page}")).unwrap();
            assert_eq!(HubUrl::of_page(&page), Some(link));
        }
    }

    #[test]
    fn nothing_leads_out_of_the_cache() {
        for text in ["", "../b", "a/b/../c", "a/b@..%2F..%2Fx", "a b/c"] {
            assert!(HubUrl::parse(text).is_err(), "{text}");
        }
    }
}
