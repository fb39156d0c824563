//! A model's tensors, held against the trace of its class.

use ckpt_numeric::DType;
use foldhash::{HashMap, HashSet};
use indexmap::{IndexMap, IndexSet};

use super::fit::{is_comparable, supplied_by_ties};
use super::transformers::{Link, Need, Trace, TracedNeed};
use super::{Anatomy, Fit, Misfit, names};
use crate::error::{ErrorKind, Result};
use crate::model::{Entry, Tensor};
use crate::transform::elementwise::cast;

impl Fit {
    /// As [`Self::of`], with a class's trace in place of the slots of a family that has none.
    pub fn closely(anatomy: &Anatomy, entries: &[Entry]) -> Result<Self> {
        let plain = Self::of(anatomy, entries)?;
        if plain.is_thorough {
            return Ok(plain);
        }
        let Some(trace) = Trace::of(anatomy) else { return Ok(plain) };
        let links = anatomy.naming.links(entries.iter().map(|entry| &*entry.name))?;
        let index: HashMap<&str, usize> =
            entries.iter().enumerate().map(|(at, entry)| (&*entry.name, at)).collect();
        let mut fit = Self { is_thorough: trace.untraced.is_empty(), ..Self::default() };
        for link in &links {
            let members: Vec<usize> = link.stored().map(|name| index[&**name]).collect();
            fit.place(link, &members, entries, &trace, |name| &entries[index[name]].tensor);
        }
        let loaded = links.iter().flat_map(|link| &link.loaded).map(String::as_str);
        let supplied = supplied_by_ties(anatomy, loaded.clone());
        let missing = missing(&trace, loaded.chain(supplied.iter().map(String::as_str)));
        // As in transformers, a rule gives way if the model has the name only as it is stored.
        let mut missing = IndexSet::<String>::from_iter(missing);
        let as_stored = fit.extra.extract_if(.., |at| missing.contains(&entries[*at].name));
        let as_stored: HashSet<&String> = as_stored.map(|at| &entries[at].name).collect();
        missing.retain(|name| !as_stored.contains(name));
        fit.missing = missing.iter().map(|name| anatomy.naming.saved_name(name)).collect();
        fit.misshapen.dedup_by_key(|misfit| misfit.at);
        fit.extra.dedup();
        // The little that is known without a trace holds where that is open, too.
        if !fit.is_thorough && fit.missing.is_empty() && fit.extra.is_empty() {
            fit.missing = plain.missing;
            fit.extra = plain.extra;
        }
        Ok(fit)
    }

    /// `members` are the indices of the entries that `link` is made from.
    fn place<'a>(
        &mut self,
        link: &Link,
        members: &[usize],
        entries: &[Entry],
        trace: &Trace,
        stored: impl Fn(&str) -> &'a Tensor,
    ) {
        let at = members[0];
        let is_plain = link.as_plain().is_some();
        let are_comparable = members.iter().all(|at| is_comparable(&entries[*at].tensor));
        let tensors = match are_comparable && !link.is_either_way() {
            true if is_plain => Ok(vec![entries[at].tensor.clone()]),
            // Tensors of several dtypes can be joined only as one.
            true => link.load(|name| cast(stored(name), DType::F32)),
            false => Ok(Vec::new()),
        };
        for (position, name) in link.loaded.iter().enumerate() {
            let (pattern, layer) = trace.pattern_of(name);
            let is_beyond = layer.zip(trace.layers_of(&pattern)).is_some_and(|(at, all)| at >= all);
            let wanted =
                trace.tensors.get(&pattern).filter(|it| it.need != Need::Never && !is_beyond);
            match (wanted, &tensors) {
                (Some(wanted), Ok(tensors)) => {
                    self.is_thorough &= layer.is_none() || trace.layers_of(&pattern).is_some();
                    let tensor = tensors.get(position);
                    self.misshapen
                        .extend(tensor.and_then(|it| misfit(at, it, wanted, is_plain, name)));
                }
                (Some(_), Err(error)) if error.kind() == ErrorKind::Unsupported => {
                    self.is_thorough = false;
                }
                (Some(_), Err(error)) => {
                    let reason = format!(
                        "it and its like do not make {name}: {}",
                        error.message().with_flags()
                    );
                    self.misshapen.push(Misfit::new(at, reason));
                }
                _ if names::is_buffer(&entries[at]) || trace.ignores(name) => {
                    self.obsolete.extend(members);
                }
                _ if trace.is_open(&pattern) && !is_beyond => self.is_thorough = false,
                _ => self.extra.extend(members),
            }
        }
    }
}

fn misfit(
    at: usize,
    tensor: &Tensor,
    wanted: &TracedNeed,
    is_plain: bool,
    name: &str,
) -> Option<Misfit> {
    let subject = if is_plain { "its shape is".to_owned() } else { format!("it makes {name}") };
    Misfit::between(at, tensor.shape(), wanted.shape.as_ref()?, &subject, "the config implies")
}

/// The names in memory that the class needs, and that are not among `present`.
fn missing<'a>(trace: &Trace, present: impl Iterator<Item = &'a str>) -> Vec<String> {
    let present: HashSet<&str> = present.collect();
    let mut groups = HashSet::default();
    // By the name of each list, one more than the highest number in it.
    let mut seen = IndexMap::<String, u64>::new();
    let mut filled = HashSet::default();
    for name in &present {
        let (pattern, Some(layer)) = trace.pattern_of(name) else { continue };
        if let Some(TracedNeed { need: Need::With(group), .. }) = trace.tensors.get(&pattern) {
            groups.insert((group, layer));
        }
        let module = trace.filled.iter().find(|module| pattern.starts_with(&format!("{module}.")));
        filled.extend(module.map(|module| (module, layer)));
        let end = seen.entry(list_of(&pattern).to_owned()).or_default();
        *end = layer.saturating_add(1).min(present.len() as u64).max(*end);
    }
    let layers = |pattern: &str| match pattern.contains('*') {
        true => 0..trace.layers_of(pattern).or(seen.get(list_of(pattern)).copied()).unwrap_or(0),
        false => 0..1,
    };
    let mut missing = Vec::new();
    for (pattern, TracedNeed { need, .. }) in &trace.tensors {
        let is_needed = |layer: &u64| match need {
            Need::With(group) => groups.contains(&(group, *layer)),
            need => *need == Need::Always,
        };
        let names =
            layers(pattern).filter(is_needed).map(|layer| pattern.replace('*', &layer.to_string()));
        missing.extend(names.filter(|name| !present.contains(&**name)));
    }
    for module in &trace.filled {
        let empty = layers(module).filter(|layer| !filled.contains(&(module, *layer)));
        missing.extend(empty.map(|layer| module.replace('*', &layer.to_string())));
    }
    missing
}

fn list_of(pattern: &str) -> &str {
    pattern.split_once(".*").map_or(pattern, |(list, _)| list)
}
