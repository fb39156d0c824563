//! A tensor: a dtype, a shape, and a recipe for its bytes.
//!
//! Every recipe serves any range of the tensor's *logical* bytes (row-major, dense and
//! little-endian) that starts and ends on a block of its dtype. Recipes nest, so a ZeRO parameter
//! is a window on a chain of stored ranges, and slicing it reads only the ranks that it touches.

mod budget;
mod build;
mod expect;
mod gather;
mod grid;
mod lent;
mod overwrite;
mod packed;
mod pieces;
mod scratch;
mod slabs;
mod strided;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use ckpt_numeric::{DType, Scalar};

pub use self::budget::Budget;
pub use self::build::{element_count, row_major_strides};
pub use self::gather::{Axis, Block, blocks, gather};
use self::grid::Grid;
pub use self::scratch::with_scratch;
use self::strided::Strided;
use crate::error::{Error, Result};
use crate::source::{Span, Write};

/// A piece this large is still in the core's cache when the next step takes it.
pub const PIECE_BYTES: usize = 256 << 10;

/// Is handed the pieces of a range in order, and stops the read by failing.
pub type Take<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// The description of a tensor. It holds none of the values, and cloning it is cheap.
#[derive(Clone)]
pub struct Tensor(Arc<Inner>);

struct Inner {
    dtype: DType,
    shape: Option<Box<[u64]>>,
    byte_len: u64,
    recipe: Recipe,
    access: Access,
    encoding: Option<Encoding>,
    /// What the integers of one of torch's quantized tensors stand for.
    dequantized: Option<Tensor>,
}

#[derive(Clone)]
enum Recipe {
    /// The bytes as they lie in a source.
    Stored(Span),
    /// One run of another tensor's bytes: a reshape, or a slice along the first axis.
    Window {
        base: Tensor,
        offset: u64,
    },
    /// Any other slice or permutation of another tensor.
    Strided(Arc<Strided>),
    /// Tensors end to end, each with the offset at which it ends.
    Chain(Arc<[(u64, Tensor)]>),
    /// Boxes that tile the shape.
    Grid(Arc<Grid>),
    Computed(Arc<dyn Computed>),
    /// The values cannot be had, for this reason.
    Absent(Error),
}

/// Values that are worked out from other tensors: cast, byte-swapped, made dense.
pub trait Computed: Send + Sync {
    fn inputs(&self) -> &[Tensor];

    /// How it is best read, if its inputs are no trouble.
    fn access(&self) -> Access {
        Access::Direct
    }

    /// Fills `out` with the logical bytes from `offset`. Both lie on blocks of the result's dtype.
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()>;

    /// As [`Tensor::read_in_pieces`].
    fn read_in_pieces(&self, range: Range<u64>, take: Take<'_>) -> Result<()> {
        in_one_piece(range, take, |offset, out| self.read(offset, out))
    }

    /// The writes to what is stored after which `bytes` would be read from `offset`.
    fn overwrite(&self, _offset: u64, _bytes: &Span) -> Result<Vec<Write>> {
        Err(Error::unsupported("it is worked out from other tensors, so it cannot be overwritten"))
    }
}

/// How a tensor is best read. A recipe is as awkward as its most awkward input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Any range is as cheap as any other.
    Direct,
    /// A range is gathered from all over the source, so larger ranges cost less for each byte.
    Scattered,
    /// From start to end, on one thread.
    Sequential,
}

/// A way of storing a tensor that its dtype and shape do not show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// Stored sparse, and read as its dense form.
    Sparse,
    /// One of torch's quantized tensors, read as its integers.
    TorchQuantized,
}

impl Tensor {
    /// A tensor in memory, from exactly its row-major, little-endian bytes.
    pub fn from_bytes(dtype: DType, shape: &[u64], bytes: Vec<u8>) -> Result<Self> {
        if Self::size_of(dtype, shape)? != bytes.len() as u64 {
            return Err(Error::invalid(format!("{dtype} {shape:?} is not {} bytes", bytes.len())));
        }
        Self::stored(dtype, shape, &Span::new_bytes(bytes), 0)
    }

    /// The element type. It is [`DType::Unknown`] only if there is a [`Self::fault`].
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The size of each axis, outermost first. It is empty unless [`Self::has_shape`].
    pub fn shape(&self) -> &[u64] {
        self.0.shape.as_deref().unwrap_or_default()
    }

    /// Whether the shape is known. An index with no shards beside it gives only names.
    pub fn has_shape(&self) -> bool {
        self.0.shape.is_some()
    }

    /// The number of elements, or 0 if the shape is not known.
    pub fn element_count(&self) -> u64 {
        self.0.shape.as_ref().map_or(0, |shape| shape.iter().product())
    }

    /// The size of the dense values, or 0 if the dtype or the shape is not known.
    pub fn byte_len(&self) -> u64 {
        self.0.byte_len
    }

    /// Why the values cannot be read, if that is known without trying.
    pub fn fault(&self) -> Option<&Error> {
        if let Recipe::Absent(reason) = &self.0.recipe { Some(reason) } else { None }
    }

    /// Whether both are one tensor under two names, as tied weights are. Equal copies are not.
    pub(crate) fn is_tied_to(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }

    /// A number that only this tensor's clones, and the tensors tied to it, have while it lives.
    #[doc(hidden)]
    pub fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// The size of its first axis, or 0 if it has none.
    pub(crate) fn row_count(&self) -> u64 {
        self.shape().first().copied().unwrap_or(0)
    }

    pub(crate) fn access(&self) -> Access {
        self.0.access
    }

    /// Whether it is a view that is read with one buffer as large as the range, and no more.
    pub(crate) fn is_gathered_in_place(&self) -> bool {
        matches!(&self.0.recipe, Recipe::Strided(view) if view.base.access() == Access::Direct)
    }

    pub(crate) fn encoding(&self) -> Option<Encoding> {
        self.0.encoding
    }

    pub(crate) fn dequantized(&self) -> Option<&Self> {
        self.0.dequantized.as_ref()
    }

    /// Fills `out` with the row-major, little-endian bytes from `offset` on.
    ///
    /// The range must start and end on a block of the dtype, which for most is one element.
    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let len = out.len() as u64;
        self.require_blocks(offset, len)?;
        match &self.0.recipe {
            _ if out.is_empty() => Ok(()),
            Recipe::Stored(span) => span.read_at(offset, out),
            Recipe::Window { base, offset: start } => base.read(start + offset, out),
            Recipe::Strided(strided) => strided.read(offset, out),
            Recipe::Chain(parts) => {
                links(parts, offset..offset + len).try_for_each(|(part, range, at)| {
                    part.read(
                        range.start,
                        &mut out[at as usize..][..(range.end - range.start) as usize],
                    )
                })
            }
            Recipe::Grid(grid) => grid.read(offset, out),
            Recipe::Computed(computed) => computed.read(offset, out),
            Recipe::Absent(reason) => Err(reason.clone()),
        }
    }

    /// As [`Self::read`], but hands the bytes to `take`, in pieces that are whole blocks.
    ///
    /// A scattered tensor wants a long range, and the cache a short one. So such a recipe fetches
    /// what it needs for all of the range, and then works it out [`PIECE_BYTES`] at a time.
    pub(crate) fn read_in_pieces(&self, range: Range<u64>, take: Take<'_>) -> Result<()> {
        self.require_blocks(range.start, range.end - range.start)?;
        match &self.0.recipe {
            _ if range.is_empty() => Ok(()),
            Recipe::Window { base, offset } if base.dtype() == self.dtype() => {
                base.read_in_pieces(offset + range.start..offset + range.end, take)
            }
            Recipe::Strided(strided) => strided.read_in_pieces(range, take),
            Recipe::Computed(computed) => computed.read_in_pieces(range, take),
            _ => in_one_piece(range, take, |offset, out| self.read(offset, out)),
        }
    }

    fn require_blocks(&self, offset: u64, len: u64) -> Result<()> {
        self.require_data()?;
        let block = self.dtype().block_bytes();
        let inside = offset.checked_add(len).is_some_and(|end| end <= self.byte_len());
        if !inside || !offset.is_multiple_of(block) || !len.is_multiple_of(block) {
            return Err(Error::invalid(format!(
                "{len} bytes at {offset} are not whole elements of {self}"
            )));
        }
        Ok(())
    }

    /// Reads a range of elements, counted in row-major order, and no more bytes than hold them.
    pub fn values(&self, range: Range<u64>) -> Result<Vec<Scalar>> {
        self.require_data()?;
        if range.start > range.end || range.end > self.element_count() {
            return Err(Error::invalid(format!("elements {range:?} are not within {self}")));
        }
        let dtype = self.dtype();
        let per_block = self.dtype().block_elements();
        let (first, last) = (range.start / per_block, range.end.div_ceil(per_block));
        let mut bytes = vec![0; ((last - first) * dtype.block_bytes()) as usize];
        self.read(first * dtype.block_bytes(), &mut bytes)?;
        let values = ckpt_numeric::decode(dtype, &bytes).unwrap_or_default().into_iter();
        Ok(values.skip((range.start % per_block) as usize).take(range.count()).collect())
    }

    pub(crate) fn require_data(&self) -> Result<()> {
        self.fault().map_or(Ok(()), |fault| Err(fault.clone()))
    }
}

/// Serves a read in pieces from a function that fills a buffer.
pub fn in_one_piece(
    range: Range<u64>,
    take: Take<'_>,
    read: impl FnOnce(u64, &mut [u8]) -> Result<()>,
) -> Result<()> {
    with_scratch((range.end - range.start) as usize, |bytes| {
        read(range.start, bytes).and_then(|()| take(bytes))
    })
}

/// The parts of a chain that `range` touches: each with the range in it, and its place in `range`.
fn links(
    parts: &[(u64, Tensor)],
    range: Range<u64>,
) -> impl Iterator<Item = (&Tensor, Range<u64>, u64)> {
    let first = parts.partition_point(|(end, _)| *end <= range.start);
    parts[first..].iter().map_while(move |(end, part)| {
        let start = end - part.byte_len();
        let (from, to) = (range.start.max(start), range.end.min(*end));
        (from < to).then(|| (part, from - start..to - start, from - range.start))
    })
}

impl fmt::Display for Tensor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.shape {
            Some(shape) => write!(out, "{} {shape:?}", self.dtype()),
            None => out.write_str("tensor"),
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Tensor({self})")
    }
}
