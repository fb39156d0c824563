//! The layers that guess further tokens for speculative decoding. transformers passes over them.

use crate::model::{Entry, key};

/// Qwen keeps them in a module of their own.
const MODULE: &str = "mtp";
/// DeepSeek and GLM number them on from the model's layers, and only they have this weight.
const SIGN: &str = ".eh_proj.weight";

pub struct Drafts<'a>(Vec<&'a str>);

impl<'a> Drafts<'a> {
    pub fn among(entries: &'a [Entry]) -> Self {
        let layers = entries.iter().filter_map(|entry| entry.name.strip_suffix(SIGN));
        Self(layers.chain([MODULE]).collect())
    }

    pub fn have(&self, name: &str) -> bool {
        self.0.iter().any(|module| key::under(name, module).is_some())
    }
}
