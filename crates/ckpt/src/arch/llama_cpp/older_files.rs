//! A tokenizer from before `tokenizer.json`, as that file would have it. Its rules are those of
//! the class that its settings name.

use indexmap::IndexMap;

use super::pre_tokenizer::QWEN_2;
use crate::arch::json::object;
use crate::arch::tokenizer;
use crate::error::{Error, Result};
use crate::model::Value;

/// BERT's special tokens, where the settings name no others.
const BERTS_TOKENS: [(&str, &str); 5] = [
    ("cls_token", "[CLS]"),
    ("sep_token", "[SEP]"),
    ("unk_token", "[UNK]"),
    ("pad_token", "[PAD]"),
    ("mask_token", "[MASK]"),
];

type Json<'a> = IndexMap<&'a str, Value>;

/// `lines` is the text of [`tokenizer::WORD_PIECES`].
pub fn word_piece(json: &Json<'_>, lines: &str) -> Result<Value> {
    let settings = json.get(tokenizer::SETTINGS).unwrap_or(&Value::None);
    if let Some(class) = class_in(json).filter(|class| !class.ends_with("BertTokenizer")) {
        return Err(unknown_rules(class));
    }
    let vocabulary =
        Value::map(lines.lines().zip(0..).map(|(text, id)| (Value::text(text), Value::Int(id))));
    let special =
        BERTS_TOKENS.map(|(name, usual)| tokenizer::special_token(json, name).unwrap_or(usual));
    let [first, last, unknown, ..] = special.map(Value::text);
    let flag = |name| Value::Bool(settings.flag(name).unwrap_or(true));
    let normalizer = [
        ("lowercase", flag("do_lower_case")),
        ("handle_chinese_chars", flag("tokenize_chinese_chars")),
        ("strip_accents", settings.flag("strip_accents").map_or(Value::None, Value::Bool)),
    ];
    let ends = [("cls", Value::List([first].into())), ("sep", Value::List([last].into()))];
    Ok(object([
        ("added_tokens", added_tokens(special, &vocabulary)),
        ("normalizer", step("BertNormalizer", normalizer)),
        ("pre_tokenizer", step("BertPreTokenizer", [])),
        ("post_processor", step("BertProcessing", ends)),
        ("model", step("WordPiece", [("vocab", vocabulary), ("unk_token", unknown)])),
    ]))
}

/// `vocabulary` is what [`tokenizer::VOCABULARY`] has, and `merges` the text of [`tokenizer::MERGES`].
pub fn byte_level(json: &Json<'_>, vocabulary: Value, merges: &str) -> Result<Value> {
    let (normalizer, pre_tokenizer) = match class_in(json).unwrap_or("GPT2Tokenizer") {
        "GPT2Tokenizer" | "CodeGenTokenizer" => (Value::None, step("ByteLevel", [])),
        "Qwen2Tokenizer" => {
            let pattern = ("pattern", object([("Regex", Value::text(QWEN_2))]));
            let words = step("Split", [pattern, ("behavior", Value::text("Isolated"))]);
            let bytes = step("ByteLevel", [("use_regex", Value::Bool(false))]);
            let both = [("pretokenizers", Value::List([words, bytes].into()))];
            (step("NFC", []), step("Sequence", both))
        }
        other => return Err(unknown_rules(other)),
    };
    let special = ["bos_token", "eos_token", "unk_token", "pad_token"]
        .map(|name| tokenizer::special_token(json, name).unwrap_or("<|endoftext|>"));
    let merges = merges.lines().filter(|line| !line.starts_with("#version")).map(Value::text);
    Ok(object([
        ("added_tokens", added_tokens(special, &vocabulary)),
        ("normalizer", normalizer),
        ("pre_tokenizer", pre_tokenizer),
        ("model", step("BPE", [("vocab", vocabulary), ("merges", Value::List(merges.collect()))])),
    ]))
}

fn class_in<'a>(json: &'a Json<'_>) -> Option<&'a str> {
    let class = json.get(tokenizer::SETTINGS)?.child("tokenizer_class")?.as_str()?;
    Some(class.trim_end_matches("Fast"))
}

fn unknown_rules(class: &str) -> Error {
    Error::unsupported(format!("it has no tokenizer.json, and the rules of {class} are not known"))
        .with_help("save the tokenizer again with a recent transformers")
}

fn added_tokens<'a>(special: impl IntoIterator<Item = &'a str>, vocabulary: &Value) -> Value {
    let token = |text: &str| {
        let id = vocabulary.child(text)?.clone();
        Some(object([("id", id), ("content", Value::text(text)), ("special", Value::Bool(true))]))
    };
    Value::List(special.into_iter().filter_map(token).collect())
}

fn step<'a>(kind: &str, fields: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    object([("type", Value::text(kind))].into_iter().chain(fields))
}
