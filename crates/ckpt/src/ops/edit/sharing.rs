//! Whether a tensor of a pickle can be overwritten without changing what was not named.

use foldhash::{HashMap, HashSet};

use super::find::Spot;
use crate::error::{Error, Note, Result};
use crate::layout::File;
use crate::model::Tensor;
use crate::text::some_of;

/// What the tensors of one file have in common.
pub struct Sharing {
    /// The identities of those that lie partly over others.
    overlapping: HashSet<usize>,
    /// The paths of those that other keys lead to as the very same object.
    aliased: HashSet<Vec<usize>>,
}

impl Sharing {
    /// `tensors` are the file's, by their identities.
    pub fn of(file: &File, tensors: &HashMap<usize, Vec<Spot>>) -> Result<Self> {
        let hull = |(identity, spots): (&usize, &Vec<Spot>)| {
            let (source, range) = spots[0].value.as_tensor()?.hull()?;
            Some((source, range.start, range.end, *identity))
        };
        let mut hulls: Vec<_> = tensors.iter().filter_map(hull).collect();
        hulls.sort_unstable();
        let mut overlapping = HashSet::default();
        for of_source in hulls.chunk_by(|a, b| a.0 == b.0) {
            let mut furthest = (0, 0);
            for &(_, start, end, identity) in of_source {
                if start < furthest.0.min(end) {
                    overlapping.extend([identity, furthest.1]);
                }
                furthest = furthest.max((end, identity));
            }
        }
        let tied = tensors.values().filter(|spots| spots.len() > 1).flatten();
        let tied: Vec<&[usize]> = tied.map(|spot| &spot.path[..]).collect();
        let aliased = match file.format().row().shared_objects {
            Some(shared_objects) => shared_objects(file.require_bytes()?, &tied)?,
            None => HashSet::default(),
        };
        Ok(Self { overlapping, aliased })
    }

    /// Whether `tensor` at `spot` must get a storage of its own, and what to say about it. `ties`
    /// are the other keys of the same values that are not being set. Tied weights are one weight,
    /// so they do change together.
    pub fn parts(
        &self,
        spot: &Spot,
        tensor: &Tensor,
        ties: &[&Spot],
        is_in_a_module: bool,
    ) -> Result<(bool, Option<Note>)> {
        let is_writable =
            tensor.targets().is_ok_and(|targets| targets.iter().all(|target| target.is_writable()));
        let has_room =
            tensor.hull().is_some_and(|(_, range)| range.end - range.start >= tensor.byte_len());
        let is_overlapped = self.overlapping.contains(&tensor.identity());
        // A module's parameter is the one object that its optimizer steps, and that its ties are.
        let is_an_alias = !ties.is_empty()
            && !is_in_a_module
            && (tensor.element_count() == 1 || self.aliased.contains(&spot.path));
        let is_parted = !is_writable || !has_room || is_overlapped || is_an_alias;
        if is_parted && tensor.encoding().is_some() {
            return Err(Error::unsupported(
                "it is stored sparse or quantized, in a way that cannot be kept",
            ));
        }
        let name = &spot.key;
        let others = some_of(ties.iter().map(|tie| &tie.key), 3);
        let note = match (is_parted, ties.is_empty(), is_overlapped) {
            (false, false, _) => {
                Some(Note::new(format!("{name} is tied to {others}, which changes with it")))
            }
            (true, false, _) => untied(spot, ties),
            (true, _, true) => Some(Note::new(format!(
                "{name} shared its storage with other tensors, and now has its own"
            ))),
            _ => None,
        };
        Ok((is_parted, note))
    }
}

/// The warning that `spot` is parted from `ties`, if it has any.
pub fn untied(spot: &Spot, ties: &[&Spot]) -> Option<Note> {
    let others = some_of(ties.iter().map(|tie| &tie.key), 3);
    (!ties.is_empty()).then(|| {
        Note::warning(format!(
            "{} is no longer the same tensor as {others}; a glob that matches both sets both",
            spot.key
        ))
    })
}
