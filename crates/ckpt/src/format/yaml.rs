//! YAML files as values: the settings that training frameworks write beside their weights.

use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy};

use super::json::{Document, text};
use crate::error::{Error, Result};
use crate::model::Value;
use crate::source::Span;

/// Settings take kilobytes, so anything longer than this is some other file.
const MAX_LEN: u64 = 16 << 20;

/// Every key becomes a string. Aliases are spelled out, within the parser's budgets.
pub fn parse(file: &Span) -> Result<Value> {
    if file.len() > MAX_LEN {
        let message = format!("it has {} bytes, and the limit for YAML is {MAX_LEN}", file.len());
        return Err(Error::unsupported(message).in_file(file.file()));
    }
    let options = serde_saphyr::options! {
        // These two are as in PyYAML.
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        with_snippet: false,
    };
    match serde_saphyr::from_str_with_options(&text(file)?, options) {
        Ok(Document(root)) => Ok(root),
        Err(error) => Err(Error::damaged(format!("it is not valid YAML: {error}"))
            .in_file(file.file())
            .with_help("mend it there, or fetch it again if it is cut short")),
    }
}
