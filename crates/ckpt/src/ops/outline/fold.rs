//! Folding a trie.
//!
//! Numbered siblings that are alike become one line, and the walk goes on into all of them at
//! once. Each *instance* of a line remembers the numbers that led to it, so that a difference
//! further down can be pinned to the layers that have it.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::rc::Rc;

use foldhash::HashSet;
use foldhash::fast::FixedState;
use indexmap::IndexMap;

use super::ranges::braces;
use super::tidy::{gather_empties, join_chains, prune};
use super::trie::{Leaf, Trie, hash, sum, times};
use super::{Outline, OutlineOptions, OutlineValue};
use crate::text::{around_number, natural_order, series, skeleton, some_of};

const MAX_CHILDREN: usize = 200;
const MAX_TENSOR_VARIANTS: usize = 6;
const MAX_VALUE_VARIANTS: usize = 3;
/// A new sibling is compared with no more than this many kinds of earlier ones.
const MAX_KINDS: usize = 64;

#[derive(Clone)]
struct Instance<'a> {
    trie: &'a Trie,
    /// Its number in each of the folds above.
    numbers: Rc<[u64]>,
}

/// Instances that will share a line.
struct Line<'a> {
    name: String,
    instances: Vec<Instance<'a>>,
    /// If this line is a fold: what it counts, and how many there are.
    fold: Option<(String, usize)>,
    /// How many siblings with other names are exactly like it.
    copies: u64,
}

pub fn outline(trie: &Trie, options: &OutlineOptions) -> Outline {
    let root = Line::new(String::new(), vec![Instance { trie, numbers: Rc::default() }]);
    let abridge = options.fold && !trie.is_indexed;
    let mut outline = Folding { fold: options.fold, abridge, axes: Vec::new() }.line(&root, 1);
    for child in &mut outline.children {
        // A file's name is no part of a key.
        if trie.holds_files {
            child.children.iter_mut().for_each(join_chains)
        } else {
            join_chains(child)
        }
    }
    if let Some(depth) = options.depth {
        prune(&mut outline, depth);
    }
    outline
}

struct Folding {
    fold: bool,
    /// Whether to drop copies, empty containers and the tails of long lists too.
    abridge: bool,
    /// What each of the folds above counts, such as `layers`.
    axes: Vec<String>,
}

impl Folding {
    fn line(&mut self, line: &Line<'_>, copies: u64) -> Outline {
        let Line { name, instances, .. } = line;
        let class = instances.iter().find_map(|instance| instance.trie.class.clone());
        let leaves = instances.iter().flat_map(|instance| &instance.trie.leaves);
        let mut outline = Outline {
            name: name.clone(),
            class,
            values: self.variants(instances),
            leaves: leaves.filter_map(|leaf| leaf.position).collect(),
            ..Outline::default()
        };
        (outline.tensor_count, outline.bytes) =
            times(sum(instances.iter().map(|instance| instance.trie.totals())), copies);

        let mut children = children(instances);
        let are_files = instances[0].trie.holds_files;
        if self.fold {
            children = fold_numbers(children, name, are_files);
        }
        if self.abridge {
            children = if are_files { children } else { fold_copies(children) };
            outline.omitted = children.len().saturating_sub(MAX_CHILDREN);
            children.truncate(MAX_CHILDREN);
        }
        outline.children.reserve_exact(children.len());
        for child in children {
            let only = self.presence(&child, instances);
            let depth = self.axes.len();
            self.axes.extend(child.fold.iter().map(|(axis, _)| axis.clone()));
            outline.children.push(Outline { only, ..self.line(&child, copies * child.copies) });
            self.axes.truncate(depth);
        }
        if self.abridge {
            gather_empties(&mut outline.children);
        }
        outline
    }

    /// Which of `parents` have `child`, unless all do.
    fn presence(&self, child: &Line<'_>, parents: &[Instance<'_>]) -> Option<String> {
        let each = child.fold.as_ref().map_or(1, |(_, len)| *len);
        if child.instances.len() == parents.len() * each {
            return None;
        }
        let having: BTreeSet<&[u64]> =
            child.instances.iter().map(|instance| &instance.numbers[..self.axes.len()]).collect();
        let found = child.instances.len();
        let full = having.len() * each;
        let among =
            (having.len() < parents.len()).then(|| self.describe(having.iter().copied(), parents));
        let ragged = (found < full).then(|| format!("{found} of {full} places"));
        among.into_iter().chain(ragged).reduce(|a, b| format!("{a}, {b}"))
    }

    fn variants(&self, instances: &[Instance<'_>]) -> Vec<OutlineValue> {
        let mut groups = IndexMap::<&str, (&Leaf, Vec<&[u64]>), FixedState>::default();
        for Instance { trie, numbers } in instances {
            trie.leaves.iter().for_each(|leaf| {
                groups.entry(&leaf.text).or_insert((leaf, Vec::new())).1.push(numbers)
            });
        }
        let is_tensor = groups.values().any(|(leaf, _)| leaf.bytes.is_some());
        if !is_tensor && groups.len() > MAX_VALUE_VARIANTS {
            let text =
                format!("{}, … ({} different)", groups.keys().next().unwrap_or(&""), groups.len());
            return vec![OutlineValue::summary(text)];
        }
        groups.sort_by_cached_key(|_, (_, places)| Reverse(places.len()));
        let rest = groups.split_off(groups.len().min(MAX_TENSOR_VARIANTS));
        let variant = |(leaf, places): &(&Leaf, Vec<&[u64]>)| {
            let is_the_rule = places.len() * 2 > instances.len();
            let only = (!is_the_rule).then(|| self.describe(places.iter().copied(), instances));
            OutlineValue {
                text: leaf.text.clone(),
                is_tensor: leaf.bytes.is_some(),
                only,
                is_empty: leaf.is_empty,
            }
        };
        let more =
            (!rest.is_empty()).then(|| OutlineValue::summary(format!("… and {} more", rest.len())));
        groups.values().map(variant).chain(more).collect()
    }

    /// Names `places` by the folds in which they are fewer than `all`.
    fn describe<'a>(
        &self,
        places: impl Iterator<Item = &'a [u64]> + Clone,
        all: &[Instance<'_>],
    ) -> String {
        let along =
            |axis: usize| places.clone().map(|numbers| numbers[axis]).collect::<BTreeSet<_>>();
        let sets: Vec<BTreeSet<u64>> = (0..self.axes.len()).map(along).collect();
        let is_narrower = |axis: &usize| {
            all.iter().any(|instance| !sets[*axis].contains(&instance.numbers[*axis]))
        };
        let names: Vec<String> = (0..sets.len())
            .filter(is_narrower)
            .map(|axis| format!("{} {}", self.axes[axis], braces(&sets[axis])))
            .collect();
        let implied = all.iter().filter(|instance| {
            sets.iter().zip(&*instance.numbers).all(|(set, number)| set.contains(number))
        });
        match (places.count(), names.join(", ").trim()) {
            (count, "") => format!("{count} of {}", all.len()),
            (count, names) if count < implied.count() => format!("{count} of those in {names}"),
            (_, names) => names.to_owned(),
        }
    }
}

impl<'a> Line<'a> {
    fn new(name: String, instances: Vec<Instance<'a>>) -> Self {
        Self { name, copies: instances[0].trie.repeats + 1, instances, fold: None }
    }

    fn is_plain_value(&self) -> bool {
        let is_plain = |trie: &Trie| {
            trie.children.is_empty() && trie.leaves.iter().all(|leaf| leaf.bytes.is_none())
        };
        self.instances.iter().all(|instance| is_plain(instance.trie))
    }

    /// The names and shapes inside, with their numbers left out.
    fn features(&self) -> HashSet<u64> {
        fn collect(trie: &Trie, path: u64, features: &mut HashSet<u64>) {
            features.extend(trie.leaves.iter().map(|leaf| hash((path, leaf.kind))));
            for (name, child) in &trie.children {
                collect(
                    child,
                    hash((path, name.trim_matches(|c: char| c.is_ascii_digit()))),
                    features,
                );
            }
        }
        let mut features = HashSet::default();
        self.instances.iter().for_each(|instance| collect(instance.trie, 0, &mut features));
        features
    }

    /// Equal for lines that would print alike, apart from their own names.
    fn fingerprint(&self) -> u64 {
        self.instances
            .iter()
            .fold(0, |sum, instance| hash((sum, &instance.numbers, instance.trie.fingerprint())))
    }
}

/// The children of all `instances`, by name.
fn children<'a>(instances: &[Instance<'a>]) -> Vec<Line<'a>> {
    let mut by_name = IndexMap::<&str, Vec<Instance<'a>>, FixedState>::default();
    for Instance { trie, numbers } in instances {
        for (name, trie) in &trie.children {
            by_name.entry(name).or_default().push(Instance { trie, numbers: numbers.clone() });
        }
    }
    if by_name.keys().all(|name| name.parse::<u64>().is_ok()) {
        by_name.sort_by(|a, _, b, _| natural_order(a, b));
    }
    by_name.into_iter().map(|(name, instances)| Line::new(name.to_owned(), instances)).collect()
}

fn fold_numbers<'a>(lines: Vec<Line<'a>>, parent: &str, are_files: bool) -> Vec<Line<'a>> {
    let mut families = IndexMap::<(String, usize), Vec<Line<'a>>>::new();
    for (at, line) in lines.into_iter().enumerate() {
        // Folding plain values would only hide them.
        let apart = if line.is_plain_value() && !are_files { at + 1 } else { 0 };
        families.entry((skeleton(&line.name).0, apart)).or_default().push(line);
    }
    let mut folded = Vec::new();
    for ((shape, _), family) in families {
        let numbered = series(family.iter().map(|line| &*line.name));
        // `ln1` and `ln2` are two things, but `block_0` to `block_11` are one.
        let is_series = shape == "#" || are_files || family.len() > 3;
        let (true, Some((position, numbers))) = (is_series, numbered) else {
            folded.extend(family);
            continue;
        };
        let (before, after) = around_number(&family[0].name, position);
        let axis = if are_files {
            if before.ends_with("rank_") { "rank" } else { "file" }
        } else {
            Some(before.trim_end_matches(['_', '-', '/']))
                .filter(|name| !name.is_empty())
                .unwrap_or(parent)
        };
        let axis = if axis.contains('{') || axis.parse::<u64>().is_ok() {
            "item".to_owned()
        } else {
            axis.to_owned()
        };
        let members = numbers.into_iter().zip(family);
        let kinds = if are_files { vec![members.collect()] } else { sort_into_kinds(members) };
        folded.extend(kinds.into_iter().map(|kind| merge(kind, (&before, &after), &axis)));
    }
    folded
}

/// Siblings are of one kind if they share more than half of their names and shapes.
fn sort_into_kinds<'a>(
    members: impl Iterator<Item = (u64, Line<'a>)>,
) -> Vec<Vec<(u64, Line<'a>)>> {
    let mut kinds: Vec<(HashSet<u64>, Vec<_>)> = Vec::new();
    for (number, line) in members {
        let features = line.features();
        let is_alike = |model: &HashSet<u64>| {
            4 * model.intersection(&features).count() > model.len() + features.len()
        };
        match kinds.iter_mut().take(MAX_KINDS).find(|(model, _)| is_alike(model)) {
            Some((_, kind)) => kind.push((number, line)),
            None => kinds.push((features, vec![(number, line)])),
        }
    }
    kinds.into_iter().map(|(_, kind)| kind).collect()
}

fn merge<'a>(
    mut members: Vec<(u64, Line<'a>)>,
    (before, after): (&str, &str),
    axis: &str,
) -> Line<'a> {
    if members.len() == 1 {
        return members.remove(0).1;
    }
    let numbers: BTreeSet<u64> = members.iter().map(|(number, _)| *number).collect();
    let instances = members.into_iter().flat_map(|(number, line)| {
        line.instances.into_iter().map(move |Instance { trie, numbers }| Instance {
            trie,
            numbers: numbers.iter().copied().chain([number]).collect(),
        })
    });
    let line = Line::new(format!("{before}{}{after}", braces(&numbers)), instances.collect());
    Line { fold: Some((axis.to_owned(), numbers.len())), ..line }
}

/// Puts named modules that are exactly alike, such as `to_q`, `to_k` and `to_v`, on one line.
fn fold_copies(lines: Vec<Line<'_>>) -> Vec<Line<'_>> {
    let mut groups = IndexMap::<(u64, usize), Vec<Line<'_>>>::new();
    let alone = lines.len() == 1;
    for (at, line) in lines.into_iter().enumerate() {
        let is_module = !alone && line.fold.is_none() && line.instances[0].trie.totals().0 > 1;
        groups
            .entry(if is_module { (line.fingerprint(), 0) } else { (0, at + 1) })
            .or_default()
            .push(line);
    }
    let join = |mut group: Vec<_>| {
        let names: Vec<&str> = group.iter().map(|line: &Line<'_>| &*line.name).collect();
        let name = if names.len() > 1 {
            format!("{{{}}}", some_of(&names, 12).replace(", ", ","))
        } else {
            names.concat()
        };
        Line { name, copies: group.iter().map(|line| line.copies).sum(), ..group.swap_remove(0) }
    };
    groups.into_values().map(join).collect()
}
