//! File formats. A reader turns one file's header into a description, and reads no tensor data.

mod detect;
pub mod gguf;
pub mod json;
mod limits;
pub mod numpy;
pub mod pytorch;
mod revision;
pub mod safetensors;
pub mod writer;

use std::fmt;

pub use self::detect::{Signature, detect};
use self::limits::require_tensor_count;
pub use self::revision::{Body, Revision, revise};
use crate::error::{Error, Note, Result};
use crate::model::Value;
use crate::source::{Span, zip};
use crate::text::some_of;

/// A file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// safetensors.
    Safetensors,
    /// What `torch.save` writes, in any of its forms, and bare pickles.
    PyTorch,
    /// GGUF, or the JSON listing of a GGUF.
    Gguf,
    /// A NumPy archive.
    Npz,
    /// One NumPy array.
    Npy,
    /// JSON, such as `config.json`.
    Json,
}

impl fmt::Display for Format {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Safetensors => "safetensors",
            Self::PyTorch => "PyTorch",
            Self::Gguf => "GGUF",
            Self::Npz => "NumPy archive",
            Self::Npy => "NumPy array",
            Self::Json => "JSON",
        })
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
    /// The storages in an archive that its pickle never names, with their sizes.
    pub unused_records: Vec<(String, u64)>,
}

impl Contents {
    pub fn new(format: Format, root: Value) -> Self {
        let (form, problem, notes, dangers, unused_records) = Default::default();
        Self { format, form, root, problem, is_only_bent: false, notes, dangers, unused_records }
    }

    /// What an export should carry over. Of a pickle that is only the numbers at its top, such
    /// as its counters: its strings can be paths and keys, which do not belong in a published model.
    pub fn metadata(&self) -> impl Iterator<Item = &(Value, Value)> {
        let section = if self.format == Format::Safetensors {
            self.root.child(safetensors::METADATA)
        } else {
            Some(&self.root)
        };
        section.into_iter().flat_map(Value::entries).filter(|(key, value)| match self.format {
            Format::Safetensors | Format::Gguf => value.as_tensor().is_none(),
            _ => {
                matches!(value, Value::Int(_) | Value::Float(_) | Value::Float32(_))
                    && key.as_str().is_some_and(|key| key != "format")
            }
        })
    }

    fn in_form(self, form: impl Into<String>) -> Self {
        Self { form: Some(form.into()), ..self }
    }
}

/// Reads a file of any format, recognised by its content.
pub fn read(file: &Span) -> Result<Contents> {
    let contents = detect(file).and_then(|signature| match signature {
        Signature::Safetensors => safetensors::read(file),
        Signature::Gguf => gguf::read(file),
        Signature::Npy => numpy::read_npy(file),
        Signature::Pickle => pytorch::read_pickle(file),
        Signature::Zip => read_zip(file),
        Signature::Json => {
            let root = json::parse(file)?;
            gguf::read_listing(&root).unwrap_or_else(|| Ok(Contents::new(Format::Json, root)))
        }
    });
    let contents = contents
        .and_then(|contents| limits::require(&contents.root, file.len()).map(|()| contents));
    let mut contents = contents.map_err(|error| error.in_file(file.file()))?;
    contents.problem = contents.problem.map(|error| error.in_file(file.file()));
    Ok(contents)
}

fn read_zip(file: &Span) -> Result<Contents> {
    let records = zip::records(file)?;
    pytorch::read_archive(&records).or_else(|| numpy::read_npz(file, &records)).unwrap_or_else(
        || {
            let message = format!(
                "this zip archive has no data.pkl and no .npy; it holds {}",
                some_of(records.keys(), 3)
            );
            Err(Error::new(crate::ErrorKind::NotACheckpoint, message)
                .with_help("if a checkpoint is inside, unpack it first"))
        },
    )
}
