//! The files beside a header that hold its tensors' bytes.

use indexmap::IndexMap;

use super::Contents;
use crate::error::{Error, ErrorKind, Result};
use crate::source::{Location, Span};
use crate::text::{count, some_of};
use crate::wording::text;

/// A range of a file that is named from the header's folder.
#[derive(Clone)]
pub struct Extent {
    pub file: String,
    pub offset: u64,
    pub len: u64,
}

pub struct DataFiles {
    files: IndexMap<String, DataFile>,
}

struct DataFile {
    opened: Option<(Location, Span)>,
    /// The one error for all the tensors that it has lost.
    problem: Option<Error>,
}

impl DataFiles {
    /// Opens the files that `header` needs, given each tensor's name and extent.
    pub fn open<'a>(
        header: &Location,
        extents: impl IntoIterator<Item = (&'a str, &'a Extent)>,
    ) -> Result<Self> {
        let mut needs = IndexMap::<&str, (u64, Vec<&str>)>::new();
        for (tensor, extent) in extents {
            let (end, tensors) = needs.entry(&extent.file).or_default();
            *end = extent.offset.saturating_add(extent.len).max(*end);
            tensors.push(tensor);
        }
        let mut files = IndexMap::new();
        for (name, (end, tensors)) in needs {
            let location =
                header.parent().join_untrusted(name).map_err(|error| error.in_file(header));
            let file = match location.and_then(|location| Ok((location.clone(), location.open()?)))
            {
                Ok(opened) => {
                    DataFile { problem: opened.1.require(0, end).err(), opened: Some(opened) }
                }
                Err(error) if error.is_circumstantial() => return Err(error),
                Err(error) => DataFile { opened: None, problem: Some(costing(error, &tensors)) },
            };
            files.insert(name.to_owned(), file);
        }
        Ok(Self { files })
    }

    /// The bytes of one of the extents that these were opened for.
    pub fn bytes(&self, extent: &Extent) -> Result<Span> {
        let DataFile { opened, problem } = &self.files[&extent.file];
        let bytes =
            opened.as_ref().and_then(|(_, file)| file.slice(extent.offset, extent.len).ok());
        bytes.ok_or_else(|| problem.clone().unwrap_or_else(|| Error::missing_file("it is missing")))
    }

    /// Adds the files to `contents`, and the first problem with them if it has none of its own.
    pub fn add_to(self, mut contents: Contents) -> Contents {
        for file in self.files.into_values() {
            contents.problem = contents.problem.or(file.problem);
            contents.data_files.extend(file.opened);
        }
        contents
    }
}

fn costing(error: Error, tensors: &[&str]) -> Error {
    let lost = format!("{}: {}", count(tensors.len(), "tensor"), some_of(tensors, 3));
    if error.kind() == ErrorKind::MissingFile && error.help().is_none() {
        let error = error.with_message(format!("this data file is missing, and with it {lost}"));
        return error.with_help("download or copy it into the folder");
    }
    let message = text!("{}, so it is not read for {lost}", error.message());
    error.with_message(message)
}
