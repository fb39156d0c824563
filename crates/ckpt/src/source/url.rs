//! Telling a URL from a path, which every build can do.

use std::path::Path;

use crate::error::{Error, Result};
use crate::wording::Text;

/// The scheme of `path` and what follows its `://`, if it is a URL.
pub fn split(path: &Path) -> Option<(&str, &str)> {
    let (scheme, rest) = path.to_str()?.split_once("://")?;
    let is_a_scheme = scheme.starts_with(|c: char| c.is_ascii_alphabetic())
        && scheme.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
    is_a_scheme.then_some((scheme, rest))
}

/// A path or a URL as it may be shown: a web address loses its password and its query, which may
/// be a signature.
pub fn display_path(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    let Some((scheme, rest)) = split(path) else { return path.display().to_string() };
    let is_web = scheme.to_ascii_lowercase().starts_with("http");
    let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
    // A password that was typed with a bare `/`, `?` or `#` passes for a port.
    let has_no_port = !authority.contains(['@', '['])
        && authority.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
    let user = if has_no_port { rest.rfind('@') } else { authority.rfind('@') };
    let rest = match user {
        Some(at) if is_web || authority.contains(':') => &rest[at + 1..],
        _ => rest,
    };
    let rest = if is_web { rest.split(['?', '#']).next().unwrap_or(rest) } else { rest };
    format!("{scheme}://{rest}")
}

/// Fails if `path` is a URL. `rule` says what needs a disk.
pub fn require_local(path: &Path, rule: &str, help: impl Into<Text>) -> Result<()> {
    split(path).map_or(Ok(()), |_| {
        let error = Error::unsupported(format!("{rule}, and this is a URL"));
        Err(error.in_file(display_path(path)).with_help(help))
    })
}

#[cfg(test)]
mod tests {
    use super::display_path;

    #[test]
    fn secrets_are_not_shown() {
        for (given, shown) in [
            ("https://me:p@ss@host/a@b/c.pt?signature=x#y", "https://host/a@b/c.pt"),
            ("https://me:p/a#ss@host/c.pt", "https://host/c.pt"),
            ("http://host:80/a@b", "http://host:80/a@b"),
            ("s3://key:se/cret@bucket/a", "s3://bucket/a"),
            ("s3://key:secret@bucket/a?b", "s3://bucket/a?b"),
            ("hf://gpt2@v1/config.json", "hf://gpt2@v1/config.json"),
            ("./odd://name?", "./odd://name?"),
        ] {
            assert_eq!(display_path(given), shown);
        }
    }
}
