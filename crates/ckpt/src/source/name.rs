//! File names as text, though a name on a disk need not be UTF-8.
//!
//! A byte that is not UTF-8 is spelled as one of the last 128 private-use characters, much as
//! Python's `surrogateescape` does it. So a name can be parsed and built on as a string, and still
//! leads back to its file. On every system, the text has `/` between the parts of a path.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::sys;

/// The character for a byte is this plus the byte.
const ESCAPES: u32 = 0x10_FF00;

fn escaped_byte(character: char) -> Option<u8> {
    let byte = u8::try_from(u32::from(character).checked_sub(ESCAPES)?).ok()?;
    (!byte.is_ascii()).then_some(byte)
}

pub fn to_text(name: impl AsRef<OsStr>) -> String {
    let escape = |byte: &u8| char::from_u32(ESCAPES + u32::from(*byte));
    let mut text = String::new();
    let name = sys::with_slashes(name.as_ref().into());
    for chunk in name.as_os_str().as_encoded_bytes().utf8_chunks() {
        for character in chunk.valid().chars() {
            match escaped_byte(character) {
                Some(_) => text.extend(character.to_string().as_bytes().iter().filter_map(escape)),
                None => text.push(character),
            }
        }
        text.extend(chunk.invalid().iter().filter_map(escape));
    }
    text
}

pub fn to_path(text: &str) -> PathBuf {
    let mut bytes = Vec::with_capacity(text.len());
    for character in text.chars() {
        match escaped_byte(character) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    sys::name_from_bytes(bytes).into()
}

/// The path of the file `name` in `folder`, which may be a URL.
pub fn join(folder: &Path, name: &str) -> PathBuf {
    sys::with_slashes(folder.join(to_path(name)))
}

/// For `#[serde(with)]`, since serde refuses a path that is not UTF-8.
pub(super) mod as_text {
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&super::to_text(path))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<PathBuf, D::Error> {
        String::deserialize(from).map(|text| super::to_path(&text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_leads_back_to_its_bytes() {
        let lone_surrogate = b"\xed\xa0\x80";
        for bytes in [b"caf\xe9.pt", "\u{10ffe9}".as_bytes(), b"\xf4\x8f\xbf", lone_surrogate, b""]
        {
            let name = sys::name_from_bytes(bytes.to_vec());
            assert_eq!(to_path(&to_text(&name)).as_os_str(), name);
        }
        assert_eq!(to_text("模型/é.pt"), "模型/é.pt");
    }
}
