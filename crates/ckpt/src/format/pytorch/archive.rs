//! The zip container, the default since torch 1.6.
//!
//! Under one top folder of any name are `data.pkl`, a record `data/KEY` for each storage, and
//! perhaps `byteorder`. TorchScript adds `constants.pkl`, whose storages are under `constants/`.

use indexmap::IndexMap;

use super::storage::Storages;
use super::{Pickle, lower};
use crate::error::{Error, Result};
use crate::format::Contents;
use crate::model::Value;
use crate::source::Span;

/// The checkpoint in an archive, or `None` if the archive is not one of torch's.
pub fn read_archive(records: &IndexMap<String, Span>) -> Option<Result<Contents>> {
    let folders = records.keys().filter_map(|name| name.strip_suffix("data.pkl"));
    let folder = folders
        .filter(|folder| folder.is_empty() || folder.ends_with('/'))
        .min_by_key(|folder| folder.len())?;
    Some(Archive { records, folder }.read())
}

struct Archive<'a> {
    records: &'a IndexMap<String, Span>,
    folder: &'a str,
}

impl Archive<'_> {
    fn record(&self, name: &str) -> Option<&Span> {
        self.records.get(&format!("{}{name}", self.folder))
    }

    fn read(&self) -> Result<Contents> {
        let big_endian =
            match self.record("byteorder").map(|record| record.head(8)).transpose()?.as_deref() {
                None | Some(b"little") => false,
                Some(b"big") => true,
                Some(other) => {
                    return Err(Error::damaged(format!(
                        "unknown byte order \"{}\"",
                        other.escape_ascii()
                    )));
                }
            };
        let mut contents = self.load("data", big_endian)?;
        if self.record("constants.pkl").is_none() {
            return Ok(contents.in_form(if big_endian { "zip, big-endian" } else { "zip" }));
        }
        // A traced or frozen module keeps weights among its constants.
        let constants = self.load("constants", big_endian)?.root;
        if let (true, Value::Map(module)) = (constants.holds_tensors(), &mut contents.root) {
            std::sync::Arc::make_mut(module).entries.push((Value::text("CONSTANTS"), constants));
        }
        Ok(contents.in_form("TorchScript"))
    }

    /// Reads `NAME.pkl`, whose storages are under `NAME/`.
    fn load(&self, name: &str, big_endian: bool) -> Result<Contents> {
        let missing = |record: &str| Error::damaged(format!("the archive has no record {record}"));
        let record = self.record(&format!("{name}.pkl")).ok_or_else(|| missing(name))?;
        // Reading it whole checks its CRC before anything in it is believed.
        let pickle = Pickle::parse(&Span::memory(&record.file().into(), record.to_vec()?))?;
        let find = |key: &str, len: u64| {
            let path = format!("{name}/{key}");
            let record = self.record(&path).ok_or_else(|| missing(&path))?;
            if record.len() != len {
                return Err(Error::damaged(format!(
                    "its storage needs {len} bytes, but record {path} has {}",
                    record.len()
                )));
            }
            Ok(record.clone())
        };
        lower::contents(&pickle, &Storages { find: &find, big_endian }, 0)
    }
}
