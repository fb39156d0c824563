use std::fmt;
use std::num::NonZero;
use std::ops::Range;
use std::str::FromStr;

use crate::error::{Error, Result};

/// One of several shares of a job, written `I/N`.
///
/// `I` runs from 1 to `N`, and 0 is the same as `N`, so that an array of jobs may count either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    /// From 0.
    index: u32,
    count: NonZero<u32>,
}

impl FromStr for Part {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (number, count) = text.split_once('/')?;
            let (number, count): (u32, NonZero<u32>) =
                (number.trim().parse().ok()?, count.trim().parse().ok()?);
            let index = number.checked_sub(1).unwrap_or(count.get() - 1);
            (index < count.get()).then_some(Self { index, count })
        };
        parse().ok_or_else(|| Error::invalid("a part is written I/N, with I no greater than N"))
    }
}

impl fmt::Display for Part {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.index + 1, self.count)
    }
}

impl Part {
    /// Its share of things of these sizes. It is one run, so that it reads neighbouring bytes.
    pub(crate) fn of(self, sizes: impl Iterator<Item = u64>) -> Range<usize> {
        let sizes: Vec<u128> = sizes.map(|size| size.max(1).into()).collect();
        let (index, count) = (self.index as usize, self.count.get() as usize);
        if sizes.len() <= count {
            return index.min(sizes.len())..(index + 1).min(sizes.len());
        }
        // A thing goes to the part that its middle falls in.
        let total = sizes.iter().sum::<u128>();
        let mut end = 0;
        let owner = |size: &u128| {
            end += size;
            ((2 * end - size) * count as u128 / (2 * total)) as usize
        };
        let owners: Vec<usize> = sizes.iter().map(owner).collect();
        owners.partition_point(|&own| own < index)..owners.partition_point(|&own| own <= index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(sizes: &[u64], count: u32) -> Vec<Range<usize>> {
        let part = |number| format!("{number}/{count}").parse::<Part>().unwrap();
        (1..=count).map(|number| part(number).of(sizes.iter().copied())).collect()
    }

    #[test]
    fn shares_are_even_by_size_and_leave_nothing_out() {
        assert_eq!(shares(&[8, 2, 2, 2, 2, 0], 2), [0..1, 1..6]);
        assert_eq!(shares(&[1, 99], 3), [0..1, 1..2, 2..2]);
        assert_eq!(shares(&[u64::MAX; 4], 3), [0..1, 1..3, 3..4]);
    }

    #[test]
    fn parts_count_from_zero_or_from_one() {
        assert_eq!("0/4".parse::<Part>(), "4/4".parse());
        for text in ["5/4", "0/0", "-1/4", "3", "/4"] {
            assert!(text.parse::<Part>().is_err(), "{text}");
        }
    }
}
