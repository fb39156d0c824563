//! Comparing a tensor with its twin from a framework that orders the axes otherwise.

use std::str::FromStr;

use regex::Regex;

use crate::error::{Error, Note, Result};
use crate::model::{Entry, Pattern, Tensor};
use crate::text::count;
use crate::wording::{Setting, text};

/// A rule that says which tensors have their axes in another order than their partners.
///
/// `REGEX` alone is for kernels as Keras, Flax and TensorFlow have them, `[..., in, out]`, which
/// become PyTorch's `[out, in, ...]`. So a matrix is transposed. `REGEX=>2,3,0,1` gives the order as
/// NumPy's `transpose` takes it, and neighbouring axes are then merged if the partner has fewer.
#[derive(Clone, Debug)]
pub struct Transpose {
    regex: Regex,
    axes: Option<Vec<u64>>,
}

impl FromStr for Transpose {
    type Err = Error;

    fn from_str(rule: &str) -> Result<Self> {
        let Some((pattern, order)) = rule.split_once("=>") else {
            return Ok(Self { regex: Pattern::regex(rule)?, axes: None });
        };
        let axes: Option<Vec<u64>> =
            order.split(',').map(|axis| axis.trim().parse().ok()).collect();
        match axes {
            Some(axes) if (0..axes.len() as u64).all(|axis| axes.contains(&axis)) => {
                Ok(Self { regex: Pattern::regex(pattern)?, axes: Some(axes) })
            }
            _ => Err(Error::invalid(format!("{order:?} is no order of axes, such as 2,3,0,1"))),
        }
    }
}

impl Transpose {
    /// The order for a tensor of this name, if the rule is for it.
    fn order(&self, entry: &Entry) -> Option<Vec<u64>> {
        let rank = entry.tensor.shape().len() as u64;
        match &self.axes {
            Some(axes) => (axes.len() as u64 == rank).then(|| axes.clone()),
            None => {
                (rank > 1).then(|| [rank - 1, rank - 2].into_iter().chain(0..rank - 2).collect())
            }
        }
    }

    /// The side of `pair` that the rule changes, and its tensor in the shape of the other.
    fn apply(&self, pair: &[Entry; 2]) -> Option<(usize, Tensor)> {
        let named = |side: &usize| self.regex.is_match(&pair[*side].name);
        let mut sides: Vec<usize> = [1, 0].into_iter().filter(named).collect();
        // The usual order goes one way only, and the rule may name the tensor that has it already.
        if let ([only], None) = (&sides[..], &self.axes) {
            sides.push(1 - only);
        }
        sides.into_iter().find_map(|side| {
            let wanted = pair[1 - side].tensor.shape();
            let moved =
                pair[side].tensor.sliceable().ok()?.permuted(&self.order(&pair[side])?).ok()?;
            let fits =
                moved.shape() == wanted || self.axes.is_some() && merges(moved.shape(), wanted);
            if fits { Some((side, moved.cut(0, wanted).ok()?)) } else { None }
        })
    }
}

/// Whether `shape` becomes `merged` when some neighbouring axes are taken as one.
fn merges(shape: &[u64], merged: &[u64]) -> bool {
    let products = |shape: &[u64]| {
        Vec::from_iter((0..=shape.len()).map(|axes| shape[..axes].iter().product::<u64>()))
    };
    let (fine, coarse) = (products(shape), products(merged));
    fine.last() == coarse.last() && coarse.iter().all(|product| fine.contains(product))
}

/// The pairs, each changed by the first rule that makes its shapes agree.
pub fn apply(pairs: &[[&Entry; 2]], rules: &[Transpose], notes: &mut Vec<Note>) -> Vec<[Entry; 2]> {
    let mut uses = vec![0; rules.len()];
    let change = |pair: &[&Entry; 2]| {
        let mut pair = pair.map(Entry::clone);
        let found = rules.iter().enumerate().find_map(|(at, rule)| Some((at, rule.apply(&pair)?)));
        if let Some((at, (side, tensor))) = found {
            pair[side].tensor = tensor;
            uses[at] += 1;
        }
        pair
    };
    let pairs = pairs.iter().map(change).collect();
    for (rule, uses) in rules.iter().zip(uses) {
        let option = Setting::Transpose.to_pattern(rule.regex.as_str());
        notes.push(match uses {
            0 => Note::warning(text!("{} makes no tensor's shape that of its partner", option)),
            _ => Note::new(text!("{} is applied to {}", option, count(uses, "tensor"))),
        });
    }
    pairs
}
