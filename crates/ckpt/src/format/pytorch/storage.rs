//! Storages: the flat arrays, kept outside the pickle, that tensors are views of.

use std::borrow::Cow;

use ckpt_numeric::DType::{self, *};
use ckpt_pickle::{Graph, Node, NodeId};
use foldhash::{HashSet, HashSetExt};
use indexmap::IndexSet;

use crate::error::{Error, Result};
use crate::model::{Tensor, Value};
use crate::source::Span;
use crate::transform::elementwise;

#[rustfmt::skip]
const CLASSES: &[(&str, DType)] = &[
    ("FloatStorage", F32), ("HalfStorage", F16), ("BFloat16Storage", BF16), ("DoubleStorage", F64),
    ("LongStorage", I64), ("IntStorage", I32), ("ShortStorage", I16), ("CharStorage", I8),
    ("ByteStorage", U8), ("BoolStorage", BOOL),
    ("ComplexFloatStorage", C64), ("ComplexDoubleStorage", C128),
    ("QInt8Storage", I8), ("QUInt8Storage", U8), ("QInt32Storage", I32),
    // Newer dtypes have no class of their own, and are counted in bytes.
    ("UntypedStorage", U8),
];

/// The element type of a storage class, with or without its module.
pub fn dtype(class: &str) -> Option<DType> {
    row(class).map(|row| row.1)
}

fn row(class: &str) -> Option<(&'static str, DType)> {
    let name = class.rsplit('.').next()?;
    CLASSES.iter().copied().find(|row| row.0 == name)
}

/// The storage class of a dtype, unless it is too new to have one.
pub fn class(dtype: DType) -> Option<&'static str> {
    CLASSES.iter().find(|row| row.1 == dtype).map(|row| row.0)
}

/// The size that a storage of just this tensor states.
pub fn count(tensor: &Tensor) -> u64 {
    if class(tensor.dtype()).is_some() { tensor.element_count() } else { tensor.byte_len() }
}

/// What a persistent id says of a storage.
pub struct StorageId<'a> {
    class: &'static str,
    dtype: DType,
    pub key: Cow<'a, str>,
    count: u64,
    /// In a legacy file, perhaps a part of that storage: its own key, its offset and its count.
    part: Option<(Cow<'a, str>, u64, u64)>,
}

impl<'a> StorageId<'a> {
    pub fn whole(class: &str, key: Cow<'a, str>, count: u64) -> Result<Self> {
        let (class, dtype) = row(class)
            .ok_or_else(|| Error::unsupported(format!("{class} is not a known storage type")))?;
        Ok(Self { class, dtype, key, count, part: None })
    }

    /// The id is `("storage", class, key, device, count)`. Legacy files add `None`, or a part.
    pub fn parse(id: &'a [Value]) -> Result<Self> {
        let [_, Value::Symbol(class), key, _device, Value::Int(count @ 0..), part @ ..] = id else {
            return Err(Error::damaged("the reference to its storage is malformed"));
        };
        let part = match part.first().and_then(Value::as_list) {
            Some([key, Value::Int(offset @ 0..), Value::Int(count @ 0..)]) => {
                Some((key.as_key(), *offset as u64, *count as u64))
            }
            _ => None,
        };
        Ok(Self { part, ..Self::whole(class, key.as_key(), *count as u64)? })
    }

    /// Ids that agree in this are of one storage.
    pub fn identity(&self) -> (&'static str, Box<str>) {
        (self.class, self.part.as_ref().map_or(&*self.key, |(key, ..)| key).into())
    }
}

/// Where a container keeps its storages.
pub struct Storages<'a> {
    /// The bytes under a key, which must be as many as asked for.
    pub find: &'a dyn Fn(&str, u64) -> Result<Span>,
    pub big_endian: bool,
}

impl Storages<'_> {
    pub fn none() -> Self {
        Self {
            find: &|key, _| {
                Err(Error::missing_file(format!("storage {key} is not in this file"))
                    .with_help("if this is the data.pkl of an unpacked archive, open the archive"))
            },
            big_endian: false,
        }
    }

    /// The storage that `id` names, as a tensor with one axis.
    pub fn open(&self, id: &StorageId<'_>, file: &str) -> Result<Tensor> {
        let dtype = id.dtype;
        let shape = [id.count];
        let whole = match (self.find)(&id.key, Tensor::size_of(dtype, &shape)?) {
            Ok(bytes) => Tensor::stored(dtype, &shape, &bytes, 0)?,
            Err(reason) => Tensor::absent(dtype, &shape, reason.in_file(file))?,
        };
        let whole = if self.big_endian { elementwise::swap_bytes(&whole)? } else { whole };
        match id.part {
            Some((_, offset, count)) => whole.cut(offset, &[count]),
            None => Ok(whole),
        }
    }
}

/// A field of a persistent id. A long one could be shared, and so gone through millions of times.
pub fn short_text(graph: &Graph, id: NodeId) -> Option<&str> {
    const MAX_BYTES: usize = 255;
    let (Node::Str(bytes) | Node::Py2Str(bytes)) = &graph[id] else { return None };
    str::from_utf8(Some(bytes).filter(|bytes| bytes.len() <= MAX_BYTES)?).ok()
}

/// Each reference to a storage, as the tuple that names it and its key.
pub fn storage_ids(graph: &Graph) -> impl Iterator<Item = (NodeId, &str)> {
    graph.nodes().iter().filter_map(|node| {
        let Node::Persistent(id) = node else { return None };
        let Node::Tuple(fields) = &graph[*id] else { return None };
        let &[kind, _, key] = fields.first_chunk()?;
        let key = short_text(graph, key)?;
        (short_text(graph, kind) == Some("storage")).then_some((*id, key))
    })
}

/// The keys of the storages that are referred to more than once.
pub fn repeated_keys(graph: &Graph) -> HashSet<&str> {
    let keys: Vec<&str> = storage_ids(graph).map(|(_, key)| key).collect();
    let mut seen = HashSet::with_capacity(keys.len());
    keys.into_iter().filter(|key| !seen.insert(*key)).collect()
}

/// The keys of the storages of a graph that is as it was parsed, in the order of their first use.
pub fn storage_keys(graph: &Graph) -> IndexSet<&str> {
    storage_ids(graph).map(|(_, key)| key).collect()
}
