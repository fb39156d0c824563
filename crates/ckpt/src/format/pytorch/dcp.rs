//! The files of `torch.distributed.checkpoint`, as `FileSystemWriter` writes them in torch 2.16.
//!
//! A data file is a run of whole `torch.save` archives, one for each chunk or plain value.
//! `.metadata` is a bare pickle that says which box of which tensor each archive holds.

use ckpt_pickle::{Construction, Graph, Node, NodeId};

use super::build::{Builder, Storage};
use super::write::{archive, emit};
use crate::error::{Error, Result};
use crate::format::writer::{Aliasing, Blueprint, Frame, Manifest, Writer};
use crate::format::{Format, FormatRow};
use crate::model::{Entry, Tensor};

pub const METADATA: &str = ".metadata";
pub const DATA_EXTENSION: &str = ".distcp";

/// Only a writer. Reading one is a layout's work, since it takes the whole folder.
pub static ROW: FormatRow = FormatRow {
    listed_as: None,
    writer: Some(Writer {
        format: Format::Dcp,
        extensions: &[],
        aliasing: Aliasing::Impossible,
        // torch counts F4 by the byte, so its boxes would not be the shape's.
        can_hold: |dtype| dtype.torch_name().is_some() && dtype.block_elements() == 1,
        widens: false,
        model_stem: "",
        plan,
        plan_padded: None,
    }),
    ..FormatRow::new("DCP", &[])
};

/// Where one archive is.
pub struct ArchiveRange {
    pub file: String,
    pub offset: u64,
    pub len: u64,
}

/// A box of a tensor.
pub struct Chunk {
    pub origin: Vec<u64>,
    pub shape: Vec<u64>,
    pub extent: ArchiveRange,
}

/// What `.metadata` says of one name.
pub enum MetadataEntry {
    Tensor(Tensor, Vec<Chunk>),
    Value(ArchiveRange),
}

/// The plan of `torch.save(tensor)`.
fn saved(entry: &Entry) -> Result<Blueprint> {
    let mut builder = Builder::new(Graph::new(2));
    let storage = Storage { key: "0", device: "cpu", is_legacy: false };
    let root = builder.tensor(&entry.tensor, &storage, false);
    let root = root.map_err(|error| error.at_key(&entry.name))?;
    Ok(archive(emit(builder, root)?, &[entry.tensor.byte_len()]))
}

/// How much of its data file a chunk takes.
pub fn archive_len(chunk: &Entry) -> Result<u64> {
    Ok(saved(chunk)?.len)
}

fn plan(manifest: &Manifest) -> Result<Blueprint> {
    let mut offsets = Vec::new();
    let mut frames = Vec::new();
    let mut len = 0;
    for entry in &manifest.entries {
        let own = saved(entry)?;
        offsets.push(len + own.offsets[0]);
        frames.push((len, own.frame));
        len += own.len;
    }
    let frame = move |crcs: &[u32]| {
        let of_archive = |((start, frame), crc): (&(u64, Frame), &u32)| {
            let start = *start;
            frame.patches(&[*crc]).into_iter().map(move |(offset, bytes)| (start + offset, bytes))
        };
        frames.iter().zip(crcs).flat_map(of_archive).collect()
    };
    Ok(Blueprint { offsets, len, frame: Frame::Checksummed(Box::new(frame)) })
}

/// The bytes of `.metadata`. Each name is a key at the top of the state.
pub fn metadata(items: &[(String, MetadataEntry)]) -> Result<Vec<u8>> {
    let mut pickler = Pickler(Builder::new(Graph::new(4)));
    let mut described = Vec::new();
    let mut paths = Vec::new();
    let mut places = Vec::new();
    for (name, listed) in items {
        let name = pickler.0.text(name);
        paths.push((name, pickler.push(Node::Tuple([name].into()))));
        match listed {
            MetadataEntry::Value(extent) => {
                described.push((name, pickler.instance("metadata.BytesStorageMetadata", &[])));
                places.push(pickler.place(name, None, extent));
            }
            MetadataEntry::Tensor(tensor, chunks) => {
                described.push((name, pickler.tensor(tensor, chunks)?));
                for chunk in chunks {
                    places.push(pickler.place(name, Some(&chunk.origin), &chunk.extent));
                }
            }
        }
    }
    let fields = [
        ("state_dict_metadata", pickler.push(Node::Dict(described))),
        ("planner_data", pickler.push(Node::Dict(paths))),
        ("storage_data", pickler.push(Node::Dict(places))),
        ("storage_meta", pickler.push(Node::None)),
        ("version", pickler.0.text("1.0.0")),
    ];
    let root = pickler.instance("metadata.Metadata", &fields);
    emit(pickler.0, root)
}

struct Pickler(Builder);

impl Pickler {
    fn tensor(&mut self, tensor: &Tensor, chunks: &[Chunk]) -> Result<NodeId> {
        let dtype = tensor.dtype();
        let dtype = dtype
            .torch_name()
            .ok_or_else(|| Error::unsupported(format!("torch has no {dtype}")))?;
        let strided = self.0.text("torch.strided");
        let contiguous = self.push(Node::Int(0));
        // The sixth field, `strides`, is one that only the newest releases take.
        let state = [
            self.0.global(&format!("torch.{dtype}")),
            self.0.call("torch.serialization._get_layout", vec![strided]),
            self.push(Node::Bool(false)),
            self.0.call(&class("metadata._MEM_FORMAT_ENCODING"), vec![contiguous]),
            self.push(Node::Bool(false)),
        ];
        let state = self.push(Node::Tuple(state.into()));
        let chunk = |chunk: &Chunk| {
            let fields =
                [("offsets", self.size(&chunk.origin)), ("sizes", self.size(&chunk.shape))];
            self.instance("metadata.ChunkStorageMetadata", &fields)
        };
        let chunks = chunks.iter().map(chunk).collect();
        let fields = [
            ("properties", self.with_state("metadata.TensorProperties", state)),
            ("size", self.size(tensor.shape())),
            ("chunks", self.push(Node::List(chunks))),
        ];
        Ok(self.instance("metadata.TensorStorageMetadata", &fields))
    }

    /// A key of `storage_data`, and its value.
    fn place(
        &mut self,
        name: NodeId,
        origin: Option<&[u64]>,
        extent: &ArchiveRange,
    ) -> (NodeId, NodeId) {
        let mut index = vec![("fqn", name), ("index", self.push(Node::None))];
        index.extend(origin.map(|origin| ("offset", self.size(origin))));
        let info = [
            ("relative_path", self.0.text(&extent.file)),
            ("offset", self.push(Node::Int(extent.offset as i64))),
            ("length", self.push(Node::Int(extent.len as i64))),
        ];
        (
            self.instance("metadata.MetadataIndex", &index),
            self.instance("filesystem._StorageInfo", &info),
        )
    }

    fn size(&mut self, sizes: &[u64]) -> NodeId {
        let sizes = self.0.ints(sizes.iter().map(|&size| size as i64));
        self.0.call("torch.Size", vec![sizes])
    }

    fn instance(&mut self, name: &str, fields: &[(&str, NodeId)]) -> NodeId {
        let fields = fields.iter().map(|(name, value)| (self.0.text(name), *value)).collect();
        let state = self.push(Node::Dict(fields));
        self.with_state(name, state)
    }

    fn with_state(&mut self, name: &str, state: NodeId) -> NodeId {
        self.0.object(Construction::New, &class(name), Vec::new(), |it| it.states.push(state))
    }

    fn push(&mut self, node: Node) -> NodeId {
        self.0.graph.push(node)
    }
}

fn class(name: &str) -> String {
    format!("torch.distributed.checkpoint.{name}")
}
