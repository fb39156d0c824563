//! A state dict as `torch.save` writes it, which loads with `weights_only=True` and `mmap=True`.
//!
//! Each tensor has a storage of its own, with nothing else in it, and an alias is the same object
//! under a second key. Storages are numbered in the order that the pickle first uses them, as the
//! `.format_version` record promises.

use ckpt_numeric::DType;
use ckpt_pickle::{Construction, Global, Graph, Node, NodeId, Object};
use foldhash::HashMap;

use super::storage;
use crate::error::{Error, Result};
use crate::format::writer::{Blueprint, Frame, Manifest};
use crate::model::{Entry, row_major_strides};
use crate::source::zip::{ALIGNMENT, ZipLayout};

pub fn plan(manifest: &Manifest) -> Result<Blueprint> {
    let before = [
        ("data.pkl", pickle(manifest)?),
        (".format_version", b"1".to_vec()),
        (".storage_alignment", ALIGNMENT.to_string().into()),
        ("byteorder", b"little".to_vec()),
    ];
    let after = [("version", b"3\n".to_vec())];
    let size = |(name, bytes): &(&str, Vec<u8>)| ((*name).to_owned(), bytes.len() as u64);
    let storages = manifest
        .entries
        .iter()
        .enumerate()
        .map(|(key, entry)| (format!("data/{key}"), entry.tensor.byte_len()));
    let records = before.iter().map(size).chain(storages).chain(after.iter().map(size));
    let zip = ZipLayout::new(records.map(|(name, len)| (format!("archive/{name}"), len)));

    let tensors = before.len()..before.len() + manifest.entries.len();
    let (offsets, len) =
        (tensors.clone().map(|record| zip.data_offset(record)).collect(), zip.len());
    let frame = move |tensor_crcs: &[u32]| {
        let crc = |(_, bytes): &(&str, Vec<u8>)| crc32fast::hash(bytes);
        let crcs: Vec<u32> = before
            .iter()
            .map(crc)
            .chain(tensor_crcs.iter().copied())
            .chain(after.iter().map(crc))
            .collect();
        let small = (0..).zip(&before).chain((tensors.end..).zip(&after));
        small
            .map(|(record, (_, bytes))| (zip.data_offset(record), bytes.clone()))
            .chain(zip.frame(&crcs))
            .collect()
    };
    Ok(Blueprint { offsets, len, frame: Frame::Checksummed(Box::new(frame)) })
}

fn pickle(manifest: &Manifest) -> Result<Vec<u8>> {
    // Protocol 2 is all that `weights_only=True` knows.
    let mut builder = Builder { graph: Graph::new(2), constants: HashMap::default() };
    let tensors = manifest
        .entries
        .iter()
        .enumerate()
        .map(|(key, entry)| builder.tensor(key, entry))
        .collect::<Result<Vec<_>>>()?;
    let names = manifest
        .entries
        .iter()
        .map(|entry| &entry.name)
        .zip(0..)
        .chain(manifest.aliases.iter().map(|(name, at)| (name, *at)));
    let items = names.map(|(name, at)| (builder.text(name), tensors[at])).collect();
    let root = builder.ordered_dict(items);
    builder.graph.set_root(root);
    ckpt_pickle::emit(&builder.graph).map_err(|error| Error::invalid(error.to_string()))
}

struct Builder {
    graph: Graph,
    /// Globals, which are written once and then fetched from the memo.
    constants: HashMap<(&'static str, &'static str), NodeId>,
}

impl Builder {
    fn tensor(&mut self, key: usize, Entry { name, tensor, .. }: &Entry) -> Result<NodeId> {
        let (dtype, mut shape) = (tensor.dtype(), tensor.shape().to_vec());
        // torch's element of F4 is a byte that holds two values.
        if dtype == DType::F4 {
            let last = shape.last_mut().filter(|last| last.is_multiple_of(2));
            *last.ok_or_else(|| {
                Error::unsupported("torch cannot hold F4 rows of odd length").at_key(name)
            })? /= 2;
        }
        let (class, count) = match storage::class(dtype) {
            Some(class) => (self.global("torch", class), tensor.element_count()),
            None => (self.global("torch.storage", "UntypedStorage"), tensor.byte_len()),
        };
        let id = [
            self.text("storage"),
            class,
            self.text(&key.to_string()),
            self.text("cpu"),
            self.int(count as i64),
        ];
        let id = self.graph.push(Node::Tuple(id.into()));
        let mut args = vec![
            self.graph.push(Node::Persistent(id)),
            self.int(0),
            self.ints(shape.iter().map(|&size| size as i64)),
            self.ints(row_major_strides(&shape).into_iter()),
            self.graph.push(Node::Bool(false)),
            self.ordered_dict(Vec::new()),
        ];
        let function = match dtype.torch_name().filter(|_| storage::class(dtype).is_none()) {
            Some(name) => {
                args.push(self.global("torch", name));
                "_rebuild_tensor_v3"
            }
            None => "_rebuild_tensor_v2",
        };
        Ok(self.call(("torch._utils", function), args, Vec::new()))
    }

    fn ordered_dict(&mut self, items: Vec<(NodeId, NodeId)>) -> NodeId {
        self.call(("collections", "OrderedDict"), Vec::new(), items)
    }

    fn call(
        &mut self,
        (module, name): (&'static str, &'static str),
        args: Vec<NodeId>,
        items: Vec<(NodeId, NodeId)>,
    ) -> NodeId {
        let mut object = Object::new(
            Construction::Call,
            self.global(module, name),
            self.graph.push(Node::Tuple(args.into())),
        );
        object.items = items;
        self.graph.push(Node::Object(Box::new(object)))
    }

    fn global(&mut self, module: &'static str, name: &'static str) -> NodeId {
        let new = || {
            self.graph
                .push(Node::Global(Box::new(Global { module: module.into(), name: name.into() })))
        };
        *self.constants.entry((module, name)).or_insert_with(new)
    }

    fn text(&mut self, text: &str) -> NodeId {
        self.graph.push(Node::Str(text.as_bytes().into()))
    }

    fn int(&mut self, value: i64) -> NodeId {
        self.graph.push(Node::Int(value))
    }

    fn ints(&mut self, values: impl Iterator<Item = i64>) -> NodeId {
        let items = values.map(|value| self.int(value)).collect();
        self.graph.push(Node::Tuple(items))
    }
}
