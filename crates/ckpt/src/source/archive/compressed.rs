//! A gzip or zstd file: a tar archive's members, or else one member, named as unpacking would name it.

use std::path::{Path, PathBuf};

use super::{tar, zip};
use crate::error::Result;
use crate::source::Span;
use crate::source::compressed::{Codec, decompressed};

pub fn members(file: &Span) -> Result<Option<Vec<(PathBuf, Span)>>> {
    let Some(codec) = Codec::of(&file.head(4)?) else { return Ok(None) };
    let inside =
        decompressed(file, codec, |head| tar::is_one(head) || head.starts_with(zip::MAGIC))?;
    let name = Path::new(file.file()).file_stem().unwrap_or("contents".as_ref());
    Ok(Some(tar::members(&inside)?.unwrap_or_else(|| vec![(name.into(), inside)])))
}
