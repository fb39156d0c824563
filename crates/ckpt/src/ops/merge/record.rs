//! How an output was made, as the JSON that its metadata keep.
//!
//! It is stored: add fields, and change none.

use std::path::Path;

use serde_json::{Value as Json, json};

use crate::model::Value;
use crate::source::url::{self, display_path};

const VERSION: u64 = 1;
/// The keys of a recipe whose text may name a model.
const MODEL_KEYS: &[&str] = &["model", "base_model", "lora", "path", "source", "tokenizer_source"];

pub fn of_merge(recipe: &Value, seed: Option<u64>) -> String {
    let mut record = json!({"version": VERSION, "command": "merge", "recipe": recipe});
    shorten_paths(&mut record["recipe"]);
    if let Some(seed) = seed {
        record["seed"] = seed.into();
    }
    record.to_string()
}

pub fn of_extraction(base: &Path, tuned: &Path, rank: u64) -> String {
    let [base, tuned] = [base, tuned].map(public_name);
    json!({"version": VERSION, "command": "extract-lora", "base": base, "tuned": tuned, "rank": rank}).to_string()
}

fn shorten_paths(json: &mut Json) {
    match json {
        Json::Array(items) => items.iter_mut().for_each(shorten_paths),
        Json::Object(fields) => {
            for (key, value) in fields {
                match value {
                    Json::String(text) if MODEL_KEYS.contains(&&**key) => {
                        let is_a_url = url::split(Path::new(&text)).is_some();
                        let parts = text.splitn(if is_a_url { 1 } else { 2 }, '+');
                        *text =
                            Vec::from_iter(parts.map(|it| public_name(Path::new(it)))).join("+");
                    }
                    _ => shorten_paths(value),
                }
            }
        }
        _ => {}
    }
}

/// An output is passed on, so it keeps no password, and only the last two parts of an absolute path.
fn public_name(path: &Path) -> String {
    if !path.is_absolute() {
        return display_path(path).trim_end_matches('/').to_owned();
    }
    let parts = Vec::from_iter(path.iter().skip(1).map(|part| part.to_string_lossy()));
    parts[parts.len().saturating_sub(2)..].join("/")
}
