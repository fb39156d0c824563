//! The dense form of a sparse tensor.
//!
//! The stored entries are taken in batches. One pass over the indices finds the dense range that
//! each batch falls in, and a read then decodes only the batches that reach it. Sorted entries,
//! the usual case, are so read about once, and unsorted ones still need no more memory.

use std::ops::Range;
use std::sync::OnceLock;

use ckpt_numeric::{Class, Scalar};

use crate::error::{Error, Result};
use crate::model::{Computed, Encoding, Tensor, element_count};

const BATCH_BYTES: u64 = 256 << 10;

/// Coordinates in `indices`, a row for each sparse axis. Repeated ones add up.
pub fn from_coordinates(indices: &Tensor, values: &Tensor, shape: &[u64]) -> Result<Tensor> {
    let (&[axes, count], [stored, tail @ ..]) = (indices.shape(), values.shape()) else {
        return Err(misshapen());
    };
    if count != *stored || shape.get(axes as usize..) != Some(tail) {
        return Err(misshapen());
    }
    let run = element_count(tail)?;
    Dense::build(Form::Coordinates, vec![values.clone(), indices.clone()], shape, count, [1, run])
}

/// The CSR family. `by_column` and `blocked` tell its four members apart.
pub fn from_compressed(
    [starts, others, values]: [&Tensor; 3],
    shape: &[u64],
    by_column: bool,
    blocked: bool,
) -> Result<Tensor> {
    let (&stored, batch) = others.shape().split_last().ok_or_else(misshapen)?;
    let (Some(&[rows, columns, ref tail @ ..]), Some(entry)) =
        (shape.strip_prefix(batch), values.shape().strip_prefix(others.shape()))
    else {
        return Err(misshapen());
    };
    let block = match entry.strip_suffix(tail) {
        Some(&[height, width]) if blocked && height > 0 && width > 0 => [height, width],
        Some(&[]) if !blocked => [1, 1],
        _ => return Err(misshapen()),
    };
    let lines = if by_column { columns / block[1] } else { rows / block[0] };
    if starts.shape() != [batch, &[lines.saturating_add(1)]].concat() {
        return Err(misshapen());
    }
    let tail = element_count(tail)?;
    let form = Form::Compressed { by_column, stored, lines, matrix: [rows, columns], block, tail };
    let inputs = vec![values.clone(), others.clone(), starts.clone()];
    Dense::build(form, inputs, shape, others.element_count(), [block[0], block[1] * tail])
}

enum Form {
    Coordinates,
    Compressed {
        by_column: bool,
        stored: u64,
        lines: u64,
        matrix: [u64; 2],
        block: [u64; 2],
        tail: u64,
    },
}

struct Dense {
    form: Form,
    /// The values, then the indices.
    inputs: Vec<Tensor>,
    shape: Vec<u64>,
    entries: u64,
    /// An entry is this many runs of this many elements: more than one only for blocks.
    runs: u64,
    run: u64,
    /// The entries of each batch, and the dense elements that they lie among.
    batches: OnceLock<Result<Vec<[Range<u64>; 2]>>>,
}

impl Dense {
    fn build(
        form: Form,
        inputs: Vec<Tensor>,
        shape: &[u64],
        entries: u64,
        [runs, run]: [u64; 2],
    ) -> Result<Tensor> {
        let dtype = inputs[0].dtype();
        if matches!(dtype.class(), Class::Minifloat | Class::Block) {
            return Err(Error::unsupported(format!(
                "sparse tensors of {dtype} cannot be made dense"
            )));
        }
        let dense = Self {
            form,
            inputs,
            shape: shape.to_vec(),
            entries,
            runs,
            run,
            batches: OnceLock::new(),
        };
        Ok(Tensor::computed(dtype, shape, dense)?.with_encoding(Encoding::Sparse, None))
    }

    fn width(&self) -> u64 {
        self.inputs[0].dtype().block_bytes()
    }

    /// The dense position of every run of `entries`, in the order that the values have them.
    fn positions(&self, entries: Range<u64>) -> Result<Vec<u64>> {
        let Form::Compressed { by_column, stored, lines, matrix, block, tail } = self.form else {
            let mut positions = vec![0; entries.clone().count()];
            for (axis, &size) in (0..self.inputs[1].shape()[0]).zip(&self.shape) {
                let row = axis * self.entries;
                let coordinates =
                    indices(&self.inputs[1], row + entries.start..row + entries.end, size)?;
                positions
                    .iter_mut()
                    .zip(coordinates)
                    .for_each(|(at, index)| *at = *at * size + index);
            }
            return Ok(positions.into_iter().map(|at| at * self.run).collect());
        };
        let across = if by_column { matrix[0] / block[0] } else { matrix[1] / block[1] };
        let mut positions = Vec::new();
        let mut line = (0, 0..0);
        for (entry, other) in entries.clone().zip(indices(&self.inputs[1], entries, across)?) {
            if !line.1.contains(&entry) {
                line = self.line_of(entry, stored, lines)?;
            }
            let (row, column) = if by_column { (other, line.0) } else { (line.0, other) };
            let top = entry / stored * matrix[0] + row * block[0];
            positions.extend(
                (top..top + block[0]).map(|row| (row * matrix[1] + column * block[1]) * tail),
            );
        }
        Ok(positions)
    }

    /// The compressed row or column that `entry` is in, and all the entries of that line.
    fn line_of(&self, entry: u64, stored: u64, lines: u64) -> Result<(u64, Range<u64>)> {
        let matrix = entry / stored;
        let start = |line: u64| {
            let at = matrix * (lines + 1) + line;
            Ok::<_, Error>(matrix * stored + indices(&self.inputs[2], at..at + 1, stored + 1)?[0])
        };
        let (mut low, mut high) = (0, lines);
        while high - low > 1 {
            let middle = low.midpoint(high);
            *(if start(middle)? <= entry { &mut low } else { &mut high }) = middle;
        }
        Some((low, start(low)?..start(high)?))
            .filter(|line| line.1.contains(&entry))
            .ok_or_else(misshapen)
    }

    fn find_batches(&self) -> Result<Vec<[Range<u64>; 2]>> {
        let size = (BATCH_BYTES / (self.runs * self.run * self.width()).max(8)).max(1);
        let batch = |first: u64| {
            let entries = first..(first + size).min(self.entries);
            let positions = self.positions(entries.clone())?;
            let (low, high) = positions
                .iter()
                .fold((u64::MAX, 0), |(low, high), &at| (low.min(at), high.max(at)));
            Ok([entries, low..high + self.run])
        };
        (0..self.entries).step_by(size as usize).map(batch).collect()
    }
}

impl Computed for Dense {
    fn inputs(&self) -> &[Tensor] {
        &self.inputs
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let values = &self.inputs[0];
        let width = self.width();
        let wanted = offset / width..(offset + out.len() as u64) / width;
        let bytes = |elements: u64| (elements * width) as usize;
        out.fill(0);
        let batches =
            self.batches.get_or_init(|| self.find_batches()).as_ref().map_err(Error::clone)?;
        for [entries, _] in
            batches.iter().filter(|[_, reach]| reach.start < wanted.end && wanted.start < reach.end)
        {
            let positions = self.positions(entries.clone())?;
            let mut stored = vec![0; bytes(positions.len() as u64 * self.run)];
            values.read(entries.start * self.runs * self.run * width, &mut stored)?;
            for (at, run) in positions.into_iter().zip(stored.chunks(bytes(self.run))) {
                let (from, to) = (at.max(wanted.start), (at + self.run).min(wanted.end));
                if from < to {
                    let sums = &mut out[bytes(from - wanted.start)..bytes(to - wanted.start)];
                    ckpt_numeric::add(values.dtype(), sums, &run[bytes(from - at)..bytes(to - at)]);
                }
            }
        }
        Ok(())
    }
}

/// Reads indices, each of which must be below `limit`.
fn indices(tensor: &Tensor, range: Range<u64>, limit: u64) -> Result<Vec<u64>> {
    let index = |value| match value {
        Scalar::Int(index) if (0..limit.into()).contains(&index) => Ok(index as u64),
        _ => Err(Error::damaged(format!("a sparse index is outside 0..{limit}"))),
    };
    tensor.values(range)?.into_iter().map(index).collect()
}

fn misshapen() -> Error {
    Error::damaged("the indices and values of a sparse tensor do not fit its shape")
}
