//! Spelling and changing the names of files.

use std::ffi::{OsStr, OsString};
use std::os::windows::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf, Prefix};
use std::time::Duration;
use std::{fs, io, thread};

use super::{ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION};

/// Whether a file that is open can stand in the way of a rename.
pub const OPEN_FILES_BLOCK_RENAMES: bool = true;

/// The pauses double, and come to two seconds.
const RENAME_PAUSES: u32 = 11;

/// The inverse of `OsStr::as_encoded_bytes`, which gives UTF-8 with lone surrogates allowed.
pub fn name_from_bytes(bytes: Vec<u8>) -> OsString {
    let mut units = Vec::new();
    let mut rest = &bytes[..];
    while let Some(chunk) = rest.utf8_chunks().next() {
        units.extend(chunk.valid().encode_utf16());
        rest = match &rest[chunk.valid().len()..] {
            [0xED, high @ 0xA0..=0xBF, low @ 0x80..=0xBF, after @ ..] => {
                units.push(0xD000 | u16::from(high & 0x3F) << 6 | u16::from(low & 0x3F));
                after
            }
            [_, after @ ..] => {
                units.push(char::REPLACEMENT_CHARACTER as u16);
                after
            }
            [] => &[],
        };
    }
    OsString::from_wide(&units)
}

/// The same path, with `/` between its parts. Windows takes that too, except after `\\?\`, which
/// std puts back where a path is long enough to need it.
pub fn with_slashes(path: PathBuf) -> PathBuf {
    let bytes = path.as_os_str().as_encoded_bytes();
    let prefix = match path.components().next() {
        Some(Component::Prefix(prefix)) => Some(prefix.kind()),
        _ => None,
    };
    let plain = match prefix {
        Some(Prefix::VerbatimDisk(_)) => bytes[r"\\?\".len()..].to_vec(),
        Some(Prefix::VerbatimUNC(..)) => [b"/", &bytes[r"\\?\UNC".len()..]].concat(),
        Some(Prefix::Verbatim(_)) => return path,
        _ => bytes.to_vec(),
    };
    let slashed = plain.into_iter().map(|byte| if byte == b'\\' { b'/' } else { byte });
    name_from_bytes(slashed.collect()).into()
}

/// Takes the place of any file at `to`, in one step. A virus scanner or an indexer often has a new
/// file open for a moment, so a refusal is not believed at once.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    for pause in 0..RENAME_PAUSES {
        match fs::rename(from, to) {
            Err(error) if is_in_use(&error) => thread::sleep(Duration::from_millis(1 << pause)),
            renamed => return renamed,
        }
    }
    fs::rename(from, to)
}

/// Renames `name` in `folder`, and fails if `folder` is a link or a junction.
pub fn rename_unfollowed(folder: &Path, name: &OsStr, to: &Path) -> io::Result<()> {
    match fs::symlink_metadata(folder)?.is_symlink() {
        true => Err(io::ErrorKind::NotADirectory.into()),
        false => rename(&folder.join(name), to),
    }
}

fn is_in_use(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(ERROR_ACCESS_DENIED | ERROR_SHARING_VIOLATION))
}
