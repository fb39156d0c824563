use std::sync::Arc;

use foldhash::HashSet;

use super::Tensor;
use crate::error::{Error, Result};

/// A tensor under its name in a view.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The key that the tensor prints under and is found by.
    pub name: String,
    /// The tensor.
    pub tensor: Tensor,
    /// The file that holds it, within the checkpoint, unless it is put together from several.
    pub file: Option<Arc<str>>,
    pub(crate) role: Option<Role>,
    /// The name with no quoting, where quoting was needed to tell it from another.
    pub(crate) plain_name: Option<String>,
}

/// What a tensor is to training, where the checkpoint says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    Trainable,
    Frozen,
    Buffer,
}

impl Entry {
    /// `tensor` under `name`, as the engine takes it: a slice to sum up, say.
    pub fn new(name: impl Into<String>, tensor: Tensor) -> Self {
        Self { name: name.into(), tensor, file: None, role: None, plain_name: None }
    }

    pub(crate) fn with_role(self, role: Role) -> Self {
        Self { role: Some(role), ..self }
    }

    pub(crate) fn renamed(&self, name: impl Into<String>) -> Self {
        let tensor = self.tensor.clone();
        let file = self.file.clone();
        Self { name: name.into(), tensor, file, role: self.role, plain_name: None }
    }

    /// As [`Tensor::values`], with this tensor named in an error.
    pub fn values(&self, range: std::ops::Range<u64>) -> Result<Vec<ckpt_numeric::Scalar>> {
        self.tensor.values(range).map_err(|error| error.at_key(&self.name))
    }

    /// Why the values cannot be read, if they cannot, with this tensor named.
    pub fn fault(&self) -> Option<Error> {
        self.tensor.fault().map(|fault| fault.clone().at_key(&self.name))
    }
}

/// `entries` with each tensor under only the first of its names.
pub fn untied<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Vec<&'a Entry> {
    let mut seen = HashSet::default();
    entries.into_iter().filter(|entry| seen.insert(entry.tensor.identity())).collect()
}

/// The bytes and the elements, with a tied tensor counted once, as an index states them.
pub fn totals<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> [i128; 2] {
    let mut seen = HashSet::default();
    let add = |[bytes, elements]: [i128; 2], tensor: &Tensor| {
        [bytes + i128::from(tensor.byte_len()), elements + i128::from(tensor.element_count())]
    };
    tensors.filter(|tensor| seen.insert(tensor.identity())).fold([0, 0], add)
}
