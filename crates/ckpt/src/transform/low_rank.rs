//! A matrix plus a product of two thin ones.

use ckpt_numeric::DType;

use super::field::{Field, read_floats, rows};
use crate::error::{Error, Result};
use crate::model::{Access, Computed, Tensor};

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

    /// Every read needs the whole of the right factor.
    fn access(&self) -> Access {
        Access::Scattered
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let [base, left, right] = &self.fields;
        let (rank, columns) = (right.shape[0], right.shape[1]);
        read_floats(offset, out, |first, floats| {
            base.fill(first, floats)?;
            let top = first / columns;
            let left =
                left.to_vec(top * rank..(first + floats.len() as u64).div_ceil(columns) * rank)?;
            let right = right.to_vec(0..rank * columns)?;
            let mut product = Vec::new();
            for (at, run) in rows(first, columns, floats) {
                product.clear();
                product.resize(run.len(), 0.0);
                for (&factor, row) in left[((at / columns - top) * rank) as usize..]
                    .iter()
                    .zip(right.chunks(columns as usize))
                {
                    ckpt_numeric::add_scaled(
                        &mut product,
                        factor,
                        &row[(at % columns) as usize..][..run.len()],
                    );
                }
                ckpt_numeric::add_scaled(run, self.scale, &product);
            }
            Ok(())
        })
    }
}
