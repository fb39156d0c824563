//! Numbers that are read by their row-major position, however they are packed.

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
        let (rows, count) = (crate::model::element_count(outer)?, levels.len());
        let row_bytes =
            source.byte_len().checked_div(rows).filter(|bytes| bytes * rows == source.byte_len());
        let needed = len.checked_mul(count.trailing_zeros().into()).map(|bits| bits.div_ceil(8));
        match row_bytes
            .zip(needed)
            .filter(|_| count.is_power_of_two() && (2..=256).contains(&count))
        {
            // A row may be padded to a whole word.
            Some((row_bytes, needed)) if (needed..needed + 8).contains(&row_bytes) => {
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
        let (len, end) = (self.shape.last().copied().unwrap_or(1), first + out.len() as u64);
        let read = |start: u64, end: u64, work: &mut dyn FnMut(&mut [u8])| {
            with_scratch((end - start) as usize, |bytes| {
                self.source.bytes().read_at(start, bytes).map(|()| work(bytes))
            })
        };
        match self.packing {
            Packing::Plain(ref change) => {
                let dtype = self.source.dtype();
                read(first * dtype.block_bytes(), end * dtype.block_bytes(), &mut |bytes| {
                    ckpt_numeric::to_f32(dtype, bytes, out)
                })?;
                change(out);
                Ok(())
            }
            Packing::Stream { ref levels, row_bytes, is_high_first } => {
                let bits = u64::from(levels.len().trailing_zeros());
                // Eight fields are whole bytes, whatever their width.
                let byte_of = |at: u64| at / len * row_bytes + at % len / 8 * bits;
                let start = byte_of(first);
                read(start, (byte_of(end - 1) + bits).min(self.source.byte_len()), &mut |bytes| {
                    if is_high_first {
                        bytes.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
                    }
                    for (at, run) in rows(first, len, out) {
                        let bytes = &bytes[(byte_of(at) - start) as usize..];
                        ckpt_numeric::unpack(
                            bits as u32,
                            bytes,
                            (at % len % 8) as usize,
                            levels,
                            run,
                        );
                    }
                })
            }
            Packing::Awq => {
                let word_of = |at: u64| at / len / 8 * len + at % len;
                let is_one_row = first / len == (end - 1) / len;
                let (start, last) = match is_one_row {
                    true => (word_of(first), word_of(end - 1) + 1),
                    false => (first / len / 8 * len, ((end - 1) / len / 8 + 1) * len),
                };
                read(start * 4, last * 4, &mut |bytes| {
                    for (at, run) in rows(first, len, out) {
                        let (words, shift) = (
                            &bytes.as_chunks().0[(word_of(at) - start) as usize..],
                            4 * AWQ_NIBBLES[(at / len % 8) as usize],
                        );
                        run.iter_mut().zip(words).for_each(|(value, &word)| {
                            *value = (u32::from_le_bytes(word) >> shift & 15) as f32
                        });
                    }
                })
            }
        }
    }

    pub fn to_vec(&self, range: std::ops::Range<u64>) -> Result<Vec<f32>> {
        let mut values = vec![0.0; (range.end - range.start) as usize];
        if !values.is_empty() {
            self.fill(range.start, &mut values)?;
        }
        Ok(values)
    }
}

/// Cuts `values`, which start at position `first` of a matrix with rows of `len`, at the rows' ends.
pub fn rows(first: u64, len: u64, values: &mut [f32]) -> impl Iterator<Item = (u64, &mut [f32])> {
    let (mut at, mut rest) = (first, values);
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
