//! The zip container, the default since torch 1.6.
//!
//! Under one top folder of any name are `data.pkl`, a record `data/KEY` for each storage, and
//! perhaps `byteorder`. TorchScript adds `constants.pkl`, whose storages are under `constants/`.

use std::cell::{Cell, LazyCell};

use super::storage::{Storages, storage_keys};
use super::{Pickle, lower};
use crate::error::{Error, Result};
use crate::format::Contents;
use crate::model::Value;
use crate::source::Span;
use crate::source::zip::Records;

pub fn read(records: &Records) -> Result<Contents> {
    TorchZip::of(records).ok_or_else(|| missing("data.pkl"))?.read()
}

pub struct TorchZip<'a> {
    pub records: &'a Records,
    /// With its slash.
    pub folder: &'a str,
}

impl<'a> TorchZip<'a> {
    pub fn of(records: &'a Records) -> Option<Self> {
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
        self.record(name).ok_or_else(|| missing(name))
    }

    /// `record`, if it is of the size that the pickle gives its storage.
    pub fn sized(record: &Span, len: u64, name: impl Fn() -> String) -> Result<Span> {
        match record.len() {
            has if has == len => Ok(record.clone()),
            has => Err(Error::damaged(format!(
                "its storage needs {len} bytes, but record {} has {has}",
                name()
            ))),
        }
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
        self.require("data.pkl")?.expect(0, u64::MAX);
        let big_endian = self.is_big_endian()?;
        let mut contents = self.load("data", big_endian)?;
        if self.record("constants.pkl").is_none() {
            contents.has_storage_records = true;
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
        let pickle = self.pickle(name)?;
        let folder = self.path(&format!("{name}/"));
        let is_found = vec![Cell::new(false); self.records.len()];
        let next = Cell::new(0);
        let find = |key: &str, len: u64| {
            // torch writes them in the order of their use, and a search misses the cache.
            let is_next = self
                .records
                .get_index(next.get())
                .is_some_and(|(path, _)| path.strip_prefix(&folder) == Some(key));
            let at = if is_next {
                Some(next.get())
            } else {
                self.records.get_index_of(&[&folder, key].concat())
            };
            let at = at.ok_or_else(|| missing(&format!("{name}/{key}")))?;
            next.set(at + 1);
            is_found[at].set(true);
            Self::sized(&self.records[at], len, || format!("{name}/{key}"))
        };
        let contents = lower::contents(&pickle, &Storages { find: &find, big_endian }, 0)?;

        // The pickle may name a storage in a call that it then drops, or that is not understood.
        let named = LazyCell::new(|| storage_keys(&pickle.graph));
        let is_unused =
            |path: &str| path.strip_prefix(&folder).is_some_and(|key| !named.contains(key));
        let unused_records = (self.records.iter().zip(&is_found))
            .filter(|((path, _), is_found)| !is_found.get() && is_unused(path))
            .map(|((path, record), _)| (path.clone(), record.len()))
            .collect();
        Ok(Contents { unused_records, ..contents })
    }
}

fn missing(record: &str) -> Error {
    Error::damaged(format!("the archive has no record {record}"))
}
