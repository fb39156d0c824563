//! The files that an export makes.

mod dcp;
mod folder;
mod gguf;
mod metadata;
mod side_files;
mod weight_files;

use ckpt_numeric::DType;

use self::weight_files::WeightFiles;
use super::passes::{Aliases, Cast, StateDtype, Unpack, Widen};
use super::{Export, Fingerprint, Item, Pass};
use crate::arch::{Place, llama_cpp};
use crate::error::{Note, Result};
use crate::format::Format;
use crate::format::writer::{Aliasing, Blueprint, Manifest, Metadata, Writer};
use crate::layout::{Checkpoint, View};
use crate::model::Entry;
use crate::source::Location;
use crate::wording::{Setting, text};

pub struct Target<'a> {
    /// The checkpoint whose metadata carries over.
    pub source: &'a Checkpoint,
    /// How the export was made, if not from that checkpoint alone.
    pub record: Option<&'a str>,
    /// What the output has in place of that checkpoint's metadata.
    pub metadata: Option<&'a Metadata>,
    /// Whether that checkpoint's own files may be written anew.
    pub replaces_input: bool,
    pub writer: &'static Writer,
    pub folder: &'a Location,
    /// The one file to write in it, or `None` for a whole folder.
    pub file: Option<&'a str>,
    pub max_shard_size: Option<u64>,
    /// Whether a folder gets no config or tokenizer.
    pub weights_only: bool,
    /// The dtype that floats are cast to.
    pub dtype: Option<DType>,
    /// Whether block types have been decoded.
    pub is_dequantized: bool,
    /// The files of an export that the first release began there, which this one must make too.
    pub begun: Option<Vec<String>>,
}

pub struct Output {
    /// The path from the destination's folder.
    pub name: String,
    pub content: Content,
}

pub enum Content {
    Tensors { manifest: Manifest, blueprint: Blueprint },
    Bytes(Vec<u8>),
}

impl<'a> Target<'a> {
    pub fn is_for_llama_cpp(&self) -> bool {
        self.writer.format == Format::Gguf
    }

    pub fn is_for_hugging_face(&self) -> bool {
        self.writer.format.row().is_for_hugging_face
    }

    /// Whether a config and a tokenizer are written. A GGUF has its own inside.
    pub fn has_side_files(&self) -> bool {
        self.file.is_none() && !self.weights_only && !self.is_for_llama_cpp()
    }

    /// The passes that fit an export to the format, which come last. `is_converted` says that
    /// it has been made a model for llama.cpp.
    pub fn passes(&self, dedup: bool, is_converted: bool) -> Vec<Box<dyn Pass>> {
        let mut passes: Vec<Box<dyn Pass>> = vec![Box::new(Aliases { writer: self.writer, dedup })];
        if let Some(dtype) = self.dtype {
            let is_for_llama_cpp =
                is_converted || self.is_for_llama_cpp() && self.source.format() == Format::Gguf;
            passes.push(Box::new(Cast { dtype, is_for_llama_cpp }));
        }
        passes.push(Box::new(Unpack));
        if self.writer.widens {
            passes.push(Box::new(Widen(self.writer)));
        }
        let is_a_training_copy = self.source.layout_row().rounded_copy_prefix.is_some();
        passes.push(Box::new(StateDtype { is_cast: self.dtype.is_some(), is_a_training_copy }));
        passes
    }

    /// The outputs in the order that they should appear: an index comes after its shards.
    pub fn outputs(&self, export: &mut Export) -> Result<Vec<Output>> {
        export.notes.extend(self.warning_of_llama_cpps_order(export));
        let mut outputs = match self.file {
            _ if self.is_for_llama_cpp() => gguf::outputs(self, export)?,
            _ if self.writer.format == Format::Dcp => dcp::outputs(self, export)?,
            None => folder::outputs(self, export)?,
            Some(name) => {
                let is_translated = export.models.iter().any(|model| model.is_translated);
                let sources = if is_translated { &[] } else { self.source.files() };
                let metadata = metadata::carried(self, sources.iter(), &mut export.notes);
                let files = WeightFiles::new(self.writer, "", metadata);
                let mut items = Vec::from_iter(&export.items);
                if is_translated {
                    self.order_as_saved(&mut items);
                }
                vec![files.one(name.to_owned(), &items, None)?]
            }
        };
        let has_metadata = matches!(self.writer.format, Format::Safetensors | Format::Gguf);
        if !has_metadata && self.metadata.is_some_and(|metadata| !metadata.is_empty()) {
            export.notes.push(Note::warning("this format has no place for the metadata"));
        }
        if !has_metadata && self.record.is_some() {
            export
                .notes
                .push(Note::new("this format has no place for the record of how it was made"));
        }
        if let Some(begun) = &self.begun {
            outputs.retain(|output| output.has_tensors() || begun.contains(&output.name));
        }
        Ok(outputs)
    }

    /// A translation has no order of its own. With that of the safetensors library, a model that
    /// went there and back is the same file.
    fn order_as_saved(&self, items: &mut [&Item]) {
        if self.writer.format == Format::Safetensors {
            items.sort_by(|a, b| a.entry.name.cmp(&b.entry.name));
        }
    }

    /// Such weights load once they have the right names, and compute nonsense.
    fn warning_of_llama_cpps_order(&self, export: &Export) -> Option<Note> {
        self.source.llama_cpp_keys()?;
        let first = self.source.tensors(View::Model).ok()?.entries;
        let is_renamed = export.items.iter().any(|item| Place::split(&item.entry.name).is_some())
            && !llama_cpp::is_naming_of(&export.entries());
        let passes_for_a_model =
            self.is_for_hugging_face() && (self.has_side_files() || is_renamed);
        let is_translated = export.models.iter().any(|model| model.is_translated);
        (passes_for_a_model && !is_translated && llama_cpp::is_naming_of(&first)).then(|| {
            Note::warning(text!(
                "the weights keep llama.cpp's order of rows, which transformers would misread; {} restores their names, their order, the config and the tokenizer",
                Setting::As.to("hf")
            ))
        })
    }

    pub fn fingerprint(&self, fingerprint: &mut Fingerprint) {
        fingerprint.option(Setting::MaxShardSize, self.max_shard_size);
    }
}

impl Output {
    pub fn len(&self) -> u64 {
        match &self.content {
            Content::Tensors { blueprint, .. } => blueprint.len,
            Content::Bytes(bytes) => bytes.len() as u64,
        }
    }

    pub fn has_tensors(&self) -> bool {
        matches!(self.content, Content::Tensors { .. })
    }

    /// The tensors whose bytes are written.
    pub fn entries(&self) -> &[Entry] {
        if let Content::Tensors { manifest, .. } = &self.content { &manifest.entries } else { &[] }
    }

    /// The tensors that `writer`'s loaders find in it.
    pub fn loaded(&self, writer: &Writer) -> Vec<Entry> {
        let mut loaded = self.entries().to_vec();
        if let (Content::Tensors { manifest, .. }, Aliasing::Shared) =
            (&self.content, writer.aliasing)
        {
            loaded.extend(
                manifest.aliases.iter().map(|(name, at)| manifest.entries[*at].renamed(name)),
            );
        }
        loaded
    }
}
