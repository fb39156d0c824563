//! A tokenizer as a GGUF's keys: byte-level BPE, SentencePiece or WordPiece.

use ckpt_numeric::DType;
use foldhash::{HashMap, HashSet};
use indexmap::{IndexMap, IndexSet};

use super::pre_tokenizer::{self, Known, SPACE_MARK};
use super::sentencepiece::PieceModel;
use super::special_tokens::SpecialTokens;
use super::tokenizer_keys::{MERGES, MODEL, PRE, SCORES, TEMPLATE, TOKEN_KINDS, TOKENS};
use super::{Keys, merges};
use crate::arch::Config;
use crate::arch::tokenizer::{self, text_of};
use crate::error::{Error, Note, Result};
use crate::model::{Value, key};
use crate::text::some_of;
use crate::wording::{Setting, text};

/// llama.cpp's numbers for the kinds of tokens, which are SentencePiece's.
pub(super) const NORMAL: u64 = 1;
pub(super) const UNKNOWN: u64 = 2;
pub(super) const CONTROL: u64 = 3;
pub(super) const USER_DEFINED: u64 = 4;
pub(super) const UNUSED: u64 = 5;
const BYTE: u64 = 6;

const ADDED_SCORE: f32 = -1000.0;
pub(super) const PADDING_SCORE: f32 = -10000.0;

const ADDS_A_SPACE: &str = "tokenizer.ggml.add_space_prefix";
pub(super) const LACK_OF_BYTES: &str = "the tokenizer lacks tokens for single bytes, so llama.cpp aborts on a letter that it does not have";
/// What starts a WordPiece that goes on from another.
pub(super) const CONTINUATION: &str = "##";
/// In a model that has Phi-3 in its name, llama.cpp drops the spaces after all added tokens but these.
pub(super) const PHI_3_KEEPS_SPACES_AFTER: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

/// Special tokens that llama.cpp has to print, since it finds thoughts and calls of tools by them.
#[rustfmt::skip]
const GEMMA_4_SHOWS: [&str; 7] = [
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|\"|>",
];

pub struct VocabularyToken {
    pub text: String,
    pub score: f32,
    pub kind: u64,
}

/// A tokenizer's files.
pub struct VocabularyFiles<'a> {
    /// Those of [`tokenizer::JSON_FILES`] that it has.
    pub json: &'a IndexMap<&'a str, Value>,
    pub sentencepiece: Option<&'a [u8]>,
    /// By name. The default one's is empty.
    pub templates: &'a IndexMap<String, String>,
    /// The model's `generation_config.json`.
    pub generation: Option<&'a Value>,
}

impl VocabularyFiles<'_> {
    pub(super) fn whole(&self) -> Option<&Value> {
        self.json.get(tokenizer::WHOLE)
    }

    pub(super) fn setting(&self, name: &str) -> Option<bool> {
        self.json.get(tokenizer::SETTINGS)?.flag(name)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum VocabularyKind {
    ByteLevel,
    SentencePiece,
    /// SentencePiece's tokens, made by a list of merges and not by scores.
    Gemma4,
    WordPiece,
}

/// Adds the keys of a tokenizer for a model whose embedding has `rows`.
pub fn add_tokenizer(
    keys: &mut Keys,
    files: &VocabularyFiles<'_>,
    config: &Config,
    rows: u64,
) -> Result<Vec<Note>> {
    let padding =
        |id| VocabularyToken { text: format!("[PAD{id}]"), score: PADDING_SCORE, kind: UNUSED };
    let tokens = (0..rows).map(padding).collect();
    let mut vocabulary = Vocabulary { files, keys, tokens, notes: Vec::new() };
    let scheme = vocabulary.take_model(config)?;
    vocabulary.take_added(scheme);
    let Vocabulary { mut tokens, mut notes, .. } = vocabulary;

    let is_word_piece = scheme == VocabularyKind::WordPiece;
    notes.extend(SpecialTokens { tokens: &tokens, files, config, is_word_piece }.add_to(keys)?);
    if is_word_piece {
        mark_starts_of_words(&mut tokens);
    }
    if scheme == VocabularyKind::Gemma4 {
        // llama.cpp adds one in any case.
        keys.flag("tokenizer.ggml.add_bos_token", true);
    }
    add_lists(keys, &tokens, scheme)?;
    if let Some(whole) = files.whole() {
        pre_tokenizer::add_normalization(keys, whole);
    }
    if let Some(cleans) = files.setting("clean_up_tokenization_spaces") {
        keys.flag("tokenizer.ggml.clean_spaces", cleans);
    }
    add_templates(keys, files.templates);
    Ok(notes)
}

/// llama.cpp marks the pieces that start a word, where BERT marks the others.
fn mark_starts_of_words(tokens: &mut [VocabularyToken]) {
    let is_a_piece = |token: &&mut VocabularyToken| !is_found_whole(&token.text, token.kind);
    for VocabularyToken { text, .. } in tokens.iter_mut().filter(is_a_piece) {
        *text = text
            .strip_prefix(CONTINUATION)
            .map_or_else(|| format!("{SPACE_MARK}{text}"), str::to_owned);
    }
}

/// Whether llama.cpp must find a token of WordPiece before it cuts the text into words. An added
/// one such as `c++` or `new york` is in no single word.
pub(super) fn is_found_whole(text: &str, kind: u64) -> bool {
    let ends_a_word =
        |letter: char| !letter.is_alphanumeric() || ('\u{3400}'..='\u{9fff}').contains(&letter);
    let is_marked = text.starts_with(SPACE_MARK) || text.starts_with(CONTINUATION);
    let spans_words = text.chars().count() > 1 && text.contains(ends_a_word);
    kind == CONTROL || kind == USER_DEFINED && !is_marked && spans_words
}

fn add_lists(keys: &mut Keys, tokens: &[VocabularyToken], scheme: VocabularyKind) -> Result<()> {
    let mut seen = HashSet::with_capacity_and_hasher(tokens.len(), Default::default());
    if let Some(twin) = tokens.iter().find(|it| !seen.insert(&it.text) && !it.text.is_empty()) {
        return Err(Error::invalid(format!(
            "the tokenizer gives {:?} two ids, and llama.cpp aborts on that",
            twin.text
        )));
    }
    let list = |of: fn(&VocabularyToken) -> Value| Value::List(tokens.iter().map(of).collect());
    keys.set(TOKENS, list(|token| Value::text(&token.text)), None);
    if matches!(scheme, VocabularyKind::SentencePiece | VocabularyKind::Gemma4) {
        keys.set(SCORES, list(|it| Value::Float32(it.score)), Some(DType::F32));
    }
    let kinds = list(|token| Value::integer(token.kind.into()));
    keys.set(TOKEN_KINDS, kinds, Some(DType::I32));
    Ok(())
}

fn add_templates(keys: &mut Keys, templates: &IndexMap<String, String>) {
    let mut names = Vec::new();
    for (name, template) in templates {
        let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        keys.text(key::join(TEMPLATE, &name), template);
        if !name.is_empty() {
            names.push(Value::text(&name));
        }
    }
    if !names.is_empty() {
        keys.set("tokenizer.chat_templates", Value::List(names.into()), None);
    }
}

struct Vocabulary<'a> {
    files: &'a VocabularyFiles<'a>,
    keys: &'a mut Keys,
    /// One for each row of the embedding.
    tokens: Vec<VocabularyToken>,
    notes: Vec<Note>,
}

impl Vocabulary<'_> {
    /// Takes the tokens that were learnt, and says how llama.cpp is to cut a text into them.
    fn take_model(&mut self, config: &Config) -> Result<VocabularyKind> {
        let is_gemma_4 = config.model_type().is_some_and(|name| name.starts_with("gemma4"));
        match (self.files.whole(), self.files.sentencepiece) {
            (Some(whole), _) if kind_of_model(whole) == "WordPiece" => self.take_word_piece(whole),
            (Some(whole), _) if pre_tokenizer::is_byte_level(whole) => self.take_byte_level(whole),
            (Some(whole), _) if is_gemma_4 && !pre_tokenizer::adds_a_space(whole)? => {
                self.take_gemma_4(whole)
            }
            (whole, Some(model)) => {
                let model = PieceModel::parse(model)?;
                match whole.and_then(|whole| Some((whole, self.first_difference(whole, &model)?))) {
                    Some((whole, text)) => {
                        self.notes.push(Note::new(format!(
                            "took tokenizer.json, as transformers does; tokenizer.model differs at {text:?}"
                        )));
                        self.take_scored_by_merges(whole)
                    }
                    None => self.take_pieces(model),
                }
            }
            (Some(whole), None) => self.take_scored_by_merges(whole),
            (None, None) => Err(Error::missing_file(
                "it has no tokenizer.json or tokenizer.model, and a GGUF has its tokenizer inside",
            )
            .with_help(text!(
                "name a folder that has the config and the tokenizer with {}",
                Setting::Config
            ))),
        }
    }

    /// A learnt token of `whole` that `model` does not have under its id. Converting respells the
    /// pieces that are not normal ones.
    fn first_difference<'a>(&self, whole: &'a Value, model: &PieceModel) -> Option<&'a str> {
        let added = added_ids(self.files);
        whole.at("model.vocab")?.entries().iter().find_map(|(text, id)| {
            let (text, id) = (text.as_str()?, id.as_u64().filter(|id| !added.contains(id))?);
            let piece = model.tokens.get(id as usize);
            piece.is_none_or(|piece| piece.kind == NORMAL && piece.text != text).then_some(text)
        })
    }

    fn take_pieces(&mut self, model: PieceModel) -> Result<VocabularyKind> {
        for (mut token, id) in model.tokens.into_iter().zip(0..) {
            // llama.cpp looks for these before it marks the spaces.
            if token.kind == USER_DEFINED {
                token.text = token.text.replace(SPACE_MARK, " ");
            }
            self.put(id, token)?;
        }
        if model.normalizes {
            self.warn("tokenizer.model normalizes letters or spaces, and llama.cpp does not");
        }
        Ok(self.finish_sentencepiece(model.adds_a_space))
    }

    fn take_word_piece(&mut self, whole: &Value) -> Result<VocabularyKind> {
        let prefix = whole.at("model.continuing_subword_prefix").and_then(Value::as_str);
        if let Some(prefix) = prefix.filter(|prefix| *prefix != CONTINUATION) {
            return Err(Error::unsupported(format!(
                "this version cannot write a continuing_subword_prefix of {prefix:?} for llama.cpp"
            )));
        }
        self.notes.extend(pre_tokenizer::require_berts_steps(whole)?);
        self.keys.text(MODEL, "bert");
        // llama.cpp does not read it for WordPiece. This is what its converter writes for BERT's vocabulary.
        self.keys.text(PRE, "jina-v2-en");
        self.take_listed(whole, |_| (0.0, NORMAL))?;
        Ok(VocabularyKind::WordPiece)
    }

    fn take_byte_level(&mut self, whole: &Value) -> Result<VocabularyKind> {
        require_plain_bpe(whole)?;
        let known = Known::of(whole)?;
        self.keys.text(MODEL, "gpt2");
        self.keys.text(PRE, known.name);
        match self.files.setting("add_prefix_space") {
            Some(true) => {
                return Err(Error::unsupported(
                    "llama.cpp has no add_prefix_space for a byte-level tokenizer",
                ));
            }
            Some(false) => self.keys.flag(ADDS_A_SPACE, false),
            None => {}
        }
        self.take_listed(whole, |_| (0.0, NORMAL))?;
        self.add_merges(whole);

        if known.takes_whole_words != (whole.flag("model.ignore_merges") == Some(true)) {
            let added = added_ids(self.files);
            let learnt = self.tokens.iter().zip(0..);
            let learnt = learnt.filter(|(token, id)| token.kind == NORMAL && !added.contains(id));
            let words = merges::unreachable(whole, learnt.map(|(token, _)| &*token.text));
            if !words.is_empty() {
                let words = some_of(words, 3);
                self.warn(&format!(
                    "llama.cpp cannot follow the tokenizer's ignore_merges, and cuts these words otherwise: {words}"
                ));
            }
        }
        Ok(VocabularyKind::ByteLevel)
    }

    fn take_gemma_4(&mut self, whole: &Value) -> Result<VocabularyKind> {
        require_plain_bpe(whole)?;
        self.keys.text(MODEL, "gemma4");
        self.keys.flag(ADDS_A_SPACE, false);
        self.take_listed(whole, |text| (ADDED_SCORE, if is_a_byte(text) { BYTE } else { NORMAL }))?;
        self.add_merges(whole);
        Ok(VocabularyKind::Gemma4)
    }

    fn add_merges(&mut self, whole: &Value) {
        let joined = merges::of(whole).map(|[left, right]| Value::text(&format!("{left} {right}")));
        self.keys.set(MERGES, Value::List(joined.collect()), None);
    }

    /// SentencePiece merges the pair that makes the token with the highest score, so an earlier
    /// merge is a higher score.
    fn take_scored_by_merges(&mut self, whole: &Value) -> Result<VocabularyKind> {
        require_plain_bpe(whole)?;
        let mut ranks = HashMap::<String, usize>::default();
        for (rank, pair) in merges::of(whole).enumerate() {
            ranks.entry(pair.concat()).or_insert(rank);
        }
        let unknown = whole.at("model.unk_token").and_then(Value::as_str);
        self.take_listed(whole, |text| {
            let score = ranks.get(text).map_or(-1e9, |rank| -(*rank as f32));
            match is_a_byte(text) {
                true => (score, BYTE),
                false if unknown == Some(text) => (score, UNKNOWN),
                false => (score, NORMAL),
            }
        })?;
        Ok(self.finish_sentencepiece(pre_tokenizer::adds_a_space(whole)?))
    }

    fn finish_sentencepiece(&mut self, adds_a_space: bool) -> VocabularyKind {
        self.keys.text(MODEL, "llama");
        self.keys.text(PRE, "default");
        // llama.cpp adds one unless it is told not to.
        if let Some(adds) =
            self.files.setting("add_prefix_space").or((!adds_a_space).then_some(false))
        {
            self.keys.flag(ADDS_A_SPACE, adds);
        }
        if lacks_bytes(self.tokens.iter().map(|token| token.text.as_bytes())) {
            self.warn(LACK_OF_BYTES);
        }
        VocabularyKind::SentencePiece
    }

    /// `describe` gives a token's score and kind.
    fn take_listed(&mut self, whole: &Value, describe: impl Fn(&str) -> (f32, u64)) -> Result<()> {
        for (text, id) in whole.at("model.vocab").map(Value::entries).unwrap_or_default() {
            let (Some(text), Some(id)) = (text.as_str(), id.as_u64()) else { continue };
            let (score, kind) = describe(text);
            self.put(id, VocabularyToken { text: text.to_owned(), score, kind })?;
        }
        Ok(())
    }

    fn take_added(&mut self, scheme: VocabularyKind) {
        let mut rowless = IndexSet::new();
        let mut stripping = IndexSet::new();
        let mut is_like_phi_3 = true;
        for (id, token, file) in added_tokens(self.files) {
            let Some(text) = text_of(token) else { continue };
            let is = |setting| token.flag(setting) == Some(true);
            // A text model may share its tokenizer with one that also sees images.
            let Some(slot) = usize::try_from(id).ok().and_then(|id| self.tokens.get_mut(id)) else {
                rowless.insert(text);
                continue;
            };
            if is("lstrip") || is("rstrip") || is("single_word") {
                stripping.insert(text);
            }
            if file != tokenizer::ADDED_TOKENS {
                is_like_phi_3 &= is("rstrip") != PHI_3_KEEPS_SPACES_AFTER.contains(&text)
                    && !is("lstrip")
                    && !is("single_word");
            }
            // tokenizer.json only repeats the special pieces of the tokenizer.model that it was made from.
            let is_repeated = file == tokenizer::WHOLE
                && self.files.sentencepiece.is_some()
                && matches!(slot.kind, UNKNOWN | CONTROL)
                && slot.text == text;
            let (text, kind) = match scheme {
                _ if is_repeated => continue,
                VocabularyKind::Gemma4 if GEMMA_4_SHOWS.contains(&text) => {
                    (text.to_owned(), USER_DEFINED)
                }
                _ if is("special") || looks_special(text) => (text.to_owned(), CONTROL),
                VocabularyKind::SentencePiece => (text.replace(SPACE_MARK, " "), USER_DEFINED),
                VocabularyKind::ByteLevel | VocabularyKind::Gemma4 | VocabularyKind::WordPiece => {
                    (text.to_owned(), USER_DEFINED)
                }
            };
            *slot = VocabularyToken { text, score: ADDED_SCORE, kind };
        }
        if !rowless.is_empty() {
            let tokens = some_of(rowless, 3);
            self.warn(&format!("added tokens with no row in the embedding are left out: {tokens}"));
        }
        let has = |text: &&str| self.tokens.iter().any(|token| token.text == *text);
        if is_like_phi_3 && stripping.contains("</s>") && PHI_3_KEEPS_SPACES_AFTER.iter().all(has) {
            self.keys.text("general.name", "Phi3");
        } else if !stripping.is_empty() && scheme != VocabularyKind::WordPiece {
            let tokens = some_of(stripping, 3);
            self.warn(&format!(
                "llama.cpp ignores the lstrip, rstrip or single_word of some tokens: {tokens}"
            ));
        }
    }

    fn put(&mut self, id: u64, token: VocabularyToken) -> Result<()> {
        let rows = self.tokens.len();
        let slot = self.tokens.get_mut(id as usize).ok_or_else(|| {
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

    fn warn(&mut self, message: &str) {
        self.notes.push(Note::warning(message.to_owned()));
    }
}

/// Each added token's id, its description and the file that has it. A later one overrules an earlier.
fn added_tokens<'a>(
    files: &'a VocabularyFiles<'_>,
) -> impl Iterator<Item = (u64, &'a Value, &'static str)> {
    use tokenizer::{ADDED_TOKENS, SETTINGS, WHOLE};

    let by_text = files.json.get(ADDED_TOKENS).map(Value::entries).unwrap_or_default().iter();
    let by_text = by_text.filter_map(|(text, id)| Some((id.as_u64()?, text, ADDED_TOKENS)));
    let listed = files.whole().and_then(|whole| whole.child("added_tokens")?.as_list());
    let listed = listed.unwrap_or_default().iter();
    let listed = listed.filter_map(|token| Some((token.child("id")?.as_u64()?, token, WHOLE)));
    let by_id = files.json.get(SETTINGS).and_then(|it| it.child("added_tokens_decoder"));
    let by_id = by_id.map(Value::entries).unwrap_or_default().iter();
    let by_id = by_id.filter_map(|(id, token)| Some((id.as_str()?.parse().ok()?, token, SETTINGS)));
    by_text.chain(listed).chain(by_id)
}

fn added_ids(files: &VocabularyFiles<'_>) -> HashSet<u64> {
    added_tokens(files).map(|(id, ..)| id).collect()
}

/// Whether some byte of a text has no token among those of a SentencePiece tokenizer.
/// `byte_to_token` in `src/llama-vocab.cpp` looks for `<0x0A>` or the byte itself, and throws.
pub(super) fn lacks_bytes<'a>(tokens: impl Iterator<Item = &'a [u8]>) -> bool {
    let short: HashSet<&[u8]> = tokens.filter(|text| text.len() <= 6).collect();
    let has = |byte: u8| {
        short.contains(format!("<0x{byte:02X}>").as_bytes()) || short.contains(&[byte][..])
    };
    // Spaces are marked before a text is cut, and UTF-8 has none of the others.
    let can_occur = |byte: &u8| !matches!(byte, 0 | b' ' | 0xC0 | 0xC1 | 0xF5..);
    !(0..=u8::MAX).filter(can_occur).all(has)
}

fn is_a_byte(text: &str) -> bool {
    text.len() == 6 && text.starts_with("<0x") && text.ends_with('>')
}

/// Early files do not state it.
fn kind_of_model(whole: &Value) -> &str {
    let by_its_fields = match (whole.at("model.merges"), whole.at("model.max_input_chars_per_word"))
    {
        (Some(_), _) => "BPE",
        (None, Some(_)) => "WordPiece",
        (None, None) => "Unigram",
    };
    whole.at("model.type").and_then(Value::as_str).unwrap_or(by_its_fields)
}

fn require_plain_bpe(whole: &Value) -> Result<()> {
    let kind = kind_of_model(whole);
    if kind != "BPE" {
        return Err(Error::unsupported(format!(
            "this version cannot write a {kind} tokenizer for llama.cpp"
        )));
    }
    let is_set = |affix: &&str| {
        whole.at(&format!("model.{affix}")).and_then(Value::as_str).is_some_and(|it| !it.is_empty())
    };
    match ["continuing_subword_prefix", "end_of_word_suffix"].into_iter().find(is_set) {
        Some(affix) => Err(Error::unsupported(format!("llama.cpp has no {affix} for a tokenizer"))),
        None => Ok(()),
    }
}

/// Many models fail to mark their control tokens as special, so llama.cpp's converter goes by their looks.
fn looks_special(text: &str) -> bool {
    let is_between = |(start, end): &(&str, &str)| text.starts_with(start) && text.ends_with(end);
    ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&text)
        || [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")].iter().any(is_between)
}

/// The kind that a token of `kind` gets on becoming special, unless it is read as one already.
pub fn kind_if_special(kind: u64) -> Option<u64> {
    matches!(kind, NORMAL | UNUSED).then_some(CONTROL)
}
