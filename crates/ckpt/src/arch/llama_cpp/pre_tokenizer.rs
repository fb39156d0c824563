//! What `tokenizer.json` does to a text around its merges, in llama.cpp's terms.

use super::Keys;
use crate::error::{Error, Note, Result};
use crate::model::Value;

/// What SentencePiece writes for a space.
pub const SPACE_MARK: &str = "▁";

/// The cuts that are steps of their own. Any other is given by its regular expression.
pub(super) const BYTE_LEVEL: &str = "bytes";
pub(super) const EACH_DIGIT: &str = "each digit";
pub(super) const NUMBERS: &str = "numbers";
pub(super) const PUNCTUATION: &str = "punctuation";

const LLAMA_3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub const QWEN_2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN_3_5: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT_4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const DEEPSEEK_3: &str = r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"##;

/// One of llama.cpp's pre-tokenizers.
pub struct Known {
    pub name: &'static str,
    pub cuts: &'static [&'static str],
    /// Whether a word that is a token is taken whole, without merging.
    pub takes_whole_words: bool,
    /// Whether its model composes accents. That only tells apart names whose cuts are the same.
    pub composes: bool,
}

/// From `src/llama-vocab.cpp`, as vendored in llama-cpp-python 0.3.38.
#[rustfmt::skip]
const KNOWN: &[Known] = &[
    Known::cutting("gpt-2", &[BYTE_LEVEL]),
    Known { composes: true, ..Known::cutting("olmo", &[BYTE_LEVEL]) },
    Known::cutting("smollm", &[EACH_DIGIT, BYTE_LEVEL]),
    Known { composes: true, ..Known::cutting("command-r", &[EACH_DIGIT, BYTE_LEVEL]) },
    Known::cutting("falcon", &[PUNCTUATION, BYTE_LEVEL, NUMBERS, "[0-9][0-9][0-9]"]),
    Known::cutting("dbrx", &[LLAMA_3]),
    Known { takes_whole_words: true, ..Known::cutting("llama-bpe", &[LLAMA_3]) },
    Known::cutting("qwen2", &[QWEN_2]),
    Known::cutting("qwen35", &[QWEN_3_5]),
    Known { takes_whole_words: true, ..Known::cutting("tekken", &[TEKKEN]) },
    Known::cutting("gpt-4o", &[GPT_4O]),
    Known::cutting("tiny_aya", &[r"\d{1,3}(?=(?:\d{3})*\b)", GPT_4O]),
    Known::cutting("deepseek-v3", &[r"\p{N}{1,3}", "[一-龥\u{3040}-ゟ゠-ヿ]+", DEEPSEEK_3]),
];

impl Known {
    const fn cutting(name: &'static str, cuts: &'static [&'static str]) -> Self {
        Self { name, cuts, takes_whole_words: false, composes: false }
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        KNOWN.iter().find(|known| known.name == name)
    }

    /// That of a byte-level BPE. It goes by the rules alone, so any vocabulary may come with them.
    pub fn of(whole: &Value) -> Result<&'static Self> {
        if let Some(step) = normalizers(whole).iter().find(|step| kind(step) != "NFC") {
            return refuse(format!("the normalizer {}", kind(step)));
        }
        let mut cuts = Vec::new();
        for step in pre_tokenizers(whole) {
            cuts.extend(cut_of(step)?);
        }
        let takes_whole_words = whole.flag("model.ignore_merges") == Some(true);
        let composes = !normalizers(whole).is_empty();
        let differences = |known: &&Self| {
            (known.takes_whole_words != takes_whole_words, known.composes != composes)
        };
        let nearest = KNOWN.iter().filter(|known| *known.cuts == *cuts).min_by_key(differences);
        nearest.map_or_else(|| refuse(format!("the cuts {cuts:?}")), Ok)
    }
}

fn cut_of(step: &Value) -> Result<Option<String>> {
    let behavior = step.child("behavior").and_then(Value::as_str);
    let is_inverted = step.flag("invert") == Some(true);
    let cut = match (kind(step), step.at("pattern.Regex").and_then(Value::as_str)) {
        ("ByteLevel", _) if step.flag("add_prefix_space") == Some(true) => {
            return refuse("add_prefix_space".to_owned());
        }
        ("ByteLevel", _) if step.flag("use_regex") == Some(false) => return Ok(None),
        ("ByteLevel", _) => BYTE_LEVEL,
        ("Digits", _) if step.flag("individual_digits") == Some(true) => EACH_DIGIT,
        ("Digits", _) => NUMBERS,
        ("Punctuation", _) if behavior == Some("Contiguous") => PUNCTUATION,
        ("Split", Some(pattern)) if behavior == Some("Isolated") => pattern,
        // These match all of any text, so nothing is removed.
        ("Split", Some(pattern @ (LLAMA_3 | GPT_4O)))
            if behavior == Some("Removed") && is_inverted =>
        {
            pattern
        }
        (other, _) => return refuse(format!("this {other} step")),
    };
    Ok(Some(cut.replace('\r', r"\r").replace('\n', r"\n")))
}

/// The steps of one stage, which is a step or a sequence of them under `list`.
fn steps<'a>(whole: &'a Value, stage: &str, list: &str) -> &'a [Value] {
    match whole.child(stage) {
        None | Some(Value::None) => &[],
        Some(stage) => {
            stage.child(list).and_then(Value::as_list).unwrap_or(std::slice::from_ref(stage))
        }
    }
}

fn normalizers(whole: &Value) -> &[Value] {
    steps(whole, "normalizer", "normalizers")
}

fn pre_tokenizers(whole: &Value) -> &[Value] {
    steps(whole, "pre_tokenizer", "pretokenizers")
}

fn kind(step: &Value) -> &str {
    step.child("type").and_then(Value::as_str).unwrap_or_default()
}

fn refuse<T>(what: String) -> Result<T> {
    Err(Error::unsupported(format!("no pre-tokenizer that ckpt knows in llama.cpp has {what}")))
}

pub fn is_byte_level(whole: &Value) -> bool {
    pre_tokenizers(whole).iter().any(|step| kind(step) == "ByteLevel")
}

/// Adds the settings that newer builds of llama.cpp follow, and older ones pass over.
pub fn add_normalization(keys: &mut Keys, whole: &Value) {
    for step in normalizers(whole).iter().chain(pre_tokenizers(whole)) {
        match (kind(step), step.child("prepend_scheme").and_then(Value::as_str)) {
            ("NFC", _) => keys.flag("tokenizer.ggml.normalizer.nfc", true),
            ("Metaspace", Some(scheme)) => {
                keys.text("tokenizer.ggml.metaspace.prepend_scheme", scheme)
            }
            ("BertNormalizer", _) => {
                for name in ["lowercase", "strip_accents"] {
                    if let Some(flag) = step.flag(name) {
                        keys.flag(format!("tokenizer.ggml.normalizer.{name}"), flag);
                    }
                }
            }
            _ => {}
        }
    }
}

/// llama.cpp's WordPiece has BERT's steps built in.
pub fn require_berts_steps(whole: &Value) -> Result<Option<Note>> {
    let normalizers = normalizers(whole);
    let kinds = Vec::from_iter(normalizers.iter().chain(pre_tokenizers(whole)).map(kind));
    let ([normalizer], ["BertNormalizer", "BertPreTokenizer"]) = (normalizers, &kinds[..]) else {
        return refuse(format!("WordPiece after the steps {kinds:?}"));
    };
    let is_off = |name: &&str| normalizer.flag(name) == Some(false);
    if let Some(name) = ["clean_text", "handle_chinese_chars"].into_iter().find(is_off) {
        return refuse(format!("a {name} of false"));
    }
    Ok(["lowercase", "strip_accents"].iter().any(is_off).then(|| {
        Note::warning("the tokenizer keeps capitals or accents, and a build of llama.cpp that does not read tokenizer.ggml.normalizer drops them")
    }))
}

/// Whether a SentencePiece tokenizer puts a space before the text. It may do nothing else but mark spaces.
pub fn adds_a_space(whole: &Value) -> Result<bool> {
    let normalizers = normalizers(whole);
    let mut adds = false;
    for step in normalizers.iter().chain(pre_tokenizers(whole)) {
        let text = |path| step.at(path).and_then(Value::as_str);
        let is_of_spaces = text("pattern.String") == Some(" ");
        match kind(step) {
            "Prepend" if text("prepend") == Some(SPACE_MARK) => adds = true,
            "Metaspace" if step.flag("split") != Some(true) => {
                adds |= text("prepend_scheme") != Some("never");
            }
            "Replace" if is_of_spaces && text("content") == Some(SPACE_MARK) => {}
            // Gemma's comes after that replacement, and so finds nothing.
            "Split" if is_of_spaces && !normalizers.is_empty() => {}
            other => return refuse(format!("this {other} step")),
        }
    }
    Ok(adds)
}

/// The special tokens that a tokenizer adds to a text, and between the two of a pair.
#[derive(Default)]
pub struct Around<'a> {
    pub before: Vec<&'a str>,
    pub after: Vec<&'a str>,
    pub between: Vec<&'a str>,
}

/// `None` if the tokenizer leaves it to its settings.
pub fn tokens_around(whole: &Value) -> Option<Around<'_>> {
    whole.child("post_processor")?;
    let mut around = Around::default();
    for step in steps(whole, "post_processor", "processors") {
        // BERT's and RoBERTa's steps have these in place of a template.
        let [first, last] = ["cls.0", "sep.0"].map(|path| step.at(path).and_then(Value::as_str));
        around.before.extend(first);
        around.after.extend(last);
        if kind(step) == "RobertaProcessing" {
            around.between.extend(last.into_iter().chain(last));
        }
        around.before.extend(in_template(step, "single", 0));
        around.after.extend(in_template(step, "single", 1));
        around.between.extend(in_template(step, "pair", 1));
    }
    Some(around)
}

/// The special tokens that follow so many `texts` in one of a step's templates.
fn in_template<'a>(step: &'a Value, template: &str, texts: usize) -> Vec<&'a str> {
    let pieces = step.child(template).and_then(Value::as_list).unwrap_or_default();
    let run = pieces.split(|piece| piece.child("SpecialToken").is_none()).nth(texts);
    run.into_iter().flatten().filter_map(|piece| piece.at("SpecialToken.id")?.as_str()).collect()
}
