//! The difference of two matrices, as the product of two thin ones.

use std::sync::{Arc, OnceLock};

use ckpt_numeric::svd::{Factors, Matrix, Thin};
use ckpt_numeric::{DType, combine};

use super::combine::Crew;
use super::field::{Field, read_floats};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::model::{Computed, Tensor};

const READ_ELEMENTS: usize = 1 << 20;
const ROWS_IN_A_JOB: usize = 64;

/// It is worked out when a factor is first read. That holds the difference as F32, for one matrix at
/// a time, and from then on the factors.
pub struct Factored {
    /// Before and after.
    inputs: [Tensor; 2],
    is_transposed: bool,
    rank: u64,
    crew: Arc<Crew>,
    factors: OnceLock<Result<Factors>>,
}

impl Factored {
    /// `inputs` are matrices of one shape, which is not empty. With `is_transposed`, it is the
    /// transpose of their difference that is factored.
    pub fn new(inputs: [Tensor; 2], is_transposed: bool, rank: u64, crew: &Arc<Crew>) -> Arc<Self> {
        Arc::new(Self { inputs, is_transposed, rank, crew: crew.clone(), factors: OnceLock::new() })
    }

    /// The left factor and the right one, as F32.
    pub fn tensors(self: &Arc<Self>) -> Result<[Tensor; 2]> {
        let side = |axis: usize| self.inputs[0].shape()[axis ^ usize::from(self.is_transposed)];
        let factor = |shape: [u64; 2], is_left| {
            Tensor::computed(DType::F32, &shape, Factor { of: self.clone(), is_left })
        };
        Ok([factor([side(0), self.rank], true)?, factor([self.rank, side(1)], false)?])
    }

    /// The share of the difference's sum of squares that the product has, if it has been worked out.
    pub fn kept(&self) -> Option<f64> {
        Some(self.factors.get()?.as_ref().ok()?.kept)
    }

    fn work_out(&self, engine: &Engine) -> Result<Factors> {
        let difference = self.difference(engine)?;
        let matrix = Matrix::new(&difference, self.inputs[0].shape()[1] as usize);
        let matrix = if self.is_transposed { matrix.transposed() } else { matrix };
        let multiply = |matrix: Matrix<'_>, thin: &Thin| {
            let tops = Vec::from_iter((0..matrix.rows()).step_by(ROWS_IN_A_JOB));
            let rows =
                |&top: &usize| Ok(matrix.times(thin, top..matrix.rows().min(top + ROWS_IN_A_JOB)));
            engine.map(&tops, rows).map(|blocks| blocks.concat())
        };
        let factors = matrix.factor(self.rank as usize, multiply)?;
        match factors.kept.is_nan() {
            true => Err(Error::invalid("its change is not finite, so it has no factors")),
            false => Ok(factors),
        }
    }

    fn difference(&self, engine: &Engine) -> Result<Vec<f32>> {
        self.inputs.iter().try_for_each(Tensor::require_bounded)?;
        let [before, after] = [Field::plain(&self.inputs[0])?, Field::plain(&self.inputs[1])?];
        let len = before.source.element_count() as usize;
        let mut difference = Vec::new();
        difference.try_reserve_exact(len).map_err(|_| {
            Error::unsupported(format!("there is no memory to hold its change, of {len} values"))
        })?;
        difference.resize(len, 0.0);
        for (first, run) in (0..).step_by(READ_ELEMENTS).zip(difference.chunks_mut(READ_ELEMENTS)) {
            engine.require_running()?;
            after.fill(first, run)?;
            combine::subtract(run, &before.to_vec(first..first + run.len() as u64)?);
        }
        Ok(difference)
    }
}

struct Factor {
    of: Arc<Factored>,
    is_left: bool,
}

impl Computed for Factor {
    fn inputs(&self) -> &[Tensor] {
        &self.of.inputs
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let of = &self.of;
        let factors = of.factors.get_or_init(|| of.crew.hire(|engine| of.work_out(engine)));
        let Factors { left, right, .. } = factors.as_ref().map_err(Error::clone)?;
        let values = if self.is_left { left } else { right };
        read_floats(offset, out, |first, floats| {
            floats.copy_from_slice(&values[first as usize..][..floats.len()]);
            Ok(())
        })
    }
}
