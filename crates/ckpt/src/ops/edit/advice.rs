//! What an edit leaves as it was, though the user may expect it to follow.

use indexmap::{IndexMap, IndexSet};

use super::ChangeKind;
use super::find::Finder;
use super::plan::Plan;
use crate::engine::Engine;
use crate::error::{Note, Result};
use crate::layout::{File, Layout, Revised};
use crate::model::{Entry, Tensor, Value, key};
use crate::ops::get::agree;
use crate::text::{count, some_of};

/// The ends of keys that training moves together, each set with what it is called.
#[rustfmt::skip]
const RELATED: &[(&str, &[&str])] = &[
    ("counters", &[
        "step", "steps", "global_step", "global_steps", "iteration", "iter_num", "num_updates",
        "global_samples", "consumed_train_samples", "last_batch_iteration", "last_epoch", "_step_count",
        "cur_iter", "base_optimizer_state_step", "epoch",
    ]),
    ("learning rates, from which a scheduler sets it again,", &["lr", "initial_lr", "base_lrs", "_last_lr", "warmup_max_lr"]),
];

pub fn of(plan: &Plan<'_>, engine: &Engine) -> Result<Vec<Note>> {
    let mut notes: Vec<Note> =
        RELATED.iter().filter_map(|(name, ends)| left_behind(plan, name, ends)).collect();
    notes.extend(disagreeing_ranks(plan, engine)?);
    let is_a_weight = |key: &str| {
        plan.finder
            .view()
            .iter()
            .any(|entry| entry.name == key::split_slice(key).map_or(key, |(name, _)| name))
    };
    if plan
        .changes
        .iter()
        .any(|change| change.kind != ChangeKind::Unchanged && is_a_weight(&change.key))
    {
        let rivals = plan.finder.checkpoint.rival_weights()?;
        notes.extend((!rivals.is_empty()).then(|| {
            Note::warning(format!(
                "the folder also has {}, with the weights as they were",
                some_of(rivals, 3)
            ))
        }));
    }
    Ok(notes)
}

fn left_behind(plan: &Plan<'_>, name: &str, ends: &[&str]) -> Option<Note> {
    let is_related = |key: &str| ends.iter().any(|end| key::ends_with(key, end));
    plan.assigned.values().find(|(place, _)| is_related(&place.key))?;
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
    plan.finder.walk(|place, key, value| {
        // FusedAdam keeps a step in each group, which stays 0 and is never used.
        let is_unused =
            key.contains("param_groups.") && key.ends_with(".step") && value.as_u64() == Some(0);
        if is_related(key) && !is_unused && !plan.is_assigned(&place()) {
            notice(key.trim_start_matches("optimizer_state_dict.").to_owned(), value);
        }
        true
    });
    let trainer = plan.finder.checkpoint.components()[0].json("trainer_state.json").ok().flatten();
    for (key, value) in
        trainer.iter().flat_map(Value::entries).filter(|(key, _)| is_related(&key.as_key()))
    {
        notice(format!("{} in trainer_state.json", key.as_key()), value);
    }
    let listed = left.iter().map(|(key, numbers)| format!("{key} ({})", some_of(numbers, 2)));
    (!left.is_empty())
        .then(|| Note::new(format!("these {name} did not follow: {}", some_of(listed, 12))))
}

fn disagreeing_ranks(plan: &Plan<'_>, engine: &Engine) -> Result<Option<Note>> {
    let siblings = plan.finder.checkpoint.sibling_ranks(engine)?;
    let is_same = |a: &Value, b: &Value| {
        agree(a, b) || a.number().is_some_and(|number| Some(number) == b.number())
    };
    let disagrees = |file: &&File| {
        let differs = |(place, new): &(super::find::Place, Value)| {
            file.lookup(&plan.finder.stored_key(place)).is_some_and(|theirs| !is_same(&theirs, new))
        };
        plan.assigned.values().any(differs)
            || plan
                .changes
                .iter()
                .any(|change| !matches!(change.kind, ChangeKind::Set | ChangeKind::Unchanged))
    };
    let others: Vec<&str> = siblings.iter().filter(disagrees).map(File::name).collect();
    Ok((!others.is_empty()).then(|| {
        Note::warning(format!(
            "this file now disagrees with its {}, {}; set the key on their folder to change them all",
            count(others.len(), "sibling"),
            some_of(&others, 3)
        ))
    }))
}

/// For a tensor that is about to be overwritten. `stored_key` is its key in its file, if it has one.
pub fn of_weight(finder: &Finder<'_>, weight: &Entry, stored_key: &str) -> Option<Note> {
    if finder.checkpoint.layout() == Layout::DeepSpeed && stored_key.starts_with("module.") {
        let name = &stored_key["module.".len()..];
        return Some(Note::warning(format!(
            "only this copy is set, and training resumes from the masters; set {name} to change both"
        )));
    }
    // safetensors and DCP store tied weights as copies, with no mark.
    let start = |tensor: &Tensor| tensor.values(0..tensor.element_count().min(64)).ok();
    let own = start(&weight.tensor).filter(|values| {
        weight.tensor.shape().len() > 1 && values.iter().any(|value| *value != values[0])
    })?;
    let is_a_copy = |other: &&Entry| {
        other.name != weight.name
            && other.tensor.shape() == weight.tensor.shape()
            && !other.tensor.is_tied_to(&weight.tensor)
            && ["embed", "head", "wte", "output"].iter().any(|part| other.name.contains(part))
            && start(&other.tensor).as_ref() == Some(&own)
    };
    let twin = finder.view().iter().find(is_a_copy)?;
    Some(Note::warning(format!(
        "{} began with the same values as {}; if the model ties them, both must be set",
        twin.name, weight.name
    )))
}

/// A warning for the files that are written with a call that can run code.
pub fn dangers(files: &[&File], revised: &[Revised], is_in_place: bool) -> Option<Note> {
    let (mut holders, mut names) = (Vec::new(), IndexSet::new());
    let changed: foldhash::HashMap<&str, _> =
        revised.iter().map(|file| (file.old.file(), &file.revision.dangers)).collect();
    for file in files {
        let dangers = match changed.get(&*file.location.to_string()) {
            None if is_in_place => continue,
            Some(Some(dangers)) => dangers,
            _ => &file.contents.dangers,
        };
        holders.extend((!dangers.is_empty()).then(|| file.name()));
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
