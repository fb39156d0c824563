//! Tar archives, in which each member is a range of the file.

use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;

use foldhash::HashMap;
use tar::EntryType;

use super::{Content, Members};
use crate::error::{Error, Result};
use crate::source::{Reader, Span};

const BLOCK: u64 = 512;
const MAGIC: (usize, &[u8]) = (257, b"ustar");
/// The most that headers and long names may take in all. They are read into memory.
const MAX_HEADER_BYTES: u64 = 256 << 20;

pub fn is_one(head: &[u8]) -> bool {
    head.get(MAGIC.0..).is_some_and(|rest| rest.starts_with(MAGIC.1))
}

pub fn members(file: &Span) -> Result<Option<Members>> {
    if !is_one(&file.head(BLOCK as usize)?) {
        return Ok(None);
    }
    let headers = Headers { reader: Reader::new(file.clone()), allowance: MAX_HEADER_BYTES };
    let mut archive = tar::Archive::new(headers);
    let mut members = Vec::new();
    let mut by_path = HashMap::<PathBuf, Content>::default();
    let mut end = 0;
    for entry in archive.entries_with_seek().map_err(unreadable)? {
        let mut entry = entry.map_err(unreadable)?;
        let path = entry.path().map_err(unreadable)?.into_owned();
        if is_sparse(&mut entry).map_err(unreadable)? {
            let error = Error::unsupported(format!("its member {path:?} is stored sparse"));
            return Err(error.with_help("unpack it first"));
        }
        let target = entry.link_name().map_err(unreadable)?;
        let content = match (entry.header().entry_type(), target) {
            (EntryType::Regular | EntryType::Continuous, _) => {
                Some(Content::Bytes(file.slice(entry.raw_file_position(), entry.size())?))
            }
            (EntryType::Link, Some(target)) => by_path.get(&*target).cloned(),
            (EntryType::Symlink, Some(target)) => Some(Content::Link(Arc::from(&*target))),
            _ => None,
        };
        end = entry
            .raw_file_position()
            .saturating_add(entry.size().div_ceil(BLOCK).saturating_mul(BLOCK));
        if let Some(content) = content {
            by_path.insert(path.clone(), content.clone());
            members.push((path, Some(content)));
        } else if entry.header().entry_type() == EntryType::Directory {
            members.push((path, None));
        }
    }
    // An archive ends in a blank block. Without one, it was cut between two members.
    file.require(end, BLOCK)?;
    Ok(Some(members))
}

/// In the pax form, such a member passes for a regular file.
fn is_sparse(entry: &mut tar::Entry<'_, Headers>) -> io::Result<bool> {
    match entry.header().entry_type() {
        EntryType::Regular => {
            let mut settings = entry.pax_extensions()?.into_iter().flatten().flatten();
            Ok(settings.any(|setting| setting.key_bytes().starts_with(b"GNU.sparse.")))
        }
        kind => Ok(kind == EntryType::GNUSparse),
    }
}

fn unreadable(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| {
        Error::damaged(format!("it is a tar archive that cannot be read: {error}"))
            .with_help("fetch it again")
    })
}

/// A reader that fails once it has given its allowance of bytes.
struct Headers {
    reader: Reader,
    allowance: u64,
}

impl Read for Headers {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.reader.read(buffer)?;
        self.allowance = self.allowance.checked_sub(len as u64).ok_or_else(|| {
            let message =
                format!("its headers take more than the limit of {MAX_HEADER_BYTES} bytes");
            io::Error::other(Error::unsupported(message))
        })?;
        Ok(len)
    }
}

impl Seek for Headers {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.reader.seek(to)
    }
}
