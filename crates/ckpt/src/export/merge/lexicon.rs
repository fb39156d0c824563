//! Which token each id of a tokenizer stands for, and whether several models agree on that.

use std::collections::BTreeMap;

use foldhash::HashMap;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::arch::Config;
use crate::arch::llama_cpp::count_pieces;
use crate::arch::tokenizer::{self, ADDED_TOKENS, SENTENCEPIECE, SETTINGS, WHOLE};
use crate::error::{Error, Note, Result};
use crate::export::Export;
use crate::export::members::Members;
use crate::export::side_files::SideFiles;
use crate::model::Value;
use crate::text::{count, some_of};
use crate::wording::{Setting, text};

#[derive(Clone)]
pub struct Lexicon {
    texts: BTreeMap<u64, String>,
    ids: HashMap<String, u64>,
    /// The added tokens, each with its settings.
    added: HashMap<String, Value>,
    /// Whether a JSON file lists all tokens. If not, only the added ones are known by their text.
    is_listed: bool,
    /// A hash of its SentencePiece model.
    pieces: Option<u128>,
    /// How many ids that model has, where no JSON file lists them.
    piece_count: u64,
}

impl Lexicon {
    pub fn of(files: &SideFiles) -> Result<Self> {
        let json = files.tokenizer_json()?;
        let mut texts = BTreeMap::new();
        for (text, id) in tokenizer::tokens(&json) {
            texts.entry(id).or_insert_with(|| text.to_owned());
        }
        let lists = [(SETTINGS, "added_tokens_decoder"), (WHOLE, "added_tokens")];
        let listed = lists.iter().filter_map(|(file, key)| json.get(file)?.child(key));
        let listed = listed.flat_map(Value::children);
        let listed =
            listed.filter_map(|(_, it)| Some((tokenizer::text_of(it)?.to_owned(), it.clone())));
        let bare = json.get(ADDED_TOKENS).map(Value::entries).unwrap_or_default().iter();
        let bare = bare.map(|(text, _)| (text.as_key().into_owned(), Value::None));
        let is_listed = json.keys().any(|name| tokenizer::is_vocabulary(name));
        let pieces = files.open(SENTENCEPIECE)?.map(|file| file.to_vec()).transpose()?;
        let piece_count = match &pieces {
            Some(model) if !is_listed => count_pieces(model).unwrap_or(0),
            _ => 0,
        };
        Ok(Self {
            piece_count,
            ids: texts.iter().map(|(id, text)| (text.clone(), *id)).collect(),
            texts,
            added: bare.chain(listed).collect(),
            is_listed,
            pieces: pieces.as_deref().map(xxh3_128),
        })
    }

    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    pub fn id(&self, text: &str) -> Option<u64> {
        self.ids.get(text).copied()
    }

    /// How many tokens it has, in a model whose embedding has `rows`.
    pub fn size(&self, rows: u64) -> u64 {
        let listed = self.texts.keys().next_back().map_or(0, |id| id.saturating_add(1));
        if self.is_listed { listed } else { listed.max(rows) }
    }

    /// Its id for the token that `other` has under `id`. Where one of them does not list that
    /// token, and neither has given the id to another, it is the same id.
    pub fn id_for(&self, other: &Self, id: u64) -> Option<u64> {
        let is_free = !self.texts.contains_key(&id);
        match other.texts.get(&id) {
            Some(text) => self.id(text).or((is_free
                && !self.is_listed
                && (id < self.piece_count || !other.added.contains_key(text)))
            .then_some(id)),
            None => (is_free || !other.is_listed).then_some(id),
        }
    }

    /// The tokens that it has and `other` does not.
    pub fn beyond<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a str> {
        self.texts
            .iter()
            .filter(|(id, _)| other.id_for(self, **id).is_none())
            .map(|(_, text)| &**text)
    }

    pub fn as_added(&self, text: &str) -> Option<&Value> {
        self.added.get(text)
    }

    /// Whether their SentencePiece models differ, with nothing else to tell their tokens by.
    pub fn is_of_another_unlisted_kind(&self, other: &Self) -> bool {
        !(self.is_listed && other.is_listed)
            && self.pieces.zip(other.pieces).is_some_and(|(a, b)| a != b)
    }

    /// Gives `tokens` the ids from `first` on, here and in each of `files` that lists added tokens.
    /// Each comes with the settings that another tokenizer has for it.
    pub fn add(
        &mut self,
        first: u64,
        tokens: Vec<(String, Option<Value>)>,
        files: &mut SideFiles,
    ) -> Result<()> {
        let mut json = files.tokenizer_json()?;
        let mut file = |name: &str| json.swap_remove(name).map(Config::new);
        let [mut whole, mut settings, mut bare] = [WHOLE, SETTINGS, ADDED_TOKENS].map(&mut file);
        if whole.is_none() {
            bare.get_or_insert_with(|| Config::derived(None));
        }
        let mut listed = whole
            .as_ref()
            .and_then(|it| it.get("added_tokens")?.as_list())
            .unwrap_or_default()
            .to_vec();
        let mut by_text = bare.as_ref().map(|it| it.root().entries()).unwrap_or_default().to_vec();
        for ((text, theirs), id) in tokens.into_iter().zip(first..) {
            let flag = |name: &str| {
                let stated = theirs.as_ref().and_then(|it| it.child(name)).cloned();
                (Value::text(name), stated.unwrap_or(Value::Bool(name == "normalized")))
            };
            let flags = ["single_word", "lstrip", "rstrip", "normalized", "special"].map(flag);
            let fields = [(Value::text("content"), Value::text(&text))].into_iter().chain(flags);
            let number = Value::integer(id.into());
            listed.push(Value::map(
                [(Value::text("id"), number.clone())].into_iter().chain(fields.clone()),
            ));
            by_text.push((Value::text(&text), number));
            if let Some(settings) = &mut settings {
                settings.set(&format!("added_tokens_decoder.{id}"), Value::map(fields));
            }
            self.added.insert(text.clone(), Value::None);
            self.ids.insert(text.clone(), id);
            self.texts.insert(id, text);
        }
        if let Some(whole) = &mut whole {
            whole.set("added_tokens", Value::List(listed.into()));
        }
        let bare = bare.map(|_| Config::derived(Some(&Value::map(by_text))));
        for (name, file) in [(WHOLE, whole), (SETTINGS, settings), (ADDED_TOKENS, bare)] {
            if let Some(file) = file {
                files.write(name, &file);
            }
        }
        Ok(())
    }
}

fn hash_of_tokenizer(files: &SideFiles) -> Result<u128> {
    let mut hasher = Xxh3::new();
    for (_, file) in files.iter().filter(|(name, _)| tokenizer::is_file_of_one(name)) {
        hasher.update(&file.open()?.to_vec()?);
    }
    Ok(hasher.digest128())
}

/// Fails if an id stands for another token in a member than in `own`.
pub fn require_like_tokens(members: &Members, own: &mut Export, exports: &[Export]) -> Result<()> {
    let ours = &own.models[0].side_files;
    let our_hash = hash_of_tokenizer(ours)?;
    let mut lexicon = None;
    for (at, theirs) in exports.iter().map(|export| &export.models[0].side_files).enumerate() {
        // Parsing a large tokenizer takes longer than merging a small model.
        if at == members.main || !theirs.has_tokenizer() || hash_of_tokenizer(theirs)? == our_hash {
            continue;
        }
        let ours = match &lexicon {
            Some(parsed) => parsed,
            None => &*lexicon.insert(Lexicon::of(ours)?),
        };
        let theirs = Lexicon::of(theirs)?;
        let clash = |(id, text): (&u64, &String)| {
            let other = ours.texts.get(id).filter(|other| *other != text)?;
            Some(format!("{id} is {text:?} and not {other:?}"))
        };
        let mut clashes = Vec::from_iter(theirs.texts.iter().filter_map(clash));
        if theirs.is_of_another_unlisted_kind(ours) {
            clashes.push(format!("{SENTENCEPIECE} is another"));
        }
        if !clashes.is_empty() {
            let message = format!(
                "its tokenizer differs from that of {}: {}",
                members.name(members.main),
                some_of(clashes, 3)
            );
            return Err(Error::invalid(message).in_file(members.name(at)).with_help(text!(
                    "a recipe's tokenizer_source lines the tokens up; to take the rows as they are, name the folder with the tokenizer for all with {}",
                    Setting::Config
                )));
        }
        if let extra @ [_, ..] = &Vec::from_iter(theirs.beyond(ours))[..] {
            let message = format!(
                "the output's tokenizer lacks {} of its own: {}",
                count(extra.len(), "token"),
                some_of(extra, 3)
            );
            own.notes.push(Note::warning(message).about(members.name(at)));
        }
    }
    Ok(())
}
