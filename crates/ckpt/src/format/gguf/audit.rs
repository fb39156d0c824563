//! The bytes of a file that are in no tensor.

use super::{ALIGNMENT, DEFAULT_ALIGNMENT};
use crate::error::Error;
use crate::format::{Audited, Flaw};
use crate::model::{Entry, Value};

/// llama.cpp refuses a file unless each tensor starts where the one before it ends, aligned.
pub fn gaps(file: &Audited<'_>) -> Vec<Flaw> {
    let root = &file.contents.root;
    let errors = first_gap(root, file.stored).into_iter().chain(tail(file, alignment(root)));
    errors.map(|error| Flaw::UnusedBytes(error.in_file(file.location))).collect()
}

pub fn first_gap(root: &Value, stored: &[Entry]) -> Option<Error> {
    let alignment = alignment(root);
    stored.windows(2).find_map(|pair| gap(&pair[0], &pair[1], alignment))
}

fn alignment(root: &Value) -> u64 {
    root.child(ALIGNMENT).and_then(Value::as_u64).unwrap_or(DEFAULT_ALIGNMENT)
}

fn gap(first: &Entry, second: &Entry, alignment: u64) -> Option<Error> {
    let (_, before) = first.tensor.hull()?;
    let (_, own) = second.tensor.hull()?;
    let expected = before.start + (before.end - before.start).next_multiple_of(alignment);
    (own.start != expected).then(|| {
        let message = format!(
            "it starts at byte {}, and llama.cpp expects it at {expected}, after {}",
            own.start, first.name
        );
        let help = "`ckpt convert` to a .gguf lays the tensors out anew";
        Error::invalid(message).at_key(&second.name).with_help(help)
    })
}

fn tail(file: &Audited<'_>, alignment: u64) -> Option<Error> {
    let ends: Option<Vec<u64>> =
        file.stored.iter().map(|entry| Some(entry.tensor.hull()?.1.end)).collect();
    let end = ends?.into_iter().max()?.next_multiple_of(alignment);
    let extra = file.len.checked_sub(end).filter(|extra| *extra > 0)?;
    let help = "a resumed download does this, and may have spoiled the tensors; fetch it again";
    Some(Error::invalid(format!("{extra} bytes follow the last tensor")).with_help(help))
}
