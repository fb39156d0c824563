//! A GGUF's tokenizer, held against the one that a Hugging Face model's files imply.
//!
//! Converters spell one tokenizer in several ways, so only what changes the tokens of a text, or where
//! generation stops, is a mismatch.

use indexmap::IndexSet;

use super::vocabulary::{SECTION, StoredToken, StoredVocabulary};
use super::{Comparison, Stored};
use crate::arch::llama_cpp::Keys;
use crate::arch::llama_cpp::pre_tokenizer::SPACE_MARK;
use crate::arch::llama_cpp::special_tokens::{ROLES, STOPPING_ROLES};
use crate::arch::llama_cpp::tokenizer_keys::{TEMPLATE, TOKENS};
use crate::arch::llama_cpp::vocabulary::{NORMAL, VocabularyKind};
use crate::error::{Note, Result};
use crate::model::{Value, key};
use crate::text::some_of;

/// Where lists differ in more places, the rest are counted.
const MAX_ITEMS: usize = 3;

struct Tokenizers<'a> {
    implied: StoredVocabulary<'a>,
    found: StoredVocabulary<'a>,
    comparison: Comparison,
}

impl Stored<'_> {
    pub fn token_count(self) -> u64 {
        let tokens = self.keys.child(TOKENS).and_then(Value::as_list);
        tokens.map_or(0, <[_]>::len) as u64
    }

    /// `implied` are the keys that the way there gives the other tokenizer.
    pub fn compare_tokenizer(self, implied: &Keys) -> Result<Comparison> {
        let implied = implied.to_value();
        let mut comparison = Comparison::default();
        match (StoredVocabulary::of(&implied)?, StoredVocabulary::of(self.keys)?) {
            (Some(implied), Some(found)) if implied.scheme == found.scheme => {
                return Ok(Tokenizers { implied, found, comparison }.compare());
            }
            _ => {
                let name = key::join(SECTION, "model");
                let [a, b] = [&implied, self.keys].map(|keys| keys.child(&name).cloned());
                comparison.add(name, a, b);
            }
        }
        Ok(comparison)
    }

    /// For a model whose tokenizer cannot be compared. `ids` are those that may end its texts.
    pub fn compare_eos(self, ids: &[u64]) -> Comparison {
        let name = key::join(SECTION, "eos_token_id");
        let mut comparison = Comparison::default();
        if let (Some(&first), Some(found)) = (ids.first(), self.keys.child(&name))
            && !found.as_u64().is_some_and(|id| ids.contains(&id))
        {
            comparison.add(name, Some(Value::integer(first.into())), Some(found.clone()));
        }
        comparison
    }
}

impl Tokenizers<'_> {
    fn compare(mut self) -> Comparison {
        self.compare_special_tokens();
        self.compare_rules();
        self.compare_templates();
        self.compare_tokens();
        match self.implied.scheme {
            VocabularyKind::ByteLevel | VocabularyKind::Gemma4 => self.compare_merges(),
            VocabularyKind::SentencePiece => self.compare_order_of_scores(),
            VocabularyKind::WordPiece => {}
        }
        self.comparison
    }

    fn add(&mut self, name: &str, [implied, found]: [Option<Value>; 2]) {
        self.comparison.add(key::join(SECTION, name), implied, found);
    }

    fn both<T>(&self, of: impl Fn(&StoredVocabulary<'_>) -> T) -> [T; 2] {
        [of(&self.implied), of(&self.found)]
    }

    fn compare_special_tokens(&mut self) {
        for (_, role) in ROLES {
            let name = format!("{role}_token_id");
            let [implied, found] = self.both(|side| side.id(role));
            let is_needed = match role {
                "eos" => self.implied.scheme != VocabularyKind::WordPiece,
                "bos" => self.implied.flag("add_bos_token"),
                _ => false,
            };
            let is_stated = self.implied.get(&name).is_some();
            if is_stated && implied != found && (is_needed || self.found.get(&name).is_some()) {
                self.add(&name, [implied, found].map(|id| id.map(|id| Value::Int(id as i64))));
            }
        }
        // llama.cpp's converter does not read a model's further stops, so to lack them is no mismatch.
        let stops = self.found.stops();
        let further = STOPPING_ROLES.iter().filter_map(|role| self.implied.id(role));
        let lost = further.filter(|id| !stops.contains(id)).map(|id| self.implied.tokens[id].text);
        if let lost @ [_, ..] = &Vec::from_iter(lost)[..] {
            let note = Note::warning(format!("llama.cpp may not stop at {}", some_of(lost, 3)));
            self.comparison.notes.push(note);
        }
    }

    fn compare_rules(&mut self) {
        let flags: &[&str] = match self.implied.scheme {
            VocabularyKind::ByteLevel | VocabularyKind::Gemma4 => {
                &["add_bos_token", "add_eos_token"]
            }
            VocabularyKind::SentencePiece => {
                &["add_bos_token", "add_eos_token", "add_space_prefix"]
            }
            VocabularyKind::WordPiece => &["normalizer.lowercase"],
        };
        for name in flags {
            let [implied, found] = self.both(|side| side.flag(name));
            let is_left_to_its_class = name.ends_with("_token") && self.implied.get(name).is_none();
            if implied != found && !is_left_to_its_class {
                self.add(name, [implied, found].map(|flag| Some(Value::Bool(flag))));
            }
        }
        let [implied, found] = self.both(|side| side.pre_tokenizer().map(|known| known.cuts));
        if self.implied.scheme == VocabularyKind::ByteLevel && implied != found {
            self.add("pre", self.both(|side| side.get("pre").cloned()));
        }
    }

    fn compare_templates(&mut self) {
        let [implied, found] = [&self.implied, &self.found].map(StoredVocabulary::templates);
        for name in IndexSet::<&&str>::from_iter(implied.keys().chain(found.keys())) {
            let [a, b] = [&implied, &found].map(|side| side.get(name).copied());
            if a != b {
                self.comparison.add(
                    key::join(TEMPLATE, name),
                    a.map(Value::text),
                    b.map(Value::text),
                );
            }
        }
    }

    fn compare_tokens(&mut self) {
        let spelled = |token: &StoredToken<'_>| {
            (!token.is_padding()).then(|| token.text.replace(' ', SPACE_MARK))
        };
        let ids = || 0..self.implied.tokens.len().max(self.found.tokens.len());
        let text = |id: usize| self.both(|side| side.tokens.get(id).and_then(spelled));
        let (alike, unlike): (Vec<usize>, Vec<usize>) =
            ids().partition(|&id| matches!(text(id), [a, b] if a == b));
        // An added token that passes for a plain one is cut apart.
        let is_added = |id: usize| {
            self.both(|side| {
                side.tokens.get(id).is_some_and(|it| it.is_added() && !it.is_padding())
            })
        };
        let retyped = Vec::from_iter(
            alike.into_iter().filter(|&id| matches!(is_added(id), [a, b] if a != b)),
        );
        self.add_items("tokens", &unlike);
        self.add_items("token_type", &retyped);
    }

    fn compare_merges(&mut self) {
        let [implied, found] = [&self.implied, &self.found].map(StoredVocabulary::merges);
        let differs =
            |&at: &usize| implied.get(at).map(Value::as_str) != found.get(at).map(Value::as_str);
        self.add_items(
            "merges",
            &Vec::from_iter((0..implied.len().max(found.len())).filter(differs)),
        );
    }

    /// Scores that are made from a list of merges are other numbers in the same order.
    fn compare_order_of_scores(&mut self) {
        let pairs = self.implied.tokens.iter().zip(&self.found.tokens).enumerate();
        let is_merged = |token: &StoredToken<'_>| {
            token.kind == NORMAL && token.text.chars().nth(1).is_some() && token.score > -1e9
        };
        let merged = pairs.filter(|(_, (a, b))| is_merged(a) && is_merged(b) && a.text == b.text);
        // Adding 0 makes the two zeros one.
        let mut scores =
            Vec::from_iter(merged.map(|(id, (a, b))| (id, a.score + 0.0, b.score + 0.0)));
        scores.sort_by(|x, y| y.1.total_cmp(&x.1).then(y.2.total_cmp(&x.2)));
        let inverted = scores.windows(2).filter(|pair| pair[0].2 < pair[1].2);
        self.add_items("scores", &Vec::from_iter(inverted.flat_map(|pair| [pair[0].0, pair[1].0])));
    }

    /// `places` are those where the two lists called `name` differ.
    fn add_items(&mut self, name: &str, places: &[usize]) {
        for &at in places.iter().take(MAX_ITEMS) {
            let items = self.both(|side| side.get(name)?.as_list()?.get(at).cloned());
            self.add(&format!("{name}.{at}"), items);
        }
        if let more @ 1.. = places.len().saturating_sub(MAX_ITEMS) {
            let note = Note::new(format!("{SECTION}.{name} differs in {more} more places"));
            self.comparison.notes.push(note);
        }
    }
}
