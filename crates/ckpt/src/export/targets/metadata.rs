//! The source's metadata, as strings.

use super::Target;
use crate::error::Note;
use crate::format::safetensors::ALIASES;
use crate::format::writer::Metadata;
use crate::layout::File;
use crate::model::Value;
use crate::text::some_of;
use crate::transform::quantized;

/// What describes the file that it was in, and would be untrue of another.
const OF_THEIR_FILE: [&str; 3] = [ALIASES, "DCP_SHARDING_INFO", "DCP_VERSION"];

/// The key of the record of how a merge or an adapter was made.
pub const RECORD: &str = "ckpt.origin";

/// The metadata of all `files`. What is not a string is written as JSON.
pub fn carried<'a>(
    target: &Target<'_>,
    files: impl Iterator<Item = &'a File>,
    notes: &mut Vec<Note>,
) -> Metadata {
    if let Some(given) = target.metadata {
        return given.clone();
    }
    let mut metadata = Metadata::new();
    let mut disputed = indexmap::IndexSet::new();
    let text = |value: &Value| {
        value.as_str().map(str::to_owned).or_else(|| serde_json::to_string(value).ok())
    };
    for file in files {
        for (key, text) in
            file.contents.metadata().filter_map(|(key, value)| Some((key.as_key(), text(value)?)))
        {
            let is_stale = OF_THEIR_FILE.contains(&&*key)
                || target.is_dequantized && key == quantized::METADATA_KEY;
            if !is_stale && *metadata.entry(key.to_string()).or_insert_with(|| text.clone()) != text
            {
                disputed.insert(key.into_owned());
            }
        }
    }
    metadata.extend(target.record.map(|record| (RECORD.to_owned(), record.to_owned())));
    if !disputed.is_empty() {
        notes.push(Note::new(format!(
            "the files' metadata differs in {}; the first file's is kept",
            some_of(&disputed, 3)
        )));
    }
    metadata
}
