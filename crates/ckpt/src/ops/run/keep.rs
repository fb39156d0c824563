//! The rules that say which saves to keep.

use std::fmt;
use std::num::NonZero;
use std::str::FromStr;

use super::SaveRow;
use crate::error::{Error, Result};
use crate::wording::{Setting, text};

/// Saves that [`prune`](crate::prune) keeps. It parses from the words that each variant gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keep {
    /// `best`: the one that [`Run::best`](crate::Run::best) names.
    Best,
    /// `last`, or `last:N`: the newest whose weights are whole.
    Last(NonZero<usize>),
    /// `every:N`: each Nth of the saves that are there, counted from the oldest.
    Every(NonZero<usize>),
    /// `steps:N`: those whose step is a multiple of N.
    Steps(NonZero<u64>),
}

impl FromStr for Keep {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let rule = match text.trim().split_once(':') {
            None if text.trim() == "best" => Some(Self::Best),
            None if text.trim() == "last" => Some(Self::Last(NonZero::<usize>::MIN)),
            Some(("last", number)) => number.parse().ok().map(Self::Last),
            Some(("every", number)) => number.parse().ok().map(Self::Every),
            Some(("steps", number)) => number.parse().ok().map(Self::Steps),
            _ => None,
        };
        rule.ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is not one of best, last, last:N, every:N and steps:N, with N from 1"
            ))
        })
    }
}

impl fmt::Display for Keep {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Best => out.write_str("best"),
            Self::Last(NonZero::<usize>::MIN) => out.write_str("last"),
            Self::Last(number) => write!(out, "last:{number}"),
            Self::Every(number) => write!(out, "every:{number}"),
            Self::Steps(number) => write!(out, "steps:{number}"),
        }
    }
}

impl Keep {
    /// The rows that it keeps. `series` are those that may be pruned. A rule that keeps nothing
    /// was misunderstood, and would cost the saves that it was meant to keep.
    pub(super) fn picks(self, rows: &[SaveRow], series: &[usize]) -> Result<Vec<usize>> {
        let series = series.iter().copied();
        let picked: Vec<usize> = match self {
            Self::Best => Vec::from_iter(super::best(rows)),
            Self::Last(count) => {
                series.rev().filter(|&at| rows[at].save.loads).take(count.get()).collect()
            }
            Self::Every(nth) => series.skip(nth.get() - 1).step_by(nth.get()).collect(),
            Self::Steps(apart) => series
                .filter(|&at| rows[at].save.step.is_some_and(|step| step % apart == 0))
                .collect(),
        };
        if !picked.is_empty() {
            return Ok(picked);
        }
        let why = match self {
            Self::Best => "no save that loads records an evaluation, so none is known to be best",
            Self::Last(_) => "no save has whole weights",
            Self::Every(_) => "there are fewer saves than that",
            Self::Steps(_) => "no save's step is a multiple of that",
        };
        let error = Error::invalid(text!("{} would keep nothing: {why}", Setting::Keep.to(self)));
        Err(error.with_help("nothing was changed; leave that rule out"))
    }
}
