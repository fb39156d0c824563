//! A file's pickle as Python wrote it, for a caller that makes Python's objects again. Values do
//! not tell a tuple from a list, and have no cycles.

use ckpt_pickle::{Graph, NodeId};
use foldhash::HashMap;

use super::archive::TorchZip;
use super::legacy::{self, Legacy};
use super::storage::Storages;
use super::{Pickle, lower};
use crate::error::Result;
use crate::format::pytorch::PICKLE;
use crate::format::{Signature, detect};
use crate::model::Value;
use crate::source::{Span, zip};

/// For the Python package alone.
#[doc(hidden)]
pub struct Pickled {
    pub graph: Graph,
    /// What each node that the root reaches is read as.
    pub values: HashMap<NodeId, Value>,
}

impl Pickled {
    /// `None` if `file` has no pickle at its top.
    pub(crate) fn of(file: &Span) -> Result<Option<Self>> {
        match detect(file)? {
            Signature::Zip => {
                let records = zip::records(file)?;
                TorchZip::of(&records).map(|archive| Self::in_archive(&archive)).transpose()
            }
            PICKLE => Self::at_start(file).map(Some),
            _ => Ok(None),
        }
    }

    fn in_archive(archive: &TorchZip<'_>) -> Result<Self> {
        let find = |key: &str, len| {
            let path = format!("data/{key}");
            TorchZip::sized(archive.require(&path)?, len, || path.clone())
        };
        let storages = Storages { find: &find, big_endian: archive.is_big_endian()? };
        Self::new(archive.pickle("data")?, &storages)
    }

    fn at_start(file: &Span) -> Result<Self> {
        let first = Pickle::parse(file)?;
        if !legacy::is_magic(&first.graph) {
            return Self::new(first, &Storages::none());
        }
        let Legacy { object, storages, .. } = Legacy::parse(file, &first)?;
        let find = |key: &str, len| file.slice(legacy::start_of(&storages, key)?, len);
        Self::new(object, &Storages { find: &find, big_endian: false })
    }

    fn new(pickle: Pickle, storages: &Storages<'_>) -> Result<Self> {
        Ok(Self { values: lower::each_node(&pickle, storages)?, graph: pickle.graph })
    }
}
