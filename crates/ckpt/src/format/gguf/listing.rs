//! A GGUF's header as JSON, with no weights: Ollama's listing, and that of `gguf-dump --json`.
//!
//! Sizes are worked out from types and shapes. Published listings have been seen to state wrong ones.

use ckpt_numeric::DType;

use super::types;
use crate::error::{Error, ErrorKind, Note, Result};
use crate::format::{Contents, Format};
use crate::model::{Tensor, Value};

/// The GGUF that `json` lists, or `None` if it is some other JSON.
pub fn read_listing(json: &Value) -> Option<Result<Contents>> {
    let (metadata, rows) =
        (json.child("metadata")?, json.child("tensors").filter(|rows| rows.is_container())?);
    metadata.child("general.architecture")?;
    Some(describe(json, metadata, rows))
}

fn describe(json: &Value, metadata: &Value, rows: &Value) -> Result<Contents> {
    // gguf-dump wraps each value with its type, and leaves long arrays out.
    let unwrap = |(key, value): &(Value, Value)| {
        (key.clone(), value.child("value").unwrap_or(value).clone())
    };
    let mut entries: Vec<_> = metadata.entries().iter().map(unwrap).collect();
    let mut listed = 0u64;
    let mut sizes = Vec::new();
    for (key, row) in rows.children() {
        let name = row.child("name").unwrap_or(&key).clone();
        let tensor = tensor(row).map_err(|error| error.at_key(&name.as_key()))?;
        listed = listed.saturating_add(tensor.element_count());
        sizes.extend(
            row.child("size").and_then(Value::as_u64).map(|size| (size, tensor.byte_len())),
        );
        entries.push((name, Value::Tensor(tensor)));
    }

    let mut notes = vec![Note::new(
        "this is a listing with no weights: values cannot be read, and it may omit tensors",
    )];
    if let Some(stated) =
        json.child("num_params").and_then(Value::as_u64).filter(|&stated| stated != listed)
    {
        let apart = stated.abs_diff(listed);
        notes.push(Note::warning(format!("it states {stated} parameters, but its tensors hold {listed}: {apart} are unaccounted for")));
    }
    let wrong = sizes.iter().filter(|(stated, true_size)| stated != true_size).count();
    if wrong > 0 {
        let is_shifted = sizes.len() > 2 && sizes.windows(2).all(|pair| pair[1].0 == pair[0].1);
        let why = if is_shifted {
            ": they are shifted by one, each being that of the tensor before"
        } else {
            ""
        };
        notes.push(Note::warning(format!(
            "{wrong} of its sizes do not fit their type and shape{why}; the true sizes are shown"
        )));
    }
    Ok(Contents {
        notes,
        ..Contents::new(Format::Gguf, Value::map(entries)).in_form("JSON listing")
    })
}

fn tensor(row: &Value) -> Result<Tensor> {
    let mut shape = row
        .child("shape")
        .and_then(Value::as_sizes)
        .ok_or_else(|| Error::damaged("it has no shape"))?;
    shape.reverse();
    let dtype = row.child("type").and_then(|kind| match kind {
        Value::Str(name) => DType::parse(name),
        id => types::dtype(id.as_u64()?.try_into().ok()?),
    });
    let reason = Error::new(ErrorKind::NoData, "a listing has no values")
        .with_help("open the GGUF file itself");
    Tensor::absent(dtype.unwrap_or(DType::Unknown), &shape, reason)
}
