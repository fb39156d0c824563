//! The tokens that begin a text, end it or pad it, as a GGUF's keys.

use indexmap::{IndexMap, IndexSet};

use super::Keys;
use super::pre_tokenizer::{self, Around};
use super::vocabulary::{VocabularyFiles, VocabularyToken};
use crate::arch::{Config, Family, tokenizer};
use crate::error::{Error, Note, Result};
use crate::model::Value;
use crate::text::some_of;

/// What a tokenizer calls each special token, and what a GGUF does, in its own spelling.
pub(super) const ROLES: [(&str, &str); 6] = [
    ("bos", "bos"),
    ("eos", "eos"),
    ("unk", "unknown"),
    ("sep", "seperator"),
    ("pad", "padding"),
    ("mask", "mask"),
];
/// The other roles whose tokens stop llama.cpp's generation.
pub(super) const STOPPING_ROLES: [&str; 2] = ["eot", "eom"];
/// The commonest of the tokens that stop it by their spelling alone, from `src/llama-vocab.cpp`.
pub(super) const KNOWN_STOPS: &[&str] = &[
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
];

pub struct SpecialTokens<'a> {
    pub tokens: &'a [VocabularyToken],
    pub files: &'a VocabularyFiles<'a>,
    pub config: &'a Config,
    pub is_word_piece: bool,
}

impl SpecialTokens<'_> {
    pub fn add_to(&self, keys: &mut Keys) -> Result<Vec<Note>> {
        let around = self.files.whole().and_then(pre_tokenizer::tokens_around);
        let mut ids = IndexMap::<&str, u64>::new();
        for (role, _) in ROLES {
            ids.extend(self.of_role(role, around.as_ref()).map(|id| (role, id)));
        }
        // llama.cpp can end a text only with its EOS, so the tokenizer's own just stops generation.
        let mut stops = IndexSet::new();
        if let Some([last]) = around.as_ref().map(|around| &around.after[..])
            && let Some(id) = self.id_of(last)
        {
            stops.extend(ids.insert("eos", id).filter(|own| *own != id));
        }
        for (role, name) in ROLES {
            if let Some(id) = ids.get(role) {
                keys.count(format!("tokenizer.ggml.{name}_token_id"), *id);
            }
        }
        let mut notes = self.add_those_around(keys, &ids, around.as_ref())?;

        stops.extend(STOPPING_ROLES.into_iter().filter_map(|role| self.of_the_family(role)));
        let settings = [Some(self.config.root()), self.files.generation].into_iter().flatten();
        let stated = settings.flat_map(|settings| listed(settings.child("eos_token_id")));
        stops.extend(stated.filter(|id| {
            let is_unknown = self.text_of(*id).is_some_and(|text| !KNOWN_STOPS.contains(&text));
            is_unknown && ids.get("eos") != Some(id)
        }));
        let mut stops = stops.into_iter();
        for (role, id) in STOPPING_ROLES.into_iter().zip(&mut stops) {
            keys.count(format!("tokenizer.ggml.{role}_token_id"), id);
        }
        let lost = Vec::from_iter(stops.filter_map(|id| self.text_of(id)));
        if !lost.is_empty() {
            notes.push(Note::warning(format!("llama.cpp may not stop at {}", some_of(lost, 3))));
        }
        Ok(notes)
    }

    /// The tokenizer's word counts first, then the config's, then the family's.
    fn of_role(&self, role: &str, around: Option<&Around<'_>>) -> Option<u64> {
        let named =
            |role: &str| tokenizer::special_token(self.files.json, &format!("{role}_token"));
        let text = named(role).or_else(|| match role {
            "bos" => named("cls").or_else(|| around?.before.first().copied()),
            "eos" => named("sep"),
            "sep" if self.is_word_piece => around?.after.first().copied(),
            "unk" if self.is_word_piece => self.files.whole()?.at("model.unk_token")?.as_str(),
            _ => None,
        });
        let stated = listed(self.config.get(&format!("{role}_token_id"))).next();
        let stated = stated.filter(|id| self.text_of(*id).is_some());
        text.and_then(|text| self.id_of(text)).or(stated).or_else(|| self.of_the_family(role))
    }

    fn of_the_family(&self, role: &str) -> Option<u64> {
        let counterpart = Family::named(self.config.model_type()?)?.llama_cpp.as_ref()?;
        self.id_of(counterpart.tokens.get(role)?)
    }

    /// Says whether each text gets a BOS and an EOS, and a pair of texts a separator.
    fn add_those_around(
        &self,
        keys: &mut Keys,
        ids: &IndexMap<&str, u64>,
        around: Option<&Around<'_>>,
    ) -> Result<Vec<Note>> {
        let mut notes = Vec::new();
        let is_in_the_template = |texts: &[&str]| {
            self.files.templates.get("").is_some_and(|template| template.contains(&texts.concat()))
        };
        let is =
            |role: &str, text: &str| ids.get(role).and_then(|id| self.text_of(*id)) == Some(text);
        let sides =
            [("bos", around.map(|it| &it.before[..])), ("eos", around.map(|it| &it.after[..]))];
        for (role, added) in sides {
            let adds = match added {
                None => self.files.setting(&format!("add_{role}_token")),
                Some([]) if self.is_word_piece => {
                    return Err(Error::unsupported(format!(
                        "the tokenizer adds no {role}_token to a text, and llama.cpp's WordPiece always does"
                    )));
                }
                Some([]) => Some(false),
                Some([text]) if is(role, text) => Some(true),
                Some(others) if role == "bos" && is_in_the_template(others) => {
                    notes.push(Note::warning(format!(
                        "llama.cpp starts a text with {} only if it goes through the chat template",
                        others.concat()
                    )));
                    Some(false)
                }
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
        if let Some(Around { between, after, .. }) = around.filter(|it| !it.between.is_empty()) {
            // The first text of a pair ends as any text does. Only what follows that is a separator.
            let mut further = between.iter().skip(after.len());
            let separates = further.any(|text| is("sep", text) || is("eos", text));
            keys.flag("tokenizer.ggml.add_sep_token", separates);
        }
        Ok(notes)
    }

    fn id_of(&self, text: &str) -> Option<u64> {
        self.tokens.iter().position(|token| token.text == text).map(|id| id as u64)
    }

    fn text_of(&self, id: u64) -> Option<&str> {
        Some(&self.tokens.get(usize::try_from(id).ok()?)?.text)
    }
}

/// A setting that is one id, or a list of them.
fn listed(setting: Option<&Value>) -> impl Iterator<Item = u64> {
    setting.into_iter().flat_map(Value::one_or_more).filter_map(Value::as_u64)
}
