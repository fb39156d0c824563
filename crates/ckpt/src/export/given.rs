//! Tensors that a program has put together, from its memory and from open checkpoints.

use foldhash::HashSet;

use super::{Export, ExportSource, Origin};
use crate::engine::Engine;
use crate::error::{Note, Result};
use crate::format::Format;
use crate::format::writer::Metadata;
use crate::layout::{Checkpoint, File, View};
use crate::model::Entry;

pub struct Given<'a> {
    pub entries: Vec<Entry>,
    /// The checkpoint whose config, tokenizer and metadata go with them.
    pub lead: &'a Checkpoint,
    /// The other checkpoints that some of them are read from.
    pub others: &'a [&'a Checkpoint],
    /// Those among all these of which the program has been shown only a subtree.
    pub rooted: Vec<&'a Checkpoint>,
    pub metadata: Option<Metadata>,
}

impl Origin for Given<'_> {
    fn lead(&self) -> &Checkpoint {
        self.lead
    }

    fn others(&self) -> Vec<&Checkpoint> {
        self.others.to_vec()
    }

    fn read(&self, source: &ExportSource<'_>, _: &Engine) -> Result<Export> {
        let location = &self.lead.location;
        let export = source.read_with(self.entries.clone());
        let mut export = export.map_err(|error| error.in_file(location))?;
        if !self.others.is_empty() {
            export.notes.push(Note::new(format!(
                "the tensors are from several checkpoints, and what goes with them is from {location}"
            )));
        }
        Ok(export)
    }

    fn metadata(&self) -> Option<&Metadata> {
        self.metadata.as_ref()
    }

    /// Only a plain state dict. A training checkpoint would lose its optimizer's state and its step.
    fn may_replace(&self, input: &Checkpoint) -> bool {
        if self.rooted.iter().any(|&rooted| std::ptr::eq(rooted, input)) {
            return false;
        }
        let (Ok(model), Ok(stored)) = (input.tensors(View::Model), input.tensors(View::Stored))
        else {
            return false;
        };
        let shown: HashSet<&str> = model.entries.iter().map(|entry| &*entry.name).collect();
        // An export has no place for a quantized tensor's scales, or for a sparse one's indices.
        let is_plain = |entry: &Entry| entry.tensor.encoding().is_none();
        stored.entries.iter().all(|entry| shown.contains(&*entry.name) && is_plain(entry))
            && !input.files().iter().any(has_values_to_lose)
    }
}

/// Whether it has more than tensors at its top. An export keeps metadata, but no other plain value
/// and no nesting.
fn has_values_to_lose(file: &File) -> bool {
    !matches!(file.format(), Format::Safetensors | Format::Gguf)
        && file.root().children().any(|(_, value)| value.as_tensor().is_none())
}
