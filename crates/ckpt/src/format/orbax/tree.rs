//! The shape of a saved tree, and what each of its leaves is.

use indexmap::IndexMap;

use crate::error::{Error, Result};
use crate::model::Value;

const MAX_DEPTH: usize = 128;
/// The `key_type` of a position in a list or a tuple.
const SEQUENCE: u64 = 1;
const PLACEHOLDER: &str = "PLACEHOLDER://";

pub enum Node {
    Branch {
        children: IndexMap<String, Node>,
        is_a_list: bool,
    },
    Plain(Value),
    /// A zarr array at this path. A Python number is saved as one with no axes.
    Array {
        path: String,
        is_a_number: bool,
    },
}

impl Node {
    fn branch() -> Self {
        Self::Branch { children: IndexMap::new(), is_a_list: false }
    }

    pub fn of_paths(paths: Vec<String>) -> Self {
        let leaf = |path: String| (path.clone(), Self::Array { path, is_a_number: false });
        Self::Branch { children: paths.into_iter().map(leaf).collect(), is_a_list: false }
    }

    /// From the `tree_metadata` of `_METADATA`. Strings and aggregated values are in files of their own.
    pub fn of_metadata(leaves: &Value, strings: &Value, aggregate: &Value) -> Result<Self> {
        let mut root = Self::branch();
        for (label, leaf) in leaves.entries() {
            let malformed = || Error::damaged(format!("its entry {label} is malformed"));
            let keys = leaf.child("key_metadata").and_then(Value::as_list);
            let keys = keys.filter(|keys| keys.len() <= MAX_DEPTH).ok_or_else(malformed)?;
            let mut node = &mut root;
            let mut names = Vec::new();
            for key in keys {
                let (Self::Branch { children, is_a_list }, Some(name)) = (node, key.child("key"))
                else {
                    return Err(malformed());
                };
                *is_a_list = key.child("key_type").and_then(Value::as_u64) == Some(SEQUENCE);
                node = children.entry(name.as_key().into_owned()).or_insert_with(Self::branch);
                names.push(name.as_key());
            }
            let path = names.join(".");
            let lost = |file: &str| {
                Error::missing_file(format!("its value should be in the file {file}, and is not"))
                    .at_key(&path)
            };
            let is_skipped = leaf.flag("value_metadata.skip_deserialize") == Some(true);
            let aggregated = || names.iter().try_fold(aggregate, |value, name| value.child(name));
            *node = match leaf.at("value_metadata.value_type").and_then(Value::as_str) {
                Some("Dict" | "NamedTuple") => Self::Plain(Value::map([])),
                Some("List" | "Tuple") => Self::Plain(Value::List([].into())),
                Some("None") => Self::Plain(aggregated().cloned().unwrap_or(Value::None)),
                _ if is_skipped => {
                    Self::Plain(aggregated().ok_or_else(|| lost("checkpoint"))?.clone())
                }
                Some("string") => {
                    Self::Plain(strings.child(&path).ok_or_else(|| lost("_strings.json"))?.clone())
                }
                kind => Self::Array { path, is_a_number: kind == Some("scalar") },
            };
        }
        Ok(root)
    }

    /// From the file `checkpoint` of an old save, which has a placeholder for each large array.
    pub fn of_aggregate(value: &Value) -> Self {
        let placeholder = value.as_str().and_then(|text| text.strip_prefix(PLACEHOLDER));
        // Before placeholders, it had TensorStore's spec of the array.
        let spec = || value.child("driver").and(value.at("kvstore.path"))?.as_str();
        match placeholder.or_else(spec) {
            Some(path) => Self::Array { path: path.to_owned(), is_a_number: false },
            None if value.is_container() => {
                let children = value.children();
                let children =
                    children.map(|(key, it)| (key.as_key().into_owned(), Self::of_aggregate(it)));
                Self::Branch { children: children.collect(), is_a_list: value.as_list().is_some() }
            }
            None => Self::Plain(value.clone()),
        }
    }

    /// The paths of the arrays, in the order that [`Self::into_value`] takes them in.
    pub fn arrays<'a>(&'a self, found: &mut Vec<&'a str>) {
        match self {
            Self::Branch { children, .. } => {
                children.values().for_each(|child| child.arrays(found))
            }
            Self::Array { path, .. } => found.push(path),
            Self::Plain(_) => {}
        }
    }

    pub fn into_value(self, arrays: &mut dyn Iterator<Item = Value>) -> Value {
        match self {
            Self::Plain(value) => value,
            Self::Array { is_a_number, .. } => {
                let array = arrays.next().unwrap_or(Value::None);
                let scalar = array.as_tensor().filter(|it| is_a_number && it.shape().is_empty());
                scalar.and_then(|it| it.values(0..1).ok()?.pop()).map_or(array, Value::from)
            }
            Self::Branch { children, is_a_list } => {
                let is_in_order =
                    children.keys().enumerate().all(|(at, key)| key.parse() == Ok(at));
                let children = children
                    .into_iter()
                    .map(|(key, it)| (Value::text(&key), it.into_value(arrays)));
                match is_a_list && is_in_order {
                    true => Value::List(children.map(|(_, child)| child).collect()),
                    false => Value::map(children),
                }
            }
        }
    }
}
