//! The files of one tree's folder, and the keys that they hold: in an OCDBT, or each as a file.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::error::{Error, ErrorKind, Result};
use crate::format::ocdbt::{self, MANIFEST, ValuePlace, ValuesByKey};
use crate::format::zarr::{self, METADATA_KEYS};
use crate::source::{Location, Span, lock};
use crate::text::natural_order;

pub struct TreeFiles {
    folder: Location,
    keys: Option<ValuesByKey>,
    opened: Mutex<BTreeMap<String, Span>>,
}

impl TreeFiles {
    pub fn new(folder: &Location) -> Self {
        Self { folder: folder.clone(), keys: None, opened: Mutex::default() }
    }

    /// Has the keys come from the folder's OCDBT.
    pub fn in_ocdbt(self) -> Result<Self> {
        let keys = ocdbt::read(&self.require(MANIFEST)?, &|path| self.require(path))?;
        Ok(Self { keys: Some(keys), ..self })
    }

    /// The file at a path that may come from another file, if it is there.
    pub fn file(&self, path: &str) -> Result<Option<Span>> {
        if let Some(file) = lock(&self.opened).get(path) {
            return Ok(Some(file.clone()));
        }
        match self.folder.join_untrusted(path)?.open() {
            Ok(file) => Ok(Some(lock(&self.opened).entry(path.to_owned()).or_insert(file).clone())),
            Err(error) if error.kind() == ErrorKind::MissingFile => {
                // A link to nothing has a remedy of its own, and is no absent chunk.
                let is_a_link = error.help().is_some() && !self.folder.is_remote();
                if is_a_link { Err(error) } else { Ok(None) }
            }
            Err(error) => Err(error),
        }
    }

    fn require(&self, path: &str) -> Result<Span> {
        self.file(path)?.ok_or_else(|| {
            let error = Error::missing_file("this file of the save is missing");
            error
                .in_file(self.folder.join(path))
                .with_help("copy or download it again, or use another save")
        })
    }

    /// The paths of all arrays, for a save that has lost the list of them.
    pub fn arrays(&self) -> Result<Vec<String>> {
        let Some(keys) = &self.keys else {
            let is_an_array = |name: &String| {
                METADATA_KEYS.iter().any(|key| self.folder.join(name).join(key).is_file())
            };
            return Ok(self.folder.list()?.folders.into_iter().filter(is_an_array).collect());
        };
        let documents = keys.keys().filter_map(|key| key.rsplit_once('/'));
        let documents = documents.filter(|(_, last)| METADATA_KEYS.contains(last));
        let mut paths = Vec::from_iter(documents.map(|(path, _)| path.to_owned()));
        paths.sort_by(|a, b| natural_order(a, b));
        Ok(paths)
    }

    /// The files that were opened.
    pub fn files(&self) -> Vec<(Location, Span)> {
        lock(&self.opened)
            .iter()
            .map(|(path, file)| (self.folder.join(path), file.clone()))
            .collect()
    }
}

impl zarr::KeyValueStore for TreeFiles {
    fn get(&self, key: &str) -> Result<Option<Span>> {
        let Some(keys) = &self.keys else { return self.file(key) };
        let bytes = |stored: &ValuePlace| match stored {
            ValuePlace::Inline(bytes) => Ok(bytes.clone()),
            ValuePlace::InFile { path, offset, len } => self.require(path)?.slice(*offset, *len),
        };
        keys.get(key).map(bytes).transpose()
    }

    fn file_of(&self, key: &str) -> String {
        self.folder.join(if self.keys.is_some() { MANIFEST } else { key }).to_string()
    }
}
