//! Shortening an outline that has been folded.

use super::{Outline, OutlineValue};
use crate::text::some_of;

/// A pickled module has a dozen empty dicts of hooks. This many private ones share a line.
const MIN_EMPTIES: usize = 4;

pub fn gather_empties(children: &mut Vec<Outline>) {
    let is_empty = |child: &Outline| {
        matches!(&child.values[..], [only] if only.is_empty)
            && child.children.is_empty()
            && child.name.starts_with('_')
    };
    if children.iter().filter(|child| is_empty(child)).count() >= MIN_EMPTIES {
        let names: Vec<String> =
            children.extract_if(.., |child| is_empty(child)).map(|child| child.name).collect();
        let empty = OutlineValue::summary("empty".to_owned());
        children.push(Outline {
            name: some_of(names, 2),
            values: vec![empty],
            ..Outline::default()
        });
    }
}

/// A branch with one child shares a line with it.
pub fn join_chains(outline: &mut Outline) {
    while let ([child], [], None, 0) =
        (&outline.children[..], &outline.values[..], &outline.class, outline.omitted)
    {
        if child.only.is_some() {
            break;
        }
        let child = outline.children.remove(0);
        *outline = Outline {
            name: format!("{}.{}", outline.name, child.name),
            only: outline.only.take(),
            ..child
        };
    }
    outline.children.iter_mut().for_each(join_chains);
}

pub fn prune(outline: &mut Outline, depth: usize) {
    match depth.checked_sub(1) {
        Some(depth) => outline.children.iter_mut().for_each(|child| prune(child, depth)),
        None => outline.omitted += std::mem::take(&mut outline.children).len(),
    }
}
