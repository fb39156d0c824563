use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use ckpt_numeric::Scalar;

use super::Tensor;
use super::packed_list::PackedList;
use crate::error::Result;
use crate::source::Span;

/// Anything that a checkpoint holds. Cloning is cheap, and shares what is inside.
///
/// It displays as one line of Python, with anything long cut short, and serializes in full.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Value {
    /// Python's `None`, JSON's `null`.
    None,
    /// A truth value.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// An integer beyond `i64`, as decimal digits.
    BigInt(Arc<str>),
    /// A float.
    Float(f64),
    /// A float that is stored in 32 bits, and prints with no more digits than that holds.
    Float32(f32),
    /// Text.
    Str(Arc<str>),
    /// Bytes, or text that is not UTF-8.
    Bytes(Bytes),
    /// The name of a class, a function or a constant, such as `torch.bfloat16`.
    Symbol(Arc<str>),
    /// A list, a tuple, a set or an array.
    List(Arc<[Value]>),
    /// A dict, or an object with its fields.
    Map(Arc<Map>),
    /// A tensor or a NumPy array.
    Tensor(Tensor),
    /// A reference back to a container that this value is inside.
    Cycle,
    /// A long list of plain values, which only `OpenOptions::packs_lists` gives.
    #[doc(hidden)]
    Packed(Arc<PackedList>),
}

/// Keys and values in their stored order.
#[derive(Clone, Debug, Default)]
pub struct Map {
    pub(crate) class: Option<Arc<str>>,
    pub(crate) entries: Vec<(Key, Value)>,
}

/// A key of a [`Map`]. Python allows more than strings: optimizer state is keyed by integers.
pub type Key = Value;

/// A byte string, which stays in its file until it is asked for.
#[derive(Clone)]
pub struct Bytes(pub(crate) Span);

impl Bytes {
    /// How many bytes there are.
    pub fn len(&self) -> u64 {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Reads them.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        self.0.to_vec()
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Span::new_bytes(bytes))
    }
}

impl FromIterator<(Value, Value)> for Map {
    fn from_iter<I: IntoIterator<Item = (Value, Value)>>(entries: I) -> Self {
        Self { class: None, entries: entries.into_iter().collect() }
    }
}

impl Map {
    /// The class of an object, or `None` for a plain dict.
    pub fn class(&self) -> Option<&str> {
        self.class.as_deref()
    }

    /// The entries. An object has its constructor's arguments under 0, 1, …, then its fields.
    pub fn entries(&self) -> &[(Value, Value)] {
        &self.entries
    }
}

impl Value {
    pub(crate) fn map(entries: impl IntoIterator<Item = (Key, Value)>) -> Self {
        Self::Map(Arc::new(entries.into_iter().collect()))
    }

    pub(crate) fn object(class: &str, entries: impl IntoIterator<Item = (Key, Value)>) -> Self {
        Self::Map(Arc::new(Map {
            class: Some(class.into()),
            entries: entries.into_iter().collect(),
        }))
    }

    pub(crate) fn sizes(sizes: &[u64]) -> Self {
        Self::List(sizes.iter().map(|&size| Self::integer(size.into())).collect())
    }

    pub(crate) fn text(text: &str) -> Self {
        Self::Str(text.into())
    }

    /// A string if `bytes` are UTF-8, and otherwise the bytes as they are.
    pub(crate) fn text_or_bytes(file: &Arc<str>, bytes: &[u8]) -> Self {
        str::from_utf8(bytes)
            .map_or_else(|_| Self::Bytes(Bytes(Span::memory(file, bytes))), Self::text)
    }

    pub(crate) fn integer(value: i128) -> Self {
        i64::try_from(value).map_or_else(|_| Self::BigInt(value.to_string().into()), Self::Int)
    }

    /// The direct child under a string key, or under an integer key or position that prints so.
    pub fn child(&self, name: &str) -> Option<&Value> {
        match self {
            Self::Map(map) => {
                let is_it = |key: &Key| match key {
                    Self::Str(text) => **text == *name,
                    other => other.as_key() == name,
                };
                map.entries.iter().find(|(key, _)| is_it(key)).map(|(_, child)| child)
            }
            Self::List(_) | Self::Packed(_) => self.nth_child(name.parse().ok()?),
            _ => None,
        }
    }

    pub(crate) fn nth_child(&self, position: usize) -> Option<&Value> {
        match self.as_list() {
            Some(items) => items.get(position),
            None => self.entries().get(position).map(|(_, child)| child),
        }
    }

    /// Changes an item of the list that is this map's entry `entry`, and returns that list.
    pub(crate) fn replace_item(
        &mut self,
        entry: usize,
        position: usize,
        item: Value,
    ) -> Option<&Value> {
        let Self::Map(map) = self else { return None };
        let list = &mut Arc::make_mut(map).entries.get_mut(entry)?.1;
        let Self::List(items) = list else { return None };
        *Arc::make_mut(items).get_mut(position)? = item;
        Some(list)
    }

    /// The descendant that these positions lead to.
    pub(crate) fn follow(&self, path: &[usize]) -> Option<&Value> {
        path.iter().try_fold(self, |value, &position| value.nth_child(position))
    }

    /// Whether this is a list of plain values, such as a vocabulary. Searches pass over their items.
    pub(crate) fn is_array(&self) -> bool {
        self.item(0).is_some_and(|first| !first.is_container() && first.as_tensor().is_none())
    }

    /// How many items a list has. Unlike [`Self::as_list`], it leaves a packed one packed.
    pub(crate) fn list_len(&self) -> Option<usize> {
        match self {
            Self::Packed(list) => Some(list.len()),
            _ => self.as_list().map(<[_]>::len),
        }
    }

    /// One item of a list, which likewise stays packed.
    pub(crate) fn item(&self, position: usize) -> Option<Self> {
        match self {
            Self::Packed(list) => list.get(position),
            _ => self.as_list()?.get(position).cloned(),
        }
    }

    /// The descendant at a path whose every dot is a step down.
    pub(crate) fn at(&self, path: &str) -> Option<&Value> {
        path.split('.').try_fold(self, Self::child)
    }

    /// The truth value at such a path.
    pub(crate) fn flag(&self, path: &str) -> Option<bool> {
        if let Self::Bool(flag) = self.at(path)? { Some(*flag) } else { None }
    }

    /// The keys and values inside, with a list's positions as its keys.
    pub(crate) fn children(&self) -> impl Iterator<Item = (Cow<'_, Key>, &Value)> {
        let position = |(at, item)| (Cow::Owned(Self::Int(at as i64)), item);
        let items = self.as_list().unwrap_or_default().iter().enumerate().map(position);
        items.chain(self.entries().iter().map(|(key, value)| (Cow::Borrowed(key), value)))
    }

    /// The children that are tensors or containers. It is quick to pass over a vocabulary.
    pub(crate) fn branches(&self) -> impl Iterator<Item = &Value> {
        let is_branch = |child: &&Value| matches!(child, Self::Tensor(_)) || child.is_container();
        let items: &[_] = if let Self::List(items) = self { items } else { &[] };
        let items = items.iter().filter(is_branch);
        items.chain(self.entries().iter().map(|(_, child)| child).filter(is_branch))
    }

    /// A map's entries, and nothing for any other value.
    pub(crate) fn entries(&self) -> &[(Key, Value)] {
        if let Self::Map(map) = self { &map.entries } else { &[] }
    }

    pub(crate) fn class(&self) -> Option<&str> {
        if let Self::Map(map) = self { map.class() } else { None }
    }

    /// Whether this is a list or a map.
    pub fn is_container(&self) -> bool {
        matches!(self, Self::List(_) | Self::Packed(_) | Self::Map(_))
    }

    pub(crate) fn holds_tensors(&self) -> bool {
        matches!(self, Self::Tensor(_)) || self.branches().any(Self::holds_tensors)
    }

    /// How this value is spelled as a part of a key.
    pub(crate) fn as_key(&self) -> Cow<'_, str> {
        match self {
            Self::Str(text) => Cow::Borrowed(text),
            other => Cow::Owned(other.to_string()),
        }
    }

    /// The text, if this is a string.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::Str(text) = self { Some(text) } else { None }
    }

    /// The items, if this is a list.
    pub fn as_list(&self) -> Option<&[Value]> {
        match self {
            Self::List(items) => Some(items),
            Self::Packed(list) => Some(list.unpacked()),
            _ => None,
        }
    }

    /// The items if this is a list, or else this itself.
    pub(crate) fn one_or_more(&self) -> &[Value] {
        self.as_list().unwrap_or(std::slice::from_ref(self))
    }

    /// The tensor, if this is one.
    pub fn as_tensor(&self) -> Option<&Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    pub(crate) fn as_u64(&self) -> Option<u64> {
        if let Self::Int(value) = self { u64::try_from(*value).ok() } else { None }
    }

    /// A list of non-negative integers, such as a shape.
    pub(crate) fn as_sizes(&self) -> Option<Vec<u64>> {
        self.as_list()?.iter().map(Self::as_u64).collect()
    }

    /// A number however it is kept. A tensor of one element is read.
    pub(crate) fn number(&self) -> Option<f64> {
        match self {
            Self::Int(value) => Some(*value as f64),
            Self::Float(value) => Some(*value),
            Self::Float32(value) => Some((*value).into()),
            Self::Tensor(tensor) if tensor.element_count() == 1 => {
                Self::from(tensor.values(0..1).ok()?[0]).number()
            }
            _ => None,
        }
    }

    /// A [`Self::number`] that counts something.
    pub(crate) fn counter(&self) -> Option<u64> {
        let whole = || self.number().filter(|n| *n >= 0.0 && n.fract() == 0.0).map(|n| n as u64);
        self.as_u64().or_else(whole)
    }
}

impl From<Scalar> for Value {
    fn from(scalar: Scalar) -> Self {
        match scalar {
            Scalar::Bool(value) => Self::Bool(value),
            Scalar::Int(value) => Self::integer(value),
            Scalar::Float(value) => Self::Float(value),
            Scalar::Complex(re, im) => Self::List([Self::Float(re), Self::Float(im)].into()),
            _ => Self::None,
        }
    }
}

const SHOWN_ITEMS: usize = 8;
const SHOWN_CHARS: usize = 80;

impl fmt::Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.preview(out, 2)
    }
}

impl Value {
    fn preview(&self, out: &mut fmt::Formatter<'_>, depth: usize) -> fmt::Result {
        match self {
            Self::None => out.write_str("None"),
            Self::Bool(value) => out.write_str(if *value { "True" } else { "False" }),
            Self::Int(value) => write!(out, "{value}"),
            Self::Float(value) => write!(out, "{value:?}"),
            Self::Float32(value) => write!(out, "{value:?}"),
            Self::BigInt(text) | Self::Symbol(text) => out.write_str(text),
            Self::Str(text) => match text.char_indices().nth(SHOWN_CHARS) {
                Some((cut, _)) => write!(out, "{:?}… ({} bytes)", &text[..cut], text.len()),
                None => write!(out, "{text:?}"),
            },
            Self::Bytes(bytes) => write!(out, "{bytes:?}"),
            Self::Tensor(tensor) => write!(out, "{tensor}"),
            Self::Cycle => out.write_str("<cycle>"),
            Self::List(_) | Self::Packed(_) => self.preview_children(out, depth, "[", "]"),
            Self::Map(map) => match &map.class {
                Some(class) => self.preview_children(out, depth, &format!("{class}("), ")"),
                None => self.preview_children(out, depth, "{", "}"),
            },
        }
    }

    fn preview_children(
        &self,
        out: &mut fmt::Formatter<'_>,
        depth: usize,
        open: &str,
        close: &str,
    ) -> fmt::Result {
        let len = self.as_list().map_or(self.entries().len(), <[_]>::len);
        let shown = if depth == 0 {
            0
        } else if len > SHOWN_ITEMS {
            SHOWN_ITEMS / 2
        } else {
            len
        };
        out.write_str(open)?;
        for (at, (key, child)) in self.children().take(shown).enumerate() {
            out.write_str(if at > 0 { ", " } else { "" })?;
            let is_argument = self.class().is_some() && key.as_u64() == Some(at as u64);
            if matches!(self, Self::Map(_)) && !is_argument {
                key.preview(out, depth - 1)?;
                out.write_str(": ")?;
            }
            child.preview(out, depth - 1)?;
        }
        match shown {
            _ if shown == len => out.write_str(close),
            0 => write!(out, "…{close}"),
            _ => write!(out, ", …{close} ({len} items)"),
        }
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 24;
        let head = self.0.head(SHOWN).unwrap_or_default();
        write!(out, "b\"{}\"", head.escape_ascii())?;
        if self.len() > head.len() as u64 {
            write!(out, "… ({} bytes)", self.len())
        } else {
            Ok(())
        }
    }
}
