//! The small files of a model's folder, read as strictly as Python reads them.

use indexmap::IndexMap;
use serde::de::IgnoredAny;

use crate::arch::file_names::GENERATION;
use crate::arch::review::tokens::{Placed, TokensReview};
use crate::arch::review::{Editable, Review, Topic};
use crate::arch::tokenizer::{MERGES, WORD_PIECES};
use crate::arch::{Config, llama_cpp, tokenizer};
use crate::error::{Error, ErrorKind, Result, Severity};
use crate::format::json;
use crate::layout::Checkpoint;
use crate::model::{Entry, Value};
use crate::source::{Listing, Location};

const PROCESSORS: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];
const PIECES: [&str; 3] = [tokenizer::SENTENCEPIECE, "spiece.model", "sentencepiece.bpe.model"];
const LFS_POINTER: &[u8] = b"version https://git-lfs";

pub struct ModelFolder {
    pub location: Location,
    pub path: String,
    pub listing: Listing,
}

/// Reads a JSON object, and refuses what ckpt's own reader takes and Python's does not: comments,
/// trailing commas and a byte-order mark.
pub fn read_object(file: &Location) -> Result<Value> {
    let refuse = |message: String| {
        Error::damaged(message)
            .in_file(file)
            .with_help("mend it there, or fetch it again if it is cut short")
    };
    let bytes = file.open()?;
    let text = bytes.to_vec()?;
    if text.starts_with(LFS_POINTER) {
        return Err(refuse("it is a Git LFS pointer".to_owned())
            .with_help("`git lfs pull` fetches the file"));
    }
    let root = json::parse(&bytes)?;
    if serde_json::from_slice::<IgnoredAny>(&text).is_err() {
        let finite =
            String::from_utf8_lossy(&text).replace("Infinity", "1.0e+308").replace("NaN", "0.0");
        serde_json::from_str::<IgnoredAny>(&finite)
            .map_err(|error| refuse(format!("Python does not take it as JSON: {error}")))?;
    }
    match root {
        Value::Map(_) => Ok(root),
        _ => Err(refuse("it is no JSON object".to_owned())),
    }
}

impl ModelFolder {
    pub fn at(location: &Location) -> Result<Self> {
        let path = Some(location.to_string()).filter(|path| !path.is_empty());
        let path = path.unwrap_or_else(|| ".".to_owned());
        Ok(Self { location: location.clone(), path, listing: location.list()? })
    }

    /// The folder with the config of a checkpoint's first model. One file may be open to someone
    /// who may not list what lies beside it.
    pub fn home_of(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        match checkpoint.home().map(Self::at).transpose() {
            Err(error)
                if error.kind() == ErrorKind::AccessDenied && checkpoint.location.is_file() =>
            {
                Ok(None)
            }
            home => home,
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.listing.has_file(name)
    }

    pub fn target(&self) -> Editable<'_> {
        Editable(&self.path)
    }

    /// If the file is there and does not parse, that is an objection.
    pub fn json(
        &self,
        name: &str,
        severity: Severity,
        topic: Topic,
        review: &mut Review,
    ) -> Option<Value> {
        let read = self.has(name).then(|| read_object(&self.location.join(name)))?;
        read.map_err(|error| review.add(severity, topic, error)).ok()
    }

    pub fn has_vocabulary(&self) -> bool {
        self.listing.files.iter().any(|name| tokenizer::is_vocabulary(name))
    }

    /// Reviews this folder's tokenizer, against a model if there is one.
    pub fn review_tokenizer(
        &self,
        config: Option<Placed<'_>>,
        entries: &[Entry],
        review: &mut Review,
    ) {
        let mut files = IndexMap::new();
        // With the whole tokenizer in one file, transformers has no need of the older ones.
        let is_superseded = |name| name == tokenizer::VOCABULARY && self.has(tokenizer::WHOLE);
        for name in tokenizer::JSON_FILES.into_iter().filter(|name| !is_superseded(*name)) {
            files.extend(
                self.json(name, Severity::Error, Topic::Tokenizer, review).map(|root| (name, root)),
            );
        }
        // Only a byte-level BPE spells a space so.
        let needs_merges =
            files.get(tokenizer::VOCABULARY).is_some_and(|it| it.child("Ġ").is_some());
        if needs_merges && !self.has(MERGES) {
            let error = Error::missing_file(format!("there is no {MERGES} beside it"));
            let error = error.in_file(self.location.join(tokenizer::VOCABULARY));
            review.error(Topic::Tokenizer, error.with_help("fetch that file too"));
        }
        for name in PROCESSORS {
            self.json(name, Severity::Error, Topic::Settings, review);
        }
        // transformers falls back on the model's config.
        let generation =
            self.json(GENERATION, Severity::Warning, Topic::Settings, review).map(Config::new);
        let generation_file = self.location.join(GENERATION).to_string();
        let listed = self.listed_tokens().unwrap_or_else(|error| {
            review.error(Topic::Tokenizer, error);
            None
        });
        let tokens = TokensReview {
            folder: self.target(),
            files: &files,
            listed,
            has_vocabulary: self.has_vocabulary(),
            config,
            generation: generation.as_ref().map(|config| (config, Editable(&generation_file))),
            entries,
        };
        tokens.review(review);
        self.review_templates(files.get(tokenizer::SETTINGS), review);
    }

    /// How many tokens a vocabulary that is not JSON has, if transformers would read one.
    fn listed_tokens(&self) -> Result<Option<u64>> {
        if self.has(tokenizer::WHOLE) {
            return Ok(None);
        }
        let mut names = PIECES.into_iter().chain([WORD_PIECES]);
        let Some(name) = names.find(|name| self.has(name)) else { return Ok(None) };
        let file = self.location.join(name);
        let bytes = file.open()?.to_vec()?;
        let refuse = || {
            Error::damaged("it has no tokens that can be read")
                .in_file(&file)
                .with_help("fetch it again")
        };
        match &bytes[..] {
            [] => Err(refuse()),
            _ if bytes.starts_with(LFS_POINTER) => {
                Err(refuse().with_help("`git lfs pull` fetches the file"))
            }
            _ if name == WORD_PIECES => {
                Ok(Some(bytes.trim_ascii_end().split(|byte| *byte == b'\n').count() as u64))
            }
            [b'\n', ..] => llama_cpp::count_pieces(&bytes).map(Some).ok_or_else(refuse),
            // tiktoken's lines of text go by the same name.
            _ => Ok(None),
        }
    }

    fn review_templates(&self, settings: Option<&Value>, review: &mut Review) {
        let mut files = Vec::from_iter(
            self.has(tokenizer::TEMPLATE).then(|| self.location.join(tokenizer::TEMPLATE)),
        );
        // A file of its own overrules the templates in the settings.
        let settings = if files.is_empty() { settings } else { None };
        if self.listing.has_folder(tokenizer::MORE_TEMPLATES) {
            let more = self.location.join(tokenizer::MORE_TEMPLATES);
            let names = more.list().unwrap_or_default().files;
            files.extend(
                names.iter().filter(|name| name.ends_with(".jinja")).map(|name| more.join(name)),
            );
        }
        for file in files {
            match file.open().and_then(|bytes| json::text(&bytes)) {
                Ok(text) => review.template(&text, self.target(), |error| error.in_file(&file)),
                // An empty file is no template.
                Err(error) if error.kind() == ErrorKind::NotACheckpoint => {}
                Err(error) => review.error(Topic::Template, error),
            }
        }
        let processors =
            self.json(tokenizer::PROCESSORS_TEMPLATE, Severity::Error, Topic::Template, review);
        for (name, root) in
            [(tokenizer::SETTINGS, settings), (tokenizer::PROCESSORS_TEMPLATE, processors.as_ref())]
        {
            let Some(root) = root else { continue };
            let named = tokenizer::named_templates_in(root).map(|(_, text)| text);
            for text in tokenizer::template_in(root).into_iter().chain(named) {
                let file = self.location.join(name);
                review.template(text, self.target(), |error| {
                    error.in_file(&file).at_key("chat_template")
                });
            }
        }
    }
}
