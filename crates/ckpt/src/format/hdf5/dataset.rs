//! A dataset of numbers as a tensor.

use std::sync::{Arc, Mutex};

use ckpt_numeric::DType;

use super::chunk_index::{Index, IndexKind};
use super::chunked::{Cache, Chunked};
use super::file::{Fields, Hdf5, malformed, unknown};
use super::filter;
use super::object::{Kind, Object};
use super::types::Dataspace;
use crate::error::{Error, Result};
use crate::model::Tensor;
use crate::source::Span;

pub struct Dataset<'a> {
    pub file: &'a Arc<Hdf5>,
    pub cache: &'a Arc<Mutex<Cache>>,
    pub object: &'a Object,
    pub dtype: DType,
    pub space: &'a Dataspace,
}

impl Dataset<'_> {
    /// The elements, in the file's byte order.
    pub fn tensor(&self) -> Result<Tensor> {
        let (dtype, shape) = (self.dtype, &self.space.shape);
        let len = Tensor::size_of(dtype, shape)?;
        let elsewhere = || Error::unsupported("its values are in other files, which are not read");
        if self.object.get(self.file, Kind::ExternalFiles)?.is_some() {
            return Err(elsewhere());
        }
        let mut layout = self.object.required(self.file, Kind::Layout)?;
        let version = layout.byte()?;
        if !(3..=5).contains(&version) {
            return Err(unknown("data layout", version));
        }
        match layout.byte()? {
            0 if layout.number(2)? == len => {
                let bytes = Span::memory(&self.file.bytes.file().into(), layout.take(len)?);
                Tensor::stored(dtype, shape, &bytes, 0)
            }
            1 => match (layout.address()?, layout.length()?) {
                (None, _) => self.never_written(),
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

    fn never_written(&self) -> Result<Tensor> {
        let one_chunk = self.space.shape.iter().map(|&size| size.max(1)).collect();
        self.chunked(IndexKind::OldBtree, None, one_chunk, false)
    }

    fn chunked_since_version_4(&self, mut layout: Fields) -> Result<Tensor> {
        let (flags, axes, width) = (layout.byte()?, layout.byte()?, layout.number(1)?);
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
        let (file, shape) = (self.file, &self.space.shape);
        let stored_len = Tensor::size_of(self.dtype, shape)?.min(file.bytes.len());
        let filters = self.object.get(file, Kind::Filters)?.map(filter::pipeline).transpose()?;
        let chunked = Chunked {
            file: file.clone(),
            stored: [Tensor::stored(DType::U8, &[stored_len], &file.bytes, 0)?],
            shape: shape.clone(),
            index: Index::new(kind, address, chunk_shape, self.space, self.dtype.block_bytes())?,
            filters: filters.unwrap_or_default(),
            has_plain_edges,
            fill: self.fill_value()?,
            chunks: Mutex::default(),
            cache: self.cache.clone(),
        };
        Tensor::computed(self.dtype, shape, chunked)
    }

    fn fill_value(&self) -> Result<Vec<u8>> {
        let width = self.dtype.block_bytes();
        if let Some(mut message) = self.object.get(self.file, Kind::FillValue)? {
            let is_defined = match message.byte()? {
                1 | 2 => message.take(3)?[2] != 0,
                _ => message.byte()? & 0x20 != 0,
            };
            if is_defined && message.number(4)? == width {
                return Ok(message.take(width)?.to_vec());
            }
        }
        Ok(vec![0; width as usize])
    }
}
