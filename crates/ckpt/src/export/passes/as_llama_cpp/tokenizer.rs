//! Reading a tokenizer's files for a GGUF, each once, and only those that count.

use indexmap::IndexMap;

use crate::arch::llama_cpp::{self, Keys, TokenizerFiles, older_files};
use crate::arch::{Config, tokenizer};
use crate::error::{Note, Result};
use crate::export::side_files::SideFiles;
use crate::format::json;
use crate::model::Value;

/// Adds its keys, for a model whose embedding has `rows`.
pub fn add(
    keys: &mut Keys,
    files: &SideFiles,
    generation: Option<&Value>,
    config: &Config,
    rows: u64,
) -> Result<Vec<Note>> {
    let mut json = IndexMap::new();
    for name in tokenizer::JSON_FILES.into_iter().filter(|name| *name != tokenizer::VOCABULARY) {
        json.extend(files.json(name)?.map(|root| (name, root)));
    }
    let pieces = files.open(tokenizer::SENTENCEPIECE)?.map(|file| file.to_vec()).transpose()?;
    if pieces.is_none()
        && !json.contains_key(tokenizer::WHOLE)
        && let Some(whole) = from_older_files(files, &json)?
    {
        json.insert(tokenizer::WHOLE, whole);
    }
    let templates = &chat_templates(files, json.get(tokenizer::SETTINGS))?;
    let files =
        TokenizerFiles { json: &json, sentencepiece: pieces.as_deref(), templates, generation };
    llama_cpp::add_tokenizer(keys, &files, config, rows)
}

fn from_older_files(files: &SideFiles, json: &IndexMap<&str, Value>) -> Result<Option<Value>> {
    match files.json(tokenizer::VOCABULARY)?.zip(files.text(tokenizer::MERGES)?) {
        Some((vocabulary, merges)) => older_files::byte_level(json, vocabulary, &merges).map(Some),
        None => {
            let lines = files.text(tokenizer::WORD_PIECES)?;
            lines.map(|lines| older_files::word_piece(json, &lines)).transpose()
        }
    }
}

/// By their names. The default one's is empty.
fn chat_templates(files: &SideFiles, settings: Option<&Value>) -> Result<IndexMap<String, String>> {
    let default = match files.has(tokenizer::TEMPLATE) || files.has(tokenizer::PROCESSORS_TEMPLATE)
    {
        true => files.template()?,
        false => settings.and_then(tokenizer::template_in).map(str::to_owned),
    };
    let mut templates = IndexMap::from_iter(default.map(|template| (String::new(), template)));
    for (name, template) in settings.into_iter().flat_map(tokenizer::named_templates_in) {
        templates.insert(name.to_owned(), template.to_owned());
    }
    for (path, file) in files.iter() {
        let inside =
            path.strip_prefix(tokenizer::MORE_TEMPLATES).and_then(|it| it.strip_prefix('/'));
        if let Some(name) = inside.and_then(|it| it.strip_suffix(".jinja")) {
            templates.insert(name.to_owned(), json::text(&file.open()?)?);
        }
    }
    Ok(templates)
}
