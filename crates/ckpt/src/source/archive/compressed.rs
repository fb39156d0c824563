//! A gzip or zstd file: a tar archive's members, or else one member, named as unpacking would name it.

use std::path::Path;

use super::{Content, Members, tar, zip};
use crate::error::Result;
use crate::source::Span;
use crate::source::compressed::{Codec, decompressed};

pub fn members(file: &Span) -> Result<Option<Members>> {
    let Some(codec) = Codec::of(&file.head(4)?) else { return Ok(None) };
    let inside =
        decompressed(file, codec, |head| tar::is_one(head) || head.starts_with(zip::MAGIC))?;
    if let Some(members) = tar::members(&inside)? {
        // The listing has decoded all but the last padding, and no later read would reach the checksum.
        return inside.verify().map(|()| Some(members));
    }
    let name = Path::new(file.file()).file_stem().unwrap_or("contents".as_ref());
    Ok(Some(vec![(name.into(), Some(Content::Bytes(inside)))]))
}
