//! The way from one model's names on disk to those in memory, and back.

use foldhash::HashMap;
use indexmap::IndexMap;

use super::rule::{Direction, Rule, RuleKind};
use super::steps::{self, Operation};
use super::tables::{self, Class};
use crate::error::{Error, Result};
use crate::model::{Entry, Tensor, key};
use crate::text::natural_order;

/// transformers' key for the renames that every model gets, such as `gamma` to `weight`.
const LEGACY: &str = "legacy";

#[derive(Default)]
pub struct Naming {
    rules: Vec<Rule>,
    legacy: Vec<Rule>,
    /// The class, and the one that is its trunk.
    classes: Option<(Class, Option<Class>)>,
}

/// Tensors on disk, and the tensors in memory that they make. For most, that is one and one.
pub struct Link {
    /// For each pattern of the rule, the names that it matches, in the order of their numbers.
    stored: Vec<Vec<String>>,
    pub loaded: Vec<String>,
    steps: Vec<Operation>,
}

/// Where a name on disk leads.
#[derive(Clone, PartialEq)]
struct Lead {
    names: Vec<String>,
    /// The rule that changes the tensor, and which of its patterns the name matches.
    conversion: Option<(usize, usize)>,
}

impl Naming {
    pub(in crate::arch) fn of_class(class: Option<&Class>, trunk: Option<Class>) -> Self {
        let legacy = tables::conversions(LEGACY).unwrap_or_default();
        let legacy = legacy.into_iter().map(|rule| Rule::new(rule, Vec::new())).collect();
        Self { rules: Vec::new(), legacy, classes: class.map(|class| (class.clone(), trunk)) }
    }

    /// Adds the rules of a class or a `model_type`, for the whole model or for the one at `path` in
    /// it. Returns whether there are any.
    pub(in crate::arch) fn add_rules(&mut self, key: &str, path: Option<&str>) -> bool {
        let trunk = self.classes.as_ref().map_or("", |(class, _)| &class.trunk);
        let dotted =
            |prefix: &str| if prefix.is_empty() { String::new() } else { format!("{prefix}.") };
        let scopes = path.map_or(Vec::new(), |path| {
            let inside = path.strip_prefix(trunk).unwrap_or(path).trim_start_matches('.');
            vec![dotted(&key::join(trunk, inside)), dotted(inside)]
        });
        let Some(conversions) = tables::conversions(key) else { return false };
        self.rules.extend(conversions.into_iter().map(|rule| Rule::new(rule, scopes.clone())));
        true
    }

    /// What transformers makes of the tensors with these names. A name that it has in memory
    /// already leads to itself.
    pub fn links<'a>(&self, names: impl Iterator<Item = &'a str>) -> Result<Vec<Link>> {
        let names: Vec<&str> = names.collect();
        let mut links = IndexMap::<(String, Option<usize>), Link>::new();
        for (at, (name, destination)) in names.iter().zip(self.destinations(&names)?).enumerate() {
            let Lead { names: loaded, conversion } = destination;
            let rule = conversion.map(|(rule, _)| &self.rules[rule]);
            let alone = conversion.is_none().then_some(at);
            let link = links.entry((loaded[0].clone(), alone)).or_insert_with(|| Link {
                stored: vec![
                    Vec::new();
                    rule.map_or(1, |rule| rule.pattern_count(Direction::Load))
                ],
                loaded,
                steps: rule.map_or(&[][..], Rule::steps).to_vec(),
            });
            let pattern = conversion.map_or(0, |(_, pattern)| pattern);
            let list = link.stored.get_mut(pattern).ok_or_else(|| twice(name))?;
            list.push((*name).to_owned());
        }
        let mut links: Vec<Link> = links.into_values().collect();
        for list in links.iter_mut().flat_map(|link| &mut link.stored) {
            list.sort_by(|a, b| natural_order(a, b));
        }
        Ok(links)
    }

    /// The name in memory of each of `names` that leads to one tensor, unchanged.
    pub fn loaded_names(&self, names: &[&str]) -> Result<Vec<Option<String>>> {
        let plain = |Lead { mut names, conversion }| match conversion {
            None => names.pop(),
            Some(_) => None,
        };
        Ok(self.destinations(names)?.into_iter().map(plain).collect())
    }

    /// What `save_pretrained` calls a tensor that it does not join or part.
    pub fn saved_name(&self, loaded: &str) -> String {
        let saved = self.renamed(vec![loaded.to_owned()], Direction::Save).swap_remove(0);
        let again = self.loaded_names(&[&saved]).ok().and_then(|mut names| names.pop()?);
        if again.as_deref() == Some(loaded) { saved } else { loaded.to_owned() }
    }

    /// `entries` as `save_pretrained` writes them, each with the index of one that it is made from.
    ///
    /// They may have either naming. One is respelled only if transformers would load the result
    /// to the same place.
    pub fn saved(&self, entries: &[Entry]) -> Result<Vec<(usize, Entry)>> {
        let names: Vec<&str> = entries.iter().map(|entry| &*entry.name).collect();
        let destinations = self.destinations(&names)?;
        let tidied = self.tidied(&names);
        let is_as_loaded = |at: usize| {
            destinations[at].conversion.is_none() && destinations[at].names[0] == tidied[at]
        };
        let mut saved = Vec::new();
        let mut fused = IndexMap::<(usize, Vec<String>), Vec<Option<usize>>>::new();
        for (at, entry) in entries.iter().enumerate() {
            let conversion = || self.conversion_of(&tidied[at], Direction::Save);
            match is_as_loaded(at).then(conversion).flatten() {
                Some((rule, pattern, names)) => {
                    let count = self.rules[rule].pattern_count(Direction::Save);
                    fused.entry((rule, names)).or_insert(vec![None; count])[pattern] = Some(at);
                }
                None => saved.push((at, entry.renamed(&tidied[at]))),
            }
        }
        for ((rule, names), members) in fused {
            match members.iter().copied().collect::<Option<Vec<usize>>>() {
                Some(members) => {
                    let parted = converted(&self.rules[rule], &names, &members, entries)?;
                    saved.extend(parted.into_iter().map(|entry| (members[0], entry)));
                }
                None => {
                    saved.extend(members.into_iter().flatten().map(|at| (at, entries[at].clone())))
                }
            }
        }
        saved.sort_by_key(|(at, _)| *at);

        let as_loaded = saved.iter().map(|(_, entry)| entry.name.clone()).collect();
        let respelled = self.renamed(as_loaded, Direction::Save);
        for ((at, entry), name) in saved.iter_mut().zip(respelled) {
            if is_as_loaded(*at) {
                entry.name = name;
            }
        }
        self.only_faithful(saved, entries, &destinations)
    }

    /// Puts back each of `entries` whose new spelling would load to another place.
    fn only_faithful(
        &self,
        saved: Vec<(usize, Entry)>,
        entries: &[Entry],
        destinations: &[Lead],
    ) -> Result<Vec<(usize, Entry)>> {
        let names: Vec<&str> = saved.iter().map(|(_, entry)| &*entry.name).collect();
        let mut is_faithful = vec![true; entries.len()];
        for ((at, _), again) in saved.iter().zip(self.destinations(&names)?) {
            is_faithful[*at] &= again.names.contains(&destinations[*at].names[0]);
        }
        let mut kept = Vec::new();
        for (at, entry) in saved {
            match is_faithful[at] {
                true => kept.push((at, entry)),
                false if kept.last().is_some_and(|(last, _)| *last == at) => {}
                false => kept.push((at, entries[at].clone())),
            }
        }
        Ok(kept)
    }

    fn destinations(&self, names: &[&str]) -> Result<Vec<Lead>> {
        let owned = names.iter().map(|name| (*name).to_owned()).collect();
        let renamed = self.modernised(self.renamed(owned, Direction::Load));
        let coded = self.rules.iter().filter(|rule| rule.kind() == RuleKind::Unknown);
        for rule in coded {
            // An earlier rule may bring a name within its scope.
            let mut all = names.iter().copied().chain(renamed.iter().map(String::as_str));
            if let Some(name) = all.find(|name| rule.find(name, Direction::Load).is_some()) {
                let message =
                    "transformers renames it by code of its own, which ckpt cannot follow";
                return Err(Error::unsupported(message).at_key(name));
            }
        }
        let destination = |(original, name): (&&str, String)| {
            let (names, conversion) = match self.conversion_of(&name, Direction::Load) {
                Some((rule, pattern, names)) => (names, Some((rule, pattern))),
                None => (vec![name], None),
            };
            let names: Vec<String> = names.iter().map(|name| self.in_class(name, name)).collect();
            // As in transformers, a rule gives way if it leads out of the model.
            match self.has_module(&names[0]) || !self.has_module(original) {
                true => Lead { names, conversion },
                false => Lead { names: vec![(*original).to_owned()], conversion: None },
            }
        };
        Ok(names.iter().zip(renamed).map(destination).collect())
    }

    /// `names` with no legacy spelling, and with the trunk's name where the class has it.
    fn tidied(&self, names: &[&str]) -> Vec<String> {
        let names = self.modernised(names.iter().map(|name| (*name).to_owned()).collect());
        let renamed = self.renamed(names.clone(), Direction::Load);
        let tidy = |(name, loaded): (&String, String)| {
            if self.has_module(name) { name.clone() } else { self.in_class(name, &loaded) }
        };
        names.iter().zip(renamed).map(tidy).collect()
    }

    fn has_module(&self, name: &str) -> bool {
        self.classes.as_ref().is_none_or(|(class, _)| class.has_module(name))
    }

    /// `name` with the trunk's name put before it or taken off, if `loaded` needs that.
    fn in_class(&self, name: &str, loaded: &str) -> String {
        let Some((class, trunk)) =
            self.classes.as_ref().filter(|(class, _)| !class.has_module(loaded))
        else {
            return name.to_owned();
        };
        match (key::under(loaded, &class.trunk), key::under(name, &class.trunk)) {
            (Some(inside), Some(shorter)) if class.has_module(inside) => shorter.to_owned(),
            _ if trunk.as_ref().is_some_and(|it| it.has_module(loaded)) => {
                key::join(&class.trunk, name)
            }
            _ => name.to_owned(),
        }
    }

    fn modernised(&self, mut names: Vec<String>) -> Vec<String> {
        // Most models have none of these, and a search for a word is far quicker than a pattern.
        const WORDS: [&str; 5] = ["gamma", "beta", "weight_g", "weight_v", "language_model.model"];
        for name in names.iter_mut().filter(|name| WORDS.iter().any(|word| name.contains(word))) {
            for rule in &self.legacy {
                if let Some(mut found) = rule.find(name, Direction::Load) {
                    *name = found.names.swap_remove(0);
                }
            }
        }
        names
    }

    fn renamed(&self, mut names: Vec<String>, direction: Direction) -> Vec<String> {
        let applies = |rule: &&Rule| match (rule.kind(), direction) {
            (RuleKind::Rename | RuleKind::Group, _) | (RuleKind::Prefix, Direction::Load) => true,
            (RuleKind::Prefix, Direction::Save) | (RuleKind::Tensors | RuleKind::Unknown, _) => {
                false
            }
        };
        let mut rules: Vec<&Rule> = self.rules.iter().filter(applies).collect();
        if let Direction::Save = direction {
            rules.reverse();
        }
        for rule in rules {
            let matches: Vec<_> = names.iter().map(|name| rule.find(name, direction)).collect();
            let is_group = rule.kind() == RuleKind::Group;
            if is_group && !matches.iter().flatten().any(|found| found.pattern == 0) {
                continue;
            }
            for (name, found) in names.iter_mut().zip(matches) {
                if let Some(mut found) = found {
                    *name = found.names.swap_remove(if is_group { found.pattern } else { 0 });
                }
            }
        }
        names
    }

    /// The first rule that changes the tensor, its pattern that matches, and the names that result.
    fn conversion_of(
        &self,
        name: &str,
        direction: Direction,
    ) -> Option<(usize, usize, Vec<String>)> {
        let rules =
            self.rules.iter().enumerate().filter(|(_, rule)| rule.kind() == RuleKind::Tensors);
        let mut matches = rules.filter_map(|(at, rule)| Some((at, rule.find(name, direction)?)));
        let found = match direction {
            Direction::Load => matches.next(),
            Direction::Save => matches.next_back(),
        };
        found.map(|(rule, found)| (rule, found.pattern, found.names))
    }
}

/// What `rule` saves `members` as. A `*` in one of `names` stands for an expert's number.
fn converted(
    rule: &Rule,
    names: &[String],
    members: &[usize],
    entries: &[Entry],
) -> Result<Vec<Entry>> {
    let first = &entries[members[0]];
    let lists = members.iter().map(|&at| vec![entries[at].tensor.clone()]).collect();
    let lists = steps::apply(&steps::inverse(rule.steps()), lists, names.len())
        .map_err(|error| error.at_key(&first.name))?;
    let named = names.iter().zip(lists).flat_map(|(name, list)| {
        let numbered = list.into_iter().enumerate();
        numbered.map(move |(at, tensor)| Entry {
            tensor,
            ..first.renamed(name.replace('*', &at.to_string()))
        })
    });
    Ok(named.collect())
}

fn twice(name: &str) -> Error {
    Error::invalid("the model has it under two names").at_key(name)
}

impl Link {
    pub fn plain(stored: &str, loaded: &str) -> Self {
        Self {
            stored: vec![vec![stored.to_owned()]],
            loaded: vec![loaded.to_owned()],
            steps: Vec::new(),
        }
    }

    /// The name on disk, if it is one tensor that is loaded as it is.
    pub fn as_plain(&self) -> Option<&str> {
        let is_unchanged = self.steps.iter().all(|step| *step == Operation::EitherWay);
        if is_unchanged { self.stored().next().map(String::as_str) } else { None }
    }

    pub fn stored(&self) -> impl Iterator<Item = &String> {
        self.stored.iter().flatten()
    }

    /// Whether a tensor may be stored with its last two axes the other way round than in memory.
    pub fn is_either_way(&self) -> bool {
        self.steps.contains(&Operation::EitherWay)
    }

    /// The tensors in memory, given a way to get each stored one.
    pub fn load(&self, stored: impl Fn(&str) -> Result<Tensor>) -> Result<Vec<Tensor>> {
        let list = |names: &Vec<String>| names.iter().map(|name| stored(name)).collect();
        let lists = self.stored.iter().map(list).collect::<Result<_>>()?;
        let loaded = steps::apply(&self.steps, lists, self.loaded.len())?.concat();
        match loaded.len() == self.loaded.len() {
            true => Ok(loaded),
            false => Err(twice(&self.loaded[0])),
        }
    }

    /// What to store so that `loaded` is in memory.
    pub fn store(&self, loaded: Vec<Tensor>) -> Result<HashMap<&str, Tensor>> {
        let lists = loaded.into_iter().map(|tensor| vec![tensor]).collect();
        let lists = steps::apply(&steps::inverse(&self.steps), lists, self.stored.len())?;
        if !lists.iter().map(Vec::len).eq(self.stored.iter().map(Vec::len)) {
            return Err(Error::invalid("it has another number of experts than the model"));
        }
        Ok(self.stored().map(String::as_str).zip(lists.concat()).collect())
    }
}
