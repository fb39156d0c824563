//! Deleting and renaming.

use foldhash::HashMap;

use super::ChangeKind;
use super::find::{Referent, Spot};
use super::plan::{Plan, key_in};
use crate::error::{Error, ErrorKind, Result};
use crate::model::edit::Action;
use crate::model::{Pattern, Patterns, Value, key};
use crate::transform::rename::Rename;
use crate::wording::{Setting, text};

pub fn delete(plan: &mut Plan<'_>, patterns: &Patterns) -> Result<()> {
    let finder = plan.finder;
    for (text, matching) in patterns.each() {
        let exact = finder.exactly(text);
        let pattern = Pattern::new(text, matching, !exact.is_empty())?;
        let (mut targets, left) = finder.matching(|name| pattern.matches(name));
        plan.notes.extend(left);
        // A quoted key, or a position in a list, is none that a search spells out.
        if targets.is_empty() && !text.is_empty() {
            targets = exact;
        }
        if targets.is_empty() {
            return Err(finder.unknown(text, true));
        }
        for target in targets {
            let spot = stored(target, "deleted")?;
            if !plan.is_removed(spot.file, &spot.path) {
                plan.edit(&spot, Action::Remove);
                plan.report(
                    ChangeKind::Delete,
                    &spot.key,
                    Some(spot.file),
                    Some(&spot.value),
                    None,
                );
            }
        }
    }
    Ok(())
}

fn stored(target: Referent, done: &str) -> Result<Spot> {
    match target {
        Referent::Stored(spot) => Ok(spot),
        Referent::Assembled(entry) => Err(Error::unsupported(format!(
            "no file stores it under this name, so it cannot be {done}"
        ))
        .at_key(&entry.name)
        .with_help(text!(
            "`ckpt convert` exports with {} and {}; {} edits the files' own keys",
            Setting::Exclude,
            Setting::Rename,
            Setting::View.to("stored")
        ))),
    }
}

/// A rule is for the names in the view if it matches any, and otherwise for what is stored.
pub fn rename(plan: &mut Plan<'_>, rules: &[Rename]) -> Result<()> {
    let finder = plan.finder;
    let mut names: Vec<String> = finder.view().iter().map(|entry| entry.name.clone()).collect();
    let apply = |rule: &&Rename| {
        names.iter_mut().filter_map(|name| rule.apply(name).map(|new| *name = new)).count() > 0
    };
    let (for_view, mut for_stored): (Vec<&Rename>, Vec<_>) = rules.iter().partition(apply);

    let renamed = finder.view().iter().zip(&names).filter(|(entry, name)| entry.name != **name);
    let spots = renamed
        .map(|(entry, name)| Ok((stored(finder.target(entry), "renamed")?, name)))
        .collect::<Result<Vec<_>>>()?;
    let own_part = |(spot, name): &(Spot, &String)| {
        let last = own_key(plan, spot);
        Some(name.strip_prefix(spot.key.strip_suffix(&*last).unwrap_or(""))?.to_owned())
    };
    match spots.iter().map(own_part).collect::<Option<Vec<String>>>() {
        Some(parts) => spots
            .iter()
            .zip(parts)
            .try_for_each(|((spot, name), part)| give_name(plan, spot, &part, name))?,
        // The part that changes is the key of a container.
        None => for_stored.splice(0..0, for_view).for_each(drop),
    }
    if for_stored.is_empty() { Ok(()) } else { rename_stored(plan, &for_stored) }
}

fn rename_stored(plan: &mut Plan<'_>, rules: &[&Rename]) -> Result<()> {
    let mut matched = vec![false; rules.len()];
    let mut spots = Vec::new();
    plan.finder.walk(|spot, key, _| {
        let apply = |name: String, (rule, matched): (&&Rename, &mut bool)| {
            rule.apply(&name).inspect(|_| *matched = true).unwrap_or(name)
        };
        let new = rules.iter().zip(&mut matched).fold(key.to_owned(), apply);
        if new != key {
            spots.push((spot(), new));
        }
        true
    });
    if let Some((rule, _)) = rules.iter().zip(matched).find(|(_, matched)| !matched) {
        return Err(Error::new(
            ErrorKind::NoMatch,
            text!("{} matches no name", Setting::Rename.to_pattern(rule.pattern())),
        ));
    }
    let new_keys: HashMap<(usize, &[usize]), &String> =
        spots.iter().map(|(spot, new)| ((spot.file, &spot.path[..]), new)).collect();
    for (spot, new) in &spots {
        let last = own_key(plan, spot);
        let old_parent = spot.key.strip_suffix(&*last).unwrap_or("");
        let new_parent =
            new_keys.get(&(spot.file, &spot.path[..spot.path.len().saturating_sub(1)]));
        let part = new_parent
            .and_then(|parent| key::under(new, parent))
            .or_else(|| new.strip_prefix(old_parent));
        let part = part.ok_or_else(|| {
            let parent = old_parent.trim_end_matches('.');
            Error::unsupported(format!("as {new} it would have to move out of {parent}"))
                .at_key(&spot.key)
                .with_help(format!(
                    "rename that as a whole, with '^{}$=>NAME'",
                    regex::escape(parent)
                ))
        })?;
        if part != last {
            give_name(plan, spot, part, new)?;
        }
    }
    Ok(())
}

/// The last step of the place's key.
fn own_key(plan: &Plan<'_>, spot: &Spot) -> String {
    let (parent, last) = spot.path.split_at(spot.path.len().saturating_sub(1));
    plan.finder.files[spot.file]
        .root()
        .follow(parent)
        .map(|parent| key::at(parent, last))
        .unwrap_or_default()
}

fn give_name(plan: &mut Plan<'_>, spot: &Spot, part: &str, full: &str) -> Result<()> {
    if plan.is_removed(spot.file, &spot.path) {
        return Ok(());
    }
    let parent = spot
        .path
        .split_last()
        .and_then(|(_, parent)| plan.finder.files[spot.file].root().follow(parent));
    let map = parent.filter(|parent| matches!(parent, Value::Map(_)) && !part.is_empty());
    let map = map
        .ok_or_else(|| Error::invalid(format!("it cannot be named {full:?}")).at_key(&spot.key))?;
    plan.edit(spot, Action::Rename(key_in(map, part)));
    plan.report(ChangeKind::Rename, &spot.key, Some(spot.file), None, Some(&Value::text(full)));
    Ok(())
}
