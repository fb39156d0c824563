//! The source's metadata, as the strings that safetensors can hold.

use crate::error::Note;
use crate::format::safetensors::{ALIASES, METADATA, Metadata};
use crate::layout::File;
use crate::model::Value;
use crate::text::some_of;

/// Every file's `__metadata__`, and the plain values at the top of the first: a GGUF's keys, or
/// a training checkpoint's counters. What is not a string is written as JSON.
pub fn carried<'a>(files: impl Iterator<Item = &'a File>, notes: &mut Vec<Note>) -> Metadata {
    let (mut metadata, mut disputed) = (Metadata::new(), indexmap::IndexSet::new());
    for (at, file) in files.enumerate() {
        let own = file.root().child(METADATA).map(Value::entries).unwrap_or_default();
        let top = file
            .root()
            .entries()
            .iter()
            .filter(|(key, _)| at == 0 && key.as_str().is_some_and(|key| key != "format"));
        for (key, text) in
            own.iter().chain(top).filter_map(|(key, value)| Some((key.as_key(), text(value)?)))
        {
            if key != ALIASES
                && *metadata.entry(key.to_string()).or_insert_with(|| text.clone()) != text
            {
                disputed.insert(key.into_owned());
            }
        }
    }
    if !disputed.is_empty() {
        notes.push(Note::new(format!(
            "the files' metadata differs in {}; the first file's is kept",
            some_of(&disputed, 3)
        )));
    }
    // transformers refuses a file that does not name its framework.
    metadata.entry("format".to_owned()).or_insert_with(|| "pt".to_owned());
    metadata
}

fn text(value: &Value) -> Option<String> {
    fn is_plain(value: &Value) -> bool {
        match value {
            Value::List(items) => {
                items.iter().all(|item| matches!(item, Value::Bytes(_)) || is_plain(item))
            }
            _ => !matches!(
                value,
                Value::None | Value::Map(_) | Value::Tensor(_) | Value::Bytes(_) | Value::Cycle
            ),
        }
    }
    match value {
        Value::Str(text) | Value::Symbol(text) => Some(text.to_string()),
        _ => is_plain(value).then(|| serde_json::to_string(value).ok())?,
    }
}
