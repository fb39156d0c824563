//! Tensors arranged layer by kind, in as many rows and columns as a page has room for.

use std::collections::BTreeSet;

use ckpt::Place;
use indexmap::IndexMap;

use super::keep_heaviest;
use crate::render::units::counted;

/// Beyond this many, neighbouring layers or steps share a column.
pub const MAX_COLUMNS: usize = 128;
const MAX_STACKS: usize = 12;
const MAX_KINDS: usize = 64;
const MAX_LOOSE: usize = 48;

pub struct Grid<'a, T> {
    pub stacks: Vec<Stack<'a, T>>,
    /// Those with no number in their names.
    pub loose: Vec<(&'a str, &'a T)>,
    dropped_from_layers: usize,
    dropped_loose: usize,
}

pub struct Stack<'a, T> {
    pub name: &'a str,
    /// The first and the last layer of each column.
    pub spans: Vec<(u64, u64)>,
    pub kinds: Vec<Row<'a, T>>,
}

pub struct Row<'a, T> {
    pub kind: String,
    /// The members in each column. A layer's experts are in one.
    pub cells: Vec<Vec<&'a T>>,
}

/// By kind, each item with its layer.
type Kinds<'a, T> = IndexMap<String, Vec<(u64, &'a T)>>;

impl<'a, T> Grid<'a, T> {
    /// Where there is no room for all, the rows with the heaviest items stay.
    pub fn of(
        items: impl IntoIterator<Item = &'a T>,
        name: impl Fn(&'a T) -> &'a str,
        weight: impl Fn(&T) -> f64,
    ) -> Self {
        let mut stacks = IndexMap::<&str, Kinds<'a, T>>::new();
        let mut loose = Vec::new();
        for item in items {
            match Place::of(name(item)) {
                Some(Place { stack, layer, kind, .. }) => {
                    stacks.entry(stack).or_default().entry(kind).or_default().push((layer, item));
                }
                None => loose.push((name(item), item)),
            }
        }
        let in_layers: usize = stacks.values().flat_map(Kinds::values).map(Vec::len).sum();
        let heaviest = |members: &Vec<(u64, &T)>| {
            members.iter().map(|(_, item)| weight(item)).fold(0.0, f64::max)
        };
        let mut stacks = Vec::from_iter(stacks);
        keep_heaviest(&mut stacks, MAX_STACKS, |(_, kinds)| kinds.values().map(heaviest).sum());
        let stacks = stacks.into_iter().map(|(name, kinds)| {
            let mut kinds = Vec::from_iter(kinds);
            keep_heaviest(&mut kinds, MAX_KINDS, |(_, members)| heaviest(members));
            Stack::new(name, kinds)
        });
        let stacks: Vec<_> = stacks.collect();
        let kept: usize = stacks.iter().flat_map(Stack::cells).map(<[_]>::len).sum();
        let dropped_loose = keep_heaviest(&mut loose, MAX_LOOSE, |(_, item)| weight(item)).len();
        Self { stacks, loose, dropped_from_layers: in_layers - kept, dropped_loose }
    }

    /// The members of each cell that has any.
    pub fn cells(&self) -> impl Iterator<Item = &[&'a T]> {
        let loose = self.loose.iter().map(|(_, item)| std::slice::from_ref(item));
        self.stacks.iter().flat_map(Stack::cells).chain(loose)
    }

    pub fn members(&self) -> impl Iterator<Item = &'a T> {
        self.cells().flatten().copied()
    }

    /// What there was no room for. `lightest` says what a low weight means.
    pub fn omitted(&self, lightest: &str) -> Option<String> {
        omitted(self.dropped_from_layers + self.dropped_loose, lightest)
    }

    pub fn omitted_from_layers(&self, lightest: &str) -> Option<String> {
        omitted(self.dropped_from_layers, lightest)
    }
}

impl<'a, T> Stack<'a, T> {
    fn new(name: &'a str, kinds: Vec<(String, Vec<(u64, &'a T)>)>) -> Self {
        let layers = kinds.iter().flat_map(|(_, members)| members).map(|(layer, _)| *layer);
        let layers = Vec::from_iter(BTreeSet::from_iter(layers));
        let spans = layers.chunks(layers.len().div_ceil(MAX_COLUMNS));
        let spans: Vec<_> = spans.map(|span| (span[0], span[span.len() - 1])).collect();
        let row = |(kind, members): (String, Vec<(u64, &'a T)>)| {
            let mut cells = vec![Vec::new(); spans.len()];
            for (layer, item) in members {
                cells[spans.partition_point(|span| span.1 < layer)].push(item);
            }
            Row { kind, cells }
        };
        Self { name, kinds: kinds.into_iter().map(row).collect(), spans }
    }

    fn cells(&self) -> impl Iterator<Item = &[&'a T]> {
        self.kinds
            .iter()
            .flat_map(|row| &row.cells)
            .map(Vec::as_slice)
            .filter(|cell| !cell.is_empty())
    }
}

fn omitted(count: usize, lightest: &str) -> Option<String> {
    (count > 0).then(|| format!("{}, of the {lightest} kinds", counted(count, "tensor")))
}

/// `7`, or `8–15`.
pub fn span((first, last): (u64, u64)) -> String {
    if first == last { first.to_string() } else { format!("{first}–{last}") }
}
