use globset::GlobBuilder;
use memchr::memmem::Finder;
use regex::{Regex, bytes};

use super::key;
use crate::error::{Error, ErrorKind, Result};
use crate::source::url::display_path;

/// Looking for the nearest names is slow, and nobody reads a thousand suggestions.
const MAX_SUGGESTIONS: usize = 5;

/// How the text of a pattern is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Matching {
    /// An exact key, a prefix that ends at a dot, or a glob whose `*` crosses dots.
    #[default]
    Strict,
    /// As [`Self::Strict`], or any part of a name. For commands that change nothing.
    Substring,
    /// A regular expression, found anywhere in a name.
    Regex,
}

/// Patterns that pick names.
#[derive(Clone, Debug, Default)]
pub struct Patterns {
    texts: Vec<String>,
    matching: Matching,
}

impl Patterns {
    /// Takes the patterns as they were typed. What each means depends on the names it meets.
    pub fn new(texts: impl IntoIterator<Item = impl Into<String>>, matching: Matching) -> Self {
        Self { texts: texts.into_iter().map(Into::into).collect(), matching }
    }

    /// Whether there are no patterns.
    pub fn is_empty(&self) -> bool {
        self.texts.is_empty()
    }

    /// Each pattern by itself, with its text.
    pub(crate) fn each(&self) -> impl Iterator<Item = (&str, Matching)> {
        self.texts.iter().map(|text| (&**text, self.matching))
    }

    /// Which of `names` some pattern matches, and an error for each pattern that matches none.
    #[doc(hidden)]
    pub fn select(&self, names: &[&str]) -> Result<(Vec<bool>, Vec<Error>)> {
        let mut selected = vec![false; names.len()];
        let mut misses = Vec::new();
        for text in &self.texts {
            let pattern = Pattern::new(text, self.matching, names.contains(&text.as_str()))?;
            let hits = names.iter().zip(&mut selected).filter(|(name, _)| pattern.matches(name));
            if hits.map(|(_, selected)| *selected = true).count() == 0 {
                let known = if misses.len() < MAX_SUGGESTIONS { names } else { &[] };
                let message = format!("no tensor matches {:?}", display_path(text));
                let miss = key::unknown(message, text, known).with_kind(ErrorKind::NoMatch);
                misses.push(match pattern.widened(text, known) {
                    Some(wider) => miss.with_help(format!("to match inside names, use '{wider}'")),
                    None => miss,
                });
            }
        }
        Ok((selected, misses))
    }
}

pub enum Pattern {
    Prefix(String),
    Substring(String),
    Glob(Box<Glob>),
    Regex(Regex),
}

impl Pattern {
    /// `is_a_name` is whether something is called exactly `text`, which wins over other readings.
    pub fn new(text: &str, matching: Matching, is_a_name: bool) -> Result<Self> {
        Ok(match matching {
            Matching::Regex => Self::Regex(Self::regex(text)?),
            _ if is_a_name => Self::Prefix(text.to_owned()),
            _ if text.contains(['*', '?', '[', '{']) => Self::Glob(Box::new(Glob::new(text)?)),
            Matching::Substring => Self::Substring(text.to_owned()),
            Matching::Strict => Self::Prefix(text.strip_suffix('.').unwrap_or(text).to_owned()),
        })
    }

    pub fn regex(text: &str) -> Result<Regex> {
        Regex::new(text).map_err(|error| {
            // The crate draws its message over several lines, and the last has the reason.
            let message = error.to_string();
            let reason = message.lines().last().unwrap_or_default().trim_start_matches("error: ");
            Error::invalid(format!("{text:?} is not a regular expression: {reason}"))
        })
    }

    /// A glob for this pattern, which is `text`, that need not start where a name does, if that
    /// matches one of `names`.
    fn widened(&self, text: &str, names: &[&str]) -> Option<String> {
        let wider = match self {
            Self::Prefix(_) => format!("*{text}*"),
            Self::Glob(_) => format!("*{text}"),
            Self::Substring(_) | Self::Regex(_) => return None,
        };
        let glob = Self::Glob(Box::new(Glob::new(&wider).ok()?));
        names.iter().any(|name| glob.matches(name)).then_some(wider)
    }

    /// As [`Self::matches`], but a name under one that matches does not.
    pub fn matches_whole(&self, name: &str) -> bool {
        match self {
            Self::Prefix(whole) => name == whole,
            Self::Glob(glob) => glob.admits(name) && glob.whole.is_match(name.as_bytes()),
            _ => self.matches(name),
        }
    }

    pub fn matches(&self, name: &str) -> bool {
        match self {
            Self::Prefix(prefix) => name == prefix || key::under(name, prefix).is_some(),
            // `layers.1` is not `layers.10`.
            Self::Substring(text) => name.match_indices(text).any(|(at, _)| {
                let is_digit = |c: char| c.is_ascii_digit();
                !(text.ends_with(is_digit) && name[at + text.len()..].starts_with(is_digit))
            }),
            Self::Glob(glob) => glob.admits(name) && glob.up_to_a_dot.is_match(name.as_bytes()),
            Self::Regex(regex) => regex.is_match(name),
        }
    }
}

/// A thousand globs can each meet a hundred thousand names, and most names fail most globs.
pub struct Glob {
    /// Text that every match has, which is far quicker to look for.
    literal: Finder<'static>,
    whole: bytes::Regex,
    up_to_a_dot: bytes::Regex,
}

impl Glob {
    fn new(text: &str) -> Result<Self> {
        let glob = GlobBuilder::new(&expand_ranges(text)?)
            .build()
            .map_err(|error| Error::invalid(error.to_string()))?;
        let start = glob.regex().strip_suffix('$').unwrap_or(glob.regex());
        let ending_in = |end: &str| {
            let regex =
                bytes::RegexBuilder::new(&[start, end].concat()).dot_matches_new_line(true).build();
            regex
                .map_err(|error| Error::invalid(format!("the glob {text:?} is too large: {error}")))
        };
        Ok(Self {
            literal: Finder::new(longest_literal(text)).into_owned(),
            whole: ending_in("$")?,
            up_to_a_dot: ending_in(r"(?:$|\.)")?,
        })
    }

    fn admits(&self, name: &str) -> bool {
        self.literal.find(name.as_bytes()).is_some()
    }
}

/// The longest run of plain text before any class, choice or escape.
fn longest_literal(glob: &str) -> &str {
    let plain = glob.split(['[', '{', '\\']).next().unwrap_or_default();
    // A slash beside `**` need not be there.
    plain.split(['*', '?', '/']).max_by_key(|run| run.len()).unwrap_or_default()
}

/// Spells out the ranges that `tree` prints: `{0..2,7}` is `{0,1,2,7}`.
fn expand_ranges(glob: &str) -> Result<String> {
    if !glob.contains("..") {
        return Ok(glob.to_owned());
    }
    let expand = |range: &regex::Captures<'_>| {
        let number = |group| {
            range.get(group).and_then(|digits| digits.as_str().parse::<usize>().ok()).unwrap_or(1)
        };
        let numbers: Vec<String> = (number(2)..=number(3))
            .step_by(number(4).max(1))
            .map(|number| number.to_string())
            .collect();
        format!("{}{}", &range[1], numbers.join(","))
    };
    Ok(Pattern::regex(r"([{,])([0-9]{1,4})\.\.([0-9]{1,4})(?:\.\.([0-9]{1,4}))?")?
        .replace_all(glob, expand)
        .into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: [&str; 5] = ["m.layers.1.norm.w", "m.layers.10.up.w", "a[0]*", "a0x", "scope/w"];

    fn picked(text: &str, matching: Matching) -> Vec<&'static str> {
        let (selected, _) = Patterns::new([text], matching).select(&NAMES).unwrap();
        NAMES.into_iter().zip(selected).filter_map(|(name, hit)| hit.then_some(name)).collect()
    }

    #[test]
    fn a_number_is_never_a_prefix_of_another() {
        assert_eq!(picked("m.layers.1", Matching::Strict), NAMES[..1]);
        assert_eq!(picked("layers.1", Matching::Substring), NAMES[..1]);
    }

    #[test]
    fn a_pattern_that_would_match_inside_names_gets_a_hint() {
        let help = |text, matching| {
            let (_, misses) = Patterns::new([text], matching).select(&NAMES).unwrap();
            misses[0].help().unwrap().to_owned()
        };
        assert!(help("norm", Matching::Strict).ends_with("'*norm*'"));
        assert!(help("layers.{0..1}", Matching::Substring).ends_with("'*layers.{0..1}'"));
        assert!(!help("layers.{2..3}", Matching::Substring).contains("inside"));
    }

    #[test]
    fn only_listings_match_inside_names() {
        assert!(picked("norm", Matching::Strict).is_empty());
        assert_eq!(picked("orm", Matching::Substring), NAMES[..1]);
    }

    #[test]
    fn a_star_crosses_dots_and_slashes() {
        assert_eq!(picked("*w", Matching::Strict), [NAMES[0], NAMES[1], NAMES[4]]);
        assert_eq!(picked("m.*.up", Matching::Strict), NAMES[1..2]);
    }

    #[test]
    fn a_glob_matches_as_globset_has_it() {
        let names = ["", "w", "a.b", "a.bc.d", "x/a.b", "a\nb.c", "a*", "é.b", "a/x/b", "a/b"];
        let globs = ["*", "a.?", "**/a.b", "a/**/b", "a*b", r"a\*", "{a,é}.b*", "[!a]*.b", "*.b?"];
        for text in globs {
            let pattern = Pattern::new(text, Matching::Strict, false).unwrap();
            let plain = globset::Glob::new(text).unwrap().compile_matcher();
            for name in names {
                let is_under = name.match_indices('.').any(|(at, _)| plain.is_match(&name[..at]));
                assert_eq!(pattern.matches_whole(name), plain.is_match(name), "{text} {name}");
                assert_eq!(
                    pattern.matches(name),
                    plain.is_match(name) || is_under,
                    "{text} {name}"
                );
            }
        }
    }

    #[test]
    fn braces_take_what_tree_prints() {
        assert_eq!(picked("m.layers.{0,2..10..4}", Matching::Strict), NAMES[1..2]);
    }

    #[test]
    fn an_exact_name_wins_over_a_glob() {
        assert_eq!(picked("a[0]*", Matching::Strict), ["a[0]*"]);
        assert_eq!(picked("a[0]?", Matching::Strict), ["a0x"]);
    }
}
