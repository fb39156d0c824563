use std::str::FromStr;

use crate::error::{Error, Result};

/// What goes between the brackets in NumPy's basic indexing: `0:4, -1`, `..., ::2`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice(Vec<Subscript>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Subscript {
    At(i64),
    Range { start: Option<i64>, stop: Option<i64>, step: i64 },
    Ellipsis,
}

/// What a slice takes along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selection {
    pub start: u64,
    pub step: i64,
    /// `None` for a single position, which drops the axis.
    pub len: Option<u64>,
}

const EVERYTHING: Subscript = Subscript::Range { start: None, stop: None, step: 1 };

impl FromStr for Slice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let indices =
            text.trim().trim_end_matches(',').split(',').map(|part| parse_index(part.trim()));
        indices.collect::<Option<_>>().map(Self).ok_or_else(|| {
            Error::invalid(format!("[{text}] is not a slice"))
                .with_help("a slice is written as in NumPy: [0], [0:4, -1], [..., ::2]")
        })
    }
}

fn parse_index(text: &str) -> Option<Subscript> {
    let bound = |text: &str| match text.trim() {
        "" => Some(None),
        digits => digits.parse().ok().map(Some),
    };
    let range = |start, stop, step| {
        let step = Some(bound(step)?.unwrap_or(1)).filter(|&step| step != 0)?;
        Some(Subscript::Range { start: bound(start)?, stop: bound(stop)?, step })
    };
    match text.split(':').collect::<Vec<_>>()[..] {
        ["..."] => Some(Subscript::Ellipsis),
        [position] => position.parse().ok().map(Subscript::At),
        [start, stop] => range(start, stop, ""),
        [start, stop, step] => range(start, stop, step),
        _ => None,
    }
}

impl Slice {
    /// One selection for each axis of `shape`.
    pub(crate) fn resolve(&self, shape: &[u64]) -> Result<Vec<Selection>> {
        let mut indices = self.0.clone();
        let ellipsis = indices.iter().position(|&index| index == Subscript::Ellipsis);
        indices.retain(|&index| index != Subscript::Ellipsis);
        if self.0.len() > indices.len() + 1 {
            return Err(Error::invalid("a slice can have only one `...`"));
        }
        let Some(rest) = shape.len().checked_sub(indices.len()) else {
            return Err(Error::invalid(format!("too many indices for the shape {shape:?}")));
        };
        let at = ellipsis.unwrap_or(indices.len());
        indices.splice(at..at, std::iter::repeat_n(EVERYTHING, rest));
        indices
            .iter()
            .zip(shape)
            .enumerate()
            .map(|(axis, (index, &size))| index.resolve(axis, size))
            .collect()
    }
}

impl Subscript {
    fn resolve(self, axis: usize, size: u64) -> Result<Selection> {
        let size = i128::from(size);
        let from_end = |at: i64| i128::from(at) + if at < 0 { size } else { 0 };
        match self {
            Self::At(at) if (0..size).contains(&from_end(at)) => {
                Ok(Selection { start: from_end(at) as u64, step: 1, len: None })
            }
            Self::At(at) => Err(Error::invalid(format!(
                "index {at} is out of range for axis {axis}, of size {size}"
            ))),
            Self::Range { start, stop, step } => {
                let (low, high) = if step > 0 { (0, size) } else { (-1, size - 1) };
                let (first, last) = if step > 0 { (low, high) } else { (high, low) };
                let clamp = |at| from_end(at).clamp(low, high);
                let (start, stop) = (start.map_or(first, clamp), stop.map_or(last, clamp));
                let distance = ((stop - start) * i128::from(step.signum())).max(0) as u64;
                let len = Some(distance.div_ceil(step.unsigned_abs()));
                Ok(Selection { start: start.max(0) as u64, step, len })
            }
            Self::Ellipsis => EVERYTHING.resolve(axis, size as u64),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(text: &str, shape: &[u64]) -> Result<Vec<(u64, i64, Option<u64>)>> {
        let selections = text.parse::<Slice>()?.resolve(shape)?;
        Ok(selections.iter().map(|axis| (axis.start, axis.step, axis.len)).collect())
    }

    #[test]
    fn ranges_clamp_as_in_python() {
        assert_eq!(resolve("1:99:2", &[6]).unwrap(), [(1, 2, Some(3))]);
        assert_eq!(resolve("::-2", &[5]).unwrap(), [(4, -2, Some(3))]);
        assert_eq!(resolve("4:2", &[6]).unwrap(), [(4, 1, Some(0))]);
    }

    #[test]
    fn an_ellipsis_stands_for_the_other_axes() {
        assert_eq!(resolve("..., -1", &[2, 3]).unwrap(), [(0, 1, Some(2)), (2, 1, None)]);
    }

    #[test]
    fn mistakes_are_refused() {
        for text in ["6", "-7", "0,0", "::0", "a", "...,...", ""] {
            assert!(resolve(text, &[6]).is_err(), "{text}");
        }
    }
}
