//! When to ask a server again.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use chrono::{DateTime, Utc};
use reqwest::header::HeaderMap;

use super::network;
use crate::error::Result;

/// With the pause doubling, these outlast half a minute of trouble.
const ATTEMPTS: u32 = 8;
/// For a server that has never answered, whose name is more likely mistyped.
const FEW_ATTEMPTS: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// No attempt starts later than this after the first has failed, apart from pauses that the server
/// asked for.
const PATIENCE: Duration = Duration::from_secs(120);
/// The Hub counts requests in windows of 300 s.
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(310);
/// Others who share the limit may use up a second window. More than that, and a request's
/// signature, which is good for 15 minutes, could expire.
const ALL_ASKED_PAUSES: Duration = LONGEST_ASKED_PAUSE.saturating_mul(2);

/// One failed attempt.
pub struct Failure {
    pub cause: String,
    pub asked_pause: Option<Duration>,
    /// The time since the request first failed.
    pub elapsed: Duration,
    pub has_been_answered: bool,
}

/// The attempts at one request so far.
pub struct Retries {
    /// Clearing up after a failure is always worth a try, but not a long wait.
    is_clearing_up: bool,
    attempts: u32,
    granted: Duration,
}

impl Retries {
    pub fn new(is_clearing_up: bool) -> Self {
        Self { is_clearing_up, attempts: 0, granted: Duration::ZERO }
    }

    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// The pause before the next attempt, or the error to give up with.
    pub fn after(&mut self, failure: &Failure) -> Result<Duration> {
        let Failure { cause, asked_pause, elapsed, has_been_answered } = failure;
        let mut spent = elapsed.saturating_sub(self.granted);
        let pause = asked_pause.unwrap_or_else(|| jittered(FIRST_PAUSE * (1 << self.attempts)));
        self.attempts += 1;
        if asked_pause.is_some() && !self.is_clearing_up {
            if pause > LONGEST_ASKED_PAUSE || self.granted + pause > ALL_ASKED_PAUSES {
                let message = format!("{cause}, and asks for a pause of {} s", pause.as_secs());
                return Err(network(message).with_help("try again after that"));
            }
            self.granted += pause;
        } else {
            spent = spent.saturating_add(pause);
        }
        let is_worth_more = *has_been_answered && !self.is_clearing_up;
        let allowed = if is_worth_more { ATTEMPTS } else { FEW_ATTEMPTS };
        if self.attempts >= allowed || spent > PATIENCE {
            return Err(network(format!("{cause} (tried {} times)", self.attempts))
                .with_help("check the address, the connection and any proxy, or try later"));
        }
        Ok(pause)
    }
}

/// The longer of what `Retry-After` and the Hub's `RateLimit` ask for.
pub fn asked_pause(headers: &HeaderMap) -> Option<Duration> {
    let header = |name| headers.get(name)?.to_str().ok();
    header("retry-after").and_then(retry_after).max(header("ratelimit").and_then(rest_of_window))
}

/// From seconds, or a date.
fn retry_after(text: &str) -> Option<Duration> {
    if let Ok(seconds) = text.trim().parse() {
        return Some(Duration::from_secs(seconds));
    }
    let left = DateTime::parse_from_rfc2822(text).ok()?.signed_duration_since(Utc::now());
    Some(left.to_std().unwrap_or_default())
}

/// From `"api";r=0;t=55`: no requests remain, for 55 s. That figure is rounded, so a second is
/// added, as in `_http_backoff_base` of huggingface_hub 2.8.
fn rest_of_window(text: &str) -> Option<Duration> {
    let text = text.replace(' ', "");
    let spent = text.split(',').filter(|limit| limit.split(';').any(|field| field == "r=0"));
    let seconds = spent.filter_map(|limit| {
        limit.split(';').find_map(|field| field.strip_prefix("t="))?.parse::<u64>().ok()
    });
    Some(Duration::from_secs(seconds.max()?.saturating_add(1)))
}

/// Requests that failed together should not come back together.
fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.75 + f64::from(RandomState::new().hash_one(()) as u8) / 512.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pauses, in seconds, that are kept when a server asks for these in turn.
    fn kept(is_clearing_up: bool, asked: &[Option<u64>]) -> Vec<u64> {
        let mut retries = Retries::new(is_clearing_up);
        let mut elapsed = Duration::ZERO;
        let pauses = asked.iter().map_while(|asked| {
            let asked_pause = asked.map(Duration::from_secs);
            let failure =
                Failure { cause: String::new(), asked_pause, elapsed, has_been_answered: true };
            let pause = retries.after(&failure).ok()?;
            elapsed += pause;
            Some(pause.as_secs())
        });
        pauses.collect()
    }

    #[test]
    fn two_rate_windows_are_waited_out_and_cost_no_patience() {
        assert_eq!(kept(false, &[Some(301), None, Some(301), Some(301)]), [301, 0, 301]);
        assert_eq!(kept(false, &[None; 20]).len(), ATTEMPTS as usize - 1);
    }

    #[test]
    fn an_endless_pause_is_refused_and_clearing_up_waits_for_no_window() {
        for (is_clearing_up, seconds) in [(false, 3600), (false, u64::MAX), (true, 301)] {
            assert_eq!(kept(is_clearing_up, &[Some(1), Some(seconds)]), [1]);
        }
    }

    #[test]
    fn only_a_spent_limit_sets_a_pause() {
        let pause = |text| rest_of_window(text).map(|pause| pause.as_secs());
        assert_eq!(pause(r#""api";r=3;t=200, "resolvers"; r = 0; t = 55"#), Some(56));
        assert_eq!(pause(r#""api";r=10;t=200"#), None);
    }
}
