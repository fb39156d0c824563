//! What a tokenizer's files say of its special tokens, its size and its chat template.

use indexmap::IndexMap;

use crate::model::Value;

pub const SETTINGS: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const WHOLE: &str = "tokenizer.json";
pub const SENTENCEPIECE: &str = "tokenizer.model";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const VOCABULARY: &str = "vocab.json";
pub const MERGES: &str = "merges.txt";
pub const WORD_PIECES: &str = "vocab.txt";
/// The files that a [`FolderTokenizer`] is read from.
pub const JSON_FILES: [&str; 5] = [SETTINGS, SPECIAL_TOKENS, WHOLE, ADDED_TOKENS, VOCABULARY];
/// A chat template in either of these overrules one in [`SETTINGS`].
pub const TEMPLATE: &str = "chat_template.jinja";
pub const PROCESSORS_TEMPLATE: &str = "chat_template.json";
/// The folder of the templates that are not the default one.
pub const MORE_TEMPLATES: &str = "additional_chat_templates";

/// The special tokens whose ids a model's config repeats, as `eos_token_id` and so on.
const SPECIAL: [&str; 3] = ["bos_token", "eos_token", "pad_token"];

/// Whether a file of a model's folder holds tokens.
pub fn is_vocabulary(name: &str) -> bool {
    let ends = [".model", ".spm", ".tiktoken", ".codes"];
    let is_named_so = [WHOLE, "tekken.json", MERGES, "dict.txt"].contains(&name)
        || name.starts_with("vocab.")
        || ends.iter().any(|end| name.ends_with(end));
    is_named_so && !name.contains('/')
}

pub fn is_template(name: &str) -> bool {
    [TEMPLATE, PROCESSORS_TEMPLATE].contains(&name) || name.starts_with(MORE_TEMPLATES)
}

/// Whether a file of a model's folder is its tokenizer's.
pub fn is_file_of_one(name: &str) -> bool {
    JSON_FILES.contains(&name) || is_vocabulary(name) || is_template(name)
}

#[derive(Default, PartialEq)]
pub struct FolderTokenizer {
    /// Each of those special tokens that it has, with its text, and its id if a JSON file gives that.
    pub special: IndexMap<&'static str, (String, Option<u64>)>,
    /// One more than the highest id in its JSON files.
    pub size: u64,
    /// The tokens that were added to its vocabulary.
    added: Vec<String>,
    pub template: Option<String>,
}

impl FolderTokenizer {
    /// `files` are those of [`JSON_FILES`] that it has.
    pub fn of(files: &IndexMap<&str, Value>, template: Option<String>) -> Self {
        let at = |file: &str, path: &str| files.get(file)?.at(path);
        let added = at(WHOLE, "added_tokens").and_then(Value::as_list).unwrap_or_default();
        let special = |name: &'static str| {
            let text = special_token(files, name)?;
            let id = tokens(files).find(|(own, _)| *own == text).map(|(_, id)| id);
            Some((name, (text.to_owned(), id)))
        };
        Self {
            special: SPECIAL.into_iter().filter_map(special).collect(),
            added: added.iter().filter_map(text_of).map(str::to_owned).collect(),
            size: tokens(files).map(|(_, id)| id.saturating_add(1)).max().unwrap_or(0),
            template,
        }
    }
}

/// Each token of the JSON files, with its id. A token may come more than once.
pub fn tokens<'a>(files: &'a IndexMap<&str, Value>) -> impl Iterator<Item = (&'a str, u64)> {
    let at = |file: &str, path: &str| files.get(file)?.at(path);
    let added = at(WHOLE, "added_tokens").and_then(Value::as_list).unwrap_or_default();
    let listed =
        added.iter().filter_map(|token| Some((text_of(token)?, token.child("id")?.as_u64()?)));
    let by_id = at(SETTINGS, "added_tokens_decoder").map(Value::entries).unwrap_or_default();
    let by_id =
        by_id.iter().filter_map(|(id, token)| Some((text_of(token)?, id.as_str()?.parse().ok()?)));
    let maps = [files.get(ADDED_TOKENS), at(WHOLE, "model.vocab"), files.get(VOCABULARY)];
    let by_text = maps.into_iter().flatten().flat_map(Value::entries);
    let by_text = by_text.filter_map(|(text, id)| Some((text.as_str()?, id.as_u64()?)));
    // A unigram model lists its tokens with their scores.
    let scored = at(WHOLE, "model.vocab").and_then(Value::as_list).unwrap_or_default();
    let scored =
        scored.iter().zip(0..).filter_map(|(pair, id)| Some((pair.child("0")?.as_str()?, id)));
    listed.chain(by_id).chain(by_text).chain(scored)
}

/// A token is its text, or an object with it.
pub fn text_of(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token.child("content")?.as_str())
}

/// The default chat template in a tokenizer's or a processor's settings.
pub fn template_in(settings: &Value) -> Option<&str> {
    let stated = settings.child("chat_template")?;
    let is_default =
        |named: &&Value| named.child("name").and_then(Value::as_str) == Some("default");
    stated
        .as_str()
        .or_else(|| stated.as_list()?.iter().find(is_default)?.child("template")?.as_str())
}

/// The other templates in a tokenizer's settings, each with its name.
pub fn named_templates_in(settings: &Value) -> impl Iterator<Item = (&str, &str)> {
    let listed = settings.child("chat_template").and_then(Value::as_list).unwrap_or_default();
    let named = listed
        .iter()
        .filter_map(|it| Some((it.child("name")?.as_str()?, it.child("template")?.as_str()?)));
    named.filter(|(name, _)| *name != "default")
}

/// The text of `eos_token` or the like. transformers passes over the older file if the settings list the added tokens.
pub fn special_token<'a>(files: &'a IndexMap<&str, Value>, name: &str) -> Option<&'a str> {
    let is_newer = files
        .get(SETTINGS)
        .is_some_and(|settings| settings.child("added_tokens_decoder").is_some());
    let order: &[&str] = if is_newer { &[SETTINGS] } else { &[SPECIAL_TOKENS, SETTINGS] };
    order.iter().find_map(|file| text_of(files.get(file)?.child(name)?))
}
