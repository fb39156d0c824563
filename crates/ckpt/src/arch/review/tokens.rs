//! A tokenizer against its model: its size, and the ids of its special tokens in each file.

use foldhash::HashSet;
use indexmap::IndexMap;

use super::{Editable, Review, Topic};
use crate::arch::json::one_or_more_counts;
use crate::arch::tokenizer::{self, FolderTokenizer};
use crate::arch::{Anatomy, Config, names};
use crate::error::{Error, Severity};
use crate::model::{Entry, Value, key};
use crate::text::{count, some_of};

const MODELS: [&str; 4] = ["BPE", "WordPiece", "WordLevel", "Unigram"];
const ROLES: [&str; 4] = ["bos_token", "eos_token", "pad_token", "decoder_start_token"];
/// The classes that need no file of tokens, since they go by bytes or letters.
const WITHOUT_VOCABULARY: [&str; 5] = ["ByT5", "Canine", "Perceiver", "Dia", "Esm"];

/// A config, and the path of its file.
pub type Placed<'a> = (&'a Config, Editable<'a>);

pub struct TokensReview<'a> {
    pub folder: Editable<'a>,
    /// Those of the tokenizer's JSON files that parse.
    pub files: &'a IndexMap<&'a str, Value>,
    /// How many tokens are in a vocabulary that is not JSON.
    pub listed: Option<u64>,
    pub has_vocabulary: bool,
    pub config: Option<Placed<'a>>,
    pub generation: Option<Placed<'a>>,
    pub entries: &'a [Entry],
}

impl TokensReview<'_> {
    pub fn review(&self, review: &mut Review) {
        let tokenizer = FolderTokenizer::of(self.files, None);
        let rows = self.config.and_then(|(config, _)| embedding_rows(config, self.entries));
        if self.has_vocabulary {
            review.checked.push("tokenizer");
            self.structure(review);
        } else {
            self.lacks_vocabulary(review);
        }
        let Some(rows) = rows else { return };
        review.checked.push("token ids");
        self.size(&tokenizer, rows, review);
        for placed in self.config.iter().chain(&self.generation) {
            self.ids_exist(*placed, &tokenizer, rows, review);
        }
        self.ends_agree(&tokenizer, rows, review);
    }

    fn in_file(&self, name: &str, message: String) -> Error {
        Error::invalid(message).in_file(format!("{}/{name}", self.folder.0.trim_end_matches('/')))
    }

    fn copy_help(&self) -> String {
        format!(
            "`ckpt convert {} OUT/ --config BASE/` takes the tokenizer of the model that it came from",
            self.folder
        )
    }

    fn lacks_vocabulary(&self, review: &mut Review) {
        let Some(settings) = self.files.get(tokenizer::SETTINGS) else {
            if self.config.is_some_and(|(config, _)| config.get_for_text("vocab_size").is_some()) {
                review.unchecked.push("the tokenizer, since the folder has none".to_owned());
            }
            return;
        };
        let class = settings.child("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
        if settings.child("auto_map").is_none()
            && !WITHOUT_VOCABULARY.iter().any(|it| class.starts_with(it))
        {
            let error = self.in_file(
                tokenizer::SETTINGS,
                format!("there is no {} or other file of tokens beside it", tokenizer::WHOLE),
            );
            review.warning(Topic::Tokenizer, error.with_help(self.copy_help()));
        }
    }

    /// What the `tokenizers` library refuses.
    fn structure(&self, review: &mut Review) {
        let Some(whole) = self.files.get(tokenizer::WHOLE) else { return };
        let kind = whole.at("model.type").and_then(Value::as_str);
        let (severity, fault) =
            match whole.at("model.vocab").filter(|vocabulary| vocabulary.is_container()) {
                None => (Severity::Error, Some("it has no model.vocab".to_owned())),
                _ if kind.is_some_and(|kind| !MODELS.contains(&kind)) => (
                    Severity::Warning,
                    kind.map(|kind| format!("its model is of the unknown type {kind:?}")),
                ),
                Some(vocabulary) => (Severity::Error, unknown_in_merges(whole, vocabulary)),
            };
        if let Some(fault) = fault {
            review.add(
                severity,
                Topic::Tokenizer,
                self.in_file(tokenizer::WHOLE, fault).with_help(self.copy_help()),
            );
        }
    }

    fn size(&self, tokenizer: &FolderTokenizer, rows: u64, review: &mut Review) {
        let own = self.files.get(tokenizer::WHOLE).and_then(|whole| whole.at("model.vocab"));
        let own =
            own.or(self.files.get(tokenizer::VOCABULARY)).map(|it| it.children().count() as u64);
        // transformers appends a special token that the vocabulary does not have.
        let unlisted = tokenizer.special.values().filter(|(_, id)| id.is_none() && own.is_some());
        let unlisted: indexmap::IndexSet<&String> = unlisted.map(|(text, _)| text).collect();
        let own = own.or(self.listed).unwrap_or(0);
        let size = tokenizer.size.max(own).saturating_add(unlisted.len() as u64);
        if size > rows {
            let is_in_every_text = |role: &str| {
                tokenizer.special.get(role).is_some_and(|(_, id)| id.is_some_and(|id| id >= rows))
            };
            // Some published models have an added token that no text is meant to have.
            let is_certain =
                own > rows || ["bos_token", "eos_token"].into_iter().any(is_in_every_text);
            let error = Error::invalid(format!(
                "the tokenizer has {}, and the embedding only {}; a text with one of the others fails",
                count(size as usize, "token"),
                count(rows as usize, "row")
            ));
            let help = format!(
                "`ckpt convert {} OUT/ --vocab-size {size}` adds rows, which are not trained",
                self.folder
            );
            let help = if own > rows { self.copy_help() } else { help };
            review.add(
                if is_certain { Severity::Error } else { Severity::Warning },
                Topic::Tokenizer,
                error.with_help(help),
            );
        } else if !unlisted.is_empty()
            && let Some((text, None)) = tokenizer.special.get("eos_token")
        {
            let error = self.in_file(
                tokenizer::SETTINGS,
                format!("{text:?} is not in the vocabulary, so the model has never seen it"),
            );
            review.warning(
                Topic::Tokenizer,
                error.at_key("eos_token").with_help(self.set_eos("TOKEN")),
            );
        }
    }

    fn set_eos(&self, token: &str) -> String {
        format!(
            "`ckpt set {} --eos {} --in-place` sets it in every file",
            self.folder,
            Editable(token)
        )
    }

    fn ids_exist(
        &self,
        (config, file): Placed<'_>,
        tokenizer: &FolderTokenizer,
        rows: u64,
        review: &mut Review,
    ) {
        for role in ROLES {
            let Some((path, ids)) = stated_ids(config, role) else { continue };
            let beyond: Vec<u64> = ids.into_iter().filter(|id| *id >= rows).collect();
            if beyond.is_empty() || review.blamed.contains(&(file.0.to_owned(), path.clone())) {
                continue;
            }
            let own = tokenizer
                .special
                .get(role)
                .and_then(|(text, id)| Some((text, id.filter(|id| *id < rows)?)));
            let help = match (role, own) {
                ("eos_token", _) => self.set_eos(own.map_or("TOKEN", |(text, _)| text)),
                (_, Some((_, id))) => {
                    format!("{} gives it the tokenizer's", file.set(&path, id, false))
                }
                (_, None) => format!("{} mends it", file.set(&path, "ID", false)),
            };
            let error = Error::invalid(format!(
                "there is no token {}, since the model has {rows}",
                some_of(beyond, 3)
            ));
            review.warning(Topic::Tokenizer, error.in_file(file.0).at_key(&path).with_help(help));
        }
    }

    /// A model that was tuned to end with the tokenizer's token goes on for ever if `generate` waits for another.
    fn ends_agree(&self, tokenizer: &FolderTokenizer, rows: u64, review: &mut Review) {
        let generates = |(config, _): &Placed<'_>| {
            Anatomy::of(config).class().is_some_and(|class| class.head.is_some())
        };
        let Some((text, Some(id))) = tokenizer.special.get("eos_token") else { return };
        let mut stops = vec![*id];
        // `generate` reads the generation config, and other programs the model's.
        for (config, file) in self.generation.into_iter().chain(self.config.filter(generates)) {
            let Some((path, ids)) = stated_ids(config, "eos_token") else { continue };
            if !ids.iter().any(|id| stops.contains(id) || *id >= rows) && *id < rows {
                let error = Error::invalid(format!(
                    "it is {}, and the tokenizer ends a text with {id}, which is {text:?}",
                    some_of(&ids, 4)
                ));
                review.warning(
                    Topic::Tokenizer,
                    error.in_file(file.0).at_key(&path).with_help(self.set_eos(text)),
                );
            }
            stops.extend(ids);
        }
    }
}

/// The path of `eos_token_id` or the like, and the one id or several that it has.
fn stated_ids(config: &Config, role: &str) -> Option<(String, Vec<u64>)> {
    let sections = [""].into_iter().chain(config.text_section());
    sections.map(|section| key::join(section, &format!("{role}_id"))).find_map(|path| {
        let ids = one_or_more_counts(config.get(&path)?)?;
        (!ids.is_empty()).then_some((path, ids))
    })
}

/// Of the largest embedding of tokens, where a model has several.
fn embedding_rows(config: &Config, entries: &[Entry]) -> Option<u64> {
    let has_tokens = |section: &String| config.get(&key::join(section, "vocab_size")).is_some();
    if !config.sections(|_| true).iter().any(has_tokens) {
        return None;
    }
    let is_one = |entry: &&Entry| {
        entry.name.ends_with("token_embedding.weight")
            || entry.name.ends_with(".weight") && names::is_token_embedding(&entry.name)
    };
    let shapes = entries.iter().filter(is_one).map(|entry| entry.tensor.shape());
    shapes.filter_map(|shape| if let &[rows, _] = shape { Some(rows) } else { None }).max()
}

fn unknown_in_merges(whole: &Value, vocabulary: &Value) -> Option<String> {
    let merges = whole.at("model.merges")?.as_list()?;
    let prefix = whole.at("model.continuing_subword_prefix").and_then(Value::as_str).unwrap_or("");
    let known: HashSet<&str> =
        vocabulary.entries().iter().filter_map(|(text, _)| text.as_str()).collect();
    merges.iter().find_map(|merge| {
        let (left, right) = match merge.as_list() {
            Some([left, right]) => (left.as_str()?, right.as_str()?),
            _ => merge.as_str().filter(|line| !line.starts_with("#version"))?.split_once(' ')?,
        };
        let merged = [left, right.strip_prefix(prefix)?].concat();
        let unknown = [left, right, &merged].into_iter().find(|token| !known.contains(token))?;
        Some(format!("a merge has the token {unknown:?}, which is not in the vocabulary"))
    })
}
