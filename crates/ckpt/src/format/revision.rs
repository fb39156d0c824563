//! What edits make of one file. Nothing is written here.

use super::writer::Image;
use super::{Signature, claimant, detect};
use crate::error::{Note, Result};
use crate::model::Value;
use crate::model::edit::Edit;
use crate::source::{Overlay, Span, zip};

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
    let format = match detect(file)? {
        Signature::Bare(format) => format,
        Signature::Zip => claimant(&zip::records(file)?)?.0,
    };
    (format.row().revise)(file, root, edits, in_place)
}
