//! The tensors and settings that go by the size of the vocabulary.

use super::sizes::whole_number;
use super::{Anatomy, Config, Place, names};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Value, key};

/// The ends of the names of other tensors that have a row for each token.
const OTHERS: &[&str] = &["predictions.bias", "per_layer_token_embd.weight"];

pub struct Vocabulary {
    /// How many rows the embedding has.
    pub rows: u64,
    /// The modules of the embedding and the head, where the config says which they are.
    modules: Vec<String>,
}

impl Vocabulary {
    pub fn of(config: Option<&Config>, entries: &[Entry]) -> Result<Self> {
        let mut modules = Vec::new();
        if let Some(anatomy) = config.map(|config| Anatomy::for_entries(config, entries)) {
            let class = anatomy.class().into_iter();
            for module in class.flat_map(|class| [&class.embedding, &class.head]).flatten() {
                let saved = anatomy.naming.saved_name(&key::join(module, "weight"));
                modules.extend([module.clone(), saved.trim_end_matches(".weight").to_owned()]);
            }
        }
        let mut vocabulary = Self { rows: 0, modules };
        let names = entries.iter().map(|entry| &*entry.name);
        let known = names.clone().find(|name| vocabulary.is_in_a_known_module(name));
        let name = known.or_else(|| names::token_embedding(names));
        let embedding = entries.iter().find(|entry| Some(&*entry.name) == name);
        vocabulary.rows = embedding
            .and_then(|entry| entry.tensor.shape().first().copied())
            .ok_or_else(|| Error::invalid("none of its tensors is an embedding of tokens"))?;
        Ok(vocabulary)
    }

    fn is_in_a_known_module(&self, name: &str) -> bool {
        let module = key::split_leaf(name).0;
        self.modules.iter().any(|known| key::ends_with(module, known))
    }

    /// Whether the tensor `name` is of the embedding or the head.
    pub fn owns(&self, name: &str) -> bool {
        let is_named_so = names::is_token_embedding(name)
            || names::is_head(name)
            || name == names::LOGITS_BIAS
            || OTHERS.iter().any(|end| key::ends_with(name, end));
        self.is_in_a_known_module(name) || is_named_so && Place::in_a_layer(name).is_none()
    }

    /// Has `config` state `rows`. The note is about special tokens that are cut off.
    pub fn follow(&self, config: &mut Config, rows: u64) -> Result<Option<Note>> {
        let is_cut_off = |name: &&str| {
            let ids = config.get_for_text(name).into_iter().flat_map(Value::one_or_more);
            ids.filter_map(whole_number).any(|id| (rows..self.rows).contains(&id))
        };
        if is_cut_off(&"pad_token_id") {
            return Err(Error::invalid(
                "the config's pad_token_id would be cut off, and transformers then loads no model",
            )
            .with_help("set it to another with `ckpt set`"));
        }
        let lost = ["eos_token_id", "bos_token_id"].into_iter().find(is_cut_off);
        config.set_for_text("vocab_size", Value::integer(rows.into()));
        if config.get("padded_vocab_size").is_some() {
            config.set("padded_vocab_size", Value::integer(rows.into()));
        }
        Ok(lost.map(|name| Note::warning(format!("the config's {name} is cut off"))))
    }
}
