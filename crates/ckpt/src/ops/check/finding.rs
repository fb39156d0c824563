//! One thing that a check has to say.

use foldhash::HashSet;
use indexmap::IndexMap;
use serde::Serialize;

use super::loading::Loads;
use crate::error::{Error, ErrorKind, Note, Result, Severity};
use crate::text::some_of;
use crate::wording::{Text, text};

/// Something that is wrong with a checkpoint, or worth knowing about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// An error means that the checkpoint should not be used as it is.
    pub severity: Severity,
    /// What it is about.
    pub kind: FindingKind,
    /// The file, if it is about one.
    pub file: Option<String>,
    /// The tensor or value, if it is about one.
    pub key: Option<String>,
    /// One line, which starts with the file and the key.
    pub message: String,
    /// What to do about it.
    pub help: Option<String>,
    #[serde(skip)]
    text: Text,
    #[serde(skip)]
    help_text: Option<Text>,
}

/// What a [`Finding`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum FindingKind {
    /// A file, such as a shard or a rank's, is not there.
    MissingFile,
    /// The file is something else: empty, a Git LFS pointer, a web page.
    NotACheckpoint,
    /// The file ends before its contents do.
    Truncated,
    /// The file breaks its format's rules, fails a checksum, or disagrees with another file.
    Damaged,
    /// Something could not be examined.
    Unchecked,
    /// An edit in place is running, or was cut short.
    UnfinishedEdit,
    /// Stored bytes belong to no tensor.
    UnusedBytes,
    /// An index and the files beside it disagree.
    Index,
    /// A layer or a weight is not there.
    MissingLayer,
    /// A shape is not what the config says.
    Shape,
    /// The model has no place for a tensor.
    ExtraWeight,
    /// The tensors or their files are not named as their consumer expects.
    Names,
    /// A setting, in a config or among a GGUF's keys, is absent or is not what its consumer takes.
    Config,
    /// The tokenizer does not parse or does not fit the model, or a token's id is wrong.
    Tokenizer,
    /// The chat template does not parse.
    ChatTemplate,
    /// An adapter does not fit its config or its base model, or has no effect.
    Adapter,
    /// A quantized weight lacks a part, or is easily misread.
    Quantization,
    /// A weight was saved with none of its values.
    Placeholder,
    /// Parts of the training state do not fit together.
    TrainingState,
    /// Values are NaN or infinite.
    NonFinite,
    /// Loading it with Python can run code.
    Unsafe,
    /// It has not been shown that loading it with Python runs no code.
    NotShownSafe,
    /// What was inferred or left out in opening it.
    Remark,
}

impl Finding {
    pub(super) fn new(severity: Severity, kind: FindingKind, error: &Error) -> Self {
        Self {
            severity,
            kind,
            file: error.file().map(str::to_owned),
            key: error.key().map(str::to_owned),
            message: error.to_string(),
            help: error.help().map(str::to_owned),
            text: error.text(),
            help_text: error.help_text().cloned(),
        }
    }

    /// The message, for a front end to word.
    #[doc(hidden)]
    pub fn text(&self) -> &Text {
        &self.text
    }

    /// What to do about it, for a front end to word.
    #[doc(hidden)]
    pub fn help_text(&self) -> Option<&Text> {
        self.help_text.as_ref()
    }
}

/// What is wrong, and in which file.
type Cause = (String, Option<String>);

fn cause(error: &Error) -> Cause {
    (error.message().with_flags().to_owned(), error.file().map(str::to_owned))
}

/// Findings, each once, however many ways lead to it.
#[derive(Default)]
pub struct Findings {
    pub all: Vec<Finding>,
    /// What the consumer of the model makes of it.
    pub loads: Option<Loads>,
    lines: HashSet<String>,
    causes: HashSet<Cause>,
    /// The first error that says nothing of the checkpoint, and so is no finding.
    trouble: Option<Error>,
}

impl Findings {
    pub fn add(&mut self, severity: Severity, kind: FindingKind, error: Error) {
        self.causes.insert(cause(&error));
        if error.is_circumstantial() {
            self.trouble.get_or_insert(error);
        } else if self.lines.insert(error.to_string()) {
            self.all.push(Finding::new(severity, kind, &error));
        }
    }

    pub fn warning(&mut self, kind: FindingKind, error: Error) {
        self.add(Severity::Warning, kind, error);
    }

    /// Fails if something kept a part of the checkpoint from being read, so that no verdict is due.
    pub fn require_no_trouble(&self) -> Result<()> {
        self.trouble.clone().map_or(Ok(()), Err)
    }

    /// Whether `error` has been found, in whichever tensor.
    pub fn knows(&self, error: &Error) -> bool {
        self.causes.contains(&cause(error))
    }

    pub fn error(&mut self, error: Error) {
        self.failure(Severity::Error, error);
    }

    /// Adds a reader's or a layout's error, as the kind of finding that matches its own kind.
    pub fn failure(&mut self, severity: Severity, error: Error) {
        let kind = match error.kind() {
            ErrorKind::MissingFile => FindingKind::MissingFile,
            ErrorKind::NotACheckpoint => FindingKind::NotACheckpoint,
            ErrorKind::Truncated => FindingKind::Truncated,
            ErrorKind::Damaged => FindingKind::Damaged,
            ErrorKind::UnfinishedEdit => FindingKind::UnfinishedEdit,
            _ => FindingKind::Unchecked,
        };
        self.add(severity, kind, error);
    }

    /// What could not be read. Tensors that fail for one cause, such as a record's checksum, share a finding.
    pub fn unreadable(&mut self, errors: impl IntoIterator<Item = Error>) {
        let mut by_cause = IndexMap::<Cause, Vec<Error>>::new();
        errors.into_iter().for_each(|error| by_cause.entry(cause(&error)).or_default().push(error));
        for (cause, errors) in by_cause {
            let error = match some_of(errors[1..].iter().filter_map(Error::key), 8) {
                others if others.is_empty() => errors[0].clone(),
                others => errors[0]
                    .clone()
                    .with_message(text!("{} (and so for {others})", errors[0].message())),
            };
            self.error(error);
            self.causes.insert(cause);
        }
    }

    pub fn remarks<'a>(&mut self, notes: impl IntoIterator<Item = &'a Note>) {
        for note in notes {
            self.add(note.severity, FindingKind::Remark, Error::invalid(note.text()));
        }
    }
}
