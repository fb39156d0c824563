//! HDF5, as far as files of arrays use it. It follows the HDF5 File Format Specification, version 3.
//!
//! ```text
//! superblock -> the root's object header -> links -> object headers -> ... -> data
//! ```
//! A header's messages make it a group, with links, or a dataset, with a type, a shape and a layout.
//! Each dataset of numbers becomes a tensor under its path, such as `layers/dense/vars/0`.

mod attribute;
mod btree;
mod checksum;
mod chunk_index;
mod chunked;
mod dataset;
mod decoded;
mod file;
mod filter;
mod group;
mod heap;
mod object;
mod types;

use std::sync::Arc;

use ckpt_numeric::DType;
use foldhash::HashMap;

use self::dataset::Dataset;
use self::decoded::DecodedChunks;
use self::file::{Hdf5, MAGIC, find_superblock};
use self::heap::GlobalHeap;
use self::object::{MessageKind, Object};
use self::types::{Dataspace, Datatype, Number};
use super::safetensors::METADATA;
use super::{Contents, Format, FormatRow, Likeness, keras, require_tensor_count};
use crate::error::{Error, ErrorKind, Note, Result};
use crate::model::{Tensor, Value};
use crate::source::Span;
use crate::text::some_of;
use crate::wording::text;

const MAX_DEPTH: usize = 128;
/// The key, among the plain values, of the attributes of the groups below the root.
const GROUPS: &str = "groups";

pub static ROW: FormatRow = FormatRow {
    sniff,
    read,
    audit: Some(keras::audit),
    metadata_section: Some(METADATA),
    is_training_state: keras::is_training_state,
    ..FormatRow::read_only("HDF5", EXTENSIONS)
};
const EXTENSIONS: &[&str] = &["h5", "hdf5"];

/// A user block can hold anything, so only the name is a reason to look past one.
fn sniff(file: &Span, head: &[u8]) -> Option<Likeness> {
    let is_named = file.file().rsplit('.').next().is_some_and(|end| EXTENSIONS.contains(&end));
    (head.starts_with(MAGIC) || is_named && find_superblock(file).is_some())
        .then_some(Likeness::Certain)
}

pub fn read(bytes: &Span) -> Result<Contents> {
    let (file, superblock) = Hdf5::open(bytes)?;
    let truncation = bytes.require(0, superblock.file_len).err();
    let mut walk = TreeWalk {
        file: Arc::new(file),
        decoded: Arc::default(),
        strings: GlobalHeap::default(),
        seen: HashMap::default(),
        tensors: Vec::new(),
        groups: Vec::new(),
        left_out: Vec::new(),
        unread_attributes: None,
        problem: truncation.clone(),
        truncation,
    };
    let mut attributes = walk.root(superblock.root).map_err(|error| walk.explained(error))?;
    if !walk.groups.is_empty() {
        attributes.push((Value::text(GROUPS), Value::map(walk.groups)));
    }
    let plain = (!attributes.is_empty()).then(|| (Value::text(METADATA), Value::map(attributes)));
    let note = (!walk.left_out.is_empty()).then(|| {
        let names = some_of(&walk.left_out, 3);
        Note::new(format!("further links, or no arrays of numbers, and so left out: {names}"))
    });
    let warning = walk
        .unread_attributes
        .map(|error| Note::warning(text!("some attributes are left out: {}", error.message())));
    let root = Value::map(plain.into_iter().chain(walk.tensors));
    let contents = Contents {
        problem: walk.problem,
        notes: note.into_iter().chain(warning).collect(),
        ..Contents::new(Format::Hdf5, root)
    };
    Ok(contents.in_form(format!("superblock {}", superblock.version)))
}

struct TreeWalk {
    file: Arc<Hdf5>,
    decoded: Arc<DecodedChunks>,
    strings: GlobalHeap,
    /// Objects by address, since several links can lead to one. A dataset has its tensor.
    seen: HashMap<u64, Option<Tensor>>,
    tensors: Vec<(Value, Value)>,
    groups: Vec<(Value, Value)>,
    left_out: Vec<String>,
    /// Why some attributes are not shown. One of them could be a config with code in it.
    unread_attributes: Option<Error>,
    problem: Option<Error>,
    truncation: Option<Error>,
}

impl TreeWalk {
    /// Goes through the file, and returns the root's attributes.
    fn root(&mut self, address: u64) -> Result<Vec<(Value, Value)>> {
        let root = Object::read(&self.file, address)?;
        self.seen.insert(address, None);
        self.members(&root, "", 0)?;
        self.attributes(&root)
    }

    /// What lies past the end is lost with the file's tail, or else the address is wrong.
    fn explained(&self, error: Error) -> Error {
        let error = match (error.kind(), &self.truncation) {
            (ErrorKind::Truncated, Some(truncation)) => truncation.clone(),
            (ErrorKind::Truncated, None) => Error::damaged("an address leads past the file's end"),
            _ => error,
        };
        error.in_file(self.file.bytes.file())
    }

    /// Keeps an error as the file's problem, unless it should end the walk.
    fn survive(&mut self, error: Error) -> Result<Error> {
        self.file.spend(0)?;
        if error.is_circumstantial() {
            return Err(error);
        }
        let error = self.explained(error);
        if error.kind() != ErrorKind::Unsupported {
            self.problem.get_or_insert_with(|| error.clone());
        }
        Ok(error)
    }

    fn attributes(&mut self, object: &Object) -> Result<Vec<(Value, Value)>> {
        attribute::all(&self.file, object, &mut self.strings).or_else(|error| {
            let error = self.survive(error)?;
            if error.kind() == ErrorKind::Unsupported {
                self.unread_attributes = Some(error);
            }
            Ok(Vec::new())
        })
    }

    fn members(&mut self, group: &Object, path: &str, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(Error::unsupported(format!(
                "groups are nested more than {MAX_DEPTH} deep"
            )));
        }
        for link in group::links(&self.file, group)? {
            let path = if depth == 0 { link.name } else { format!("{path}/{}", link.name) };
            self.file.spend(path.len() as u64)?;
            let Some(address) = link.object else {
                self.left_out.push(path);
                continue;
            };
            let tensor = match self.seen.get(&address) {
                Some(Some(tensor)) => Some(tensor.clone()),
                Some(None) => {
                    self.left_out.push(path);
                    continue;
                }
                None => {
                    self.seen.insert(address, None);
                    let tensor = self.member(address, &path, depth + 1).or_else(|error| {
                        self.survive(error).map(|fault| Some(Tensor::undescribed(fault)))
                    })?;
                    self.seen.insert(address, tensor.clone());
                    tensor
                }
            };
            self.tensors.extend(tensor.map(|tensor| (Value::text(&path), Value::Tensor(tensor))));
            require_tensor_count(self.tensors.len() as u64)?;
        }
        Ok(())
    }

    fn member(&mut self, address: u64, path: &str, depth: usize) -> Result<Option<Tensor>> {
        let object = Object::read(&self.file, address)?;
        if let Some(space) = object.get(&self.file, MessageKind::Dataspace)? {
            let space = Dataspace::read(space, self.file.length_width)?;
            let Some((number, space)) = self.number(&object)?.zip(space) else {
                self.left_out.push(path.to_owned());
                return Ok(None);
            };
            return self.dataset(&object, number, &space).map(Some);
        }
        let attributes = self.attributes(&object)?;
        if !attributes.is_empty() {
            self.groups.push((Value::text(path), Value::map(attributes)));
        }
        self.members(&object, path, depth).map(|()| None)
    }

    /// Keras stores BF16 as an opaque type, and names it in an attribute.
    fn number(&mut self, dataset: &Object) -> Result<Option<Number>> {
        Ok(match Datatype::read(dataset.required(&self.file, MessageKind::Datatype)?)? {
            Datatype::Number(number) => Some(number),
            Datatype::Opaque(width) => {
                let attributes =
                    Value::map(attribute::all(&self.file, dataset, &mut self.strings)?);
                let dtype =
                    attributes.child("dtype").and_then(Value::as_str).and_then(DType::parse);
                let dtype = dtype.filter(|dtype| dtype.byte_len(1) == Some(width));
                dtype.map(|dtype| Number { dtype, is_big_endian: false })
            }
            _ => None,
        })
    }

    fn dataset(&mut self, object: &Object, number: Number, space: &Dataspace) -> Result<Tensor> {
        let Number { dtype, .. } = number;
        let dataset = Dataset { file: &self.file, decoded: &self.decoded, object, dtype, space };
        match dataset.tensor() {
            Ok(stored) => number.to_little_endian(stored),
            Err(error) => Tensor::absent(dtype, &space.shape, self.survive(error)?),
        }
    }
}
