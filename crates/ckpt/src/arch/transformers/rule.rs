//! One of transformers' rules for names, which runs in both directions.
//!
//! Patterns match as in `WeightTransform` of `core_model_loading.py`, in transformers 5.27.

use std::sync::OnceLock;

use fancy_regex::Regex;
use serde::Deserialize;

use super::steps::Operation;

#[derive(Deserialize)]
pub struct Converter {
    kind: RuleKind,
    load: RulePatterns,
    save: RulePatterns,
    #[serde(default)]
    steps: Vec<Operation>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum RuleKind {
    Rename,
    /// A rename that only older saves need, and that is never undone.
    Prefix,
    /// Renames that apply only if the first of them matches some name.
    Group,
    /// It joins, parts or permutes tensors.
    Tensors,
    /// A rename that is code, and no pattern.
    Unknown,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Load,
    Save,
}

#[derive(Deserialize)]
struct RulePatterns {
    from: Vec<String>,
    to: Vec<String>,
    #[serde(skip)]
    compiled: OnceLock<Vec<Regex>>,
}

pub struct Rule {
    conversion: Converter,
    /// The starts of the names that it applies to, each with its dot. With none, it applies to all.
    scopes: Vec<String>,
}

/// A name that a rule applies to.
pub struct Match {
    /// Which of its patterns matched.
    pub pattern: usize,
    /// The name under each of the patterns that it leads to.
    pub names: Vec<String>,
}

impl Rule {
    pub fn new(conversion: Converter, scopes: Vec<String>) -> Self {
        Self { conversion, scopes }
    }

    pub fn kind(&self) -> RuleKind {
        self.conversion.kind
    }

    /// From the disk to memory.
    pub fn steps(&self) -> &[Operation] {
        &self.conversion.steps
    }

    pub fn pattern_count(&self, direction: Direction) -> usize {
        self.patterns(direction).from.len()
    }

    fn patterns(&self, direction: Direction) -> &RulePatterns {
        match direction {
            Direction::Load => &self.conversion.load,
            Direction::Save => &self.conversion.save,
        }
    }

    pub fn find(&self, name: &str, direction: Direction) -> Option<Match> {
        let scope = match &self.scopes[..] {
            [] => "",
            scopes => scopes.iter().find(|scope| name.starts_with(*scope))?,
        };
        let inside = &name[scope.len()..];
        let patterns = self.patterns(direction);
        let matches = patterns.compiled().iter().enumerate().filter_map(|(at, regex)| {
            let groups = regex.captures(inside).ok()??;
            Some((at, groups.get(0)?.range(), groups.get(1).map_or("", |group| group.as_str())))
        });
        let leftmost_longest = |(at, found, _): &(usize, std::ops::Range<usize>, &str)| {
            (found.start, std::cmp::Reverse(patterns.from[*at].len()))
        };
        let (pattern, found, group) = matches.min_by_key(leftmost_longest)?;
        let renamed = |target: &String| {
            let target = target.replace(r"\1", group);
            format!("{scope}{}", inside.replacen(&inside[found.clone()], &target, 1))
        };
        Some(Match { pattern, names: patterns.to.iter().map(renamed).collect() })
    }

    #[cfg(test)]
    pub fn compiles(&self) -> bool {
        let Converter { load, save, .. } = &self.conversion;
        [load, save].iter().all(|patterns| patterns.compiled().len() == patterns.from.len())
    }
}

impl RulePatterns {
    fn compiled(&self) -> &[Regex] {
        let compile = |pattern: &String| {
            let ends_a_word = pattern.ends_with(|last: char| last.is_ascii_alphanumeric());
            let end = if ends_a_word { r"(?![A-Za-z0-9_])" } else { "" };
            Regex::new(&format!("{}{end}", pattern.replace("*.", r".*\.")))
                .expect("the tables are valid")
        };
        self.compiled.get_or_init(|| self.from.iter().map(compile).collect())
    }
}
