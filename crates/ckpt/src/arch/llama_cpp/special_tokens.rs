//! The tokens that begin a text, end it or pad it, as a GGUF's keys.

use foldhash::HashMap;
use indexmap::IndexSet;

use super::vocabulary::{Files, Token};
use super::{Keys, pre_tokenizer};
use crate::arch::{Config, tokenizer};
use crate::error::{Error, Note, Result};
use crate::model::Value;
use crate::text::some_of;

/// What a tokenizer calls each special token, and what a GGUF does.
const ROLES: [(&str, &str); 4] =
    [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];
/// The other roles whose tokens stop llama.cpp's generation.
const STOPPING_ROLES: [&str; 2] = ["eot", "eom"];
/// The commonest of the tokens that stop it by their spelling alone, from `src/llama-vocab.cpp`.
const KNOWN_STOPS: &[&str] = &[
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
];

pub fn add(
    keys: &mut Keys,
    tokens: &[Token],
    files: &Files<'_>,
    config: &Config,
) -> Result<Option<Note>> {
    let with_text = |id: u64| Some((id, &*tokens.get(id as usize)?.text));
    let mut texts = HashMap::default();
    for (role, name) in ROLES {
        let text = tokenizer::special_token(files.json, &format!("{role}_token"));
        let by_text = text.and_then(|text| tokens.iter().position(|token| token.text == text));
        let stated = ids(config.get(&format!("{role}_token_id"))).next();
        if let Some((id, text)) = by_text.map(|id| id as u64).or(stated).and_then(with_text) {
            keys.count(format!("tokenizer.ggml.{name}_token_id"), id);
            texts.insert(role, text);
        }
    }
    add_those_around(keys, &texts, files)?;

    let settings = [Some(config.root()), files.generation].into_iter().flatten();
    let stops = IndexSet::<u64>::from_iter(settings.flat_map(|it| ids(it.child("eos_token_id"))));
    let is_new =
        |(_, text): &(u64, &str)| texts.get("eos") != Some(text) && !KNOWN_STOPS.contains(text);
    let mut further = stops.into_iter().filter_map(with_text).filter(is_new);
    for (role, (id, _)) in STOPPING_ROLES.into_iter().zip(&mut further) {
        keys.count(format!("tokenizer.ggml.{role}_token_id"), id);
    }
    let lost = Vec::from_iter(further.map(|(_, text)| text));
    Ok((!lost.is_empty())
        .then(|| Note::warning(format!("llama.cpp may not stop at {}", some_of(lost, 3)))))
}

/// A setting that is one id, or a list of them.
fn ids(setting: Option<&Value>) -> impl Iterator<Item = u64> {
    let each = setting.map(|value| value.as_list().unwrap_or(std::slice::from_ref(value)));
    each.into_iter().flatten().filter_map(Value::as_u64)
}

/// Says whether each text gets a BOS and an EOS. `texts` has the tokens by their roles.
fn add_those_around(keys: &mut Keys, texts: &HashMap<&str, &str>, files: &Files<'_>) -> Result<()> {
    let around = files.json.get(tokenizer::WHOLE).map(pre_tokenizer::tokens_around);
    for (end, role) in ["bos", "eos"].into_iter().enumerate() {
        let adds = match around.as_ref().map(|around| &around[end][..]) {
            None => files.flag(tokenizer::SETTINGS, &format!("add_{role}_token")),
            Some([]) => Some(false),
            Some([text]) if texts.get(role) == Some(text) => Some(true),
            Some(others) => {
                return Err(Error::unsupported(format!(
                    "the tokenizer adds {others:?} to each text, and llama.cpp can add only its {role}_token"
                )));
            }
        };
        if let Some(adds) = adds {
            keys.flag(format!("tokenizer.ggml.add_{role}_token"), adds);
        }
    }
    Ok(())
}
