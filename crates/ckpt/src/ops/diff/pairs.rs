//! Which tensor of one side is which of the other.

use foldhash::{HashMap, HashSet};

use crate::error::{Error, Note, Result};
use crate::model::{Entry, Patterns};
use crate::text::count;
use crate::transform::rename::Rename;

pub struct Pairs<'a> {
    pub both: Vec<[&'a Entry; 2]>,
    pub only: [Vec<&'a Entry>; 2],
}

impl<'a> Pairs<'a> {
    /// The user need not say which side a rule is for: it is tried on each, and then on both.
    pub fn of(entries: &'a [Vec<Entry>; 2], rules: &[Rename], notes: &mut Vec<Note>) -> Self {
        let mut pairs =
            Self { both: Vec::new(), only: entries.each_ref().map(|side| side.iter().collect()) };
        let name = |entry: &Entry, is_renamed: bool| {
            let name = entry.plain_name.as_ref().unwrap_or(&entry.name).clone();
            rules
                .iter()
                .filter(|_| is_renamed)
                .fold(name, |name, rule| rule.apply(&name).unwrap_or(name))
        };
        let passes = [(true, false), (false, true), (true, true), (false, false)];
        for (renames_a, renames_b) in passes.into_iter().skip(if rules.is_empty() { 3 } else { 0 })
        {
            // The stored view has a name once for each rank, and those pair up in order.
            let mut waiting = HashMap::<String, Vec<usize>>::default();
            pairs.only[1]
                .iter()
                .enumerate()
                .rev()
                .for_each(|(at, b)| waiting.entry(name(b, renames_b)).or_default().push(at));
            let (mut taken, [a, b]) = (HashSet::default(), &mut pairs.only);
            a.retain(|a| {
                let found = waiting.get_mut(&name(a, renames_a)).and_then(Vec::pop);
                pairs.both.extend(found.map(|at| [*a, b[at]]));
                taken.extend(found);
                found.is_none()
            });
            let mut positions = 0..;
            b.retain(|_| !positions.next().is_some_and(|at| taken.contains(&at)));
        }
        let is_idle = |rule: &&Rename| {
            entries.iter().flatten().all(|entry| rule.apply(&entry.name).is_none())
        };
        notes.extend(
            rules.first().filter(is_idle).map(|rule| {
                Note::warning(format!("--rename '{}' matches no name", rule.pattern()))
            }),
        );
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
        Some(Note::new(format!(
            "{} differ only in a prefix; pair them with --rename '^{}=>{to}'",
            count(paired, "name"),
            regex::escape(from)
        )))
    }
}
