//! How much a file's tree may unfold to.
//!
//! A reader keeps a shared value once, and a key once for all that is under it. Listings and
//! outlines spell each of them out, so that is what is held against the size of the file.

use crate::error::{Error, Result};
use crate::model::Value;

const MAX_TENSORS: u64 = 10_000_000;
/// A file may have this many keys, plus [`KEYS_PER_BYTE`] for each of its bytes.
const KEY_ALLOWANCE: u64 = 1 << 17;
const KEYS_PER_BYTE: u64 = 2;
/// Spelled out, they may take this many bytes, plus [`TEXT_PER_BYTE`] for each of the file's.
const TEXT_ALLOWANCE: u64 = 16 << 20;
const TEXT_PER_BYTE: u64 = 32;

/// Fails if `root`, which is read from `file_len` bytes, is past a limit.
pub fn require(root: &Value, file_len: u64) -> Result<()> {
    let max_keys = file_len.saturating_mul(KEYS_PER_BYTE).saturating_add(KEY_ALLOWANCE);
    let max_text = file_len.saturating_mul(TEXT_PER_BYTE).saturating_add(TEXT_ALLOWANCE);
    Counts { tensors: 0, keys: 0, text: 0, max_keys, max_text }.add(root, 0)
}

pub fn require_tensor_count(count: u64) -> Result<()> {
    if count > MAX_TENSORS {
        return Err(Error::unsupported("it has more tensors than the limit of 10 million"));
    }
    Ok(())
}

struct Counts {
    tensors: u64,
    keys: u64,
    text: u64,
    max_keys: u64,
    max_text: u64,
}

impl Counts {
    /// Counts `value`, whose whole key takes `key_len` bytes, and all that is under it.
    fn add(&mut self, value: &Value, key_len: u64) -> Result<()> {
        self.keys += 1;
        self.text += key_len;
        if self.keys > self.max_keys {
            return Err(Error::unsupported(format!(
                "its shared values unfold to more than the limit of {} keys",
                self.max_keys
            )));
        }
        if self.text > self.max_text {
            return Err(Error::unsupported(format!(
                "its keys, spelled out, take more than the limit of {} bytes",
                self.max_text
            )));
        }
        match value {
            Value::Tensor(_) => {
                self.tensors += 1;
                require_tensor_count(self.tensors)
            }
            // A list of plain values, such as a vocabulary, has one key for all.
            Value::List(_) | Value::Packed(_) if value.branches().next().is_none() => Ok(()),
            _ => value
                .children()
                .try_for_each(|(key, child)| self.add(child, key_len + 1 + printed_len(&key))),
        }
    }
}

fn printed_len(key: &Value) -> u64 {
    match key {
        Value::Int(number) => u64::from(number.unsigned_abs().checked_ilog10().unwrap_or(0)) + 1,
        _ => key.as_key().len() as u64,
    }
}
