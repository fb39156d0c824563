//! A dataset of numbers as a tensor.

use std::sync::{Arc, Mutex};

use ckpt_numeric::DType;

use super::chunk_index::{ChunkIndex, IndexKind};
use super::chunked::Chunked;
use super::decoded::DecodedChunks;
use super::file::{Hdf5, Structure, malformed, unknown};
use super::filter;
use super::object::{MessageKind, Object};
use super::types::Dataspace;
use crate::error::{Error, Result};
use crate::model::Tensor;

pub struct Dataset<'a> {
    pub file: &'a Arc<Hdf5>,
    pub decoded: &'a Arc<DecodedChunks>,
    pub object: &'a Object,
    pub dtype: DType,
    pub space: &'a Dataspace,
}

impl Dataset<'_> {
    /// The elements, in the file's byte order.
    pub fn tensor(&self) -> Result<Tensor> {
        let dtype = self.dtype;
        let shape = &self.space.shape;
        let len = Tensor::size_of(dtype, shape)?;
        let elsewhere = || Error::unsupported("its values are in other files, which are not read");
        if self.object.get(self.file, MessageKind::ExternalFiles)?.is_some() {
            return Err(elsewhere());
        }
        let mut layout = self.object.required(self.file, MessageKind::Layout)?;
        let version = layout.byte()?;
        if !(3..=5).contains(&version) {
            return Err(unknown("data layout", version));
        }
        match layout.byte()? {
            0 if layout.number(2)? == len => {
                Tensor::stored(dtype, shape, &self.file.in_memory(layout.take(len)?), 0)
            }
            1 => match (layout.address()?, layout.length()?) {
                (None, _) => self.fill_value()?.strided(shape, 0, &vec![0; shape.len()]),
                (Some(address), stated) if stated == len => {
                    Tensor::stored(dtype, shape, &self.file.span(address, len)?, 0)
                }
                _ => Err(malformed("data layout")),
            },
            2 if version == 3 => {
                let rank = layout.byte()?.saturating_sub(1);
                let address = layout.address()?;
                let chunk_shape = (0..rank).map(|_| layout.number(4)).collect::<Result<_>>()?;
                self.chunked(IndexKind::OldBtree, address, chunk_shape, false)
            }
            2 => self.chunked_since_version_4(layout),
            3 => Err(elsewhere()),
            _ => Err(malformed("data layout")),
        }
    }

    fn chunked_since_version_4(&self, mut layout: Structure) -> Result<Tensor> {
        let flags = layout.byte()?;
        let axes = layout.byte()?;
        let width = layout.number(1)?;
        let mut chunk_shape =
            (0..axes).map(|_| layout.number(width)).collect::<Result<Vec<_>>>()?;
        // The last axis is the bytes of an element.
        chunk_shape.pop();
        let (kind, settings_len) = match layout.byte()? {
            1 if flags & 2 != 0 => {
                (IndexKind::Single(Some((layout.length()?, layout.number(4)?))), 0)
            }
            1 => (IndexKind::Single(None), 0),
            2 => (IndexKind::Implicit, 0),
            3 => (IndexKind::FixedArray, 1),
            4 => (IndexKind::ExtensibleArray, 5),
            5 => (IndexKind::Btree, 6),
            _ => return Err(malformed("data layout")),
        };
        layout.skip(settings_len)?;
        self.chunked(kind, layout.address()?, chunk_shape, flags & 1 != 0)
    }

    fn chunked(
        &self,
        kind: IndexKind,
        address: Option<u64>,
        chunk_shape: Vec<u64>,
        has_plain_edges: bool,
    ) -> Result<Tensor> {
        let file = self.file;
        let shape = &self.space.shape;
        let stored_len = Tensor::size_of(self.dtype, shape)?.min(file.bytes.len());
        let filters =
            self.object.get(file, MessageKind::Filters)?.map(filter::pipeline).transpose()?;
        let chunked = Chunked {
            file: file.clone(),
            stored: [Tensor::stored(DType::U8, &[stored_len], &file.bytes, 0)?],
            shape: shape.clone(),
            index: ChunkIndex::new(
                kind,
                address,
                chunk_shape,
                self.space,
                self.dtype.block_bytes(),
            )?,
            filters: filters.unwrap_or_default(),
            has_plain_edges,
            fill: self.fill_value()?,
            chunks: Mutex::default(),
            decoded: self.decoded.clone(),
        };
        Tensor::computed(self.dtype, shape, chunked)
    }

    /// The element that stands for all that was never written.
    fn fill_value(&self) -> Result<Tensor> {
        let width = self.dtype.block_bytes();
        let mut bytes = vec![0; width as usize];
        if let Some(mut message) = self.object.get(self.file, MessageKind::FillValue)? {
            let is_defined = match message.byte()? {
                1 | 2 => message.take(3)?[2] != 0,
                _ => message.byte()? & 0x20 != 0,
            };
            if is_defined && message.number(4)? == width {
                bytes.copy_from_slice(message.take(width)?);
            }
        }
        Tensor::stored(self.dtype, &[1], &self.file.in_memory(&bytes), 0)
    }
}
