//! What edits make of one file. Nothing is written here.

use super::writer::Image;
use super::{Signature, detect, gguf, pytorch, safetensors};
use crate::error::{Error, Note, Result};
use crate::model::Value;
use crate::model::edit::Edit;
use crate::source::{Overlay, Span};

pub struct Revision {
    pub body: Body,
    pub notes: Vec<Note>,
    /// The new [`Contents::dangers`](super::Contents::dangers), if its pickle has changed.
    pub dangers: Option<Vec<String>>,
}

pub enum Body {
    /// The old file, with some bytes changed.
    Patched(Overlay),
    /// A new file, with the reason that the old one would not do.
    Rewritten(Image, String),
}

impl From<Body> for Revision {
    fn from(body: Body) -> Self {
        Self { body, notes: Vec::new(), dangers: None }
    }
}

/// Makes `edits`, whose paths start at `root`, to what `file` shows.
///
/// A format may leave a mark in the file to spare a rewrite, but only if the edit is `in_place`.
pub fn revise(file: Overlay, root: &Value, edits: &[Edit], in_place: bool) -> Result<Revision> {
    if edits.is_empty() {
        return Ok(Body::Patched(file).into());
    }
    let bytes = file.span()?;
    let mut revision =
        by_format(&bytes, root, edits, in_place).map_err(|error| error.in_file(bytes.file()))?;
    if let Body::Patched(later) = &mut revision.body {
        let mut both = file;
        both.absorb(later);
        *later = both;
    }
    Ok(revision)
}

fn by_format(file: &Span, root: &Value, edits: &[Edit], in_place: bool) -> Result<Revision> {
    match detect(file)? {
        Signature::Safetensors => safetensors::revise(file, root, edits).map(Revision::from),
        Signature::Gguf => gguf::revise(file, root, edits, in_place),
        Signature::Zip | Signature::Pickle => pytorch::revise(file, root, edits),
        Signature::Npy => Err(only_overwritten()),
        Signature::Json => {
            Err(Error::unsupported("ckpt does not edit JSON").with_help("use a text editor"))
        }
    }
}

pub fn only_overwritten() -> Error {
    Error::unsupported("in a NumPy file, only the values of an uncompressed array can be set")
        .with_help("`ckpt convert` drops and renames arrays, and writes them uncompressed")
}
