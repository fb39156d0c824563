//! Finding the save to open in a run's folder.

use crate::error::{Note, Result};
use crate::layout::{File, OpenOptions, ShardName, newest};
use crate::model::Value;
use crate::source::{Listing, Location};
use crate::wording::{Setting, text};

/// It holds an iteration, or `release`.
pub const TRACKER: &str = "latest_checkpointed_iteration.txt";
/// Megatron-Bridge, and Megatron-LM from 0.21, go by this one if it is there.
pub const NEWER_TRACKER: &str = "latest_train_state.pt";
/// The save that has weights alone, from which training starts at iteration 0.
pub const RELEASE: &str = "release";

pub struct ChosenSave {
    pub tag: String,
    pub tags: Vec<String>,
    pub notes: Vec<Note>,
}

fn iteration_of(tag: &str) -> Option<u64> {
    tag.strip_prefix("iter_")?.parse().ok()
}

pub fn is_a_tag(name: &str) -> bool {
    name == RELEASE || iteration_of(name).is_some()
}

/// The folder that an iteration stands for. Any other word stands for itself.
fn tag_for(word: &str) -> String {
    word.parse::<u64>().map_or_else(|_| word.to_owned(), |number| format!("iter_{number:07}"))
}

pub fn pointers(tag: &str) -> Vec<(&'static str, Option<String>)> {
    let word = iteration_of(tag).map_or_else(|| tag.to_owned(), |number| number.to_string());
    vec![(TRACKER, Some(word)), (NEWER_TRACKER, None)]
}

/// `None` if `folder` is not a run of Megatron's.
pub fn find(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<ChosenSave>> {
    let mut tags: Vec<String> =
        listing.folders.iter().filter(|name| is_a_tag(name)).cloned().collect();
    let trackers = [NEWER_TRACKER, TRACKER].into_iter().filter(|name| listing.has_file(name));
    let trackers: Vec<&str> = trackers.collect();
    // Other frameworks have taken over the tracker, for folders or files of their own.
    let is_a_model =
        |name: &String| ShardName::parse(name).format.is_some() && name != NEWER_TRACKER;
    let has_other_saves = listing.files.iter().any(is_a_model)
        || !listing.folders.is_empty() && !listing.has_file(NEWER_TRACKER);
    if trackers.is_empty() || tags.is_empty() && has_other_saves {
        return Ok(None);
    }

    tags.sort_by_key(|tag| iteration_of(tag));
    if let Some(tag) = wanted(options) {
        if !tags.contains(&tag) {
            return Err(newest::no_such_save(&tag, &tags, None));
        }
        return Ok(Some(ChosenSave { tag, tags, notes: Vec::new() }));
    }
    let tag = named_by(folder, trackers[0])
        .map_err(|error| error.with_help(text!("choose a save with {}", Setting::Tag)))?;
    if !tags.contains(&tag) {
        return Err(newest::no_such_save(&tag, &tags, Some(&folder.join(trackers[0]))));
    }
    let mut notes = newest::passed_over(&tag, &tags);
    if let Some(Ok(other)) = trackers.get(1).map(|older| named_by(folder, older))
        && other != tag
    {
        notes.push(Note::warning(format!(
            "{NEWER_TRACKER} names {tag}, and Megatron goes by it, but {TRACKER} names {other}"
        )));
    }
    Ok(Some(ChosenSave { tag, tags, notes }))
}

/// The save that `tracker` names. See `read_metadata` and `_load_base_checkpoint` in
/// `megatron/training/checkpointing.py` of Megatron-LM 0.21.
pub fn named_by(folder: &Location, tracker: &str) -> Result<String> {
    if tracker == TRACKER {
        return Ok(tag_for(&folder.join(TRACKER).read_line()?));
    }
    let file = File::open_in(folder, tracker)?;
    let state = file.root();
    let flag = |value: &Value| match value.as_tensor() {
        Some(tensor) if tensor.element_count() == 1 => Some(tensor.values(0..1).ok()?[0].into()),
        _ => Some(value.clone()),
    };
    if let Some(Value::Bool(true)) = state.child("release").and_then(flag) {
        return Ok(RELEASE.to_owned());
    }
    let step = state.child("step").and_then(Value::counter);
    step.map(|step| tag_for(&step.to_string())).ok_or_else(|| file.damaged("it has no step"))
}

/// The save that the user has asked for, by its folder or its iteration.
pub fn wanted(options: &OpenOptions) -> Option<String> {
    options.tag.as_ref().map(|word| tag_for(word.trim_end_matches('/')))
}
