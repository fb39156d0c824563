//! A GGUF's tokenizer as llama.cpp takes it, from `llama_vocab::impl::load` in `src/llama-vocab.cpp`.

use indexmap::{IndexMap, IndexSet};

use crate::arch::llama_cpp::pre_tokenizer::Known;
use crate::arch::llama_cpp::special_tokens::{KNOWN_STOPS, STOPPING_ROLES};
use crate::arch::llama_cpp::tokenizer_keys::{MODEL, TEMPLATE, TOKENS};
use crate::arch::llama_cpp::vocabulary::{
    CONTROL, NORMAL, PHI_3_KEEPS_SPACES_AFTER, UNKNOWN, UNUSED, USER_DEFINED, VocabularyKind,
};
use crate::error::{Error, Result};
use crate::model::{Value, key};

pub const SECTION: &str = "tokenizer.ggml";

/// llama.cpp's further names for the pre-tokenizers that it is told of on the way there.
const ALIASES: &[(&str, &[&str])] = &[
    (
        "gpt-2",
        &[
            "phi-2",
            "gigachat",
            "a.x-4.0",
            "mellum",
            "exaone4",
            "jais",
            "trillion",
            "granite-docling",
        ],
    ),
    ("olmo", &["mpt"]),
    ("smollm", &["starcoder", "refact", "codeshell", "exaone", "minerva-7b", "mellum2"]),
    ("dbrx", &["smaug-bpe", "chatglm-bpe"]),
    (
        "llama-bpe",
        &["llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "glm4", "glm5"],
    ),
    ("qwen2", &["deepseek-r1-qwen", "kormo", "stablelm2", "hunyuan", "megrez", "solar-open"]),
    ("tekken", &["pixtral"]),
    ("gpt-4o", &["llama4", "kanana2"]),
    ("tiny_aya", &["cohere2moe"]),
    ("deepseek-v3", &["hunyuan-dense", "joyai-llm"]),
];

pub struct StoredVocabulary<'a> {
    keys: &'a Value,
    pub scheme: VocabularyKind,
    /// By their ids.
    pub tokens: Vec<StoredToken<'a>>,
}

pub struct StoredToken<'a> {
    pub text: &'a str,
    pub score: f64,
    pub kind: u64,
}

impl StoredToken<'_> {
    /// Whether it is looked for in a text before that is cut into words.
    pub fn is_added(&self) -> bool {
        matches!(self.kind, UNKNOWN | CONTROL | USER_DEFINED)
    }

    /// Whether it only stands for a spare row of the embedding.
    pub fn is_padding(&self) -> bool {
        self.text.is_empty() || self.kind == UNUSED && self.text.contains("[PAD")
    }
}

impl<'a> StoredVocabulary<'a> {
    /// `None` if the GGUF with these keys has no tokenizer.
    pub fn of(keys: &'a Value) -> Result<Option<Self>> {
        let get = |name| keys.child(&key::join(SECTION, name));
        let scheme = match get("model").and_then(Value::as_str) {
            None | Some("none" | "no_vocab") => return Ok(None),
            Some("gpt2") => VocabularyKind::ByteLevel,
            Some("llama") => VocabularyKind::SentencePiece,
            Some("gemma4") => VocabularyKind::Gemma4,
            Some("bert") => VocabularyKind::WordPiece,
            Some(other) => {
                let error =
                    Error::unsupported(format!("this version cannot read a {other:?} tokenizer"));
                return Err(error.at_key(MODEL));
            }
        };
        let list = |name| get(name).and_then(Value::as_list).unwrap_or_default();
        let [texts, scores, kinds] = ["tokens", "scores", "token_type"].map(list);
        let fault = |message: String| Error::invalid(message).at_key(TOKENS);
        if texts.is_empty() || [scores, kinds].iter().any(|it| (1..texts.len()).contains(&it.len()))
        {
            return Err(fault(
                "it is missing, or longer than the list of scores or of types".into(),
            ));
        }
        let token = |(id, text): (usize, &'a Value)| {
            Ok(StoredToken {
                text: text.as_str().ok_or_else(|| fault(format!("token {id} is not UTF-8")))?,
                score: scores.get(id).and_then(Value::number).unwrap_or(0.0),
                kind: kinds.get(id).and_then(Value::as_u64).unwrap_or(NORMAL),
            })
        };
        let tokens = texts.iter().enumerate().map(token).collect::<Result<_>>()?;
        Ok(Some(Self { keys, scheme, tokens }))
    }

    pub fn get(&self, name: &str) -> Option<&'a Value> {
        self.keys.child(&key::join(SECTION, name))
    }

    pub fn stated_flag(&self, name: &str) -> Option<bool> {
        if let Value::Bool(flag) = self.get(name)? { Some(*flag) } else { None }
    }

    /// `add_bos_token` or the like, as it is stated or by default.
    pub fn flag(&self, name: &str) -> bool {
        self.stated_flag(name).unwrap_or_else(|| match (name, self.scheme) {
            ("add_bos_token", VocabularyKind::ByteLevel) => {
                let is_glm = self.pre_tokenizer_name().starts_with("glm");
                self.pre_tokenizer().is_some_and(|known| known.takes_whole_words) && !is_glm
            }
            ("add_bos_token", _)
            | ("add_space_prefix", VocabularyKind::SentencePiece)
            | ("add_eos_token" | "normalizer.lowercase", VocabularyKind::WordPiece) => true,
            _ => false,
        })
    }

    /// The id of the token that a GGUF calls `role`, such as `padding`.
    pub fn id(&self, role: &str) -> Option<usize> {
        let stated = self.get(&format!("{role}_token_id")).and_then(Value::as_u64);
        let usual = match (self.scheme, role) {
            (VocabularyKind::SentencePiece, "unknown") | (VocabularyKind::WordPiece, "padding") => {
                Some(0)
            }
            (VocabularyKind::SentencePiece, "bos") => Some(1),
            (VocabularyKind::SentencePiece, "eos") => Some(2),
            (VocabularyKind::WordPiece, "unknown") => Some(100),
            (VocabularyKind::WordPiece, "bos") => self.id("cls").or(Some(101)),
            (VocabularyKind::WordPiece, "seperator") => Some(102),
            (VocabularyKind::WordPiece, "mask") => Some(103),
            _ => None,
        };
        let stated = stated.and_then(|id| usize::try_from(id).ok());
        stated.into_iter().chain(usual).find(|id| *id < self.tokens.len())
    }

    /// The tokens that end generation, the EOS first.
    pub fn stops(&self) -> IndexSet<usize> {
        let roles = ["eos"].into_iter().chain(STOPPING_ROLES);
        let is_known =
            |token: &StoredToken<'_>| token.is_added() && KNOWN_STOPS.contains(&token.text);
        let known = self.tokens.iter().enumerate().filter(|(_, token)| is_known(token));
        let known: IndexMap<&str, usize> = known.map(|(id, token)| (token.text, id)).collect();
        // In gpt-oss's chats, that token ends only one message of an answer.
        let goes_on = |text: &str| text == "<|end|>" && known.contains_key("<|return|>");
        let by_spelling = known.iter().filter(|(text, _)| !goes_on(text)).map(|(_, id)| *id);
        roles.filter_map(|role| self.id(role)).chain(by_spelling).collect()
    }

    /// llama.cpp knows by a model's name that its added tokens take the spaces after them along.
    pub fn drops_spaces_after(&self, token: &StoredToken<'_>) -> bool {
        let name = self.keys.child("general.name").and_then(Value::as_str).unwrap_or_default();
        let name = name.to_lowercase();
        ["phi-3", "phi3"].iter().any(|sign| name.contains(sign))
            && self.scheme == VocabularyKind::SentencePiece
            && !PHI_3_KEEPS_SPACES_AFTER.contains(&token.text)
    }

    pub fn pre_tokenizer_name(&self) -> &'a str {
        self.get("pre").and_then(Value::as_str).unwrap_or("default")
    }

    pub fn pre_tokenizer(&self) -> Option<&'static Known> {
        let name = self.pre_tokenizer_name();
        let row = ALIASES.iter().find(|(_, aliases)| aliases.contains(&name));
        Known::named(row.map_or(name, |(usual, _)| usual))
    }

    pub fn merges(&self) -> &'a [Value] {
        self.get("merges").and_then(Value::as_list).unwrap_or_default()
    }

    /// By their names. The default one's is empty.
    pub fn templates(&self) -> IndexMap<&'a str, &'a str> {
        let template = |(name, text): &'a (Value, Value)| match name.as_str()? {
            TEMPLATE => Some(("", text.as_str()?)),
            name => Some((key::under(name, TEMPLATE)?, text.as_str()?)),
        };
        self.keys.entries().iter().filter_map(template).collect()
    }
}
