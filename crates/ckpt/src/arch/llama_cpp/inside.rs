//! The tokenizer inside a GGUF, as its keys describe it.

use serde::Serialize;

use super::ARCHITECTURE;
use super::tokenizer_keys::{EOS, MODEL, PRE, TEMPLATE, TOKENS};
use crate::model::Value;

/// Chat formats, each with text that only its templates have.
const FORMATS: &[(&str, &str)] = &[
    ("Harmony", "<|channel|>"),
    ("Llama 4", "<|header_start|>"),
    ("Llama 3", "<|start_header_id|>"),
    ("Phi-4", "<|im_sep|>"),
    ("ChatML", "<|im_start|>"),
    ("Gemma", "<start_of_turn>"),
    ("DeepSeek", "<｜User｜>"),
    ("Command R", "<|START_OF_TURN_TOKEN|>"),
    ("Llama 2", "<<SYS>>"),
    ("Mistral", "[INST]"),
];

/// The tokenizer inside a GGUF.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Tokenizer {
    /// `BPE`, `SentencePiece`, `WordPiece`, `Unigram`, or else llama.cpp's name for it.
    pub kind: Option<String>,
    /// llama.cpp's name for the way that it splits text into words.
    pub pre_tokenizer: Option<String>,
    /// How many tokens it has.
    pub token_count: usize,
    /// The token that begins a text.
    pub bos: Option<Token>,
    /// The token that ends one.
    pub eos: Option<Token>,
    /// The token that ends a turn, if it names one.
    pub eot: Option<Token>,
    /// Its chat template.
    pub template: Option<String>,
    /// The chat format that the template has the marks of, such as `ChatML`.
    pub template_format: Option<&'static str>,
}

/// A special token.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u64,
    /// Its text, unless the vocabulary has no such id.
    pub text: Option<String>,
}

impl Tokenizer {
    pub(crate) fn of(keys: &Value) -> Option<Self> {
        let tokens = keys.child(TOKENS)?;
        let text = |name: &str| keys.child(name).and_then(Value::as_str);
        let token = |name: &str| {
            let id = keys.child(name)?.as_u64()?;
            Some(Token {
                id,
                text: tokens.item(id as usize).as_ref().and_then(Value::as_str).map(str::to_owned),
            })
        };
        let kind = text(MODEL).map(|model| match model {
            "gpt2" => "BPE",
            "llama" => "SentencePiece",
            "bert" => "WordPiece",
            "t5" => "Unigram",
            other => other,
        });
        let template = text(TEMPLATE);
        let format = FORMATS.iter().find(|(_, mark)| template.is_some_and(|it| it.contains(mark)));
        Some(Self {
            kind: kind.map(str::to_owned),
            pre_tokenizer: text(PRE).map(str::to_owned),
            token_count: tokens.list_len()?,
            bos: token("tokenizer.ggml.bos_token_id"),
            eos: token(EOS),
            eot: token("tokenizer.ggml.eot_token_id"),
            template: template.map(str::to_owned),
            template_format: format.map(|row| row.0),
        })
    }
}

/// Whether `keys` are those of a model for llama.cpp, which has its tokenizer among them.
pub fn are_a_models(keys: &Value) -> bool {
    keys.child(ARCHITECTURE).is_some()
}
