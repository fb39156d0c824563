//! Zip archives, whose members are their records.

use super::{Content, Members};
use crate::error::Result;
use crate::source::compressed::require_modest_expansion;
use crate::source::{Span, zip};

pub const MAGIC: &[u8] = b"PK\x03\x04";

pub fn members(file: &Span) -> Result<Option<Members>> {
    if file.head(MAGIC.len())? != MAGIC {
        return Ok(None);
    }
    let (records, folders) = zip::records_and_folders(file)?;
    require_modest_expansion(file, records.values().map(Span::len).fold(0, u64::saturating_add))?;
    let files = records.into_iter().map(|(name, bytes)| (name, Some(Content::Bytes(bytes))));
    let member = |(name, content): (String, Option<Content>)| {
        // Some programs on Windows write their own separator, for folders too.
        let name = name.replace('\\', "/");
        let content = if name.ends_with('/') { None } else { content };
        (name.into(), content)
    };
    Ok(Some(files.chain(folders.into_iter().map(|name| (name, None))).map(member).collect()))
}
