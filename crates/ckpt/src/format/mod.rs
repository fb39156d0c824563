//! File formats. A reader turns one file's header into a description, and reads no tensor data.

mod data_files;
mod detect;
pub mod flax;
pub mod gguf;
mod graph;
mod hdf5;
pub mod json;
mod keras;
mod limits;
mod ml_dtypes;
pub mod numpy;
pub mod ocdbt;
mod onnx;
pub mod orbax;
mod protobuf;
pub mod pytorch;
mod revision;
mod row;
pub mod safetensors;
pub mod tensorflow;
pub mod writer;
pub mod yaml;
mod zarr;

use std::fmt;

pub use self::detect::{Signature, detect};
pub use self::graph::{Graph, Port};
use self::limits::require_tensor_count;
pub use self::pytorch::{Safety, Scan, Vetted, vet};
pub use self::revision::{Body, Revision, revise};
pub use self::row::{Audited, Flaw, KeyType, NeededType, PlainValues};
use self::row::{FormatRow, Likeness, ZipReader, formats};
use crate::error::{Error, Note, Result};
use crate::model::Value;
use crate::source::{Location, Span, zip};
use crate::text::some_of;

// Where a folder has a model in several formats, the earliest here is opened.
formats! {
    /// safetensors.
    Safetensors => safetensors::ROW,
    /// What `torch.save` writes, in any of its forms, and bare pickles.
    PyTorch => pytorch::ROW,
    /// GGUF, or the JSON listing of a GGUF.
    Gguf => gguf::ROW,
    /// A NumPy archive.
    Npz => numpy::ARCHIVE_ROW,
    /// One NumPy array.
    Npy => numpy::ARRAY_ROW,
    /// JSON, such as `config.json`.
    Json => json::ROW,
    /// A folder as `torch.distributed.checkpoint` saves it. This only names an output: once opened,
    /// it is [`Layout::Dcp`](crate::Layout::Dcp), with files of PyTorch's format.
    Dcp => pytorch::dcp::ROW,
    /// A `.keras` archive.
    Keras => keras::ROW,
    /// HDF5, such as the weights of Keras.
    Hdf5 => hdf5::ROW,
    /// The index of a TensorFlow checkpoint.
    TensorFlow => tensorflow::ROW,
    /// ONNX.
    Onnx => onnx::ROW,
    /// The MessagePack of `flax.serialization`.
    Flax => flax::ROW,
    /// A tree that Orbax saved: zarr arrays, and a list of them.
    Orbax => orbax::ROW,
}

impl fmt::Display for Format {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.row().name)
    }
}

/// What one file holds.
pub struct Contents {
    pub format: Format,
    /// Which form of the format, such as `version 3, big-endian`.
    pub form: Option<String>,
    pub root: Value,
    /// Damage that leaves the rest of the file readable.
    pub problem: Option<Error>,
    /// Whether `problem` only breaks a rule of the format, and leaves every tensor where it is said to be.
    pub is_only_bent: bool,
    pub notes: Vec<Note>,
    /// The names in a pickle that can run code when Python loads it.
    pub dangers: Vec<String>,
    /// Whether each storage is a record of its own, so that its size is known.
    pub has_storage_records: bool,
    /// The storages in an archive that its pickle never names, with their sizes.
    pub unused_records: Vec<(String, u64)>,
    /// The other files that its tensors are read from.
    pub data_files: Vec<(Location, Span)>,
    pub graph: Option<Graph>,
}

impl Contents {
    pub fn new(format: Format, root: Value) -> Self {
        Self {
            format,
            form: None,
            root,
            problem: None,
            is_only_bent: false,
            notes: Vec::new(),
            dangers: Vec::new(),
            has_storage_records: false,
            unused_records: Vec::new(),
            data_files: Vec::new(),
            graph: None,
        }
    }

    /// What an export should carry over.
    pub fn metadata(&self) -> impl Iterator<Item = &(Value, Value)> {
        let row = self.format.row();
        let section = row.metadata_section.map_or(Some(&self.root), |key| self.root.child(key));
        let entries = section.into_iter().flat_map(Value::entries);
        entries.filter(|(key, value)| (row.carries_over)(key, value))
    }

    fn in_form(self, form: impl Into<String>) -> Self {
        Self { form: Some(form.into()), ..self }
    }
}

/// Reads a file of any format, recognised by its content.
pub fn read(file: &Span) -> Result<Contents> {
    read_at(file, None, false)
}

/// As [`read`]. With the file's `location`, it may have its tensors in the files beside it.
pub fn read_at(file: &Span, location: Option<&Location>, packs_lists: bool) -> Result<Contents> {
    let contents = detect(file).and_then(|signature| match signature {
        Signature::Bare(format) => match format.row().read_in_folder.zip(location) {
            Some((read, location)) => read(file, location),
            None => match format.row().read_packed {
                Some(read) if packs_lists => read(file),
                _ => (format.row().read)(file),
            },
        },
        Signature::Zip => {
            let records = zip::records(file)?;
            let (_, reader) = claimant(&records)?;
            (reader.read)(file, &records)
        }
    });
    let contents = contents
        .and_then(|contents| limits::require(&contents.root, file.len()).map(|()| contents));
    let mut contents = contents.map_err(|error| error.in_file(file.file()))?;
    contents.problem = contents.problem.map(|error| error.in_file(file.file()));
    Ok(contents)
}

/// The format of a zip archive, unless it is a mere folder of files.
pub fn of_zip(records: &zip::Records) -> Option<Format> {
    claimant(records).ok().map(|(format, _)| format)
}

/// The format of a zip archive, with its reader.
fn claimant(records: &zip::Records) -> Result<(Format, &'static ZipReader)> {
    let mut readers = Format::all().filter_map(|format| Some((format, format.row().zip.as_ref()?)));
    readers.find(|(_, reader)| (reader.claims)(records)).ok_or_else(|| {
        let message = format!(
            "this zip archive has no data.pkl and no .npy; it holds {}",
            some_of(records.keys(), 3)
        );
        Error::new(crate::ErrorKind::NotACheckpoint, message)
            .with_help("if a checkpoint is inside, give the file a name that ends in .zip")
    })
}
