//! What `tokenizer.json` does to a text around its merges, in llama.cpp's terms.

use crate::error::{Error, Result};
use crate::model::Value;

/// The pattern that the byte-level step cuts by, unless it is told not to.
const BYTE_LEVEL: &str = "bytes";
const EACH_DIGIT: &str = "digits";
/// What SentencePiece writes for a space.
pub const SPACE_MARK: &str = "▁";

/// llama.cpp's name for each series of cuts, and whether it then takes a whole word that is a token
/// without merging. From `src/llama-vocab.cpp`, as vendored in llama-cpp-python 0.3.38.
const KNOWN: &[(&str, &[&str], bool)] = &[
    ("gpt-2", &[BYTE_LEVEL], false),
    ("smollm", &[EACH_DIGIT, BYTE_LEVEL], false),
    ("llama-bpe", &[THREE_DIGITS_AT_MOST], true),
    ("dbrx", &[THREE_DIGITS_AT_MOST], false),
    (
        "qwen2",
        &[
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
        false,
    ),
    (
        "tekken",
        &[
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
        true,
    ),
];
const THREE_DIGITS_AT_MOST: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The steps of one stage, which is a step or a sequence of them under `list`.
fn steps<'a>(whole: &'a Value, stage: &str, list: &str) -> &'a [Value] {
    match whole.child(stage) {
        None | Some(Value::None) => &[],
        Some(stage) => {
            stage.child(list).and_then(Value::as_list).unwrap_or(std::slice::from_ref(stage))
        }
    }
}

fn kind(step: &Value) -> &str {
    step.child("type").and_then(Value::as_str).unwrap_or_default()
}

fn flag(step: &Value, path: &str) -> Option<bool> {
    if let Value::Bool(flag) = step.at(path)? { Some(*flag) } else { None }
}

fn refuse<T>(what: String) -> Result<T> {
    Err(Error::unsupported(format!("no pre-tokenizer that ckpt knows in llama.cpp has {what}")))
}

pub fn is_byte_level(whole: &Value) -> bool {
    steps(whole, "pre_tokenizer", "pretokenizers").iter().any(|step| kind(step) == "ByteLevel")
}

/// llama.cpp's name for the pre-tokenizer of a byte-level BPE. It goes by the rules alone, so any
/// vocabulary may come with them.
pub fn name(whole: &Value) -> Result<&'static str> {
    // llama.cpp takes its input to be composed already.
    if let Some(step) =
        steps(whole, "normalizer", "normalizers").iter().find(|step| kind(step) != "NFC")
    {
        return refuse(format!("the normalizer {}", kind(step)));
    }
    let all = steps(whole, "pre_tokenizer", "pretokenizers");
    let mut cuts = Vec::new();
    for step in all {
        let isolates = step.child("behavior").and_then(Value::as_str) == Some("Isolated")
            && flag(step, "invert") != Some(true);
        match (kind(step), step.at("pattern.Regex").and_then(Value::as_str)) {
            ("ByteLevel", _) if flag(step, "add_prefix_space") == Some(true) => {
                return refuse("add_prefix_space".to_owned());
            }
            ("ByteLevel", _) if flag(step, "use_regex") == Some(false) => {}
            ("ByteLevel", _) => cuts.push(BYTE_LEVEL),
            ("Digits", _) if flag(step, "individual_digits") == Some(true) => cuts.push(EACH_DIGIT),
            ("Split", Some(pattern)) if isolates => cuts.push(pattern),
            (other, _) => return refuse(format!("this {other} step")),
        }
    }
    let takes_whole_words = flag(whole, "model.ignore_merges") == Some(true);
    match KNOWN
        .iter()
        .find(|(_, own, whole_words)| *own == cuts && *whole_words == takes_whole_words)
    {
        Some((name, ..)) => Ok(name),
        _ => refuse(format!(
            "the cuts {cuts:?}{}",
            if takes_whole_words { ", with ignore_merges" } else { "" }
        )),
    }
}

/// Whether a SentencePiece tokenizer puts a space before the text. It may do nothing else but mark spaces.
pub fn adds_a_space(whole: &Value) -> Result<bool> {
    let normalizers = steps(whole, "normalizer", "normalizers");
    let mut adds = false;
    for step in normalizers.iter().chain(steps(whole, "pre_tokenizer", "pretokenizers")) {
        let text = |path| step.at(path).and_then(Value::as_str);
        let is_of_spaces = text("pattern.String") == Some(" ");
        match kind(step) {
            "Prepend" if text("prepend") == Some(SPACE_MARK) => adds = true,
            "Metaspace" if flag(step, "split") != Some(true) => {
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

/// The special tokens that go before a text, and those that go after it.
pub fn tokens_around(whole: &Value) -> [Vec<&str>; 2] {
    let mut around = [Vec::new(), Vec::new()];
    for step in steps(whole, "post_processor", "processors") {
        // BERT's and RoBERTa's steps have these in place of a template.
        for (side, path) in ["cls.0", "sep.0"].into_iter().enumerate() {
            around[side].extend(step.at(path).and_then(Value::as_str));
        }
        let mut side = 0;
        for piece in step.child("single").and_then(Value::as_list).unwrap_or_default() {
            match piece.at("SpecialToken.id").and_then(Value::as_str) {
                Some(text) => around[side].push(text),
                None => side = 1,
            }
        }
    }
    around
}
