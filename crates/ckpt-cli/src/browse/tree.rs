//! Which branches are open, and what is selected.

use std::collections::HashMap;
use std::sync::Arc;

use super::action::moved;
use super::lines::{Line, Lines};

/// At first, as many levels are open as take no more rows than this.
const FIRST_ROWS: usize = 300;

pub struct Tree {
    pub lines: Arc<Lines>,
    /// The lines that are not inside a closed branch.
    pub rows: Vec<usize>,
    pub row: usize,
    /// Which of the leaves of a folded line is meant. It outlasts a line with fewer, so that one
    /// can walk through a layer.
    member: usize,
    open_depth: usize,
    /// The branches that are otherwise than `open_depth` would have them, by their ids.
    choices: HashMap<u64, bool>,
}

impl Tree {
    /// Keeps as much as it can of how `before` was left.
    pub fn new(lines: Arc<Lines>, before: Option<Self>) -> Self {
        let mut counts = Vec::new();
        for line in &lines.all {
            counts.resize(counts.len().max(line.depth + 1), 0);
            counts[line.depth] += 1;
        }
        let fits = |depth: &usize| counts[..=*depth].iter().sum::<usize>() <= FIRST_ROWS;
        let open_depth = (1..counts.len()).take_while(fits).last().unwrap_or(1);
        let is_filtered = !lines.arrangement.filter.trim().is_empty();

        let kept = before.as_ref().and_then(|before| before.place_in(&lines));
        let first_match = || lines.find(|_| is_filtered);
        let (line, member) = match kept {
            // A branch would show little of what was searched for.
            Some((line, _)) if lines.all[line].outline.leaves.is_empty() => first_match().or(kept),
            _ => kept.or_else(first_match),
        }
        .unwrap_or_default();
        let is_alike = |before: &Self| before.lines.arrangement.filter == lines.arrangement.filter;
        let choices = before.filter(is_alike).map(|before| before.choices).unwrap_or_default();
        let mut tree = Self { lines, rows: Vec::new(), row: 0, member, open_depth, choices };
        tree.reveal(line);
        tree
    }

    /// Where the selection is among other lines.
    fn place_in(&self, lines: &Lines) -> Option<(usize, usize)> {
        let Some(selected) = self.leaf() else {
            return lines.all.iter().position(|line| line.id == self.line().id).map(|at| (at, 0));
        };
        let old = &self.lines.listing;
        let new = &lines.listing;
        match old.view == new.view {
            true => lines.find(|leaf| leaf == selected),
            false => {
                let key = old.key(selected);
                lines.find(|leaf| new.key(leaf) == key).or_else(|| {
                    lines.find(|leaf| extends(new.key(leaf), key) || extends(key, new.key(leaf)))
                })
            }
        }
    }

    /// The selected line's position.
    pub fn at(&self) -> usize {
        self.rows[self.row]
    }

    pub fn line(&self) -> &Line {
        &self.lines.all[self.at()]
    }

    /// The leaves that the selected line stands for.
    pub fn members(&self) -> &[usize] {
        &self.line().outline.leaves
    }

    /// What tells those apart.
    pub fn member_noun(&self) -> &'static str {
        let file = |leaf: Option<&usize>| leaf.map(|&leaf| &self.lines.listing.leaves[leaf].file);
        if file(self.members().first()) == file(self.members().last()) { "layer" } else { "file" }
    }

    pub fn member(&self) -> usize {
        moved(self.member, 0, self.members().len())
    }

    pub fn leaf(&self) -> Option<usize> {
        self.members().get(self.member()).copied()
    }

    pub fn pick_member(&mut self, member: usize) {
        self.member = member;
    }

    pub fn step_member(&mut self, distance: i64) {
        if self.members().len() > 1 {
            self.member = moved(self.member(), distance, self.members().len());
        }
    }

    pub fn step(&mut self, distance: i64) {
        self.row = moved(self.row, distance, self.rows.len());
    }

    pub fn is_open(&self, at: usize) -> bool {
        let line = &self.lines.all[at];
        let is_open = self.choices.get(&line.id).copied().unwrap_or(line.depth < self.open_depth);
        self.lines.is_branch(at) && (at == 0 || is_open)
    }

    pub fn toggle(&mut self) {
        self.choices.insert(self.line().id, !self.is_open(self.at()));
        self.list_rows(self.at());
    }

    /// Closes the branch, or else goes up to the one above.
    pub fn go_out(&mut self) {
        if self.row > 0 && self.is_open(self.at()) {
            self.toggle()
        } else {
            self.reveal(self.line().parent)
        }
    }

    /// Opens the branch, or else goes down into it.
    pub fn go_in(&mut self) {
        if self.is_open(self.at()) { self.step(1) } else { self.toggle() }
    }

    pub fn open_all(&mut self, open: bool) {
        self.choices.clear();
        self.open_depth = if open { usize::MAX } else { 1 };
        self.list_rows(self.at());
    }

    fn reveal(&mut self, at: usize) {
        let mut above = self.lines.all[at].parent;
        while above > 0 {
            self.choices.insert(self.lines.all[above].id, true);
            above = self.lines.all[above].parent;
        }
        self.list_rows(at);
    }

    /// Selects `selected`, or the closed branch that hides it.
    fn list_rows(&mut self, selected: usize) {
        let all = &self.lines.all;
        let next = |&at: &usize| {
            Some(if self.is_open(at) { at + 1 } else { all[at].end })
                .filter(|&next| next < all.len())
        };
        self.rows = std::iter::successors(Some(0), next).collect();
        self.row = self.rows.partition_point(|&at| at <= selected) - 1;
    }
}

/// Whether `long` is `short` with more parts, as `module.w` and `w.exp_avg` are `w` in other views.
fn extends(long: &str, short: &str) -> bool {
    long.strip_prefix(short).is_some_and(|rest| rest.starts_with('.'))
        || long.strip_suffix(short).is_some_and(|rest| rest.ends_with('.'))
}
