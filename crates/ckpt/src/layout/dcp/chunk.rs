//! The contents of `.distcp` files, which are opened chunk by chunk, when first read.
//!
//! A file is a run of whole `torch.save` zips. In the safetensors serialization, its tensors are
//! in one safetensors file after the zips, and each of their offsets is that of its start.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use ckpt_numeric::DType;
use foldhash::HashMap;

use super::hugging_face;
use crate::error::{Error, ErrorKind, Result};
use crate::format::{self, Contents, Format, Signature};
use crate::layout::File;
use crate::model::{Computed, Tensor, Value};
use crate::source::{Location, Span, Write};

pub struct DataFile {
    location: Location,
    bytes: Result<Span>,
    /// Where the last of its chunks ends.
    needed: AtomicU64,
    /// In the safetensors serialization, the tensors with their origins.
    tensors: OnceLock<Result<HashMap<String, hugging_face::PlacedPiece>>>,
}

impl DataFile {
    pub fn open(location: Location) -> Self {
        let bytes = location.open().map_err(|error| match error.kind() {
            ErrorKind::MissingFile => error
                .with_help("each node writes its own ranks' files, so gather them in one folder"),
            _ => error,
        });
        Self { location, bytes, needed: AtomicU64::new(0), tensors: OnceLock::new() }
    }

    pub fn problem(&self) -> Option<Error> {
        let bytes = match &self.bytes {
            Ok(bytes) => bytes,
            Err(error) => return Some(error.clone()),
        };
        let truncated = bytes.require(0, self.needed.load(Ordering::Relaxed)).err()?;
        // It may be short because it is something else, such as a Git LFS pointer.
        let other =
            format::detect(bytes).err().filter(|error| error.kind() == ErrorKind::NotACheckpoint);
        Some(other.map_or(truncated, |error| error.in_file(&self.location)))
    }

    pub fn as_file(&self, name: &str) -> File {
        let contents = Contents::new(Format::PyTorch, Value::map([]));
        File::new(self.location.clone(), name, self.bytes.clone().ok(), contents)
    }
}

/// Where one chunk is.
#[derive(Clone)]
pub struct ChunkRange {
    file: Arc<DataFile>,
    offset: u64,
    len: u64,
    /// Such as a compression.
    transform: Option<Value>,
}

impl ChunkRange {
    /// `info` is a `_StorageInfo`.
    pub fn new(file: &Arc<DataFile>, info: &Value) -> Option<Self> {
        let (offset, len) = (info.child("offset")?.as_u64()?, info.child("length")?.as_u64()?);
        file.needed.fetch_max(offset + len, Ordering::Relaxed);
        Some(Self {
            file: file.clone(),
            offset,
            len,
            transform: info.at("transform_descriptors.0").cloned(),
        })
    }

    fn bytes(&self) -> Result<Span> {
        if let Some(transform) = &self.transform {
            let error = Error::unsupported(format!(
                "it was saved through the transform {transform}, which this version cannot undo"
            ));
            return Err(error
                .in_file(&self.file.location)
                .with_help("load it with torch, and save it with no extension"));
        }
        self.file
            .bytes
            .clone()?
            .slice(self.offset, self.len)
            .map_err(|error| self.file.problem().unwrap_or(error))
    }

    pub fn value(&self) -> Result<Value> {
        let contents = format::read(&self.bytes()?).map_err(|error| match error.kind() {
            // All of its bytes are there, so they are the wrong ones.
            ErrorKind::Truncated | ErrorKind::NotACheckpoint => self.lacks("the value"),
            _ => error,
        });
        Ok(contents?.root)
    }

    fn lacks(&self, what: &str) -> Error {
        Error::damaged(format!("{what} is not at byte {}, where .metadata has it", self.offset))
            .in_file(&self.file.location)
            .with_help("the file is damaged, or is from another save than .metadata")
    }

    pub fn tensor(
        &self,
        name: &str,
        origin: &[u64],
        dtype: DType,
        shape: &[u64],
    ) -> Result<Tensor> {
        match self.bytes() {
            Err(reason) => Tensor::absent(dtype, shape, reason),
            Ok(bytes) => {
                let about = [Tensor::stored(dtype, shape, &bytes, 0)?];
                let identity = (name.to_owned(), origin.to_vec());
                Tensor::computed(
                    dtype,
                    shape,
                    Chunk { place: self.clone(), identity, about, opened: OnceLock::new() },
                )
            }
        }
    }
}

struct Chunk {
    place: ChunkRange,
    /// The tensor's name, and this chunk's origin in it.
    identity: (String, Vec<u64>),
    /// As many bytes of the same file as the values take. It stands for them until they are found.
    about: [Tensor; 1],
    opened: OnceLock<Result<Tensor>>,
}

impl Chunk {
    fn opened(&self) -> Result<&Tensor> {
        let opened = match self.opened.get() {
            Some(opened) => opened,
            None => {
                let opened = self.place.file.location.unless_cut_off(|| Ok(self.open()))?;
                self.opened.get_or_init(|| opened)
            }
        };
        opened.as_ref().map_err(Error::clone)
    }

    fn open(&self) -> Result<Tensor> {
        let (ChunkRange { file, offset, .. }, [about]) = (&self.place, &self.about);
        let rest = file.bytes.clone()?.tail(*offset)?;
        let found = if format::detect(&rest) == Ok(Signature::Bare(Format::Safetensors)) {
            let tensors = file.tensors.get_or_init(|| {
                let contents = format::read(&rest)?;
                contents.problem.map_or_else(
                    || Ok(hugging_face::placed_tensors(&contents.root)?.into_iter().collect()),
                    Err,
                )
            });
            let placed = tensors.as_ref().map_err(Error::clone)?.get(&self.identity.0);
            placed
                .filter(|(origin, _)| *origin == self.identity.1)
                .map(|(_, tensor)| tensor.clone())
        } else {
            self.place.value().ok().and_then(|value| value.as_tensor().cloned())
        };
        found
            .filter(|found| (found.dtype(), found.shape()) == (about.dtype(), about.shape()))
            .ok_or_else(|| self.place.lacks(&format!("the chunk {about}")))
    }
}

impl Computed for Chunk {
    fn inputs(&self) -> &[Tensor] {
        &self.about
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.opened()?.read(offset, out)
    }

    fn overwrite(&self, offset: u64, bytes: &Span) -> Result<Vec<Write>> {
        self.opened()?.overwrite(offset, bytes)
    }
}
