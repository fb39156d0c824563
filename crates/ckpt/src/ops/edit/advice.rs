//! What an edit leaves as it was, though the user may expect it to follow.

use foldhash::HashSet;
use indexmap::{IndexMap, IndexSet};

use super::ChangeKind;
use super::plan::Plan;
use crate::arch::names;
use crate::engine::Engine;
use crate::error::{Note, Result};
use crate::layout::{self, File, Revised};
use crate::model::{Entry, Tensor, Value, key};
use crate::ops::agree::agree;
use crate::text::{count, some_of};

/// The ends of the keys that training moves together.
#[rustfmt::skip]
const COUNTERS: &[&str] = &[
    "step", "steps", "global_step", "global_steps", "iteration", "iter_num", "num_updates",
    "global_samples", "consumed_train_samples", "last_batch_iteration", "last_epoch", "_step_count",
    "cur_iter", "base_optimizer_state_step", "epoch",
];

pub fn of(plan: &Plan<'_>, engine: &Engine) -> Result<Vec<Note>> {
    let mut notes = Vec::from_iter(counters_left_behind(plan));
    notes.extend(super::rate::if_unread(plan));
    notes.extend(disagreeing_ranks(plan, engine)?);
    notes.extend(of_weights(plan));
    notes.extend(of_other_files(plan)?);
    let weights: HashSet<&str> = plan.finder.view().iter().map(|entry| &*entry.name).collect();
    let is_a_weight =
        |key: &str| weights.contains(key::split_slice(key).map_or(key, |(name, _)| name));
    let warning_for_key = plan.finder.checkpoint.format().row().warning_for_key;
    let warning = plan.changes.iter().find_map(|change| warning_for_key(&change.key));
    notes.extend(warning.map(Note::warning));
    if plan
        .changes
        .iter()
        .any(|change| change.kind != ChangeKind::Unchanged && is_a_weight(&change.key))
    {
        let rivals = plan.finder.checkpoint.rival_weights()?;
        if !rivals.is_empty() {
            notes.push(Note::warning(format!(
                "the folder also has {}, with the weights as they were",
                some_of(rivals, 3)
            )));
        }
    }
    Ok(notes)
}

fn counters_left_behind(plan: &Plan<'_>) -> Option<Note> {
    let is_related = |key: &str| {
        let file = key.strip_suffix(".pt").and_then(|path| path.rsplit('/').next());
        COUNTERS.iter().any(|end| key::ends_with(file.unwrap_or(key), end))
    };
    plan.assigned.values().find(|(spot, _)| is_related(&spot.key))?;
    let mut left = IndexMap::<String, IndexSet<String>>::new();
    let mut notice = |key: String, value: &Value| {
        let number = value
            .number()
            .map(|number| number.to_string())
            .or_else(|| value.is_array().then(|| value.to_string()));
        if let Some(number) = number {
            left.entry(key::kind(&key)).or_default().insert(number);
        }
    };
    plan.finder.walk(|spot, key, value| {
        // FusedAdam keeps a step in each group, which stays 0 and is never used.
        let is_unused =
            key.contains("param_groups.") && key.ends_with(".step") && value.as_u64() == Some(0);
        if is_related(key) && !is_unused && !plan.is_assigned(&spot()) {
            notice(key.trim_start_matches("optimizer_state_dict.").to_owned(), value);
        }
        true
    });
    let trainer = plan.finder.checkpoint.trainer_state();
    for (key, value) in
        trainer.iter().flat_map(Value::entries).filter(|(key, _)| is_related(&key.as_key()))
    {
        notice(format!("{} in trainer_state.json", key.as_key()), value);
    }
    let listed = left.iter().map(|(key, numbers)| format!("{key} ({})", some_of(numbers, 2)));
    (!left.is_empty())
        .then(|| Note::new(format!("these counters did not follow: {}", some_of(listed, 12))))
}

fn disagreeing_ranks(plan: &Plan<'_>, engine: &Engine) -> Result<Option<Note>> {
    let siblings = plan.finder.checkpoint.sibling_ranks(engine)?;
    let is_same = |a: &Value, b: &Value| {
        agree(a, b) || a.number().is_some_and(|number| Some(number) == b.number())
    };
    let disagrees = |file: &&File| {
        let differs = |(spot, new): &(super::find::Spot, Value)| {
            file.lookup(&plan.finder.stored_key(spot)).is_some_and(|theirs| !is_same(&theirs, new))
        };
        plan.assigned.values().any(differs)
            || plan
                .changes
                .iter()
                .any(|change| !matches!(change.kind, ChangeKind::Set | ChangeKind::Unchanged))
    };
    let others: Vec<&str> = siblings.iter().filter(disagrees).map(File::name).collect();
    Ok((!others.is_empty()).then(|| {
        let folder =
            layout::OpenOptions::default().open_at(&plan.finder.checkpoint.location.parent());
        let how = if folder.is_ok() { "on their folder to change them all" } else { "in each" };
        Note::warning(format!(
            "this file now disagrees with its {}, {}; set the key {how}",
            count(others.len(), "sibling"),
            some_of(&others, 3)
        ))
    }))
}

/// Which of the folder's other files a key was looked for in.
fn of_other_files(plan: &Plan<'_>) -> Result<Option<Note>> {
    let checkpoint = plan.finder.checkpoint;
    let files = &plan.finder.files;
    let searched = &files[checkpoint.files().len()..];
    let others = checkpoint.other_pickles()?;
    let others = (!others.is_empty()).then(|| format!(", but not in {}", some_of(others, 5)));
    Ok((!searched.is_empty()).then(|| {
        let names = some_of(searched.iter().map(|file| file.name()), 5);
        Note::new(format!("keys are also looked for in {names}{}", others.unwrap_or_default()))
    }))
}

/// The copies of overwritten weights that stay as they are.
fn of_weights(plan: &Plan<'_>) -> Vec<Note> {
    // safetensors and DCP store tied weights as copies, with no mark.
    let start = |tensor: &Tensor| {
        let values = tensor.values(0..tensor.element_count().min(64)).ok()?;
        (tensor.shape().len() > 1 && values.iter().any(|value| *value != values[0]))
            .then_some(values)
    };
    let is_set: HashSet<&str> = plan.overwritten.iter().map(|(entry, _)| &*entry.name).collect();
    let may_be_tied = |entry: &&Entry| {
        (names::is_token_embedding(&entry.name) || names::is_head(&entry.name))
            && !is_set.is_empty()
            && !is_set.contains(&*entry.name)
    };
    let candidates = plan.finder.view().iter().filter(may_be_tied);
    let candidates: Vec<_> = candidates.map(|entry| (entry, start(&entry.tensor))).collect();

    let rounded_copy = plan.finder.checkpoint.layout_row().rounded_copy_prefix;
    let note = |(weight, stored_key): &(Entry, String)| {
        if let Some(name) = rounded_copy.and_then(|prefix| stored_key.strip_prefix(prefix)) {
            return Some(Note::warning(format!(
                "only this copy is set, and training resumes from the masters; set {name} to change both"
            )));
        }
        let own = start(&weight.tensor)?;
        let (twin, _) = candidates.iter().find(|(other, start)| {
            other.tensor.shape() == weight.tensor.shape()
                && start.as_ref() == Some(&own)
                && !other.tensor.is_tied_to(&weight.tensor)
        })?;
        Some(Note::warning(format!(
            "{} began with the same values as {}; if the model ties them, both must be set",
            twin.name, weight.name
        )))
    };
    plan.overwritten.iter().filter_map(note).collect()
}

/// A warning for the files that are written with a call that can run code.
pub fn dangers(files: &[&File], revised: &[Revised], is_in_place: bool) -> Option<Note> {
    let mut holders = Vec::new();
    let mut names = IndexSet::new();
    let changed: foldhash::HashMap<&str, _> =
        revised.iter().map(|file| (file.old.file(), &file.revision.dangers)).collect();
    for file in files {
        let dangers = match changed.get(&*file.location.to_string()) {
            None if is_in_place => continue,
            Some(Some(dangers)) => dangers,
            _ => &file.contents.dangers,
        };
        if !dangers.is_empty() {
            holders.push(file.name());
        }
        names.extend(dangers);
    }
    (!holders.is_empty()).then(|| {
        Note::warning(format!(
            "{} keeps a call that can run code when Python loads it: {}",
            some_of(holders, 3),
            some_of(names, 5)
        ))
    })
}
