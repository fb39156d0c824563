//! One open file, and what it holds.

use std::sync::Arc;

use super::ShardName;
use crate::error::{Error, ErrorKind, Note, Result};
use crate::format::pytorch::Pickled;
use crate::format::{self, Contents, Format};
use crate::model::{Entry, Value, key};
use crate::source::{Location, Span, zip};
use crate::wording::Text;

/// One file of a checkpoint.
pub struct File {
    pub(crate) name: Arc<str>,
    pub(crate) location: Location,
    /// `None` for a file that an index names and that is not there.
    pub(crate) bytes: Option<Span>,
    pub(crate) contents: Contents,
    /// What its keys are put under in the checkpoint, such as a pipeline's `unet`.
    pub(crate) prefix: String,
    /// Whether the tensors that it lists are in other files.
    pub(crate) describes_others: bool,
}

impl File {
    /// Its path from the checkpoint's folder.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its format.
    pub fn format(&self) -> Format {
        self.contents.format
    }

    /// Everything in it.
    pub fn root(&self) -> &Value {
        &self.contents.root
    }

    /// For the Python package alone.
    #[doc(hidden)]
    pub fn pickled(&self) -> Result<Option<Pickled>> {
        Pickled::of(self.require_bytes()?).map_err(|error| error.in_file(&self.location))
    }

    pub(crate) fn new(
        location: Location,
        name: &str,
        bytes: Option<Span>,
        contents: Contents,
    ) -> Self {
        Self {
            name: name.into(),
            location,
            bytes,
            contents,
            prefix: String::new(),
            describes_others: false,
        }
    }

    pub(crate) fn open(location: &Location, name: &str) -> Result<Self> {
        Self::open_with(location, name, false)
    }

    pub(super) fn open_with(location: &Location, name: &str, packs_lists: bool) -> Result<Self> {
        let bytes = location.open()?;
        let contents = format::read_at(&bytes, Some(location), packs_lists)?;
        Ok(Self::new(location.clone(), name, Some(bytes), contents))
    }

    /// What is left of a zip archive that failed to open because it is `truncated`.
    pub(super) fn salvage(location: &Location, name: &str, truncated: Error) -> Result<Self> {
        let bytes = zip::salvage(&location.open()?)?;
        let contents = format::read(&bytes).ok().filter(|contents| contents.root.holds_tensors());
        let contents = contents.ok_or_else(|| {
            truncated.clone().with_help(
                "what describes its tensors is lost or compressed, so none can be salvaged",
            )
        })?;
        let contents = Contents { problem: Some(truncated), ..contents };
        Ok(Self::new(location.clone(), name, Some(bytes), contents))
    }

    /// With a warning in place of a problem that leaves every tensor in its place.
    pub(super) fn straightened(mut self) -> Self {
        if self.contents.is_only_bent
            && let Some(problem) = self.contents.problem.take()
        {
            self.contents.notes.push(Note::warning(format!(
                "{problem}; the tensors are taken from where the header has them, and no checksum confirms them"
            )));
        }
        self
    }

    /// Opens `name` in `folder`.
    pub(crate) fn open_in(folder: &Location, name: &str) -> Result<Self> {
        let file = Self::open(&folder.join(name), name)?;
        file.require_not_an_error_reply().map(|()| file)
    }

    /// JSON opens under any name, but in place of weights, it is what a server said instead.
    pub(crate) fn require_not_an_error_reply(&self) -> Result<()> {
        let is_reply =
            ["error", "message", "detail"].iter().any(|key| self.root().child(key).is_some());
        if self.format() != Format::Json
            || !is_reply
            || ShardName::parse(&self.name).format.is_none()
        {
            return Ok(());
        }
        let error = Error::new(
            ErrorKind::NotACheckpoint,
            format!("this is a server's reply, not a checkpoint: {}", self.root()),
        );
        Err(error.in_file(&self.location).with_help("download it again, logged in if it is gated"))
    }

    /// Where it is, and where the files are that only its tensors are in.
    pub(crate) fn locations(&self) -> impl Iterator<Item = &Location> {
        [&self.location].into_iter().chain(self.contents.data_files.iter().map(|(at, _)| at))
    }

    pub(crate) fn require_bytes(&self) -> Result<&Span> {
        self.bytes
            .as_ref()
            .ok_or_else(|| Error::missing_file("it is missing").in_file(&self.location))
    }

    /// Marks `entries` as being from this file.
    pub(crate) fn claim(&self, mut entries: Vec<Entry>) -> Vec<Entry> {
        let name = (!self.describes_others).then_some(&self.name);
        entries.iter_mut().for_each(|entry| entry.file = name.cloned());
        entries
    }

    /// Every tensor in it, under its key in the checkpoint.
    pub(crate) fn stored(&self) -> Vec<Entry> {
        let mut entries = self.claim(key::tensors(self.root()));
        if !self.prefix.is_empty() {
            entries
                .iter_mut()
                .for_each(|entry| *entry = entry.renamed(key::join(&self.prefix, &entry.name)));
        }
        entries
    }

    /// The value at a key of the checkpoint, if this file has it.
    pub(crate) fn lookup(&self, key: &str) -> Option<Value> {
        match &*self.prefix {
            "" => key::lookup(self.root(), key),
            prefix if key.is_empty() => {
                Some(Value::map([(Value::text(prefix), self.root().clone())]))
            }
            prefix if key == prefix => Some(self.root().clone()),
            prefix => key::lookup(self.root(), key::under(key, prefix)?),
        }
    }

    /// An error for a rank's file that has `own` where that of `other` has `usual`.
    pub(crate) fn mixed_steps(&self, own: &str, other: &Self, usual: &str) -> Error {
        let message = format!(
            "the ranks are from different steps: this has {own}, but {} has {usual}",
            other.name()
        );
        self.damaged(message)
            .with_help("a save was interrupted or files were mixed up, so use another save")
    }

    pub(crate) fn damaged(&self, message: impl Into<Text>) -> Error {
        Error::damaged(message).in_file(&self.location)
    }
}
