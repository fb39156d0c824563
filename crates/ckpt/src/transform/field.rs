//! Numbers that are read by their row-major position, however they are packed.

use std::ops::Range;

use ckpt_numeric::DType;

use crate::error::{Error, Result};
use crate::model::{Computed, Tensor, with_scratch};

type Mapping = dyn Fn(&mut [f32]) + Send + Sync;

/// The values of the 4-bit float of NVFP4 and MXFP4.
pub const E2M1: [f32; 16] =
    [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];
/// Where in a word AWQ keeps each of its eight columns.
const AWQ_NIBBLES: [u32; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

pub struct Field {
    pub source: Tensor,
    pub shape: Vec<u64>,
    packing: Packing,
}

enum Packing {
    /// Each element, through a function.
    Plain(Box<Mapping>),
    /// Each row is a stream of fields from the lowest bit up, which index `levels`.
    Stream { levels: Vec<f32>, row_bytes: u64, is_high_first: bool },
    /// Each word has a column of eight rows.
    Awq,
}

impl Field {
    pub fn plain(source: &Tensor) -> Result<Self> {
        Self::mapped(source, |_| {})
    }

    pub fn mapped(
        source: &Tensor,
        change: impl Fn(&mut [f32]) + Send + Sync + 'static,
    ) -> Result<Self> {
        source.require_data()?;
        if source.dtype().block_elements() != 1 || source.dtype().component() != source.dtype() {
            return Err(misshapen(format!("one of them is {source}")));
        }
        Ok(Self {
            source: source.clone(),
            shape: source.shape().to_vec(),
            packing: Packing::Plain(Box::new(change)),
        })
    }

    /// `source` has a row of bytes for each row of `shape`. The count of `levels` gives the width.
    pub fn stream(source: &Tensor, shape: &[u64], levels: Vec<f32>) -> Result<Self> {
        let (&len, outer) =
            shape.split_last().ok_or_else(|| misshapen("the weight has no axes"))?;
        let rows = crate::model::element_count(outer)?;
        let count = levels.len();
        let row_bytes =
            source.byte_len().checked_div(rows).filter(|bytes| bytes * rows == source.byte_len());
        let needed = len.checked_mul(count.trailing_zeros().into()).map(|bits| bits.div_ceil(8));
        let is_whole_bits = count.is_power_of_two() && (2..=256).contains(&count);
        match row_bytes.zip(needed) {
            // A row may be padded to a whole word.
            Some((row_bytes, needed))
                if is_whole_bits && (needed..needed + 8).contains(&row_bytes) =>
            {
                let packing = Packing::Stream { levels, row_bytes, is_high_first: false };
                Ok(Self { source: source.clone(), shape: shape.to_vec(), packing })
            }
            _ => Err(misshapen(format!(
                "{source} is not {shape:?} fields of {} bits",
                count.trailing_zeros()
            ))),
        }
    }

    /// A stream of nibbles with the first of each pair in the high half of its byte.
    pub fn high_first(mut self) -> Self {
        if let Packing::Stream { is_high_first, .. } = &mut self.packing {
            *is_high_first = true;
        }
        self
    }

    /// The transpose of what AWQ packs in `words`.
    pub fn awq(words: &Tensor) -> Result<Self> {
        let (&[columns, words_in_a_row], 4) = (words.shape(), words.dtype().block_bytes()) else {
            return Err(misshapen(format!("{words} is not a matrix of words")));
        };
        Ok(Self {
            source: words.permuted(&[1, 0])?,
            shape: vec![words_in_a_row * 8, columns],
            packing: Packing::Awq,
        })
    }

    /// The fields of `bits` bits as integers, each plus `offset`.
    pub fn integers(bits: u64, offset: i64) -> Vec<f32> {
        (0..1i64 << bits.min(16)).map(|field| (field + offset) as f32).collect()
    }

    pub fn into_tensor(self) -> Result<Tensor> {
        Tensor::computed(DType::F32, &self.shape.clone(), self)
    }

    /// Fills `out`, which is not empty, from position `first` on.
    pub fn fill(&self, first: u64, out: &mut [f32]) -> Result<()> {
        self.fetch(first..first + out.len() as u64, |fetched| {
            fetched.fill(first, out);
            Ok(())
        })
    }

    /// Reads what holds a range of positions, which is not empty, and lends it to `work`.
    pub fn fetch(
        &self,
        range: Range<u64>,
        work: impl FnOnce(Fetched<'_>) -> Result<()>,
    ) -> Result<()> {
        let Range { start, end } = self.bytes_of(range);
        with_scratch((end - start) as usize, |bytes| {
            self.source.bytes().read_at(start, bytes)?;
            if let Packing::Stream { is_high_first: true, .. } = self.packing {
                bytes.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
            }
            work(Fetched { field: self, start, bytes })
        })
    }

    fn row_len(&self) -> u64 {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The range of the source that holds a range of positions.
    fn bytes_of(&self, range: Range<u64>) -> Range<u64> {
        let first = range.start;
        let last = range.end - 1;
        let len = self.row_len();
        match &self.packing {
            Packing::Plain(_) => self.byte_of(first)..self.byte_of(range.end),
            Packing::Stream { levels, .. } => {
                let end = self.byte_of(last) + u64::from(levels.len().trailing_zeros());
                self.byte_of(first)..end.min(self.source.byte_len())
            }
            Packing::Awq if first / len == last / len => {
                self.byte_of(first)..self.byte_of(last) + 4
            }
            Packing::Awq => first / len / 8 * len * 4..(last / len / 8 + 1) * len * 4,
        }
    }

    /// Where the element, the eight fields or the word that has a position starts in the source.
    fn byte_of(&self, at: u64) -> u64 {
        let len = self.row_len();
        match &self.packing {
            Packing::Plain(_) => at * self.source.dtype().block_bytes(),
            // Eight fields are whole bytes, whatever their width.
            Packing::Stream { levels, row_bytes, .. } => {
                at / len * row_bytes + at % len / 8 * u64::from(levels.len().trailing_zeros())
            }
            Packing::Awq => (at / len / 8 * len + at % len) * 4,
        }
    }

    pub fn to_vec(&self, range: Range<u64>) -> Result<Vec<f32>> {
        let mut values = vec![0.0; (range.end - range.start) as usize];
        if !values.is_empty() {
            self.fill(range.start, &mut values)?;
        }
        Ok(values)
    }
}

/// A range of a field, in memory and still packed.
pub struct Fetched<'a> {
    field: &'a Field,
    /// Where `bytes` are in the field's source.
    start: u64,
    bytes: &'a [u8],
}

impl Fetched<'_> {
    /// Fills `out` from position `first` on, all of which must be within the range.
    pub fn fill(&self, first: u64, out: &mut [f32]) {
        let len = self.field.row_len();
        let from = |at: u64| &self.bytes[(self.field.byte_of(at) - self.start) as usize..];
        match &self.field.packing {
            Packing::Plain(change) => {
                let dtype = self.field.source.dtype();
                let bytes = &from(first)[..out.len() * dtype.block_bytes() as usize];
                ckpt_numeric::to_f32(dtype, bytes, out);
                change(out);
            }
            Packing::Stream { levels, .. } => {
                let bits = levels.len().trailing_zeros();
                for (at, run) in rows(first, len, out) {
                    ckpt_numeric::unpack(bits, from(at), (at % len % 8) as usize, levels, run);
                }
            }
            Packing::Awq => {
                for (at, run) in rows(first, len, out) {
                    let shift = 4 * AWQ_NIBBLES[(at / len % 8) as usize];
                    for (value, &word) in run.iter_mut().zip(from(at).as_chunks().0) {
                        *value = (u32::from_le_bytes(word) >> shift & 15) as f32;
                    }
                }
            }
        }
    }
}

/// Cuts `values`, which start at position `first` of a matrix with rows of `len`, at the rows' ends.
pub fn rows(first: u64, len: u64, values: &mut [f32]) -> impl Iterator<Item = (u64, &mut [f32])> {
    let mut at = first;
    let mut rest = values;
    std::iter::from_fn(move || {
        let run = rest
            .split_off_mut(..rest.len().min((len - at % len) as usize))
            .filter(|run| !run.is_empty())?;
        at += run.len() as u64;
        Some((at - run.len() as u64, run))
    })
}

/// Serves a read of F32 bytes from a function that fills floats from a position on.
pub fn read_floats(
    offset: u64,
    out: &mut [u8],
    fill: impl FnOnce(u64, &mut [f32]) -> Result<()>,
) -> Result<()> {
    if let (Ok(floats), true) = (bytemuck::try_cast_slice_mut(out), cfg!(target_endian = "little"))
    {
        return fill(offset / 4, floats);
    }
    let mut floats = vec![0.0; out.len() / 4];
    fill(offset / 4, &mut floats)?;
    out.as_chunks_mut()
        .0
        .iter_mut()
        .zip(floats)
        .for_each(|(bytes, float)| *bytes = float.to_le_bytes());
    Ok(())
}

impl Computed for Field {
    fn inputs(&self) -> &[Tensor] {
        std::slice::from_ref(&self.source)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        read_floats(offset, out, |first, floats| self.fill(first, floats))
    }
}

pub fn misshapen(what: impl std::fmt::Display) -> Error {
    Error::damaged(format!("its tensors do not fit together: {what}")).with_help(
        "the weights or the config may be damaged, or laid out in a way that is not known",
    )
}
