//! A tokenizer as a GGUF's keys: byte-level BPE, or SentencePiece.

use ckpt_numeric::DType;
use foldhash::HashMap;
use indexmap::{IndexMap, IndexSet};

use super::{Keys, pre_tokenizer, sentencepiece, special_tokens};
use crate::arch::Config;
use crate::arch::tokenizer::{self, text_of};
use crate::error::{Error, Note, Result};
use crate::model::Value;
use crate::text::some_of;
use crate::wording::{Setting, text};

/// llama.cpp's numbers for the kinds of tokens, which are SentencePiece's.
const NORMAL: u64 = 1;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
const UNUSED: u64 = 5;
const BYTE: u64 = 6;

const ADDED_SCORE: f32 = -1000.0;
const PADDING_SCORE: f32 = -10000.0;

pub struct Token {
    pub text: String,
    pub score: f32,
    pub kind: u64,
}

/// A tokenizer's files.
pub struct Files<'a> {
    /// Those of [`tokenizer::JSON_FILES`] that it has.
    pub json: &'a IndexMap<&'a str, Value>,
    pub sentencepiece: Option<&'a [u8]>,
    /// By name. The default one's is empty.
    pub templates: &'a IndexMap<String, String>,
    /// The model's `generation_config.json`.
    pub generation: Option<&'a Value>,
}

impl Files<'_> {
    fn at(&self, file: &str, path: &str) -> Option<&Value> {
        self.json.get(file)?.at(path).filter(|value| !matches!(value, Value::None))
    }

    pub(super) fn flag(&self, file: &str, path: &str) -> Option<bool> {
        if let Value::Bool(flag) = self.at(file, path)? { Some(*flag) } else { None }
    }
}

/// Adds the keys of a tokenizer for a model whose embedding has `rows`.
pub fn add_tokenizer(
    keys: &mut Keys,
    files: &Files<'_>,
    config: &Config,
    rows: u64,
) -> Result<Vec<Note>> {
    let whole = files.json.get(tokenizer::WHOLE);
    let is_byte_level = whole.is_some_and(pre_tokenizer::is_byte_level);
    let wants_a_space = files.flag(tokenizer::SETTINGS, "add_prefix_space");
    let mut tokens = Tokens::padding(rows);
    let mut notes = Vec::new();
    match (whole, files.sentencepiece) {
        (Some(_), _) if is_byte_level && wants_a_space == Some(true) => {
            return Err(Error::unsupported(
                "llama.cpp has no add_prefix_space for a byte-level tokenizer",
            ));
        }
        (Some(whole), _) if is_byte_level => {
            keys.text("tokenizer.ggml.model", "gpt2");
            keys.text("tokenizer.ggml.pre", pre_tokenizer::name(whole)?);
            tokens.take_merged(whole, false)?;
            let merges = merges(whole).map(|[left, right]| Value::text(&format!("{left} {right}")));
            keys.set("tokenizer.ggml.merges", Value::List(merges.collect()), None);
        }
        (_, Some(model)) => {
            let model = sentencepiece::Model::parse(model)?;
            model.tokens.into_iter().zip(0..).try_for_each(|(token, id)| tokens.put(id, token))?;
            if model.normalizes {
                notes.push(Note::warning(
                    "tokenizer.model normalizes letters or spaces, and llama.cpp does not",
                ));
            }
            add_sentencepiece_keys(keys, wants_a_space.unwrap_or(model.adds_a_space));
        }
        (Some(whole), None) => {
            tokens.take_merged(whole, true)?;
            add_sentencepiece_keys(
                keys,
                wants_a_space.unwrap_or(pre_tokenizer::adds_a_space(whole)?),
            );
        }
        (None, None) => {
            return Err(Error::missing_file(
                "it has no tokenizer.json or tokenizer.model, and a GGUF has its tokenizer inside",
            )
            .with_help(text!(
                "name a folder that has the config and the tokenizer with {}",
                Setting::Config
            )));
        }
    }
    if !is_byte_level && tokens.0.iter().filter(|token| token.kind == BYTE).count() < 256 {
        notes.push(Note::warning("the tokenizer lacks tokens for single bytes, so llama.cpp aborts on a letter that it does not have"));
    }
    notes.extend(tokens.take_added(files, is_byte_level)?);

    let all = || tokens.0.iter();
    keys.set(
        "tokenizer.ggml.tokens",
        Value::List(all().map(|it| Value::text(&it.text)).collect()),
        None,
    );
    if !is_byte_level {
        keys.set(
            "tokenizer.ggml.scores",
            Value::List(all().map(|it| Value::Float32(it.score)).collect()),
            Some(DType::F32),
        );
    }
    let kinds = all().map(|token| Value::integer(token.kind.into()));
    keys.set("tokenizer.ggml.token_type", Value::List(kinds.collect()), Some(DType::I32));
    notes.extend(special_tokens::add(keys, &tokens.0, files, config)?);
    for (name, template) in files.templates {
        keys.text(crate::model::key::join("tokenizer.chat_template", name), template);
    }
    let named: Vec<Value> = files
        .templates
        .keys()
        .filter(|name| !name.is_empty())
        .map(|name| Value::text(name))
        .collect();
    if !named.is_empty() {
        keys.set("tokenizer.chat_templates", Value::List(named.into()), None);
    }
    Ok(notes)
}

fn add_sentencepiece_keys(keys: &mut Keys, adds_a_space: bool) {
    keys.text("tokenizer.ggml.model", "llama");
    keys.text("tokenizer.ggml.pre", "default");
    keys.flag("tokenizer.ggml.add_space_prefix", adds_a_space);
}

/// A BPE model's merges, the first to be applied first.
fn merges(whole: &Value) -> impl Iterator<Item = [&str; 2]> {
    let listed = whole.at("model.merges").and_then(Value::as_list).unwrap_or_default();
    listed.iter().filter_map(|merge| match merge.as_str() {
        Some(both) => both.split_once(' ').map(Into::into),
        None => Some([merge.child("0")?.as_str()?, merge.child("1")?.as_str()?]),
    })
}

/// One for each row of the embedding.
struct Tokens(Vec<Token>);

impl Tokens {
    fn padding(rows: u64) -> Self {
        Self(
            (0..rows)
                .map(|id| Token { text: format!("[PAD{id}]"), score: PADDING_SCORE, kind: UNUSED })
                .collect(),
        )
    }

    fn put(&mut self, id: u64, token: Token) -> Result<()> {
        let rows = self.0.len();
        let slot = self.0.get_mut(id as usize).ok_or_else(|| {
            Error::invalid(format!(
                "the tokenizer gives {:?} the id {id}, and the embedding has only {rows} rows",
                token.text
            ))
            .with_help(
                "the tokenizer is another model's, or tokens were added to it and not to the model",
            )
        })?;
        *slot = token;
        Ok(())
    }

    /// SentencePiece merges the pair that makes the token with the highest score, so an earlier
    /// merge is a higher score.
    fn take_merged(&mut self, whole: &Value, has_scores: bool) -> Result<()> {
        let kind = whole.at("model.type").and_then(Value::as_str).unwrap_or("BPE");
        if kind != "BPE" {
            return Err(Error::unsupported(format!(
                "this version cannot write a {kind} tokenizer for llama.cpp"
            )));
        }
        for affix in ["continuing_subword_prefix", "end_of_word_suffix"] {
            if whole
                .at(&format!("model.{affix}"))
                .and_then(Value::as_str)
                .is_some_and(|it| !it.is_empty())
            {
                return Err(Error::unsupported(format!(
                    "llama.cpp has no {affix} for a tokenizer"
                )));
            }
        }
        let mut ranks = HashMap::<String, usize>::default();
        if has_scores {
            merges(whole)
                .enumerate()
                .for_each(|(rank, pair)| _ = ranks.entry(pair.concat()).or_insert(rank));
        }
        let unknown = whole.at("model.unk_token").and_then(Value::as_str);
        for (text, id) in whole.at("model.vocab").map(Value::entries).unwrap_or_default() {
            let (Some(text), Some(id)) = (text.as_str(), id.as_u64()) else { continue };
            let is_a_byte = text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
            let kind = match has_scores {
                true if is_a_byte => BYTE,
                true if unknown == Some(text) => UNKNOWN,
                _ => NORMAL,
            };
            let score = ranks.get(text).map_or(-1e9, |rank| -(*rank as f32));
            self.put(id, Token { text: text.to_owned(), score, kind })?;
        }
        Ok(())
    }

    fn take_added(&mut self, files: &Files<'_>, is_byte_level: bool) -> Result<Vec<Note>> {
        let entries = |file, path| files.at(file, path).map(Value::entries).unwrap_or_default();
        let by_text =
            files.json.get(tokenizer::ADDED_TOKENS).map(Value::entries).unwrap_or_default();
        let by_text = by_text.iter().filter_map(|(text, id)| Some((id.as_u64()?, text)));
        let by_id = entries(tokenizer::SETTINGS, "added_tokens_decoder").iter();
        let by_id = by_id.filter_map(|(id, token)| Some((id.as_str()?.parse().ok()?, token)));
        let listed =
            files.at(tokenizer::WHOLE, "added_tokens").and_then(Value::as_list).unwrap_or_default();
        let listed = listed.iter().filter_map(|token| Some((token.child("id")?.as_u64()?, token)));
        let (mut rowless, mut stripping) = (IndexSet::new(), IndexSet::new());
        for (id, token) in by_text.chain(listed).chain(by_id) {
            let Some(text) = text_of(token) else { continue };
            let is = |setting| matches!(token.child(setting), Some(Value::Bool(true)));
            // A text model may share its tokenizer with one that also sees images.
            if id >= self.0.len() as u64 {
                rowless.insert(text);
                continue;
            } else if is("lstrip") || is("rstrip") || is("single_word") {
                stripping.insert(text);
            }
            let (text, kind) = if is("special") || looks_special(text) {
                (text.to_owned(), CONTROL)
            } else if is_byte_level {
                (text.to_owned(), USER_DEFINED)
            } else {
                (text.replace(pre_tokenizer::SPACE_MARK, " "), USER_DEFINED)
            };
            self.put(id, Token { text, score: ADDED_SCORE, kind })?;
        }
        let faults = [
            ("added tokens with no row in the embedding are left out", rowless),
            ("llama.cpp ignores the lstrip, rstrip or single_word of some tokens", stripping),
        ];
        let found = faults.into_iter().filter(|(_, tokens)| !tokens.is_empty());
        Ok(found
            .map(|(fault, tokens)| Note::warning(format!("{fault}: {}", some_of(tokens, 3))))
            .collect())
    }
}

/// Many models fail to mark their control tokens as special, so llama.cpp's converter goes by their looks.
fn looks_special(text: &str) -> bool {
    let is_between = |(start, end): &(&str, &str)| text.starts_with(start) && text.ends_with(end);
    ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&text)
        || [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")].iter().any(is_between)
}
