//! Every place that transformers or llama.cpp reads a model's EOS token and chat template from.

use indexmap::IndexMap;

use super::file_names::{CONFIG, GENERATION};
use super::json::object;
use super::llama_cpp::tokenizer_keys::{EOS, TEMPLATE, TOKEN_KINDS, TOKENS};
use super::tokenizer::{self, PROCESSORS_TEMPLATE, SETTINGS, SPECIAL_TOKENS, WHOLE};
use super::{Config, llama_cpp};
use crate::error::{Error, Note, Result};
use crate::model::Value;
use crate::text::some_of;

const PROCESSOR: &str = "processor_config.json";
/// The files of a folder that [`Amendments::folder_eos`] looks at, beside the tokenizer's.
pub const WITH_EOS: [&str; 2] = [CONFIG, GENERATION];
/// Those that [`Amendments::folder_template`] looks at.
pub const WITH_TEMPLATE: [&str; 3] = [SETTINGS, PROCESSORS_TEMPLATE, PROCESSOR];

/// The JSON files of a folder that are there, by name.
type JsonFiles<'a> = IndexMap<&'a str, Value>;

/// A value to set, or to add to the map that it would be in.
pub struct Amendment {
    /// `None` for the model's own keys.
    pub file: Option<&'static str>,
    pub path: Vec<String>,
    pub value: Value,
}

#[derive(Default)]
pub struct Amendments {
    pub list: Vec<Amendment>,
    pub notes: Vec<Note>,
}

impl Amendments {
    fn set(&mut self, file: Option<&'static str>, path: &[&str], value: Value) {
        let path = path.iter().filter(|step| !step.is_empty()).map(|step| (*step).to_owned());
        self.list.push(Amendment { file, path: path.collect(), value });
    }

    pub fn inner_eos(&mut self, keys: &Value, token: &str) -> Result<()> {
        let tokens = keys.child(TOKENS).and_then(Value::as_list).unwrap_or_default();
        let tokens = tokens.iter().zip(0..).filter_map(|(text, id)| Some((text.as_str()?, id)));
        let (_, id) = find(&Vec::from_iter(tokens), token)?;
        self.set(None, &[EOS], Value::integer(id.into()));
        // As in transformers, its text in a prompt must be read as this one token.
        let id = id.to_string();
        let kind = keys.child(TOKEN_KINDS).and_then(|kinds| kinds.child(&id)?.as_u64());
        if let Some(special) = kind.and_then(llama_cpp::kind_if_special) {
            self.set(None, &[TOKEN_KINDS, &id], Value::integer(special.into()));
        }
        Ok(())
    }

    pub fn inner_template(&mut self, template: &str) {
        self.set(None, &[TEMPLATE], Value::text(template));
    }

    /// `sentencepiece` is the folder's `tokenizer.model`, if it has no `tokenizer.json`.
    pub fn folder_eos(
        &mut self,
        files: &JsonFiles<'_>,
        sentencepiece: Option<&[u8]>,
        token: &str,
    ) -> Result<()> {
        let pieces = sentencepiece.map(llama_cpp::pieces).transpose()?.unwrap_or_default();
        let pieces = pieces.iter().map(String::as_str).zip(0..);
        let tokens = Vec::from_iter(tokenizer::tokens(files).chain(pieces));
        let (text, id) = find(&tokens, token)?;
        if !files.contains_key(SETTINGS) && !files.contains_key(SPECIAL_TOKENS) {
            return Err(no_settings());
        }
        for name in [SETTINGS, SPECIAL_TOKENS] {
            if let Some(settings) = files.get(name) {
                let is_described = settings.at("eos_token.content").is_some();
                let path = ["eos_token", if is_described { "content" } else { "" }];
                self.set(Some(name), &path, Value::text(text));
            }
        }
        for name in WITH_EOS {
            if let Some(root) = files.get(name) {
                self.stop_ids(name, &Config::new(root.clone()), id, &tokens)?;
            }
        }
        if let (Some(whole), Some(old)) =
            (files.get(WHOLE), tokenizer::special_token(files, "eos_token"))
        {
            self.appended_token(whole, old, (text, id));
        }
        Ok(())
    }

    /// A list of ids keeps its other tokens, since generation stops at each.
    fn stop_ids(
        &mut self,
        file: &'static str,
        config: &Config,
        id: u64,
        tokens: &[(&str, u64)],
    ) -> Result<()> {
        if let Some(rows) =
            config.get_for_text("vocab_size").and_then(Value::as_u64).filter(|it| *it <= id)
        {
            return Err(Error::invalid(format!(
                "that token has the id {id}, and the model has only {rows} rows"
            ))
            .with_help("give the model more with `ckpt convert`"));
        }
        let section = config.text_section();
        for section in [Some(""), section].into_iter().flatten() {
            let stated = |name: &str| config.get(section)?.child(name);
            let text_of =
                |other: u64| tokens.iter().find(|it| it.1 == other).map(|it| (other, it.0));
            let value = match stated("eos_token_id").and_then(Value::as_sizes) {
                Some(ids) => {
                    let others = ids.into_iter().filter(|other| *other != id).filter_map(text_of);
                    let (others, texts): (Vec<u64>, Vec<&str>) = others.unzip();
                    if !others.is_empty() {
                        let texts = some_of(texts, 5);
                        self.notes
                            .push(Note::new(format!("generation still stops at {texts} too")));
                    }
                    Value::sizes(&[vec![id], others].concat())
                }
                None => Value::integer(id.into()),
            };
            self.set(Some(file), &[section, "eos_token_id"], value);
            if stated("forced_eos_token_id").and_then(Value::as_u64).is_some() {
                self.set(Some(file), &[section, "forced_eos_token_id"], Value::integer(id.into()));
            }
        }
        Ok(())
    }

    /// A tokenizer that puts its EOS after each text names that token in its post-processor.
    fn appended_token(&mut self, whole: &Value, old: &str, (text, id): (&str, u64)) {
        if old == text {
            return;
        }
        let Some(processor) = whole.child("post_processor") else { return };
        let inner = processor.child("processors").into_iter().flat_map(Value::children);
        let inner = inner.map(|(at, inner)| ("processors", at.as_key().into_owned(), inner));
        for (list, at, processor) in inner.chain([("", String::new(), processor)]) {
            let before = self.list.len();
            for form in ["single", "pair"] {
                // The first may be the same token as a BOS.
                for (place, piece) in
                    processor.child(form).into_iter().flat_map(Value::children).skip(1)
                {
                    if piece.at("SpecialToken.id").and_then(Value::as_str) == Some(old) {
                        let path = [
                            "post_processor",
                            list,
                            &at,
                            form,
                            &place.as_key(),
                            "SpecialToken",
                            "id",
                        ];
                        self.set(Some(WHOLE), &path, Value::text(text));
                    }
                }
            }
            if self.list.len() > before {
                let name = Value::text(text);
                let fields = [
                    ("id", name.clone()),
                    ("ids", Value::sizes(&[id])),
                    ("tokens", Value::List([name].into())),
                ];
                let described = object(fields);
                self.set(
                    Some(WHOLE),
                    &["post_processor", list, &at, "special_tokens", text],
                    described,
                );
            }
        }
    }

    /// `has_own_file` says that the folder has [`tokenizer::TEMPLATE`], which the caller replaces.
    pub fn folder_template(
        &mut self,
        files: &JsonFiles<'_>,
        has_own_file: bool,
        template: &str,
    ) -> Result<()> {
        if !has_own_file && !files.contains_key(SETTINGS) {
            return Err(no_settings());
        }
        let is_default =
            |named: &Value| named.child("name").and_then(Value::as_str) == Some("default");
        for name in WITH_TEMPLATE {
            match files.get(name).and_then(|root| root.child("chat_template")) {
                Some(Value::List(named)) => {
                    let default = object([
                        ("name", Value::text("default")),
                        ("template", Value::text(template)),
                    ]);
                    let others = named.iter().filter(|it| !is_default(it)).cloned();
                    let all = Value::List([default].into_iter().chain(others).collect());
                    self.set(Some(name), &["chat_template"], all);
                }
                None | Some(Value::None) if has_own_file || name != SETTINGS => {}
                _ => self.set(Some(name), &["chat_template"], Value::text(template)),
            }
        }
        Ok(())
    }
}

fn no_settings() -> Error {
    Error::missing_file(format!("it has no {SETTINGS}, which is where that is kept"))
        .with_help("copy in the tokenizer's files")
}

/// The token whose id is `given`, or else whose text is. Most vocabularies have digits as texts.
fn find<'a>(tokens: &[(&'a str, u64)], given: &str) -> Result<(&'a str, u64)> {
    let by_id = given.parse().ok().and_then(|wanted: u64| tokens.iter().find(|it| it.1 == wanted));
    let by_text = || tokens.iter().find(|(text, _)| *text == given);
    by_id.or_else(by_text).copied().ok_or_else(|| {
        if tokens.is_empty() {
            return Error::missing_file("it has no tokenizer to look the token up in");
        }
        let special = tokens
            .iter()
            .map(|it| it.0)
            .filter(|text| text.len() > 2 && text.starts_with(['<', '[']));
        let help = crate::model::key::nearest(given, special);
        Error::invalid(format!("the tokenizer has no token {given:?}")).with_help(
            help.unwrap_or_else(|| "give its text as the vocabulary has it, or its id".to_owned()),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_an_id_before_it_is_a_text() {
        let tokens = [("2", 17), ("</s>", 2)];
        assert_eq!(find(&tokens, "2").unwrap(), ("</s>", 2));
        assert_eq!(find(&tokens, "17").unwrap(), ("2", 17));
    }
}
