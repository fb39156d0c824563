//! What every format's writer takes and gives.
//!
//! A writer moves no tensor data. It says where each tensor goes, the engine fills those places
//! in any order, and the writer then supplies the bytes around them.

use ckpt_numeric::DType;
use indexmap::IndexMap;

use super::{Format, gguf};
use crate::error::{Error, Result};
use crate::model::{Entry, Tensor};
use crate::source::Span;
use crate::source::zip::ZipLayout;
use crate::text::{count, some_of};
use crate::wording::{Setting, text};

pub type Metadata = IndexMap<String, String>;

/// What goes in one file. All names must differ.
pub struct Manifest {
    pub entries: Vec<Entry>,
    /// Further names, each with the index of the entry that it stands for.
    pub aliases: Vec<(String, usize)>,
    pub metadata: Metadata,
    /// The keys of a GGUF source, with their types. Only GGUF can keep those.
    pub typed_keys: gguf::ModelKeys,
    /// Where it stands among its model's files, if there are several.
    pub part: Option<ShardPosition>,
}

#[derive(Clone, Copy)]
pub struct ShardPosition {
    pub index: usize,
    pub count: usize,
    /// In all the files together.
    pub tensors: usize,
}

/// Bytes, and where in the file they go.
pub type Patch = (u64, Vec<u8>);

type Framer = dyn Fn(&[u32]) -> Vec<Patch>;
type PlanPadded = fn(&Manifest, u64) -> Result<Blueprint>;

pub struct Blueprint {
    /// The position of each entry in the file.
    pub offsets: Vec<u64>,
    pub len: u64,
    pub frame: Frame,
}

/// The rest of the file.
pub enum Frame {
    Fixed(Vec<u8>),
    /// Made from the CRC-32 of each entry.
    Checksummed(Box<Framer>),
}

impl Frame {
    /// Its bytes, given the CRC-32 of each entry.
    pub fn patches(&self, crcs: &[u32]) -> Vec<Patch> {
        match self {
            Self::Fixed(header) => vec![(0, header.clone())],
            Self::Checksummed(frame) => frame(crcs),
        }
    }
}

/// A whole file, of bytes that are mostly elsewhere.
pub struct Image {
    pub entries: Vec<Entry>,
    pub blueprint: Blueprint,
}

impl Image {
    /// `len` bytes that are zero wherever none of `parts` is put.
    pub fn placed(parts: impl IntoIterator<Item = (u64, Span)>, len: u64) -> Result<Self> {
        let (offsets, parts): (_, Vec<Span>) = parts.into_iter().unzip();
        let blueprint = Blueprint { offsets, len, frame: Frame::Fixed(Vec::new()) };
        Ok(Self { entries: parts.iter().map(raw).collect::<Result<_>>()?, blueprint })
    }

    pub fn joined(parts: impl IntoIterator<Item = Span>) -> Result<Self> {
        let mut len = 0;
        let place = |part: Span| {
            len += part.len();
            (len - part.len(), part)
        };
        let parts: Vec<_> = parts.into_iter().map(place).collect();
        Self::placed(parts, len)
    }

    pub fn zip(records: &[(String, Span)], alignment: u64) -> Result<Self> {
        let zip = ZipLayout::new(
            records.iter().map(|(name, data)| (name.clone(), data.len())),
            alignment,
        );
        let (offsets, len) =
            ((0..records.len()).map(|at| zip.data_offset(at)).collect(), zip.len());
        let frame = Frame::Checksummed(Box::new(move |crcs| zip.frame(crcs)));
        let entries = records.iter().map(|(_, data)| raw(data)).collect::<Result<_>>()?;
        Ok(Self { entries, blueprint: Blueprint { offsets, len, frame } })
    }
}

fn raw(bytes: &Span) -> Result<Entry> {
    Ok(Entry::new("", Tensor::flat(DType::U8, bytes)?))
}

/// What becomes of a tensor's second name.
#[derive(Clone, Copy, PartialEq)]
pub enum Aliasing {
    /// Every loader gives it back as a name of the same tensor.
    Shared,
    /// It is in the metadata, where only ckpt looks.
    Recorded,
    Impossible,
}

pub struct Writer {
    pub format: Format,
    /// The extensions that ask for it. The first is the one that shards get.
    pub extensions: &'static [&'static str],
    pub aliasing: Aliasing,
    pub can_hold: fn(DType) -> bool,
    /// Whether a dtype that it cannot hold is widened to one that it can, and not refused.
    pub widens: bool,
    /// What a folder's weight files are called where other formats have `model`.
    pub model_stem: &'static str,
    pub(super) plan: fn(&Manifest) -> Result<Blueprint>,
    /// If its header can be padded, a plan with the tensors so many bytes later.
    pub plan_padded: Option<PlanPadded>,
}

/// The writers, in the order of their formats.
pub fn writers() -> impl Iterator<Item = &'static Writer> {
    Format::all().filter_map(|format| format.row().writer.as_ref())
}

/// The format that is written unless another is asked for.
pub const USUAL_FORMAT: Format = Format::Safetensors;
/// The format that training frameworks load.
pub const TRAINING_FORMAT: Format = Format::Dcp;

impl Writer {
    pub fn plan(&self, manifest: &Manifest) -> Result<Blueprint> {
        let unfit: Vec<&Entry> = manifest
            .entries
            .iter()
            .filter(|entry| !(self.can_hold)(entry.tensor.dtype()))
            .collect();
        if !unfit.is_empty() {
            let examples = some_of(
                unfit.iter().map(|entry| format!("{} ({})", entry.name, entry.tensor.dtype())),
                3,
            );
            let error = Error::unsupported(format!(
                "{} has no dtype for {}: {examples}",
                self.format,
                count(unfit.len(), "tensor")
            ));
            return Err(error.with_help(match unfit[0].tensor.dtype().block_elements() {
                1 => text!(
                    "leave them out with {}, or pick others with {}",
                    Setting::Exclude,
                    Setting::Include
                ),
                _ => text!(
                    "decode them with {}, or leave them out with {}",
                    Setting::Dequantize,
                    Setting::Exclude
                ),
            }));
        }
        // Below this, no writer's arithmetic can overflow.
        if manifest.entries.iter().map(|entry| entry.tensor.byte_len()).fold(0, u64::saturating_add)
            >= 1 << 62
        {
            return Err(Error::unsupported("the tensors are too large for any file"));
        }
        (self.plan)(manifest)
    }
}
