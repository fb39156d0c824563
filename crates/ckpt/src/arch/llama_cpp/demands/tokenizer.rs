//! What llama.cpp demands of a GGUF's tokenizer, after `llama_vocab::impl::load` in `src/llama-vocab.cpp`.

use foldhash::HashSet;

use super::{CONVERT_AGAIN, Demands};
use crate::arch::llama_cpp::tokenizer_keys::{
    EOS, MERGES, MODEL, PRE, SCORES, TEMPLATE, TOKEN_KINDS, TOKENS,
};
use crate::arch::llama_cpp::vocabulary::{LACK_OF_BYTES, lacks_bytes};
use crate::arch::review::{Review, Topic};
use crate::error::Error;
use crate::model::{Value, key};

/// The keys with a number for each token.
pub const LISTS: [&str; 2] = [SCORES, TOKEN_KINDS];

impl Demands<'_> {
    pub(super) fn has_no_vocabulary(&self) -> bool {
        matches!(self.get(MODEL).and_then(Value::as_str), Some("none" | "no_vocab"))
    }

    pub(super) fn review_tokenizer(&self, review: &mut Review) {
        if self.has_no_vocabulary() {
            return;
        }
        review.checked.push("tokenizer");
        let lacks = |key: &str, what: &str| {
            Error::invalid(format!("it is not there as {what}, and llama.cpp needs it"))
                .at_key(key)
                .with_help(CONVERT_AGAIN)
        };
        match self.get(MODEL).and_then(Value::as_str) {
            None => review.error(Topic::Tokenizer, lacks(MODEL, "text")),
            Some(model) if !self.common.tokenizers.iter().any(|known| known == model) => {
                self.unknown(MODEL, model, &self.common.tokenizers, review);
            }
            Some(model) if self.common.merging_tokenizers.iter().any(|known| known == model) => {
                let pre = self.get(PRE).and_then(Value::as_str).unwrap_or("");
                if self.texts(MERGES).is_none() && pre != "kimi-k2" {
                    review.error(Topic::Tokenizer, lacks(MERGES, "a list of texts"));
                }
                // That tokenizer has its own.
                if model != "gemma4" {
                    self.pre_tokenizer(pre, review);
                }
            }
            Some("llama") => self.byte_tokens(review),
            Some(_) => {}
        }
        match self.texts(TOKENS) {
            Some(tokens) => self.tokens(tokens, review),
            None => review.error(Topic::Tokenizer, lacks(TOKENS, "a list of texts")),
        }
        let is_a_template = |key: &str| key == TEMPLATE || key::under(key, TEMPLATE).is_some();
        let mut templates: Vec<_> =
            self.keys.iter().filter(|(key, _)| is_a_template(key)).collect();
        templates.sort_unstable_by_key(|(key, _)| **key);
        for (key, text) in
            templates.into_iter().filter_map(|(key, text)| Some((key, text.as_str()?)))
        {
            review.template(text, self.file, |error| error.at_key(key));
        }
    }

    fn texts(&self, key: &str) -> Option<&[Value]> {
        let is_text = |first: &Value| matches!(first, Value::Str(_) | Value::Bytes(_));
        self.get(key)?.as_list().filter(|list| list.first().is_none_or(is_text))
    }

    fn unknown(&self, key: &str, name: &str, known: &[String], review: &mut Review) {
        let help = self.file.replace_unknown(key, name, known);
        let error = Error::invalid(format!("llama.cpp does not know {name:?}")).at_key(key);
        review.warning(Topic::Tokenizer, error.with_help(help));
    }

    fn pre_tokenizer(&self, pre: &str, review: &mut Review) {
        if pre.is_empty() {
            let error = Error::invalid(
                "it is not there, so llama.cpp guesses how to cut a text, and answers are worse",
            );
            let help = format!(
                "{} names the model's",
                self.file.set(PRE, "NAME", self.get(PRE).is_none())
            );
            review.warning(Topic::Tokenizer, error.at_key(PRE).with_help(help));
        } else if !self.common.pre_tokenizers.iter().any(|known| known == pre) {
            self.unknown(PRE, pre, &self.common.pre_tokenizers, review);
        }
    }

    fn byte_tokens(&self, review: &mut Review) {
        let Some(tokens) = self.texts(TOKENS) else { return };
        let not_utf8 = |token: &Value| {
            if let Value::Bytes(bytes) = token { bytes.to_vec().ok() } else { None }
        };
        let others = Vec::from_iter(tokens.iter().filter_map(not_utf8));
        let texts = tokens.iter().filter_map(Value::as_str).map(str::as_bytes);
        if lacks_bytes(texts.chain(others.iter().map(Vec::as_slice))) {
            let help = "give it only texts of the letters that it has, or use a tokenizer with byte_fallback";
            review.warning(
                Topic::Tokenizer,
                Error::invalid(LACK_OF_BYTES).at_key(TOKENS).with_help(help),
            );
        }
    }

    fn tokens(&self, tokens: &[Value], review: &mut Review) {
        let mut seen = HashSet::with_capacity_and_hasher(tokens.len(), Default::default());
        if let Some(twice) = tokens
            .iter()
            .filter_map(Value::as_str)
            .find(|text| !text.is_empty() && !seen.insert(*text))
        {
            let error = Error::invalid(format!("it has {twice:?} twice, which llama.cpp refuses"));
            review.error(Topic::Tokenizer, error.at_key(TOKENS).with_help(CONVERT_AGAIN));
        }
        for key in LISTS {
            let length = self.get(key).map(|list| list.as_list().map_or(0, <[_]>::len));
            if let Some(length) = length.filter(|length| *length < tokens.len()) {
                let error =
                    Error::invalid(format!("it has {length} values for {} tokens", tokens.len()));
                review.error(Topic::Tokenizer, error.at_key(key).with_help(CONVERT_AGAIN));
            }
        }
        review.checked.push("token ids");
        for key in &self.common.token_ids {
            let Some(id) =
                self.get(key).and_then(Value::as_u64).filter(|id| *id >= tokens.len() as u64)
            else {
                continue;
            };
            let error = Error::invalid(format!(
                "it is {id}, and there are {} tokens, so llama.cpp ignores it",
                tokens.len()
            ));
            let help = match &**key {
                EOS => format!("`ckpt set {} --eos TOKEN --in-place` mends it", self.file),
                _ => format!("{} mends it", self.file.set(key, "ID", false)),
            };
            review.warning(Topic::Tokenizer, error.at_key(key).with_help(help));
        }
    }
}
