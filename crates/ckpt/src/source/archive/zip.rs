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
    let records = zip::records(file)?;
    require_modest_expansion(file, records.values().map(Span::len).fold(0, u64::saturating_add))?;
    // Some programs on Windows write their own separator, for folders too.
    let named = records.into_iter().map(|(name, bytes)| (name.replace('\\', "/"), bytes));
    let files = named.filter(|(name, _)| !name.ends_with('/'));
    Ok(Some(files.map(|(name, bytes)| (name.into(), Content::Bytes(bytes))).collect()))
}
