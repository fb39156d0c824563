//! A matrix as the tensors that a [`Scheme`] stores for it.
//!
//! The codes and the scales each work the scales out from the rows that they read, so nothing is
//! kept between reads.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use ckpt_numeric::{Codes, DType, Loss};

use super::scheme::{Scale, ScaleSharing, Scheme};
use crate::error::{Error, Result};
use crate::model::{Access, Computed, Tensor};
use crate::source::lock;
use crate::transform::encode::{FLOATS_AT_ONCE, not_finite};
use crate::transform::field::{Field, read_floats};

/// Longer rows would have a read hold too much.
pub const MAX_WIDTH: u64 = 1 << 20;

/// The matrices that a server joins into one, and that NVFP4 so gives one global scale.
/// With none, that is 1.
#[derive(Default)]
pub struct Joined {
    matrices: Vec<Tensor>,
    global_scale: OnceLock<Result<f32>>,
}

impl Joined {
    pub fn new(matrices: Vec<Tensor>) -> Arc<Self> {
        Arc::new(Self { matrices, global_scale: OnceLock::new() })
    }

    /// What brings the largest of the groups' scales to the top of their type's range.
    fn global_scale(&self) -> Result<f32> {
        let measure = || {
            let mut peak = [0.0];
            for matrix in &self.matrices {
                each_row(&Field::plain(matrix)?, 0..matrix.shape()[0], |_, row| {
                    ckpt_numeric::raise_peaks(row, row.len(), &mut peak);
                    Ok(())
                })?;
            }
            // A weight that is not finite is refused where it is read, under its own name.
            let scale = Codes::E4M3.reach() * Codes::E2M1.reach() / peak[0];
            Ok(if scale.is_normal() { scale } else { 1.0 })
        };
        self.global_scale.get_or_init(measure).clone()
    }
}

impl Computed for Arc<Joined> {
    fn inputs(&self) -> &[Tensor] {
        &self.matrices
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        read_floats(offset, out, |_, floats| self.global_scale().map(|scale| floats.fill(scale)))
    }
}

pub struct Matrix {
    input: [Tensor; 1],
    values: Field,
    scheme: Scheme,
    scale_dtype: DType,
    joined: Arc<Joined>,
}

impl Matrix {
    /// `weight` has rows that the scheme takes. `dtype` is what the model computes in.
    pub fn new(weight: &Tensor, scheme: Scheme, dtype: DType, joined: Arc<Joined>) -> Result<Self> {
        let scale_dtype = match scheme.scale {
            Scale::Float => dtype,
            Scale::E4M3 => DType::F8_E4M3,
            Scale::E8M0 => DType::F8_E8M0,
        };
        let values = Field::plain(weight)?;
        Ok(Self { input: [weight.clone()], values, scheme, scale_dtype, joined })
    }

    /// Each tensor with the last part of its name, the codes first. Reading those adds to `loss`.
    pub fn into_tensors(self, loss: Arc<Mutex<Loss>>) -> Result<Vec<(&'static str, Tensor)>> {
        let matrix = Arc::new(self);
        let Self { scheme, scale_dtype, .. } = *matrix;
        let ([rows, width], [tile_rows, _]) = (matrix.shape(), matrix.tile());
        let (name, dtype) = match scheme.codes {
            Codes::E4M3 => ("weight", DType::F8_E4M3),
            Codes::E2M1 => ("weight_packed", DType::U8),
            Codes::Int8 | Codes::Int4 => ("weight_packed", DType::I32),
        };
        let shape = [rows, width * scheme.codes.bits() / 8 / dtype.block_bytes()];
        let codes = Tensor::computed(dtype, &shape, CodesOf { matrix: matrix.clone(), loss })?;
        let scale_dtype = if scheme.scale == Scale::E8M0 { DType::U8 } else { scale_dtype };
        let shape = [rows.div_ceil(tile_rows), matrix.tiles_across() as u64];
        let scales = Tensor::computed(scale_dtype, &shape, ScalesOf(matrix.clone()))?;

        let mut tensors = vec![(name, codes), ("weight_scale", scales)];
        if dtype == DType::I32 {
            let sides = [rows, width].map(u64::to_le_bytes).concat();
            tensors.push(("weight_shape", Tensor::from_bytes(DType::I64, &[2], sides)?));
        }
        if scheme.scale == Scale::E4M3 {
            let global = Tensor::computed(DType::F32, &[1], matrix.joined.clone())?;
            tensors.push(("weight_global_scale", global));
        }
        Ok(tensors)
    }

    fn shape(&self) -> [u64; 2] {
        [self.values.shape[0], self.values.shape[1]]
    }

    fn tile(&self) -> [u64; 2] {
        self.scheme.tile(self.shape()[1])
    }

    fn tiles_across(&self) -> usize {
        (self.shape()[1] / self.tile()[1]) as usize
    }

    fn access(&self) -> Access {
        if self.scheme.sharing == ScaleSharing::Block { Access::Scattered } else { Access::Direct }
    }

    /// Calls `work` with each of `rows`, its number, and the scales of its tiles.
    fn each_scaled_row(
        &self,
        rows: Range<u64>,
        mut work: impl FnMut(u64, &[f32], &Scales),
    ) -> Result<()> {
        let mut scales = Scales::default();
        let height = self.tile()[0];
        each_row(&self.values, rows.clone(), |at, row| {
            if height == 1 {
                scales.clear(self);
                ckpt_numeric::raise_peaks(row, self.tile()[1] as usize, &mut scales.values);
                scales.settle(self)?;
            } else if at == rows.start || at.is_multiple_of(height) {
                scales = self.scales_of_band(at / height)?;
            }
            work(at, row, &scales);
            Ok(())
        })
    }

    fn scales_of_band(&self, band: u64) -> Result<Scales> {
        let ([height, group], mut scales) = (self.tile(), Scales::default());
        scales.clear(self);
        let rows = band * height..((band + 1) * height).min(self.shape()[0]);
        each_row(&self.values, rows, |_, row| {
            ckpt_numeric::raise_peaks(row, group as usize, &mut scales.values);
            Ok(())
        })?;
        scales.settle(self).map(|()| scales)
    }
}

/// The scales of one band of tiles, as they are stored and as a loader then has them.
#[derive(Default)]
struct Scales {
    stored: Vec<u8>,
    values: Vec<f32>,
}

impl Scales {
    fn clear(&mut self, matrix: &Matrix) {
        self.values.clear();
        self.values.resize(matrix.tiles_across(), 0.0);
        self.stored.resize(self.values.len() * matrix.scale_dtype.block_bytes() as usize, 0);
    }

    /// Turns the tiles' largest magnitudes, in `values`, into their scales.
    fn settle(&mut self, matrix: &Matrix) -> Result<()> {
        let (Matrix { scheme, scale_dtype, .. }, Self { stored, values }) = (matrix, self);
        if !values.iter().all(|peak| peak.is_finite()) {
            return Err(not_finite());
        }
        let global = if scheme.scale == Scale::E4M3 { matrix.joined.global_scale()? } else { 1.0 };
        if scheme.scale == Scale::E8M0 {
            stored.iter_mut().zip(&*values).for_each(|(byte, peak)| *byte = exponent_for(*peak));
        } else {
            // A scale of zero could not be divided by.
            let least = match scale_dtype {
                DType::F8_E4M3 => 2f32.powi(-9),
                DType::F16 => 2f32.powi(-24),
                _ => f32::MIN_POSITIVE,
            };
            let exact = values.iter().map(|peak| (peak / scheme.codes.reach() * global).max(least));
            let exact: Vec<u8> = exact.flat_map(f32::to_le_bytes).collect();
            let overflows = ckpt_numeric::cast(DType::F32, &exact, *scale_dtype, stored);
            if overflows > 0 && scheme.scale == Scale::Float {
                let message = format!("its values are too large for scales of {scale_dtype}");
                return Err(Error::invalid(message));
            }
        }
        ckpt_numeric::to_f32(*scale_dtype, stored, values);
        values.iter_mut().for_each(|scale| *scale /= global);
        Ok(())
    }
}

/// The biased exponent of the scale that brings `peak` between 3.5 and 7, where 6 is the top code.
fn exponent_for(peak: f32) -> u8 {
    const QUARTER: u32 = 1 << 21;
    (((peak.to_bits() + QUARTER) >> 23) as u8).max(3) - 2
}

fn each_row(
    matrix: &Field,
    rows: Range<u64>,
    mut work: impl FnMut(u64, &[f32]) -> Result<()>,
) -> Result<()> {
    let width = matrix.shape[1];
    let at_once = (FLOATS_AT_ONCE / width).max(1);
    let mut floats = vec![0.0; (at_once.min(rows.end - rows.start) * width) as usize];
    for first in rows.clone().step_by(at_once as usize) {
        let floats = &mut floats[..(at_once.min(rows.end - first) * width) as usize];
        matrix.fill(first * width, floats)?;
        (first..).zip(floats.chunks(width as usize)).try_for_each(|(at, row)| work(at, row))?;
    }
    Ok(())
}

/// A read of a tensor whose rows are worked out whole.
struct RowRead<'a> {
    offset: u64,
    out: &'a mut [u8],
    row_bytes: u64,
}

impl RowRead<'_> {
    fn rows(&self) -> Range<u64> {
        self.offset / self.row_bytes..(self.offset + self.out.len() as u64).div_ceil(self.row_bytes)
    }

    /// Takes what is wanted of row number `at`.
    fn take(&mut self, at: u64, row: &[u8]) {
        let start = at * self.row_bytes;
        let row = &row[self.offset.saturating_sub(start) as usize..];
        let out = &mut self.out[start.saturating_sub(self.offset) as usize..];
        let len = row.len().min(out.len());
        out[..len].copy_from_slice(&row[..len]);
    }
}

struct CodesOf {
    matrix: Arc<Matrix>,
    loss: Arc<Mutex<Loss>>,
}

impl Computed for CodesOf {
    fn inputs(&self) -> &[Tensor] {
        &self.matrix.input
    }

    fn access(&self) -> Access {
        self.matrix.access()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let (codes, [_, group]) = (self.matrix.scheme.codes, self.matrix.tile());
        let row_bytes = self.matrix.shape()[1] * codes.bits() / 8;
        let mut wanted = RowRead { offset, out, row_bytes };
        let mut packed = vec![0; row_bytes as usize];
        let mut loss = Loss::default();
        self.matrix.each_scaled_row(wanted.rows(), |at, row, scales| {
            let lost = codes.round(row, group as usize, &scales.values, &mut packed);
            // A row that two reads share counts for the one that has its start.
            if at * row_bytes >= offset {
                loss += lost;
            }
            wanted.take(at, &packed);
        })?;
        *lock(&self.loss) += loss;
        Ok(())
    }
}

struct ScalesOf(Arc<Matrix>);

impl Computed for ScalesOf {
    fn inputs(&self) -> &[Tensor] {
        &self.0.input
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let Self(matrix) = self;
        let row_bytes = matrix.tiles_across() as u64 * matrix.scale_dtype.block_bytes();
        let mut wanted = RowRead { offset, out, row_bytes };
        if matrix.tile()[0] == 1 {
            return matrix
                .each_scaled_row(wanted.rows(), |at, _, scales| wanted.take(at, &scales.stored));
        }
        for band in wanted.rows() {
            wanted.take(band, &matrix.scales_of_band(band)?.stored);
        }
        Ok(())
    }
}
