//! Errors and notes: everything that the library has to say to a person.

use std::{fmt, io};

use crate::wording::{Text, text};

/// The library's result type.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The cause of an [`Error`], for programs to tell errors apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file or folder does not exist.
    MissingFile,
    /// No value or tensor has the key.
    UnknownKey,
    /// A pattern matches nothing.
    NoMatch,
    /// The file is something else: empty, a Git LFS pointer, a web page.
    NotACheckpoint,
    /// The file ends before its contents do.
    Truncated,
    /// The file breaks its format's rules, or disagrees with another file of the checkpoint.
    Damaged,
    /// The input may be sound, but this version cannot handle it.
    Unsupported,
    /// The tensor is described and its values are not there, as in an index with no shards.
    NoData,
    /// The request makes no sense for this checkpoint.
    InvalidRequest,
    /// The output would replace something.
    AlreadyExists,
    /// An edit in place is running, or was cut short and has not been recovered.
    UnfinishedEdit,
    /// The work was cancelled.
    Cancelled,
    /// The operating system reported a failure.
    Io,
    /// A server could not be reached, or did not send the bytes. The checkpoint may be sound.
    Network,
    /// A server refused access, or there are no credentials to ask it with.
    AccessDenied,
}

/// What went wrong, in which file and tensor, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<Details>);

/// An error in the form that travels between processes.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Details {
    kind: ErrorKind,
    message: Text,
    file: Option<String>,
    key: Option<String>,
    help: Option<Text>,
}

impl Details {
    pub fn error(self) -> Error {
        Error(Box::new(self))
    }
}

impl Error {
    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The file at fault, if there is one.
    pub fn file(&self) -> Option<&str> {
        self.0.file.as_deref()
    }

    /// The tensor or value at fault, if there is one.
    pub fn key(&self) -> Option<&str> {
        self.0.key.as_deref()
    }

    /// What to do next.
    pub fn help(&self) -> Option<&str> {
        self.help_text().map(Text::with_flags)
    }

    /// What it displays as, for a front end to word.
    #[doc(hidden)]
    pub fn text(&self) -> Text {
        let places = [self.file(), self.key()].into_iter().flatten();
        let places: String = places.filter(|p| !p.is_empty()).flat_map(|p| [p, ": "]).collect();
        text!("{places}{}", self.message())
    }

    /// What to do next, for a front end to word.
    #[doc(hidden)]
    pub fn help_text(&self) -> Option<&Text> {
        self.0.help.as_ref()
    }

    /// What to do next, to be a part of another text. It is empty if there is nothing.
    pub(crate) fn remedy(&self) -> Text {
        self.0.help.clone().unwrap_or_default()
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<Text>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), file: None, key: None, help: None }))
    }

    pub(crate) fn damaged(message: impl Into<Text>) -> Self {
        Self::new(ErrorKind::Damaged, message)
            .with_help("the checkpoint is damaged; fetch it again, or use another save")
    }

    pub(crate) fn unsupported(message: impl Into<Text>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub(crate) fn invalid(message: impl Into<Text>) -> Self {
        Self::new(ErrorKind::InvalidRequest, message)
    }

    pub(crate) fn missing_file(message: impl Into<Text>) -> Self {
        Self::new(ErrorKind::MissingFile, message)
    }

    pub(crate) fn truncated(detail: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Truncated, format!("the file is truncated: {detail}")).with_help(
            "a download, copy or save was cut short; fetch the file again, or use an earlier save",
        )
    }

    pub(crate) fn replaces_input(path: &std::path::Path) -> Self {
        let error = Self::new(
            ErrorKind::AlreadyExists,
            "it is a part of the input, which is never replaced",
        );
        error.in_file(path.display()).with_help("write somewhere else")
    }

    /// Names the file, unless code nearer the cause has named one.
    pub(crate) fn in_file(mut self, file: impl fmt::Display) -> Self {
        self.0.file.get_or_insert_with(|| file.to_string());
        self
    }

    /// Names the tensor or value, unless code nearer the cause has named one.
    #[doc(hidden)]
    pub fn at_key(mut self, key: &str) -> Self {
        self.0.key.get_or_insert_with(|| key.to_owned());
        self
    }

    pub(crate) fn details(self) -> Details {
        *self.0
    }

    /// Whether it is about a server, and says nothing of the checkpoint.
    pub(crate) fn is_remote(&self) -> bool {
        matches!(self.kind(), ErrorKind::Network | ErrorKind::AccessDenied)
    }

    /// Whether it is about this machine or a server, such as a permission or a full `TMPDIR`. The
    /// same checkpoint may be read without it later, or elsewhere.
    pub(crate) fn is_circumstantial(&self) -> bool {
        self.is_remote() || matches!(self.kind(), ErrorKind::Io | ErrorKind::Cancelled)
    }

    /// What is wrong, without where.
    pub(crate) fn message(&self) -> &Text {
        &self.0.message
    }

    pub(crate) fn with_message(mut self, message: impl Into<Text>) -> Self {
        self.0.message = message.into();
        self
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    pub(crate) fn with_help(mut self, help: impl Into<Text>) -> Self {
        self.0.help = Some(help.into());
        self
    }

    /// Takes over an I/O error, or recovers one of ours that passed through a `Read`.
    pub(crate) fn io(error: io::Error) -> Self {
        match error.downcast::<Self>() {
            Ok(ours) => ours,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Self::missing_file("no such file or folder")
            }
            Err(error) => Self::new(ErrorKind::Io, error.to_string()),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.text().with_flags())
    }
}

impl std::error::Error for Error {}

/// Something that the user should be told, though the work goes on.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Note {
    /// How much it matters.
    pub severity: Severity,
    /// One line of text.
    pub message: String,
    #[serde(skip)]
    text: Text,
    /// Whether it only says which of several things in a folder was opened.
    #[serde(skip)]
    pub(crate) is_a_choice: bool,
}

/// How much a [`Note`] or a [`Finding`](crate::Finding) matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Severity {
    /// Says what was chosen, inferred or left out.
    Note,
    /// The result may not be what the user wants.
    Warning,
    /// The checkpoint is not sound. Only a finding is this grave.
    Error,
}

impl Note {
    /// The message, for a front end to word.
    #[doc(hidden)]
    pub fn text(&self) -> &Text {
        &self.text
    }

    pub(crate) fn new(message: impl Into<Text>) -> Self {
        let text = message.into();
        let message = text.with_flags().to_owned();
        Self { severity: Severity::Note, message, text, is_a_choice: false }
    }

    /// Says which of several things it is about.
    pub(crate) fn about(self, subject: impl fmt::Display) -> Self {
        let Self { severity, text, is_a_choice, .. } = self;
        Self { severity, is_a_choice, ..Self::new(text!("{subject}: {}", text)) }
    }

    pub(crate) fn choice(message: impl Into<Text>) -> Self {
        Self { is_a_choice: true, ..Self::new(message) }
    }

    pub(crate) fn warning(message: impl Into<Text>) -> Self {
        Self { severity: Severity::Warning, ..Self::new(message) }
    }
}
