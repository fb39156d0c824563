//! What llama.cpp refuses in the way that a file is stored, whatever model is in it.

use ckpt_numeric::DType;

use super::cursor::Cursor;
use super::encoder::Dialect;
use super::types::{self, ARRAY, STRING};
use super::{audit, key_types};
use crate::arch::llama_cpp::demands::Demands;
use crate::arch::review::{Editable, Review, Topic};
use crate::error::{Error, Result};
use crate::format::KeyType;
use crate::model::{Entry, Value};
use crate::source::Span;

pub fn review(
    file: &Span,
    root: &Value,
    stored: &[Entry],
    demands: &Demands<'_>,
    review: &mut Review,
) -> Result<()> {
    let target = Editable(file.file());
    let anew = format!("`ckpt convert {target} OUT.gguf` writes it anew");
    let refusal = |message: &str| Error::invalid(message).with_help(&anew);
    let mut cursor = Cursor::after_version(file)?;
    if cursor.version == 1 {
        review.error(Topic::Settings, refusal("llama.cpp no longer reads version 1"));
        return Ok(());
    } else if cursor.big_endian {
        review.warning(Topic::Settings, refusal("only a big-endian machine's llama.cpp reads it"));
        return Ok(());
    }
    if audit::first_gap(root, stored).is_some() {
        review.error(Topic::Settings, refusal("llama.cpp refuses a gap between tensors"));
    }
    let (_, key_count) = (cursor.size()?, cursor.size()?);
    for (key, bytes) in Dialect::CURRENT.fields(&mut cursor, key_count)? {
        let key = key.as_key();
        let value = root.child(&key);
        let kind_at = |at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        let is_a_list = kind_at(0) == Some(ARRAY);
        let (Some(kind), Some(value)) = (kind_at(if is_a_list { 4 } else { 0 }), value) else {
            continue;
        };
        if kind == ARRAY {
            let error = Error::invalid("llama.cpp refuses a list of lists").at_key(&key);
            review.error(
                Topic::Settings,
                error.with_help(format!("{} drops it", target.delete(&key))),
            );
        } else if let Some(needed) = key_types::needed(&key)
            && demands.reads(&key)
            && !is_taken(kind, needed.kind, is_a_list, &key)
        {
            review.error(Topic::Settings, mistyped(&key, value, kind, needed.kind, target));
        }
    }
    Ok(())
}

fn is_taken(kind: u32, needed: KeyType, is_a_list: bool, key: &str) -> bool {
    match (needed, types::of_value(kind)) {
        (KeyType::Text, _) => kind == STRING,
        (KeyType::Number(needed), Some(found)) if needed == found => true,
        (KeyType::Number(DType::U32), Some(DType::I32 | DType::BOOL)) => is_a_list,
        (KeyType::Number(DType::I32), Some(DType::U32)) => {
            is_a_list && !key.starts_with("tokenizer.")
        }
        (KeyType::Number(DType::F32), Some(DType::I32)) => key.ends_with(".scores"),
        (KeyType::Number(_), _) => false,
    }
}

fn mistyped(key: &str, value: &Value, kind: u32, needed: KeyType, file: Editable<'_>) -> Error {
    let spelled =
        |dtype: Option<DType>| dtype.map_or("str".to_owned(), |it| it.to_string().to_lowercase());
    let found = spelled(types::of_value(kind));
    let needed = spelled(if let KeyType::Number(dtype) = needed { Some(dtype) } else { None });
    let same = match value {
        Value::Bool(flag) if needed != "bool" => u8::from(*flag).to_string(),
        Value::Int(number) if needed == "bool" => (*number != 0).to_string(),
        Value::Str(text) => text.to_string(),
        other => other.number().map_or("VALUE".to_owned(), |number| number.to_string()),
    };
    Error::invalid(format!("its type is {found}, and llama.cpp takes only {needed}"))
        .at_key(key)
        .with_help(format!("{} mends it", file.set(&format!("{key}:{needed}"), same, false)))
}
