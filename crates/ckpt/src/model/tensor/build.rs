//! Making tensors, from sources and from each other.
//!
//! All bounds are checked here, once, with checked arithmetic, so reading need not check again.
//! A tensor made from one that has a fault has the same fault, and keeps its place in a listing.

use std::sync::Arc;

use ckpt_numeric::DType;

use super::{Access, Computed, Encoding, Grid, Inner, Recipe, Strided, Tensor};
use crate::error::{Error, Result};
use crate::model::Slice;
use crate::source::Span;

/// NumPy and most of torch stop at 64. It bounds every recursion over a shape.
const MAX_AXES: usize = 256;

/// The product of a shape. Every partial product fits an `i64`, even in an empty tensor.
pub fn element_count(shape: &[u64]) -> Result<u64> {
    if shape.len() > MAX_AXES {
        let axes = shape.len();
        return Err(Error::unsupported(format!("it has {axes} axes, and the limit is {MAX_AXES}")));
    }
    let bound = shape.iter().try_fold(1u64, |product, &size| product.checked_mul(size.max(1)));
    match bound.filter(|&bound| bound <= i64::MAX as u64) {
        Some(bound) => Ok(if shape.contains(&0) { 0 } else { bound }),
        None => Err(Error::damaged(format!("the shape {shape:?} is impossibly large"))),
    }
}

/// The distance, in elements, between neighbours along each axis of a row-major tensor.
pub fn row_major_strides(shape: &[u64]) -> Vec<i64> {
    let mut strides = vec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis] as i64;
    }
    strides
}

impl Tensor {
    /// The size that a tensor of this description has.
    pub(crate) fn size_of(dtype: DType, shape: &[u64]) -> Result<u64> {
        let len = dtype.byte_len(element_count(shape)?).filter(|&len| len <= i64::MAX as u64);
        len.ok_or_else(|| {
            Error::damaged(format!("{dtype} {shape:?} does not make a whole number of bytes"))
        })
    }

    fn new(dtype: DType, shape: &[u64], recipe: Recipe) -> Result<Self> {
        let inputs: Vec<&Tensor> = match &recipe {
            Recipe::Stored(_) | Recipe::Absent(_) => Vec::new(),
            Recipe::Window { base, .. } => vec![base],
            Recipe::Strided(strided) => vec![&strided.base],
            Recipe::Chain(parts) => parts.iter().map(|(_, part)| part).collect(),
            Recipe::Grid(grid) => grid.tensors().collect(),
            Recipe::Computed(computed) => computed.inputs().iter().collect(),
        };
        let own = match &recipe {
            Recipe::Stored(span) if span.is_sequential() => Access::Sequential,
            Recipe::Strided(strided) if strided.is_scattered() => Access::Scattered,
            Recipe::Computed(computed) => computed.access(),
            _ => Access::Direct,
        };
        let access = inputs.iter().map(|input| input.access()).fold(own, Access::max);
        let fault = inputs.iter().find_map(|input| input.fault()).cloned();
        Ok(Self(Arc::new(Inner {
            dtype,
            shape: Some(shape.into()),
            byte_len: Self::size_of(dtype, shape)?,
            recipe: fault.map_or(recipe, Recipe::Absent),
            access,
            encoding: None,
            dequantized: None,
        })))
    }

    /// The tensor whose bytes begin at `offset` in `span`. If they run past its end, the tensor
    /// has a fault.
    pub(crate) fn stored(dtype: DType, shape: &[u64], span: &Span, offset: u64) -> Result<Self> {
        let bytes = span.slice(offset, Self::size_of(dtype, shape)?);
        Self::new(dtype, shape, bytes.map_or_else(Recipe::Absent, Recipe::Stored))
    }

    pub(crate) fn computed(
        dtype: DType,
        shape: &[u64],
        how: impl Computed + 'static,
    ) -> Result<Self> {
        Self::new(dtype, shape, Recipe::Computed(Arc::new(how)))
    }

    /// A tensor that can be described and not read.
    pub(crate) fn absent(dtype: DType, shape: &[u64], reason: Error) -> Result<Self> {
        Self::new(dtype, shape, Recipe::Absent(reason))
    }

    /// A tensor of which nothing is known.
    pub(crate) fn undescribed(reason: Error) -> Self {
        Self(Arc::new(Inner {
            dtype: DType::Unknown,
            shape: None,
            byte_len: 0,
            recipe: Recipe::Absent(reason),
            access: Access::Direct,
            encoding: None,
            dequantized: None,
        }))
    }

    pub(crate) fn with_encoding(&self, encoding: Encoding, dequantized: Option<Self>) -> Self {
        let shape = self.0.shape.clone();
        let recipe = self.0.recipe.clone();
        Self(Arc::new(Inner { shape, recipe, encoding: Some(encoding), dequantized, ..*self.0 }))
    }

    /// The same bytes, from `offset` on, under another dtype and shape.
    pub(crate) fn window(&self, dtype: DType, shape: &[u64], offset: u64) -> Result<Self> {
        let len = Self::size_of(dtype, shape)?;
        let recipe = match &self.0.recipe {
            Recipe::Absent(reason) => Recipe::Absent(reason.clone()),
            _ if offset.checked_add(len).is_none_or(|end| end > self.byte_len()) => {
                return Err(self.too_small(dtype, shape, i128::from(offset) + i128::from(len)));
            }
            Recipe::Stored(span) => Recipe::Stored(span.slice(offset, len)?),
            Recipe::Window { base, offset: start } => {
                Recipe::Window { base: base.clone(), offset: start + offset }
            }
            _ => Recipe::Window { base: self.clone(), offset },
        };
        Self::new(dtype, shape, recipe)
    }

    /// The elements from `start` on, in row-major order, as a tensor of `shape`.
    pub(crate) fn cut(&self, start: u64, shape: &[u64]) -> Result<Self> {
        self.window(self.dtype(), shape, Self::size_of(self.dtype(), &[start])?)
    }

    /// The same values, as a tensor that is tied to no other.
    pub(crate) fn untied(&self) -> Result<Self> {
        self.cut(0, self.shape())
    }

    /// The tensor whose element `[i, j, …]` is this one's number
    /// `offset + i * strides[0] + j * strides[1] + …`. The dtype must have one element to a block.
    pub(crate) fn strided(&self, shape: &[u64], offset: u64, strides: &[i64]) -> Result<Self> {
        let dtype = self.dtype();
        let count = element_count(shape)?;
        if strides.len() != shape.len() || dtype.block_elements() != 1 {
            return Err(Error::damaged(format!(
                "{dtype} {shape:?} cannot have the strides {strides:?}"
            )));
        }
        // The stride of an axis with one position means nothing, and can be anything.
        let axes =
            || shape.iter().zip(strides).zip(row_major_strides(shape)).filter(|axis| *axis.0.0 > 1);
        if count == 0
            || self.fault().is_some()
            || axes().all(|((_, &stride), dense)| stride == dense)
        {
            return self.cut(if count == 0 { 0 } else { offset }, shape);
        }
        let reaches = axes().map(|((&size, &stride), _)| i128::from(size - 1) * i128::from(stride));
        let (low, high) = reaches
            .fold((offset.into(), offset.into()), |(low, high): (i128, i128), reach| {
                (low + reach.min(0), high + reach.max(0))
            });
        if low < 0 || high >= self.element_count().into() {
            return Err(self.too_small(
                dtype,
                shape,
                (high + 1).saturating_mul(dtype.block_bytes().into()),
            ));
        }
        let axes = axes().map(|((&size, &stride), _)| (size, stride));
        Self::new(dtype, shape, Recipe::Strided(Arc::new(Strided::new(self.clone(), offset, axes))))
    }

    /// This tensor's elements taken as column-major, as Fortran stores them.
    pub(crate) fn column_major(&self) -> Result<Self> {
        let reversed: Vec<u64> = self.shape().iter().rev().copied().collect();
        let strides: Vec<i64> = row_major_strides(&reversed).into_iter().rev().collect();
        self.strided(self.shape(), 0, &strides)
    }

    /// The tensor whose axis `i` is this one's axis `axes[i]`.
    pub(crate) fn permuted(&self, axes: &[u64]) -> Result<Self> {
        let strides = row_major_strides(self.shape());
        let axis = |&axis: &u64| Some((*self.shape().get(axis as usize)?, strides[axis as usize]));
        let picked: Option<(Vec<u64>, Vec<i64>)> = axes.iter().map(axis).collect();
        let (shape, strides) =
            picked.ok_or_else(|| Error::damaged(format!("{self} has no axes {axes:?}")))?;
        self.strided(&shape, 0, &strides)
    }

    /// `len` positions along `axis`, from `start`.
    pub(crate) fn narrow(&self, axis: usize, start: u64, len: u64) -> Result<Self> {
        let mut shape = self.shape().to_vec();
        let strides = row_major_strides(self.shape());
        shape[axis] = len;
        self.strided(&shape, start * strides[axis] as u64, &strides)
    }

    /// A part of a tensor that has one element to a block.
    pub(crate) fn select(&self, slice: &Slice) -> Result<Self> {
        let mut shape = Vec::new();
        let mut strides = Vec::new();
        let mut offset = 0;
        for (axis, stride) in
            slice.resolve(self.shape())?.iter().zip(row_major_strides(self.shape()))
        {
            offset = (axis.start * stride as u64).saturating_add(offset);
            if let Some(len) = axis.len {
                shape.push(len);
                strides.push(stride.saturating_mul(axis.step));
            }
        }
        self.strided(&shape, offset, &strides)
    }

    /// The elements of `parts`, one after another, as a tensor with one axis.
    pub(crate) fn chain(parts: &[Tensor]) -> Result<Self> {
        let first = parts.first().ok_or_else(|| Error::damaged("there are no pieces to join"))?;
        let mut links = Vec::new();
        let mut count = 0u64;
        let mut end = 0u64;
        for part in parts.iter().filter(|part| part.byte_len() > 0 || part.fault().is_some()) {
            if part.dtype() != first.dtype() && part.has_shape() && first.has_shape() {
                return Err(Error::damaged(format!(
                    "its pieces are of two types, {first} and {part}"
                )));
            }
            (count, end) =
                (count.saturating_add(part.element_count()), end.saturating_add(part.byte_len()));
            links.push((end, part.clone()));
        }
        Self::new(first.dtype(), &[count], Recipe::Chain(links.into()))
    }

    /// `parts` side by side along `axis`.
    pub(crate) fn concat(parts: &[Tensor], axis: usize) -> Result<Self> {
        if let Some(undescribed) = parts.iter().find(|part| !part.has_shape()) {
            return Ok(undescribed.clone());
        }
        let first = parts.first().ok_or_else(|| Error::damaged("there are no pieces to join"))?;
        let mut shape = first.shape().to_vec();
        let mut boxes = Vec::new();
        let mut origin = vec![0u64; shape.len()];
        for part in parts {
            let others_agree =
                || (0..shape.len()).all(|at| at == axis || part.shape()[at] == shape[at]);
            if axis >= shape.len() || part.shape().len() != shape.len() || !others_agree() {
                return Err(Error::damaged(format!(
                    "{first} and {part} cannot be joined on axis {axis}"
                )));
            }
            boxes.push((origin.clone(), part.clone()));
            origin[axis] = origin[axis].saturating_add(part.shape()[axis]);
        }
        shape[axis] = origin[axis];
        Self::grid(first.dtype(), &shape, boxes)
    }

    /// A tensor made of boxes, each given with its origin. They must tile `shape` exactly.
    pub(crate) fn grid(
        dtype: DType,
        shape: &[u64],
        boxes: Vec<(Vec<u64>, Tensor)>,
    ) -> Result<Self> {
        let run = |slab: Grid| match slab.only_box() {
            Some(only) => Ok(only.clone()),
            None => {
                let slab = Arc::new(slab);
                Self::new(dtype, slab.shape(), Recipe::Grid(slab.clone()))
            }
        };
        let slabs = Grid::new(dtype, shape, boxes)?.slabs()?;
        let runs: Vec<Self> = slabs.into_iter().map(run).collect::<Result<_>>()?;
        match &runs[..] {
            [whole] if matches!(whole.0.recipe, Recipe::Grid(_)) => Ok(whole.clone()),
            _ => Self::chain(&runs)?.cut(0, shape),
        }
    }

    fn too_small(&self, dtype: DType, shape: &[u64], needs: i128) -> Error {
        let has = self.byte_len();
        Error::damaged(format!(
            "{dtype} {shape:?} needs {needs} bytes of its storage, which has {has}"
        ))
    }
}
