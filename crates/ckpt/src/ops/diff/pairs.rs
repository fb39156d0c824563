//! Which tensor of one side is which of the other.

use foldhash::{HashMap, HashSet};

use crate::error::{Error, Note, Result};
use crate::model::{Entry, Patterns};
use crate::text::count;
use crate::transform::rename::Rename;
use crate::wording::{Setting, text};

pub struct Pairs<'a> {
    pub both: Vec<[&'a Entry; 2]>,
    pub only: [Vec<&'a Entry>; 2],
}

impl<'a> Pairs<'a> {
    pub fn of(entries: [&'a [Entry]; 2], rules: &[Rename], notes: &mut Vec<Note>) -> Self {
        let own = |entry: &Entry| entry.plain_name.as_ref().unwrap_or(&entry.name).clone();
        let originals = entries.map(|side| side.iter().map(own).collect::<Vec<_>>());
        let mut names = originals.clone();
        for rule in rules {
            let (renamed, note) = apply(rule, names, &originals);
            names = renamed;
            notes.push(note);
        }
        // A name that a rule has made goes before the same name that was there already. The stored
        // view has a name once for each rank, and those pair up in order.
        let [a, b] = [0, 1].map(|side| {
            let mut order: Vec<usize> = (0..names[side].len()).collect();
            order.sort_by_key(|&at| names[side][at] == originals[side][at]);
            order
        });
        let mut waiting = HashMap::<&str, Vec<usize>>::default();
        b.iter().rev().for_each(|&at| waiting.entry(&names[1][at]).or_default().push(at));
        let mut pairs = Self { both: Vec::new(), only: Default::default() };
        for at in a {
            match waiting.get_mut(&*names[0][at]).and_then(Vec::pop) {
                Some(other) => pairs.both.push([&entries[0][at], &entries[1][other]]),
                None => pairs.only[0].push(&entries[0][at]),
            }
        }
        let mut left: Vec<usize> = waiting.into_values().flatten().collect();
        left.sort_unstable();
        pairs.only[1] = left.into_iter().map(|at| &entries[1][at]).collect();
        pairs
    }

    /// Keeps what `patterns` match on either side, and returns an error for each that matches nothing.
    pub fn keep(&mut self, patterns: &Patterns) -> Result<Vec<Error>> {
        if patterns.is_empty() {
            return Ok(Vec::new());
        }
        let names: Vec<&str> = self
            .both
            .iter()
            .flatten()
            .chain(self.only.iter().flatten())
            .map(|entry| &*entry.name)
            .collect();
        let (selected, misses) = patterns.select(&names)?;
        let kept: HashSet<&str> =
            names.into_iter().zip(selected).filter_map(|(name, is)| is.then_some(name)).collect();
        self.both.retain(|pair| pair.iter().any(|entry| kept.contains(&*entry.name)));
        self.only.iter_mut().for_each(|side| side.retain(|entry| kept.contains(&*entry.name)));
        Ok(misses)
    }

    /// Suggests a rule, if many of the names that have no partner would get one by another start.
    pub fn prefix_note(&self) -> Option<Note> {
        let [a, b] = &self.only;
        let names: HashSet<&str> = b.iter().map(|entry| &*entry.name).collect();
        let ends = |name: &'a str| {
            [0].into_iter()
                .chain(name.match_indices('.').map(|(at, _)| at + 1))
                .take(4)
                .map(move |at| name.split_at(at))
        };
        let starts: HashMap<&str, &str> =
            b.iter().flat_map(|entry| ends(&entry.name)).map(|(start, end)| (end, start)).collect();
        let guess = |entry: &&'a Entry| {
            ends(&entry.name).find_map(|(start, end)| Some((start, *starts.get(end)?)))
        };
        let gains = |&(from, to): &(&str, &str)| {
            a.iter()
                .filter_map(|entry| entry.name.strip_prefix(from))
                .filter(|end| names.contains(&*format!("{to}{end}")))
                .count()
        };
        let (from, to) =
            a.iter().step_by(a.len().div_ceil(8).max(1)).filter_map(guess).max_by_key(gains)?;
        let paired = Some(gains(&(from, to))).filter(|paired| 2 * paired > a.len().min(b.len()))?;
        let (from, to) = if from.is_empty() { (to, from) } else { (from, to) };
        Some(Note::new(text!(
            "{} differ only in a prefix; pair them with {}",
            count(paired, "name"),
            Setting::Rename.to_pattern(format!("^{}=>{to}", regex::escape(from)))
        )))
    }
}

type NamesOfBoth = [Vec<String>; 2];

/// The user need not say which side a rule is for. It goes where it makes the most new pairs.
fn apply(rule: &Rename, names: NamesOfBoth, originals: &NamesOfBoth) -> (NamesOfBoth, Note) {
    let new = |name: &String| rule.apply(name).unwrap_or_else(|| name.clone());
    let renamed: NamesOfBoth = names.each_ref().map(|side| side.iter().map(new).collect());
    let after =
        |sides: [bool; 2]| [0, 1].map(|at| if sides[at] { &renamed[at] } else { &names[at] });
    let gains = |(sides, _): &([bool; 2], &str)| {
        let [a, b] = after(*sides);
        let in_b: HashSet<(&String, &String)> = b.iter().zip(&originals[1]).collect();
        let known: HashSet<&String> = b.iter().collect();
        let renamed_b: HashSet<&String> =
            in_b.iter().filter(|(now, was)| now != was).map(|(now, _)| *now).collect();
        let is_new = |(now, was): &(&String, &String)| match now == was {
            true => renamed_b.contains(now),
            false => known.contains(now) && !in_b.contains(&(now, was)),
        };
        a.iter().zip(&originals[0]).filter(is_new).count()
    };
    let choices = [([true, true], "A and B"), ([false, true], "B"), ([true, false], "A")];
    let has_effect =
        |(sides, _): &([bool; 2], &str)| (0..2).all(|at| !sides[at] || renamed[at] != names[at]);
    let pattern = rule.pattern();
    match choices.into_iter().filter(has_effect).max_by_key(gains) {
        Some((sides, label)) => (
            after(sides).map(Vec::clone),
            Note::new(text!("{} is applied to {label}", Setting::Rename.to_pattern(pattern))),
        ),
        None => {
            (names, Note::warning(text!("{} matches no name", Setting::Rename.to_pattern(pattern))))
        }
    }
}
