//! What became of each name between two checkpoints.

use std::collections::HashSet;

use ckpt::{Diff, Entry, Tensor, TensorChange};

use crate::render::units::figure;
use crate::report::figure::{Axis, Cell, Swatch};
use crate::report::reader::Contents;

/// What became of one name.
pub struct Fate<'a> {
    pub name: &'a str,
    pub state: State<'a>,
}

#[derive(Clone, Copy)]
pub enum State<'a> {
    Same(&'a Tensor),
    Changed(&'a TensorChange),
    OnlyA,
    OnlyB,
    Uncompared,
}

impl Fate<'_> {
    /// The relative L2, if that tells the story.
    pub fn distance(&self) -> Option<f64> {
        let State::Changed(change) = self.state else { return None };
        change.rel_l2.filter(|distance| distance.is_normal() && change.non_finite == Some(0))
    }

    /// Why there is no telling how far apart its values are, though both sides have it.
    pub fn why_unknown(&self) -> Option<&'static str> {
        match self.state {
            State::Uncompared => Some("cannot be read"),
            State::Changed(change) if change.non_finite > Some(0) => Some("NaN or Inf"),
            _ => None,
        }
    }

    /// A cell shows the worst of its tensors, and those are the last to be left out.
    pub fn badness(&self) -> f64 {
        match (self.state, self.distance()) {
            (State::Same(_), _) => 0.0,
            (_, Some(distance)) => distance,
            (State::Changed(change), _) if is_only_recast(change) => f64::MIN_POSITIVE,
            _ => f64::INFINITY,
        }
    }

    pub fn cell(&self, scale: Option<&Axis>, quick: bool) -> Cell {
        if let Some((distance, scale)) = self.distance().zip(scale) {
            return Cell::on(scale, distance, figure(Some(distance)));
        }
        let (class, mark, label) = match self.state {
            State::Same(_) if quick => ("same", "", "same shape and dtype"),
            State::Same(_) => ("same", "", "the same"),
            State::OnlyA => ("odd", "A", "only in A"),
            State::OnlyB => ("odd", "B", "only in B"),
            State::Uncompared => ("bad", "?", "cannot be read"),
            State::Changed(change) if change.a.shape() != change.b.shape() => {
                ("odd", "≠", "another shape")
            }
            State::Changed(change) if change.non_finite > Some(0) => ("bad", "!", "NaN or Inf"),
            State::Changed(change) if is_only_recast(change) => ("odd", "≈", "another dtype"),
            State::Changed(_) => ("odd", "0", "all zero in A"),
        };
        Cell::of(Swatch::mark(class, mark, label), label)
    }
}

fn is_only_recast(change: &TensorChange) -> bool {
    change.a.shape() == change.b.shape() && change.share_changed.is_none_or(|share| share == 0.0)
}

/// Every name of either side, in the order of the side whose names the diff uses.
pub fn fates<'a>(sides: [&'a Contents; 2], diff: &'a Diff) -> Vec<Fate<'a>> {
    let listed = |names: &'a [String], state| names.iter().map(move |name| (&**name, state));
    let changed = diff.changed.iter().map(|change| (&*change.name, State::Changed(change)));
    let mut states: indexmap::IndexMap<&str, State<'_>> = changed
        .chain(listed(&diff.uncompared, State::Uncompared))
        .chain(listed(&diff.only_a, State::OnlyA))
        .collect();
    // A GGUF is compared under the other side's names.
    let in_a: HashSet<&str> = sides[0].read.entries.iter().map(|entry| &*entry.name).collect();
    let unchanged = diff.unchanged.iter().flatten().map(String::as_str);
    let has_own_names = states.keys().copied().chain(unchanged).all(|name| in_a.contains(name));
    let side = sides[usize::from(!has_own_names)];
    states.extend(listed(&diff.only_b, State::OnlyB));
    // What the diff left out, such as a mask that a GGUF has no need of, has no fate.
    let same: HashSet<&str> = diff.unchanged.iter().flatten().map(String::as_str).collect();
    let fate = |entry: &'a Entry| {
        let name = &*entry.name;
        let state = states.get(name).copied();
        let state = state.or(same.contains(name).then_some(State::Same(&entry.tensor)))?;
        Some(Fate { name, state })
    };
    let mut fates: Vec<Fate<'_>> = side.read.entries.iter().filter_map(fate).collect();
    let placed: HashSet<&str> = fates.iter().map(|fate| fate.name).collect();
    states.retain(|name, _| !placed.contains(name));
    fates.extend(states.into_iter().map(|(name, state)| Fate { name, state }));
    fates
}
