//! A matrix plus a product of two thin ones.

use ckpt_numeric::DType;

use super::encode::FLOATS_AT_ONCE;
use super::field::{Field, read_floats, rows};
use crate::error::{Error, Result};
use crate::model::{Computed, Tensor};

/// `base + scale * left @ right`, as F32. The axes of `base` after its first are taken as one.
pub fn add(base: &Tensor, left: &Tensor, right: &Tensor, scale: f32) -> Result<Tensor> {
    let (rows, columns) = (left.shape()[0], right.shape()[1]);
    if base.shape().first() != Some(&rows)
        || rows.checked_mul(columns) != Some(base.element_count())
    {
        let error = Error::invalid(format!(
            "its update is [{rows}, {columns}], and the base model's weight is {base}"
        ));
        return Err(error.with_help("the adapter is for another model"));
    }
    let inputs = [base, left, right];
    let fields = [Field::plain(base)?, Field::plain(left)?, Field::plain(right)?];
    Tensor::computed(
        DType::F32,
        base.shape(),
        LowRankSum { inputs: inputs.map(Tensor::clone), fields, scale },
    )
}

struct LowRankSum {
    inputs: [Tensor; 3],
    fields: [Field; 3],
    scale: f32,
}

impl Computed for LowRankSum {
    fn inputs(&self) -> &[Tensor] {
        &self.inputs
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        read_floats(offset, out, |first, floats| {
            self.fields[0].fill(first, floats)?;
            let product = self.product(first, floats.len())?;
            ckpt_numeric::add_scaled(floats, self.scale, &product);
            Ok(())
        })
    }
}

impl LowRankSum {
    /// `len` elements of `left @ right`, from position `first` on.
    fn product(&self, first: u64, len: usize) -> Result<Vec<f32>> {
        let [_, left, right] = &self.fields;
        let (rank, columns) = (right.shape[0], right.shape[1]);
        let top = first / columns;
        let left = left.to_vec(top * rank..(first + len as u64).div_ceil(columns) * rank)?;
        let mut product = vec![0.0; len];
        // A band of the right factor's rows stays in the cache while it meets each row of the left.
        let band_height = (FLOATS_AT_ONCE / columns).max(1);
        for start in (0..rank).step_by(band_height as usize) {
            let band = right.to_vec(start * columns..rank.min(start + band_height) * columns)?;
            for (at, run) in rows(first, columns, &mut product) {
                let factors = &left[((at / columns - top) * rank + start) as usize..];
                for (&factor, row) in factors.iter().zip(band.chunks(columns as usize)) {
                    ckpt_numeric::add_scaled(
                        run,
                        factor,
                        &row[(at % columns) as usize..][..run.len()],
                    );
                }
            }
        }
        Ok(product)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matrix(rows: u64, columns: u64, at: impl Fn(u64, u64) -> u64) -> Tensor {
        let values = (0..rows * columns).map(|index| at(index / columns, index % columns) as f32);
        let bytes = values.flat_map(f32::to_le_bytes).collect();
        Tensor::from_bytes(DType::F32, &[rows, columns], bytes).unwrap()
    }

    #[test]
    fn a_rank_of_several_bands_is_summed_whole_from_any_position() {
        let (rank, columns) = (5, FLOATS_AT_ONCE / 2);
        let (left, right) = (|row, k| row + 2 * k, |k, column| (k * column) % 7);
        let base = matrix(3, columns, |row, _| row);
        let sum = add(&base, &matrix(3, rank, left), &matrix(rank, columns, right), 2.0).unwrap();
        let range = columns - 3..2 * columns + 5;
        let wanted = range.clone().map(|at| {
            let (row, column) = (at / columns, at % columns);
            (row + 2 * (0..rank).map(|k| left(row, k) * right(k, column)).sum::<u64>()) as f32
        });
        assert!(Field::plain(&sum).unwrap().to_vec(range).unwrap().into_iter().eq(wanted));
    }
}
