//! Sets of numbers, and of numbered names, written short.

use std::collections::BTreeSet;

use crate::text::{around_number, series, some_of};

const MAX_RUNS: usize = 12;

/// A set of numbers as a shell would expand it: `{0..31}`, `{0..30..2}`, `{1,4..6}`, or `7`.
pub fn braces(numbers: &BTreeSet<u64>) -> String {
    let numbers: Vec<u64> = numbers.iter().copied().collect();
    let mut runs = Vec::new();
    let mut rest = &numbers[..];
    while let [first, after @ ..] = rest {
        let step = after.first().map_or(1, |second| second - first);
        let len = 1 + rest.windows(2).take_while(|pair| pair[1] - pair[0] == step).count();
        let (text, len) = match (step, len) {
            (1, 3..) => (format!("{first}..{}", rest[len - 1]), len),
            (_, 4..) => (format!("{first}..{}..{step}", rest[len - 1]), len),
            _ => (first.to_string(), 1),
        };
        runs.push(text);
        rest = &rest[len..];
    }
    match numbers[..] {
        [only] => only.to_string(),
        [.., last] if runs.len() > MAX_RUNS => {
            format!("{{{},…,{last}: {} in all}}", runs[..MAX_RUNS / 2].join(","), numbers.len())
        }
        _ => format!("{{{}}}", runs.join(",")),
    }
}

/// One name for several that differ only in numbers: `rank_{0..63}.pt`.
pub fn all_of(names: &[&str]) -> String {
    let folded = series(names.iter().copied()).map(|(position, numbers)| {
        let (before, after) = around_number(names[0], position);
        format!("{before}{}{after}", braces(&numbers.into_iter().collect()))
    });
    folded.unwrap_or_else(|| some_of(names, 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_and_strides_are_shortened() {
        let text = |numbers: &[u64]| braces(&numbers.iter().copied().collect());
        assert_eq!(text(&[7]), "7");
        assert_eq!(text(&[0, 1]), "{0,1}");
        assert_eq!(text(&[0, 2, 3, 4, 9]), "{0,2..4,9}");
        assert_eq!(text(&[1, 4, 7, 10]), "{1..10..3}");
    }
}
