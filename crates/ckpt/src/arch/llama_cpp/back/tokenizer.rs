//! `tokenizer.json` and its settings, from a GGUF's vocabulary.

use std::borrow::Cow;

use foldhash::HashSet;
use indexmap::IndexMap;
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::vocabulary::{SECTION, StoredToken, StoredVocabulary};
use crate::arch::llama_cpp::pre_tokenizer::{self as cuts, SPACE_MARK};
use crate::arch::llama_cpp::special_tokens::ROLES;
use crate::arch::llama_cpp::vocabulary::{
    CONTINUATION, NORMAL, USER_DEFINED, VocabularyKind, is_found_whole,
};
use crate::arch::tokenizer::{SETTINGS, TEMPLATE, WHOLE};
use crate::error::{Error, Result};
use crate::model::{Value, key};

/// Finding a piece's merges takes the square of its length. SentencePiece itself allows 512 letters.
const MAX_PIECE_BYTES: usize = 2048;

type Ids<'a> = IndexMap<&'a str, usize>;

/// The vocabulary and the merges are borrowed, since as JSON values they would take 100 MB.
#[derive(Serialize)]
struct Whole<'a> {
    #[serde(flatten)]
    stages: Json,
    model: TokenizerModel<'a>,
}

#[derive(Serialize)]
struct TokenizerModel<'a> {
    #[serde(flatten)]
    settings: Json,
    vocab: &'a Ids<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    merges: Option<Vec<[&'a str; 2]>>,
}

struct Processing<'a> {
    normalizer: Json,
    pre_tokenizer: Json,
    decoder: Json,
    model: Json,
    merges: Option<Vec<[&'a str; 2]>>,
}

struct RecoveredTokenizer<'a> {
    vocabulary: &'a StoredVocabulary<'a>,
    /// Each token as Hugging Face spells it.
    texts: Vec<Cow<'a, str>>,
}

/// The names and the texts of the files. `context` is the longest text that the model takes.
pub fn files(
    vocabulary: &StoredVocabulary<'_>,
    context: Option<u64>,
) -> Result<Vec<(&'static str, String)>> {
    let tokenizer = RecoveredTokenizer::of(vocabulary);
    let mut settings = tokenizer.settings(context);
    let mut files = vec![(WHOLE, tokenizer.whole()?)];
    match &Vec::from_iter(vocabulary.templates())[..] {
        [] => {}
        [("", only)] => files.push((TEMPLATE, (*only).to_owned())),
        several => {
            let named = |(name, template): &(&str, &str)| json!({ "name": if name.is_empty() { "default" } else { name }, "template": template });
            settings["chat_template"] = several.iter().map(named).collect();
        }
    }
    files.push((SETTINGS, format!("{settings:#}\n")));
    Ok(files)
}

fn fault(name: &str, message: String) -> Error {
    Error::unsupported(message).at_key(&key::join(SECTION, name))
}

impl<'a> RecoveredTokenizer<'a> {
    fn of(vocabulary: &'a StoredVocabulary<'a>) -> Self {
        let all: HashSet<&str> = vocabulary.tokens.iter().map(|token| token.text).collect();
        let spelled = |&StoredToken { text, kind, .. }: &StoredToken<'a>| match vocabulary.scheme {
            VocabularyKind::WordPiece if !is_found_whole(text, kind) => {
                match text.strip_prefix(SPACE_MARK) {
                    Some(start) => start.into(),
                    None => format!("{CONTINUATION}{text}").into(),
                }
            }
            VocabularyKind::SentencePiece if kind == USER_DEFINED => {
                let marked = text.replace(' ', SPACE_MARK);
                if all.contains(&*marked) { text.into() } else { marked.into() }
            }
            _ => Cow::from(text),
        };
        Self { vocabulary, texts: vocabulary.tokens.iter().map(spelled).collect() }
    }

    fn whole(&self) -> Result<String> {
        // The added tokens are among them, or the library would number them anew.
        let mut ids = Ids::new();
        for (id, token) in self.vocabulary.tokens.iter().enumerate() {
            if !token.is_padding() && ids.insert(&self.texts[id], id).is_some() {
                return Err(fault("tokens", format!("it has {:?} twice", token.text)));
            }
        }
        let Processing { normalizer, pre_tokenizer, decoder, model, merges } =
            match self.vocabulary.scheme {
                VocabularyKind::ByteLevel => self.byte_level(&ids)?,
                VocabularyKind::SentencePiece => self.sentencepiece(self.merges_by_score(&ids)?),
                VocabularyKind::Gemma4 => self.sentencepiece(self.listed_merges(&ids)?),
                VocabularyKind::WordPiece => self.word_piece()?,
            };
        let stages = json!({
            "version": "1.0",
            "truncation": null,
            "padding": null,
            "added_tokens": self.added_tokens(),
            "normalizer": normalizer,
            "pre_tokenizer": pre_tokenizer,
            "post_processor": self.post_processor()?,
            "decoder": decoder,
        });
        let whole =
            Whole { stages, model: TokenizerModel { settings: model, vocab: &ids, merges } };
        serde_json::to_string(&whole).map_err(|error| fault("tokens", error.to_string()))
    }

    fn byte_level(&self, ids: &Ids<'_>) -> Result<Processing<'a>> {
        let name = self.vocabulary.pre_tokenizer_name();
        let known = self.vocabulary.pre_tokenizer().ok_or_else(|| {
            fault("pre", format!("the rules of the pre-tokenizer {name:?} are not known"))
        })?;
        let bytes = |use_regex: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex });
        let step = |cut: &&str| match *cut {
            cuts::BYTE_LEVEL => bytes(true),
            cuts::EACH_DIGIT => json!({ "type": "Digits", "individual_digits": true }),
            cuts::NUMBERS => json!({ "type": "Digits", "individual_digits": false }),
            cuts::PUNCTUATION => json!({ "type": "Punctuation", "behavior": "Contiguous" }),
            regex => {
                json!({ "type": "Split", "pattern": { "Regex": regex }, "behavior": "Isolated", "invert": false })
            }
        };
        let mut steps = Vec::from_iter(known.cuts.iter().map(step));
        if !known.cuts.contains(&cuts::BYTE_LEVEL) {
            steps.push(bytes(false));
        }
        // Every Qwen composes accents, and llama.cpp's converter does not say so.
        let usually_composes = known.composes || name.starts_with("qwen");
        let composes = self.vocabulary.stated_flag("normalizer.nfc").unwrap_or(usually_composes);

        Ok(Processing {
            normalizer: if composes { json!({ "type": "NFC" }) } else { Json::Null },
            pre_tokenizer: json!({ "type": "Sequence", "pretokenizers": steps }),
            decoder: bytes(true),
            model: json!({ "type": "BPE", "ignore_merges": known.takes_whole_words }),
            merges: Some(self.listed_merges(ids)?),
        })
    }

    fn listed_merges(&self, ids: &Ids<'_>) -> Result<Vec<[&'a str; 2]>> {
        let pair = |merge: &'a Value| {
            let pair = merge.as_str().and_then(|both| both.split_once(' ')).map(<[_; 2]>::from);
            let is_of_tokens = |pair: &[&str; 2]| {
                pair.iter().all(|half| ids.contains_key(half)) && ids.contains_key(&*pair.concat())
            };
            let stray = || fault("merges", format!("{merge} does not join two tokens to a third"));
            pair.filter(is_of_tokens).ok_or_else(stray)
        };
        if self.vocabulary.get("merges").is_none() {
            return Err(fault("merges", "it is missing".to_owned()));
        }
        self.vocabulary.merges().iter().map(pair).collect()
    }

    fn sentencepiece(&self, merges: Vec<[&'a str; 2]>) -> Processing<'a> {
        let replace = |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
        let mut decoders = vec![
            replace(SPACE_MARK, " "),
            json!({ "type": "ByteFallback" }),
            json!({ "type": "Fuse" }),
        ];
        let mut pre_tokenizer = Json::Null;
        if self.vocabulary.flag("add_space_prefix") {
            let stated = self.vocabulary.get("metaspace.prepend_scheme").and_then(Value::as_str);
            let scheme = if stated == Some("always") { "always" } else { "first" };
            pre_tokenizer = json!({ "type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": false });
            decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
        }
        let unknown = self.special("unknown").map(|id| &self.texts[id]);
        Processing {
            normalizer: replace(" ", SPACE_MARK),
            pre_tokenizer,
            decoder: json!({ "type": "Sequence", "decoders": decoders }),
            model: json!({ "type": "BPE", "unk_token": unknown, "fuse_unk": true, "byte_fallback": true }),
            merges: Some(merges),
        }
    }

    /// SentencePiece joins any two pieces that make a third, the one with the highest score first.
    fn merges_by_score(&self, ids: &Ids<'_>) -> Result<Vec<[&'a str; 2]>> {
        let tokens = &self.vocabulary.tokens;
        let mut pieces = Vec::from_iter(tokens.iter().filter(|token| token.kind == NORMAL));
        // Adding 0 makes the two zeros one.
        pieces.sort_by(|a, b| (b.score + 0.0).total_cmp(&(a.score + 0.0)));
        let mut merges = Vec::new();
        for &StoredToken { text, .. } in pieces {
            if text.len() > MAX_PIECE_BYTES {
                return Err(fault("tokens", format!("it has a token of {} bytes", text.len())));
            }
            let halves = text.char_indices().skip(1).map(|(at, _)| [&text[..at], &text[at..]]);
            let mut ways =
                Vec::from_iter(halves.filter(|pair| pair.iter().all(|it| ids.contains_key(it))));
            ways.sort_by_key(|pair| pair.map(|half| ids[half]));
            merges.extend(ways);
        }
        Ok(merges)
    }

    fn word_piece(&self) -> Result<Processing<'a>> {
        let unknown = self.required("unknown")?;
        // llama.cpp's converter does not say whether capitals are kept, but only then do pieces have any.
        let has_capitals = |token: &StoredToken<'_>| {
            token.kind == NORMAL
                && !token.text.contains('[')
                && token.text.contains(|it: char| it.is_ascii_uppercase())
        };
        let stated = self.vocabulary.stated_flag("normalizer.lowercase");
        Ok(Processing {
            normalizer: json!({
                "type": "BertNormalizer",
                "clean_text": true,
                "handle_chinese_chars": true,
                "strip_accents": self.vocabulary.stated_flag("normalizer.strip_accents"),
                "lowercase": stated.unwrap_or_else(|| !self.vocabulary.tokens.iter().any(has_capitals)),
            }),
            pre_tokenizer: json!({ "type": "BertPreTokenizer" }),
            decoder: json!({ "type": "WordPiece", "prefix": CONTINUATION, "cleanup": true }),
            model: json!({
                "type": "WordPiece",
                "unk_token": self.texts[unknown],
                "continuing_subword_prefix": CONTINUATION,
                "max_input_chars_per_word": 100,
            }),
            merges: None,
        })
    }

    fn added_tokens(&self) -> Vec<Json> {
        let named = Vec::from_iter(ROLES.iter().filter_map(|(_, role)| self.special(role)));
        let tokens = self.vocabulary.tokens.iter().enumerate();
        let added = tokens
            .filter(|(id, token)| token.is_added() && !token.is_padding() || named.contains(id));
        let described = |(id, token): (usize, &StoredToken<'_>)| {
            let is_special = token.kind != USER_DEFINED || named.contains(&id);
            // One with a space in it is found once the text's spaces are marked too.
            let is_normalized = match self.vocabulary.scheme {
                VocabularyKind::SentencePiece => self.texts[id] != token.text,
                VocabularyKind::ByteLevel | VocabularyKind::Gemma4 | VocabularyKind::WordPiece => {
                    !is_special
                }
            };
            json!({
                "id": id,
                "content": self.texts[id],
                "single_word": false,
                "lstrip": false,
                "rstrip": self.vocabulary.drops_spaces_after(token),
                "normalized": is_normalized,
                "special": is_special,
            })
        };
        added.map(described).collect()
    }

    fn post_processor(&self) -> Result<Json> {
        let is_word_piece = self.vocabulary.scheme == VocabularyKind::WordPiece;
        let added = |flag, role| {
            (is_word_piece || self.vocabulary.flag(flag)).then(|| self.required(role)).transpose()
        };
        let first = added("add_bos_token", "bos")?;
        let last = added("add_eos_token", if is_word_piece { "seperator" } else { "eos" })?;
        let around = |first: Option<usize>, text: &str, type_id: u8| {
            let token =
                |id: usize| json!({ "SpecialToken": { "id": self.texts[id], "type_id": type_id } });
            let text = json!({ "Sequence": { "id": text, "type_id": type_id } });
            Vec::from_iter([first.map(token), Some(text), last.map(token)].into_iter().flatten())
        };
        let second = around(if is_word_piece { None } else { first }, "B", 1);
        let pair = [around(first, "A", 0), second].concat();
        let described = |id: usize| {
            let text = &self.texts[id];
            (text.to_string(), json!({ "id": text, "ids": [id], "tokens": [text] }))
        };
        let tokens = Json::Object(first.into_iter().chain(last).map(described).collect());
        let single = around(first, "A", 0);
        Ok(
            json!({ "type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens }),
        )
    }

    fn settings(&self, context: Option<u64>) -> Json {
        let is_word_piece = self.vocabulary.scheme == VocabularyKind::WordPiece;
        let inputs: &[&str] = match is_word_piece {
            true => &["input_ids", "token_type_ids", "attention_mask"],
            false => &["input_ids", "attention_mask"],
        };
        let mut settings = json!({
            // A family's own class would put its own steps in the place of the file's.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": inputs,
            "clean_up_tokenization_spaces": self.vocabulary.flag("clean_spaces"),
        });
        if let Some(context) = context {
            settings["model_max_length"] = context.into();
        }
        for (name, role) in ROLES {
            let name = match name {
                "bos" if is_word_piece => "cls",
                "eos" if is_word_piece => continue,
                name => name,
            };
            settings[format!("{name}_token")] = json!(self.special(role).map(|id| &self.texts[id]));
        }
        settings
    }

    /// The token of a role, unless it is a piece of ordinary text, which naming it would cut out of every word.
    fn special(&self, role: &str) -> Option<usize> {
        self.vocabulary.id(role).filter(|&id| {
            let token = &self.vocabulary.tokens[id];
            let is_a_tag = token.kind == NORMAL
                && token.text.len() > 2
                && token.text.starts_with('<')
                && token.text.ends_with('>');
            !token.is_padding() && (token.is_added() || is_a_tag)
        })
    }

    fn required(&self, role: &str) -> Result<usize> {
        let missing =
            || fault(&format!("{role}_token_id"), "it is missing, or no token's".to_owned());
        self.vocabulary.id(role).ok_or_else(missing)
    }
}
