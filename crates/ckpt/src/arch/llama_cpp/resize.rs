//! A GGUF's tokenizer, for an embedding with another number of rows. llama.cpp wants a token for each.

use ckpt_numeric::DType;
use foldhash::HashSet;

use super::tokenizer_keys::{MERGES, SCORES, TOKEN_KINDS, TOKENS};
use super::vocabulary::{PADDING_SCORE, UNUSED};
use super::{Keys, architecture};
use crate::error::{Error, Note, Result};
use crate::model::{Value, key};
use crate::text::{count, some_of};

/// Puts in `keys` those of `source` that change when the vocabulary has `rows` tokens.
pub fn resize_vocabulary(source: &Value, rows: u64, keys: &mut Keys) -> Result<Option<Note>> {
    let architecture = architecture(source).unwrap_or_default();
    let stated = key::join(architecture, "vocab_size");
    if source.child(&stated).is_some() {
        keys.count(stated, rows);
    }
    let list = |name| source.child(name).and_then(Value::as_list);
    let Some(tokens) = list(TOKENS) else { return Ok(None) };
    for (name, id) in source.entries() {
        let is_cut_off = id.as_u64().is_some_and(|id| (rows..tokens.len() as u64).contains(&id));
        if is_cut_off && name.as_key().ends_with("_token_id") {
            let error = Error::invalid(format!("it is {id}, a token that would be cut off"));
            return Err(error
                .at_key(&name.as_key())
                .with_help("set it to another with `ckpt set`"));
        }
    }

    let mut resize = |name, dtype, new: &dyn Fn(usize) -> Value| {
        if let Some(old) = list(name) {
            let item = |id| old.get(id).cloned().unwrap_or_else(|| new(id));
            keys.set(name, Value::List((0..rows as usize).map(item).collect()), dtype);
        }
    };
    resize(TOKENS, None, &|id| Value::text(&format!("[PAD{id}]")));
    resize(SCORES, Some(DType::F32), &|_| Value::Float32(PADDING_SCORE));
    resize(TOKEN_KINDS, Some(DType::I32), &|_| Value::integer(UNUSED.into()));

    let kinds = list(TOKEN_KINDS).unwrap_or_default();
    let is_used = |id: &usize| kinds.get(*id).and_then(Value::as_u64) != Some(UNUSED);
    let lost = Vec::from_iter((rows as usize..tokens.len()).filter(is_used).map(|id| &tokens[id]));
    if lost.is_empty() {
        return Ok(None);
    }
    if let Some(merges) = list(MERGES) {
        let lost: HashSet<&str> = lost.iter().filter_map(|token| token.as_str()).collect();
        let stays = |merge: &&Value| {
            let (left, right) =
                merge.as_str().and_then(|it| it.split_once(' ')).unwrap_or_default();
            ![left, right, &[left, right].concat()].iter().any(|token| lost.contains(token))
        };
        keys.set(MERGES, Value::List(merges.iter().filter(stays).cloned().collect()), None);
    }
    Ok(Some(Note::warning(format!(
        "the tokenizer loses {}, so text that has them is cut up otherwise: {}",
        count(lost.len(), "token"),
        some_of(lost, 3)
    ))))
}
