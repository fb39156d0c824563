//! The lines of the tree: a view's leaves, filtered, folded and sorted.

use std::cmp::Reverse;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use ckpt::{
    Checkpoint, Found, Matching, Note, Outline, OutlineOptions, Patterns, Result, Scope, View,
};

/// Everything in one view.
pub struct Listing {
    pub view: View,
    pub leaves: Vec<Found>,
    pub notes: Vec<Note>,
}

#[derive(Clone, PartialEq)]
pub struct Arrangement {
    /// Patterns with spaces between, all of which a name must match.
    pub filter: String,
    pub sort: Sort,
    pub fold: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sort {
    Stored,
    Name,
    Size,
}

/// An outline laid flat, with each line before those under it. The first is the root.
pub struct Lines {
    pub listing: Arc<Listing>,
    pub arrangement: Arrangement,
    /// How many leaves pass the filter.
    pub matches: usize,
    pub all: Vec<Line>,
}

pub struct Line {
    /// It has no children, and its `leaves` are positions in the listing.
    pub outline: Outline,
    pub depth: usize,
    pub parent: usize,
    /// The first later line that is not under this one.
    pub end: usize,
    /// The same for the same line in another arrangement.
    pub id: u64,
}

impl Listing {
    pub fn of(checkpoint: &Checkpoint, scope: &Scope) -> Result<Self> {
        let (leaves, notes) = checkpoint.leaves(scope.clone())?;
        Ok(Self { view: scope.view, leaves, notes })
    }

    pub fn key(&self, leaf: usize) -> &str {
        self.leaves[leaf].key.as_deref().unwrap_or("")
    }

    /// With its file, where files have keys in common.
    pub fn name(&self, leaf: usize) -> String {
        match &self.leaves[leaf].file {
            Some(file) => format!("{file}: {}", self.key(leaf)),
            None => self.key(leaf).to_owned(),
        }
    }

    fn matching(&self, filter: &str) -> Result<Vec<usize>> {
        let mut kept = Vec::from_iter(0..self.leaves.len());
        for pattern in filter.split_whitespace() {
            let keys: Vec<&str> = kept.iter().map(|&leaf| self.key(leaf)).collect();
            // A glob, too, may start anywhere in a name.
            let inside = pattern
                .contains(['*', '?', '[', '{'])
                .then(|| format!("*{}", pattern.trim_start_matches('*')));
            let readings = std::iter::once(pattern.to_owned()).chain(inside);
            let (hits, _) = Patterns::new(readings, Matching::Substring).select(&keys)?;
            let mut hits = hits.into_iter();
            kept.retain(|_| hits.next() == Some(true));
        }
        Ok(kept)
    }
}

impl Lines {
    pub fn new(listing: Arc<Listing>, arrangement: Arrangement) -> Result<Self> {
        let kept = listing.matching(&arrangement.filter)?;
        let mut options = OutlineOptions::default();
        options.fold = arrangement.fold;
        let root = Outline::of_leaves(kept.iter().map(|&leaf| &listing.leaves[leaf]), &options);
        let mut lines = Self { listing, arrangement, matches: kept.len(), all: Vec::new() };
        lines.add(root, None, &kept);
        Ok(lines)
    }

    fn add(&mut self, mut outline: Outline, parent: Option<usize>, kept: &[usize]) {
        let mut children = std::mem::take(&mut outline.children);
        match self.arrangement.sort {
            Sort::Stored => {}
            Sort::Name => children.sort_by(|a, b| {
                // A fold goes where its first number would.
                let [a, b] = [a, b].map(|line| line.name.trim_start_matches('{'));
                alphanumeric_sort::compare_str(a, b)
            }),
            Sort::Size => children.sort_by_key(|child| Reverse(child.bytes)),
        }
        outline.leaves.iter_mut().for_each(|leaf| *leaf = kept[*leaf]);
        let at = self.all.len();
        let above = parent.map(|parent| &self.all[parent]);
        let mut hasher = DefaultHasher::new();
        (above.map(|line| line.id), &outline.name).hash(&mut hasher);
        let depth = above.map_or(0, |line| line.depth + 1);
        let id = hasher.finish();
        self.all.push(Line { outline, depth, parent: parent.unwrap_or(0), end: 0, id });
        children.into_iter().for_each(|child| self.add(child, Some(at), kept));
        self.all[at].end = self.all.len();
    }

    pub fn is_branch(&self, at: usize) -> bool {
        self.all[at].end > at + 1
    }

    pub fn children(&self, at: usize) -> impl Iterator<Item = &Line> {
        let inside = move |next: usize| (next < self.all[at].end).then_some(next);
        std::iter::successors(inside(at + 1), move |&child| inside(self.all[child].end))
            .map(|child| &self.all[child])
    }

    /// The names from the top down to this line.
    pub fn path(&self, at: usize) -> String {
        let up = std::iter::successors(Some(at), |&at| Some(self.all[at].parent));
        let mut names: Vec<&str> =
            up.take_while(|&at| at > 0).map(|at| &*self.all[at].outline.name).collect();
        names.reverse();
        names.join(".")
    }

    /// The line of the first leaf that passes `test`, and which of that line's it is.
    pub fn find(&self, test: impl Fn(usize) -> bool) -> Option<(usize, usize)> {
        self.all.iter().enumerate().find_map(|(at, line)| {
            Some((at, line.outline.leaves.iter().position(|&leaf| test(leaf))?))
        })
    }
}
