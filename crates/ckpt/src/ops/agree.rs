//! Whether two values, from two files or from before and after an edit, are the same.

use crate::model::{Tensor, Value};

/// Larger tensors in different files are taken to differ, unread.
const MAX_COMPARED_BYTES: u64 = 64 << 10;

pub fn agree(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Tensor(a), Value::Tensor(b)) => {
            (a.dtype(), a.shape()) == (b.dtype(), b.shape())
                && small_bytes(a).is_some_and(|bytes| Some(bytes) == small_bytes(b))
        }
        (Value::Str(a), Value::Str(b)) => a == b,
        (Value::Bytes(a), Value::Bytes(b)) => a.to_vec().is_ok_and(|bytes| Ok(bytes) == b.to_vec()),
        (Value::List(_), Value::List(_)) | (Value::Map(_), Value::Map(_)) => {
            let mut pairs = a.children().zip(b.children());
            a.class() == b.class()
                && a.children().count() == b.children().count()
                && pairs.all(|((a_key, a), (b_key, b))| agree(&a_key, &b_key) && agree(a, b))
        }
        _ => {
            std::mem::discriminant(a) == std::mem::discriminant(b) && a.to_string() == b.to_string()
        }
    }
}

fn small_bytes(tensor: &Tensor) -> Option<Vec<u8>> {
    let mut bytes =
        vec![0; Some(tensor.byte_len()).filter(|&len| len <= MAX_COMPARED_BYTES)? as usize];
    tensor.read(0, &mut bytes).ok().map(|()| bytes)
}
