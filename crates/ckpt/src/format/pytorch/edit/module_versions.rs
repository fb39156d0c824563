//! A state dict's `_metadata` has the version of each module, under the module's name.
//! `load_state_dict` reads keys by it, so it must follow them when they are renamed.

use ckpt_pickle::Node;
use indexmap::IndexMap;

use super::route::{Edge, Route};
use super::splice::Splice;
use super::values::Maker;
use crate::error::Result;
use crate::model::edit::{Action, Edit};
use crate::model::{Value, key};

/// The changes to `_metadata` that the renames among `edits` call for.
pub fn follow(maker: &mut Maker<'_>, root: &Value, edits: &[Edit]) -> Result<Vec<(Route, Splice)>> {
    let mut renames = IndexMap::<&[usize], IndexMap<usize, &str>>::new();
    for edit in edits {
        if let (Action::Rename(Value::Str(new)), Some((&at, parent))) =
            (&edit.action, edit.path.split_last())
        {
            renames.entry(parent).or_default().insert(at, new);
        }
    }
    let mut changes = Vec::new();
    for (path, renamed) in renames {
        let (dict, member) = maker.router.find(maker.router.graph.root(), path)?;
        let Some((table, route)) = maker.router.module_versions(dict) else { continue };
        let entries = root.follow(path).map(Value::entries).unwrap_or_default();
        let names = entries.iter().enumerate().filter_map(|(at, (old, _))| {
            Some((old.as_str()?, renamed.get(&at).copied().or(old.as_str())?))
        });
        let moves = moved_modules(names);
        let graph = maker.router.graph;
        let pairs = match &graph[table] {
            Node::Dict(items) => items,
            Node::Object(object) => &object.items,
            _ => continue,
        };
        let modules = pairs.iter().map(|&(name, _)| graph.text(name).unwrap_or_default());
        let new_names: Vec<Option<Vec<String>>> =
            modules.clone().map(|module| new_names(module, &moves)).collect();
        let taken: foldhash::HashSet<&str> =
            new_names.iter().flatten().flatten().map(String::as_str).collect();
        let route = [member.value, route].concat();
        for (at, (module, names)) in modules.zip(&new_names).enumerate() {
            if names.is_some() || taken.contains(module) {
                changes.push(([&route[..], &[Edge::Value(at)]].concat(), Splice::Remove));
            }
            for name in names.iter().flatten() {
                let insert = Splice::Insert(maker.plain(&Value::text(name))?, pairs[at].1);
                changes.push((route.clone(), insert));
            }
        }
    }
    Ok(changes)
}

type Moves<'a> = foldhash::HashMap<&'a str, indexmap::IndexSet<&'a str>>;

/// For each module, where its keys have gone with the rest of their names unchanged.
fn moved_modules<'a>(names: impl Iterator<Item = (&'a str, &'a str)>) -> Moves<'a> {
    let mut moves = Moves::default();
    for (old, new) in names {
        for (at, _) in old.match_indices('.').filter(|(at, _)| key::ends_with(new, &old[at + 1..]))
        {
            let to = &new[..new.len().saturating_sub(old.len() - at)];
            moves.entry(&old[..at]).or_default().insert(to);
        }
    }
    moves
}

/// `None` if the module stays as it is. One with no keys, such as a ReLU, goes with its parent.
fn new_names(module: &str, moves: &Moves<'_>) -> Option<Vec<String>> {
    let mut ends = [module.len()].into_iter().chain(module.rmatch_indices('.').map(|(at, _)| at));
    let (end, places) = ends.find_map(|end| Some((end, moves.get(&module[..end])?)))?;
    let rest = module[end..].trim_start_matches('.');
    let names: Vec<String> = places.iter().map(|place| key::join(place, rest)).collect();
    (names != [module]).then_some(names)
}
