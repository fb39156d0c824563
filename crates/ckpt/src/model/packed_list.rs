//! A long list of plain values, in a fraction of the memory that the values would take.
//!
//! A vocabulary with its merges is over a million values, of which a summary shows three.

use std::fmt;
use std::sync::OnceLock;

use super::Value;
use crate::error::Result;

/// How many items are packed together. A list that is no longer is not worth packing.
pub const BLOCK_ITEMS: usize = 4096;

/// What a [`Value::Packed`] holds.
#[doc(hidden)]
pub struct PackedList {
    len: usize,
    blocks: Vec<Block>,
    unpacked: OnceLock<Box<[Value]>>,
}

enum Block {
    Texts { joined: Box<str>, ends: Box<[u32]> },
    Ints(Box<[i32]>),
    Floats(Box<[f32]>),
    Mixed(Box<[Value]>),
}

impl PackedList {
    /// Takes `len` items from `next`. None may be a tensor or a container.
    pub(crate) fn read(len: usize, mut next: impl FnMut() -> Result<Value>) -> Result<Self> {
        let mut blocks = Vec::new();
        let mut items = Vec::with_capacity(BLOCK_ITEMS);
        for start in (0..len).step_by(BLOCK_ITEMS) {
            for _ in start..len.min(start + BLOCK_ITEMS) {
                items.push(next()?);
            }
            blocks.push(Block::of(&items));
            items.clear();
        }
        Ok(Self { len, blocks, unpacked: OnceLock::new() })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn get(&self, at: usize) -> Option<Value> {
        (at < self.len).then(|| self.item(at))
    }

    /// All the items, which from then on take their full room.
    pub(super) fn unpacked(&self) -> &[Value] {
        self.unpacked.get_or_init(|| (0..self.len).map(|at| self.item(at)).collect())
    }

    fn item(&self, at: usize) -> Value {
        self.blocks[at / BLOCK_ITEMS].item(at % BLOCK_ITEMS)
    }
}

impl Block {
    fn of(items: &[Value]) -> Self {
        let int = |item: &Value| match item {
            Value::Int(number) => i32::try_from(*number).ok(),
            _ => None,
        };
        let float = |item: &Value| if let Value::Float32(it) = item { Some(*it) } else { None };
        Self::texts(items)
            .or_else(|| items.iter().map(int).collect::<Option<_>>().map(Self::Ints))
            .or_else(|| items.iter().map(float).collect::<Option<_>>().map(Self::Floats))
            .unwrap_or_else(|| Self::Mixed(items.into()))
    }

    fn texts(items: &[Value]) -> Option<Self> {
        let mut joined = String::new();
        let append = |item: &Value| {
            joined.push_str(item.as_str()?);
            u32::try_from(joined.len()).ok()
        };
        let ends = items.iter().map(append).collect::<Option<_>>()?;
        Some(Self::Texts { joined: joined.as_str().into(), ends })
    }

    fn item(&self, at: usize) -> Value {
        match self {
            Self::Texts { joined, ends } => {
                let start = at.checked_sub(1).map_or(0, |before| ends[before]);
                Value::text(&joined[start as usize..ends[at] as usize])
            }
            Self::Ints(numbers) => Value::Int(numbers[at].into()),
            Self::Floats(numbers) => Value::Float32(numbers[at]),
            Self::Mixed(items) => items[at].clone(),
        }
    }
}

impl fmt::Debug for PackedList {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "PackedList({} items)", self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packed_list_reads_as_the_plain_one() {
        let item = |at: usize| match at / BLOCK_ITEMS {
            0 | 4 => Value::text(&"é".repeat(at % 3)),
            1 => Value::Int(-(at as i64)),
            2 => Value::Float32(at as f32 / 3.0),
            _ => Value::Int((at as i64) << 40),
        };
        let len = 4 * BLOCK_ITEMS + 5;
        let mut items = (0..len).map(item);
        let plain = Value::List(items.clone().collect());
        let packed = PackedList::read(len, || Ok(items.next().unwrap())).unwrap();
        let packed = Value::Packed(packed.into());

        assert_eq!(packed.list_len(), Some(len));
        assert_eq!(packed.item(len - 3).unwrap().to_string(), item(len - 3).to_string());
        assert!(packed.item(len).is_none() && packed.is_array() && !packed.holds_tensors());
        assert!(matches!(&packed, Value::Packed(list) if list.unpacked.get().is_none()));

        assert_eq!(packed.to_string(), plain.to_string());
        assert_eq!(serde_json::json!(packed), serde_json::json!(plain));
        assert_eq!(packed.child("4097").unwrap().to_string(), "-4097");
    }
}
