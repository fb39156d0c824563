//! The code of each value, once its run has a scale, and how far that leaves it from the source.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::levels::{Fp4, Iq4, Levels};
use super::plan::{LevelSet, Plan, Search};
use super::scales::{Fields, reciprocal};
use super::search::{Choice, with_offset, without_offset};
use super::tile::{MAX_VALUES, Tile};
use crate::simd::{Aligned, vectorized};

/// The fields of a tile's blocks, not yet packed.
pub struct Quantized {
    /// In the order of the values, 16 to a row.
    pub codes: Aligned<[[i32; 16]; MAX_VALUES / 16]>,
    pub scales: Fields,
    pub offsets: Fields,
    pub squared_error: f32,
    pub squared_values: f32,
}

impl Quantized {
    pub fn new() -> Self {
        Self {
            codes: Aligned([[0; 16]; MAX_VALUES / 16]),
            scales: Fields::default(),
            offsets: Fields::default(),
            squared_error: 0.0,
            squared_values: 0.0,
        }
    }

    /// Quantizes `values`, which `tile` has loaded.
    pub fn fill(&mut self, plan: &Plan, tile: &mut Tile, values: &[f32]) {
        match (plan.levels, plan.search) {
            (LevelSet::Integers(levels), Search::FitWithOffset(trials)) => vectorized!(simd => {
                let choice = with_offset(simd, plan, levels, trials, tile);
                self.apply::<_, true>(choice, levels, plan.run, values);
            }),
            (LevelSet::Integers(levels), _) => self.fill_without_offset(plan, levels, tile, values),
            (LevelSet::Iq4, _) => self.fill_without_offset(plan, Iq4, tile, values),
            (LevelSet::Fp4, _) => self.fill_without_offset(plan, Fp4, tile, values),
        }
    }

    /// Whether the two sums can be trusted, and every F16 is finite.
    pub fn is_finite(&self) -> bool {
        (self.squared_error + self.squared_values).is_finite()
            && self.scales.is_finite()
            && self.offsets.is_finite()
    }

    fn fill_without_offset(
        &mut self,
        plan: &Plan,
        levels: impl Levels,
        tile: &mut Tile,
        values: &[f32],
    ) {
        vectorized!(simd => {
            let choice = without_offset(simd, plan, levels, tile);
            self.apply::<_, false>(choice, levels, plan.run, values);
        });
    }

    /// Takes the values in their first order, so that nothing has to be turned back.
    #[inline(always)]
    fn apply<S: Simd, const OFFSET: bool>(
        &mut self,
        choice: Choice<S>,
        levels: impl Levels,
        run: usize,
        values: &[f32],
    ) {
        let simd = choice.scale.simd;
        let scale = choice.scale.to_array();
        let per_scale = reciprocal(choice.scale).to_array();
        let offset = choice.offset.to_array();
        let rows_in_run_log2 = (run / 16).trailing_zeros();
        let mut errors = f32x16::splat(simd, 0.0);
        let mut squares = errors;
        for (row, (values, codes)) in values.as_chunks().0.iter().zip(&mut self.codes.0).enumerate()
        {
            let lane = (row >> rows_in_run_log2) % 16;
            let values = f32x16::load_array_ref(simd, values);
            let scaled = if OFFSET { values - offset[lane] } else { values } * per_scale[lane];
            levels.code(scaled).store_array(codes);
            // In the decoders' order, so this is the very value that they will give.
            let product = levels.nearest(scaled) * scale[lane];
            let error = if OFFSET { product + offset[lane] } else { product } - values;
            errors += error * error;
            squares += values * values;
        }
        self.scales = choice.scale_fields;
        self.offsets = choice.offset_fields;
        self.squared_error = errors.reduce_sum();
        self.squared_values = squares.reduce_sum();
    }
}
