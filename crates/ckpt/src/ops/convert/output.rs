//! Moving an output's bytes: to a file, or past one to compare them.

use super::destination::Destination;
use crate::engine::{Engine, Meter};
use crate::error::{Error, ErrorKind, Result};
use crate::export::{Content, Output};
use crate::model::with_scratch;
use crate::ops::{share, write};
use crate::source::{self, Sink, Span};

impl Output {
    /// Pads its header, if the disk can then share the tensors' blocks with the file that they are
    /// from. It does not grow past `max_len` for that.
    pub(super) fn pad_for_sharing(&mut self, destination: &Destination, max_len: Option<u64>) {
        let Content::Tensors { manifest, blueprint } = &mut self.content else { return };
        let path = destination.path_of(&self.name);
        let can_share = |bytes: &Span| source::share::is_possible(bytes, &path);
        if let Some(padded) = share::padded(destination.writer, manifest, blueprint, &can_share)
            && max_len.is_none_or(|max| !(blueprint.len..padded.len).contains(&max))
        {
            *blueprint = padded;
        }
    }

    pub fn write(&self, sink: &Sink, engine: &Engine, meter: &Meter) -> Result<()> {
        match &self.content {
            Content::Bytes(bytes) => sink.write_at(0, bytes),
            Content::Tensors { manifest, blueprint } => {
                write::tensors(&manifest.entries, blueprint, sink, engine, meter)
            }
        }
    }

    /// Whether `file` has the bytes that would be written. It stops at the first that differ.
    pub fn equals(&self, file: &Span, engine: &Engine, meter: &Meter) -> Result<bool> {
        let compare = |offset: u64, bytes: &[u8]| {
            with_scratch(bytes.len(), |there| match file.read_at(offset, there) {
                Ok(()) if there != bytes => Err(Error::new(ErrorKind::AlreadyExists, "it differs")),
                read => read,
            })
        };
        let compared = match &self.content {
            _ if file.len() != self.len() => return Ok(false),
            Content::Bytes(bytes) => compare(0, bytes),
            Content::Tensors { manifest, blueprint } => {
                write::each_piece(&manifest.entries, blueprint, &compare, engine, meter)
            }
        };
        match compared {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            compared => compared.map(|()| true),
        }
    }
}
