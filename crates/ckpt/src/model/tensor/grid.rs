use ckpt_numeric::DType;

use super::Tensor;
use super::build::{element_count, row_major_strides};
use super::gather::{Axis, blocks, gather};
use crate::error::{Error, Result};
use crate::source::{Span, Write};

/// Boxes that tile a shape, with no gap and no overlap.
#[derive(Clone)]
pub struct Grid {
    width: u64,
    shape: Vec<u64>,
    /// Each box with its origin, sorted by origin. None is empty.
    boxes: Vec<(Vec<u64>, Tensor)>,
}

impl Grid {
    pub fn new(dtype: DType, shape: &[u64], mut boxes: Vec<(Vec<u64>, Tensor)>) -> Result<Self> {
        if dtype.block_elements() != 1 {
            return Err(Error::unsupported(format!("pieces of {dtype} cannot be joined")));
        }
        boxes.retain(|(_, piece)| piece.element_count() > 0);
        boxes.sort_by(|a, b| a.0.cmp(&b.0));
        for (origin, piece) in &boxes {
            let same_rank = origin.len() == shape.len() && piece.shape().len() == shape.len();
            let inside =
                |axis: usize| origin[axis].saturating_add(piece.shape()[axis]) <= shape[axis];
            if piece.dtype() != dtype || !same_rank || !(0..shape.len()).all(inside) {
                let message =
                    format!("the piece {piece} at {origin:?} is no part of {dtype} {shape:?}");
                return Err(Error::damaged(message));
            }
        }
        Ok(Self { width: dtype.block_bytes(), shape: shape.to_vec(), boxes })
    }

    /// The smallest grids that make this one end to end. It fails unless the boxes tile the shape.
    ///
    /// A stack of layers or experts has very many boxes, of which a read then looks at few.
    pub fn slabs(&self) -> Result<Vec<Self>> {
        let mut slabs = Vec::new();
        self.cut_into(&mut slabs);
        match slabs.iter().try_for_each(Self::require_tiling) {
            Ok(()) => Ok(slabs),
            // The whole words it with the origins that the boxes came with.
            Err(error) => Err(self.require_tiling().err().unwrap_or(error)),
        }
    }

    fn cut_into(&self, slabs: &mut Vec<Self>) {
        let Some(axis) = self.axis_of_slabs() else { return slabs.push(self.clone()) };
        for group in self.boxes.chunk_by(|a, b| a.0[axis] == b.0[axis]) {
            let mut slab = Self { shape: self.shape.clone(), boxes: group.to_vec(), ..*self };
            slab.shape[axis] = group[0].1.shape()[axis];
            slab.boxes.iter_mut().for_each(|(origin, _)| origin[axis] = 0);
            if group.len() == 1 { slabs.push(slab) } else { slab.cut_into(slabs) }
        }
    }

    /// The outermost axis that is longer than 1, if the boxes lie in several layers across it.
    fn axis_of_slabs(&self) -> Option<usize> {
        let axis = self.shape.iter().position(|&size| size > 1)?;
        let mut end = 0;
        let mut count = 0;
        for group in self.boxes.chunk_by(|a, b| a.0[axis] == b.0[axis]) {
            let len = group[0].1.shape()[axis];
            if group[0].0[axis] != end || group.iter().any(|(_, it)| it.shape()[axis] != len) {
                return None;
            }
            (end, count) = (end + len, count + 1);
        }
        (count > 1 && end == self.shape[axis]).then_some(axis)
    }

    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// Whether each box is another cell of one lattice, so that none can overlap.
    fn is_a_lattice(&self) -> bool {
        let is_cut_alike = |axis: usize| {
            let extent = |(origin, piece): &(Vec<u64>, Tensor)| (origin[axis], piece.shape()[axis]);
            let mut extents = Vec::from_iter(self.boxes.iter().map(extent));
            extents.sort_unstable();
            extents.dedup();
            extents.is_sorted_by(|(start, len), (next, _)| start + len <= *next)
        };
        self.boxes.is_sorted_by(|a, b| a.0 < b.0) && (0..self.shape.len()).all(is_cut_alike)
    }

    fn require_tiling(&self) -> Result<()> {
        // The search takes the square of the boxes' number.
        let suspects = if self.is_a_lattice() { &[][..] } else { &self.boxes };
        for (at, (origin, piece)) in suspects.iter().enumerate() {
            // Sorted, so only the boxes that start before this one ends can meet it.
            let near = |other: &&(Vec<u64>, Tensor)| {
                origin.is_empty() || other.0[0] < origin[0] + piece.shape()[0]
            };
            let mut later = self.boxes[at + 1..].iter().take_while(near);
            if let Some((other, with)) =
                later.find(|(other, with)| meet(origin, piece.shape(), other, with.shape()))
            {
                return Err(Error::damaged(format!(
                    "its pieces at {origin:?} and {other:?} overlap"
                ))
                .in_file(with.file()));
            }
        }
        let (covered, total) =
            (self.tensors().map(Tensor::element_count).sum::<u64>(), element_count(&self.shape)?);
        if covered < total {
            let message =
                format!("its pieces leave a gap: they hold {covered} of its {total} elements");
            return Err(Error::damaged(message));
        }
        Ok(())
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.boxes.iter().map(|(_, piece)| piece)
    }

    pub fn only_box(&self) -> Option<&Tensor> {
        if let [(_, only)] = &self.boxes[..] { Some(only) } else { None }
    }

    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let steps = row_major_strides(&self.shape);
        let rank = self.shape.len();
        for block in
            blocks(&self.shape, offset / self.width..(offset + out.len() as u64) / self.width)
        {
            for (origin, piece) in &self.boxes {
                if !meet(origin, piece.shape(), &block.origin, &block.sizes) {
                    continue;
                }
                let strides = row_major_strides(piece.shape());
                let start = |at: usize| origin[at].max(block.origin[at]);
                let end = |at: usize| {
                    (origin[at] + piece.shape()[at]).min(block.origin[at] + block.sizes[at])
                };
                let from = (0..rank).map(|at| (start(at) - origin[at]) as i64 * strides[at]).sum();
                let to: i64 =
                    (0..rank).map(|at| (start(at) - block.origin[at]) as i64 * steps[at]).sum();
                let axis = |at| Axis { len: end(at) - start(at), from: strides[at], to: steps[at] };
                gather(piece, from, (0..rank).map(axis), out, block.position as i64 + to)?;
            }
        }
        Ok(())
    }

    pub fn expect(&self, elements: std::ops::Range<u64>) {
        for block in blocks(&self.shape, elements) {
            for (origin, piece) in &self.boxes {
                if !meet(origin, piece.shape(), &block.origin, &block.sizes) {
                    continue;
                }
                let (mut first, mut last) = (0, 0);
                for (at, size) in piece.shape().iter().enumerate() {
                    let end = block.origin[at] + block.sizes[at] - origin[at];
                    first = first * size + block.origin[at].saturating_sub(origin[at]);
                    last = last * size + end.min(*size) - 1;
                }
                piece.expect_elements(first..last + 1);
            }
        }
    }

    pub fn overwrite(&self, dtype: DType, offset: u64, bytes: &Span) -> Result<Vec<Write>> {
        let mut writes = Vec::new();
        for block in blocks(&self.shape, offset / self.width..(offset + bytes.len()) / self.width) {
            let values = Tensor::stored(dtype, &block.sizes, bytes, block.position * self.width)?;
            let meets = |(origin, piece): &&(Vec<u64>, Tensor)| {
                meet(origin, piece.shape(), &block.origin, &block.sizes)
            };
            for (origin, piece) in self.boxes.iter().filter(meets) {
                let mut target = piece.clone();
                let mut part = values.clone();
                for (axis, (&own, &wanted)) in origin.iter().zip(&block.origin).enumerate() {
                    let start = own.max(wanted);
                    let len = (own + piece.shape()[axis]).min(wanted + block.sizes[axis]) - start;
                    (target, part) = (
                        target.narrow(axis, start - own, len)?,
                        part.narrow(axis, start - wanted, len)?,
                    );
                }
                writes.extend(target.overwrite(0, &part.bytes())?);
            }
        }
        Ok(writes)
    }
}

fn meet(a: &[u64], a_sizes: &[u64], b: &[u64], b_sizes: &[u64]) -> bool {
    (0..a.len()).all(|axis| a[axis] < b[axis] + b_sizes[axis] && b[axis] < a[axis] + a_sizes[axis])
}
