//! The plain values of two checkpoints, where they are of a kind that can be compared.

use serde::Serialize;

use super::{DiffOptions, Side, settings};
use crate::error::Note;
use crate::layout::Checkpoint;
use crate::model::{Value, key};
use crate::ops::agree::agree;
use crate::ops::metadata::{Values, leaves, stored};
use crate::transform::quantized::CONFIG_KEYS;

/// What describes a file or its export, and not the model.
const OF_THE_FILE: &[&str] = &["__metadata__.format", "__metadata__.ckpt", "ckpt.pad", "split"];
const OF_THE_EXPORT: &[&str] = &["dtype", "torch_dtype", "transformers_version", "_name_or_path"];

/// A plain value that differs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ValueChange {
    /// Its key. One of the config starts with `config.`.
    pub key: String,
    /// The value in the first checkpoint, if that has the key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub a: Option<Value>,
    /// The value in the second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub b: Option<Value>,
}

pub fn changes(
    sides: &[Side<'_>; 2],
    options: &DiffOptions,
    notes: &mut Vec<Note>,
) -> Vec<ValueChange> {
    if sides.iter().any(|side| side.is_translated) {
        return settings::changes(sides, notes);
    }
    let entries = sides.each_ref().map(|side| &side.entries);
    let sides = sides.each_ref().map(|side| side.checkpoint);
    let kinds = sides.map(|side| {
        let row = side.layout_row();
        // Sharding changes nothing of what the files say.
        let is_one_plain_model = row.is_one_file || row.is_shards;
        (side.format(), (!is_one_plain_model).then(|| side.layout()))
    });
    let is_of_the_file = |key: &str| {
        OF_THE_FILE.iter().any(|start| key == *start || key::under(key, start).is_some())
    };
    let mut stored = [0, 1].map(|at| stored(sides[at], entries[at]));
    stored.iter_mut().for_each(|values| values.retain(|key, _| !is_of_the_file(key)));
    let mut changes = Vec::new();
    // An export has none of its source's counters, and that is no difference between the models.
    if kinds[0] == kinds[1] && stored.iter().all(|values| !values.is_empty()) {
        changes = differences(stored);
    } else if stored.iter().any(|values| !values.is_empty()) {
        notes.push(Note::new("the metadata in the files is not compared, since they are of different kinds or only one has any"));
    }

    let is_corrected = sides.iter().any(|side| side.assembly.real_class().is_some());
    let counts = |key: &str| {
        let is_moot = options.scope.dequantize
            && key.split('.').any(|part| CONFIG_KEYS.contains(&part))
            || is_corrected && key == "architectures";
        !is_moot && !OF_THE_EXPORT.iter().any(|end| key::ends_with(key, end))
    };
    let unread = sides.iter().filter_map(|side| side.config().err());
    notes.extend(
        unread.map(|error| Note::warning(format!("the configs are not compared: {error}"))),
    );
    if let [Ok(Some(a)), Ok(Some(b))] = sides.map(Checkpoint::config) {
        let values = |config| {
            leaves(config)
                .into_iter()
                .filter(|(key, _)| counts(key))
                .map(|(key, value)| (key::join("config", &key), value))
                .collect()
        };
        changes.extend(differences([values(a), values(b)]));
    }
    changes
}

fn differences([a, mut b]: [Values; 2]) -> Vec<ValueChange> {
    let mut changes = Vec::new();
    for (key, a) in a {
        let b = b.swap_remove(&key);
        if !b.as_ref().is_some_and(|b| agree(&a, b)) {
            changes.push(ValueChange { key, a: Some(a), b });
        }
    }
    b.sort_keys();
    changes.extend(b.into_iter().map(|(key, b)| ValueChange { key, a: None, b: Some(b) }));
    changes
}
