//! What the top of a page says, so that a reader who goes no further is not misled.

use ckpt::{Checked, Finding, Severity};
use serde::Serialize;

use super::flags::{Concern, Flagged};
use crate::render::findings::within;
use crate::render::units::{counted, grouped};

/// The top has room for this many kinds of finding, and this many names in a line.
const MAX_SHOWN: usize = 3;

#[derive(Clone, PartialEq, Serialize)]
pub struct Notice {
    pub level: Level,
    pub text: String,
    pub remedy: Option<String>,
    /// The section that has more.
    pub section: Option<&'static str>,
}

/// In the order that the page lists them in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Remedy,
    Error,
    Warning,
    /// What the page did not read, or has no room for.
    Limit,
    Note,
}

impl Notice {
    pub fn new(level: Level, text: impl Into<String>) -> Self {
        Self { level, text: text.into(), remedy: None, section: None }
    }

    pub fn with_remedy(self, remedy: &str) -> Self {
        Self { remedy: Some(remedy.to_owned()), ..self }
    }

    pub fn see(self, section: &'static str) -> Self {
        Self { section: Some(section), ..self }
    }

    /// Says which of several checkpoints it is about.
    pub fn about(self, subject: &str) -> Self {
        Self { text: format!("{subject}: {}", self.text), ..self }
    }

    pub fn of_quick() -> Self {
        let text = "With --quick no values were read, so NaN, zeros or a blow-up would not show.";
        Self::new(Level::Limit, text).with_remedy("leave out --quick before you rely on a save")
    }

    /// The first error or warning of each kind, with its remedy.
    pub fn of_check(checked: &Checked) -> Vec<Self> {
        let mut kinds: Vec<(&Finding, usize)> = Vec::new();
        let kind = |finding: &Finding| (finding.severity, finding.kind);
        for finding in checked.findings.iter().filter(|it| it.severity > Severity::Note) {
            match kinds.iter_mut().find(|(first, _)| kind(first) == kind(finding)) {
                Some((_, more)) => *more += 1,
                None => kinds.push((finding, 0)),
            }
        }
        let notice = |(finding, more): (&Finding, usize)| {
            let is_error = finding.severity == Severity::Error;
            let mut text = within(&finding.message, checked).to_owned();
            if more > 0 {
                text += &format!(" (and {} more of this kind)", grouped(more as u64));
            }
            let notice = Self::new(if is_error { Level::Error } else { Level::Warning }, text);
            Self { remedy: finding.help.clone(), ..notice.see("findings") }
        };
        kinds.into_iter().take(MAX_SHOWN).map(notice).collect()
    }

    /// A line for each concern.
    pub fn of_flags(flagged: &[Flagged<'_>]) -> Vec<Self> {
        let compare = "compare it with its source or an earlier save, with `ckpt diff`";
        let concerns = [
            (Concern::NonFinite, "with NaN or Inf", Some("training diverged or a cast overflowed")),
            (
                Concern::Magnitude,
                "out of scale",
                Some("training may have blown up, or a scale was lost"),
            ),
            (Concern::AllZero, "of zeros", Some("it may never have been trained or loaded")),
            (Concern::Slight, "somewhat out of scale", None),
        ];
        let notice = |(concern, what, cause): (Concern, &str, Option<&str>)| {
            let all: Vec<_> = flagged.iter().filter(|it| it.concern == concern).collect();
            if all.is_empty() {
                return None;
            }
            let named =
                all.iter().take(MAX_SHOWN).map(|it| format!("{} ({})", it.name, it.message));
            let mut named: Vec<String> = named.collect();
            if all.len() > MAX_SHOWN {
                named.push(format!("and {} more", grouped((all.len() - MAX_SHOWN) as u64)));
            }
            let text = format!("{} {what}: {}", counted(all.len(), "tensor"), named.join(", "));
            Some(match cause {
                Some(cause) => {
                    Self::new(Level::Warning, text).with_remedy(&format!("{cause}; {compare}"))
                }
                None => Self::new(Level::Note, text),
            })
        };
        concerns.into_iter().filter_map(notice).collect()
    }
}
