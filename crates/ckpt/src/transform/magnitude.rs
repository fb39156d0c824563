//! A weight whose outputs are each scaled to a given length, as DoRA defines it (Liu et al., 2024).

use std::sync::OnceLock;

use ckpt_numeric::DType;

use super::field::{Field, read_floats, rows};
use crate::error::{Error, Result};
use crate::model::{Computed, Tensor};

const FLOATS_AT_ONCE: u64 = 1 << 20;

/// Where a weight has its outputs. Its axes after the first are taken as one.
#[derive(Clone, Copy, PartialEq)]
pub enum Outputs {
    Rows,
    Columns,
}

/// `direction`, with the weights of each output scaled so that their norm is its `magnitude`.
pub fn rescaled(direction: &Tensor, magnitude: &Tensor, outputs: Outputs) -> Result<Tensor> {
    let rows = direction.shape().first().copied().unwrap_or(0);
    let columns = direction.element_count().checked_div(rows).unwrap_or(0);
    let count = if outputs == Outputs::Rows { rows } else { columns };
    if magnitude.element_count() != count || columns == 0 {
        let message = format!("its magnitude is {magnitude}, and its weight has {count} outputs");
        return Err(Error::invalid(message).with_help("the adapter is for another model"));
    }
    let rescaled = Rescaled {
        inputs: [direction.clone(), magnitude.clone()],
        direction: Field::plain(direction)?,
        magnitude: Field::plain(magnitude)?,
        columns,
        outputs,
        factors: OnceLock::new(),
    };
    Tensor::computed(DType::F32, direction.shape(), rescaled)
}

struct Rescaled {
    inputs: [Tensor; 2],
    direction: Field,
    magnitude: Field,
    columns: u64,
    outputs: Outputs,
    /// For each output. They take a pass over the direction, which the first read makes.
    factors: OnceLock<Result<Vec<f32>>>,
}

impl Rescaled {
    /// The output of the element at `position`, and how far on that of the next in its row is.
    fn output_at(&self, position: u64) -> (usize, usize) {
        match self.outputs {
            Outputs::Rows => ((position / self.columns) as usize, 0),
            Outputs::Columns => ((position % self.columns) as usize, 1),
        }
    }

    fn work_out_factors(&self) -> Result<Vec<f32>> {
        let [len, count] = self.inputs.each_ref().map(Tensor::element_count);
        let mut squares = vec![0f64; count as usize];
        for first in (0..len).step_by(FLOATS_AT_ONCE as usize) {
            let mut values = self.direction.to_vec(first..len.min(first + FLOATS_AT_ONCE))?;
            for (position, run) in rows(first, self.columns, &mut values) {
                let (output, step) = self.output_at(position);
                for (at, value) in run.iter().enumerate() {
                    squares[output + at * step] += f64::from(*value).powi(2);
                }
            }
        }
        let magnitudes = self.magnitude.to_vec(0..count)?;
        let factor =
            |(magnitude, square): (f32, f64)| (f64::from(magnitude) / square.sqrt()) as f32;
        Ok(magnitudes.into_iter().zip(squares).map(factor).collect())
    }
}

impl Computed for Rescaled {
    fn inputs(&self) -> &[Tensor] {
        &self.inputs
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let factors = self.factors.get_or_init(|| self.work_out_factors());
        let factors = factors.as_ref().map_err(Error::clone)?;
        read_floats(offset, out, |first, floats| {
            self.direction.fill(first, floats)?;
            for (position, run) in rows(first, self.columns, floats) {
                let (output, step) = self.output_at(position);
                for (at, value) in run.iter_mut().enumerate() {
                    *value *= factors[output + at * step];
                }
            }
            Ok(())
        })
    }
}
