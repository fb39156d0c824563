//! The zip container, the default since torch 1.6.
//!
//! Under one top folder of any name are `data.pkl`, a record `data/KEY` for each storage, and
//! perhaps `byteorder`. TorchScript adds `constants.pkl`, whose storages are under `constants/`.

use indexmap::IndexMap;

use super::storage::{Storages, storage_keys};
use super::{Pickle, lower};
use crate::error::{Error, Result};
use crate::format::Contents;
use crate::model::Value;
use crate::source::{Span, zip};

/// The checkpoint in an archive, or `None` if the archive is not one of torch's.
pub fn read_archive(records: &IndexMap<String, Span>) -> Option<Result<Contents>> {
    Archive::of(records).map(|archive| archive.read())
}

/// The storages in `file` that its pickle never names, with their sizes.
pub fn unused_records(file: &Span) -> Result<Vec<(String, u64)>> {
    let records = zip::records(file)?;
    let Some(archive) = Archive::of(&records) else { return Ok(Vec::new()) };
    let (pickle, folder) = (archive.pickle("data")?, archive.path("data/"));
    let keys = storage_keys(&pickle.graph);
    let is_unused = |name: &str| name.strip_prefix(&folder).is_some_and(|key| !keys.contains(key));
    let unused = records.iter().filter(|(name, _)| is_unused(name));
    Ok(unused.map(|(name, record)| (name.clone(), record.len())).collect())
}

pub struct Archive<'a> {
    pub records: &'a IndexMap<String, Span>,
    /// With its slash.
    pub folder: &'a str,
}

impl<'a> Archive<'a> {
    pub fn of(records: &'a IndexMap<String, Span>) -> Option<Self> {
        let folders = records.keys().filter_map(|name| name.strip_suffix("data.pkl"));
        let folder = folders
            .filter(|folder| folder.is_empty() || folder.ends_with('/'))
            .min_by_key(|folder| folder.len())?;
        Some(Self { records, folder })
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.folder)
    }

    pub fn record(&self, name: &str) -> Option<&Span> {
        self.records.get(&self.path(name))
    }

    pub fn require(&self, name: &str) -> Result<&Span> {
        self.record(name).ok_or_else(|| Error::damaged(format!("the archive has no record {name}")))
    }

    pub fn is_big_endian(&self) -> Result<bool> {
        match self.record("byteorder").map(|record| record.head(8)).transpose()?.as_deref() {
            None | Some(b"little") => Ok(false),
            Some(b"big") => Ok(true),
            Some(other) => {
                Err(Error::damaged(format!("unknown byte order \"{}\"", other.escape_ascii())))
            }
        }
    }

    pub fn pickle(&self, name: &str) -> Result<Pickle> {
        Pickle::parse(&self.require(&format!("{name}.pkl"))?.loaded()?)
    }

    fn read(&self) -> Result<Contents> {
        let big_endian = self.is_big_endian()?;
        let mut contents = self.load("data", big_endian)?;
        if self.record("constants.pkl").is_none() {
            return Ok(contents.in_form(if big_endian { "zip, big-endian" } else { "zip" }));
        }
        // A traced or frozen module keeps weights among its constants.
        let Contents { root: constants, dangers, .. } = self.load("constants", big_endian)?;
        contents.dangers.extend(dangers);
        if let (true, Value::Map(module)) = (constants.holds_tensors(), &mut contents.root) {
            std::sync::Arc::make_mut(module).entries.push((Value::text("CONSTANTS"), constants));
        }
        Ok(contents.in_form("TorchScript"))
    }

    /// Reads `NAME.pkl`, whose storages are under `NAME/`.
    fn load(&self, name: &str, big_endian: bool) -> Result<Contents> {
        let find = |key: &str, len: u64| {
            let path = format!("{name}/{key}");
            let record = self.require(&path)?;
            if record.len() != len {
                return Err(Error::damaged(format!(
                    "its storage needs {len} bytes, but record {path} has {}",
                    record.len()
                )));
            }
            Ok(record.clone())
        };
        lower::contents(&self.pickle(name)?, &Storages { find: &find, big_endian }, 0)
    }
}
