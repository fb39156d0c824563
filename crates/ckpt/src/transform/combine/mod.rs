//! One tensor that is worked out from the same tensor of several models.
//!
//! A formula that needs a norm or a threshold surveys its inputs when the result is first read. So a
//! dry run reads nothing, a part of a job surveys only its own tensors, and the bytes are still in
//! the page cache when they are read again to be merged.

mod angles;
mod changes;
mod tiles;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use ckpt_numeric::{DType, add_scaled, combine};

pub use self::angles::{Angular, VectorKind};
pub use self::changes::{Changes, Sparsifier, Term};
pub use self::tiles::Crew;
use self::tiles::{Inputs, Tile};
use crate::error::Result;
use crate::model::{Computed, Tensor};

/// Where a formula has a base, that is its first input.
pub enum Combination {
    /// Each input times its factor.
    Sum(Vec<f32>),
    Angular {
        rule: Angular,
        extent: VectorKind,
        has_base: bool,
    },
    Changes(Changes),
}

/// `inputs` are floats of one shape. The sums are made in F32, and rounded once to `dtype`.
/// `overflows` counts those that this makes infinite.
pub fn combined(
    inputs: Vec<Tensor>,
    formula: Combination,
    dtype: DType,
    overflows: Arc<AtomicU64>,
    crew: &Arc<Crew>,
) -> Result<Tensor> {
    let shape = inputs[0].shape().to_vec();
    let (has_base, needs_rows) = match &formula {
        Combination::Sum(_) => (false, false),
        Combination::Angular { extent, has_base, .. } => {
            (*has_base, extent.on(&shape) == VectorKind::Rows)
        }
        Combination::Changes(changes) => (true, changes.needs_rows()),
    };
    let inputs = Inputs::new(inputs, has_base, needs_rows, crew)?;
    let survey = OnceLock::new();
    Tensor::computed(dtype, &shape, Combined { inputs, formula, dtype, overflows, survey })
}

struct Combined {
    inputs: Inputs,
    formula: Combination,
    dtype: DType,
    overflows: Arc<AtomicU64>,
    survey: OnceLock<Result<Box<dyn Blend>>>,
}

/// A formula, with all that it must know of the whole tensors.
trait Blend: Send + Sync {
    /// Fills `out`, which is as long as the tile.
    fn blend(&self, tile: &mut Tile<'_>, out: &mut [f32]);
}

/// The base, if there is one, and each run times its factor.
struct Sum(Vec<f32>);

impl Blend for Sum {
    fn blend(&self, tile: &mut Tile<'_>, out: &mut [f32]) {
        tile.sum_into(&self.0, out);
        tile.add_base(out);
    }
}

impl Tile<'_> {
    fn sum_into(&self, factors: &[f32], out: &mut [f32]) {
        combine::scale_into(out, factors[0], self.run(0));
        for (at, &factor) in factors.iter().enumerate().skip(1) {
            add_scaled(out, factor, self.run(at));
        }
    }

    fn add_base(&self, out: &mut [f32]) {
        if let Some(base) = self.base {
            add_scaled(out, 1.0, base);
        }
    }
}

impl Combined {
    fn surveyed(&self) -> Result<Box<dyn Blend>> {
        match &self.formula {
            Combination::Sum(factors) => Ok(Box::new(Sum(factors.clone()))),
            Combination::Angular { rule, extent, .. } => rule.surveyed(*extent, &self.inputs),
            Combination::Changes(changes) => changes.surveyed(&self.inputs),
        }
    }
}

impl Computed for Combined {
    fn inputs(&self) -> &[Tensor] {
        &self.inputs.tensors
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let formula = self.survey.get_or_init(|| self.surveyed()).as_ref().map_err(Clone::clone)?;
        let width = self.dtype.block_bytes();
        let wanted = offset / width..(offset + out.len() as u64) / width;
        let mut floats = Vec::new();
        let mut rest = out;
        let mut overflows = 0;
        self.inputs.tiles(wanted.clone(), &mut |tile| {
            floats.resize(tile.len, 0.0);
            formula.blend(tile, &mut floats);
            let skipped = wanted.start.saturating_sub(tile.first) as usize;
            let end = (wanted.end - tile.first).min(tile.len as u64) as usize;
            let (target, later) =
                std::mem::take(&mut rest).split_at_mut((end - skipped) * width as usize);
            overflows += ckpt_numeric::from_f32(&floats[skipped..end], self.dtype, target);
            rest = later;
        })?;
        self.overflows.fetch_add(overflows, Ordering::Relaxed);
        Ok(())
    }
}
