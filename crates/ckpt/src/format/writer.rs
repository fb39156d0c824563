//! What every format's writer takes and gives.
//!
//! A writer moves no tensor data. It says where each tensor goes, the engine fills those places
//! in any order, and the writer then supplies the bytes around them.

use ckpt_numeric::DType;
use indexmap::IndexMap;

use super::{Format, pytorch, safetensors};
use crate::error::{Error, Result};
use crate::model::Entry;
use crate::text::{count, some_of};

pub type Metadata = IndexMap<String, String>;

/// What goes in one file. All names must differ.
pub struct Manifest {
    pub entries: Vec<Entry>,
    /// Further names, each with the index of the entry that it stands for.
    pub aliases: Vec<(String, usize)>,
    pub metadata: Metadata,
}

/// Bytes, and where in the file they go.
pub type Patch = (u64, Vec<u8>);

type Framer = dyn Fn(&[u32]) -> Vec<Patch>;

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

pub struct Writer {
    pub format: Format,
    /// The extensions that ask for it. The first is the one that shards get.
    pub extensions: &'static [&'static str],
    /// Whether every loader gives an alias back as a name of the same tensor.
    pub shares_tensors: bool,
    can_hold: fn(DType) -> bool,
    plan: fn(&Manifest) -> Result<Blueprint>,
}

pub const WRITERS: &[Writer] = &[
    Writer {
        format: Format::Safetensors,
        extensions: &["safetensors"],
        shares_tensors: false,
        can_hold: safetensors::can_hold,
        plan: safetensors::plan,
    },
    Writer {
        format: Format::PyTorch,
        extensions: &["bin", "pt", "pth"],
        shares_tensors: true,
        can_hold: |dtype| dtype.torch_name().is_some(),
        plan: pytorch::plan,
    },
];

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
            return Err(
                error.with_help("leave them out with --exclude, or pick others with --include")
            );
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
