//! The search for the scale and the offset of each run.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::levels::{Fp4, Integers, Iq4, Levels};
use super::pack::Quantized;
use super::plan::{LevelSet, Plan, Search};
use super::scales::{Storable, reciprocal};
use super::tile::{Range, Tile};
use crate::simd::vectorized;

/// Quantizes `values`, which `tile` has loaded.
pub fn quantize(plan: &Plan, tile: &mut Tile, values: &[f32], out: &mut Quantized) {
    match (plan.levels, plan.search) {
        (LevelSet::Integers(levels), Search::FitWithOffset(margins)) => {
            vectorized!(simd => with_offset(simd, plan, levels, margins, tile, values, out));
        }
        (LevelSet::Integers(levels), _) => {
            vectorized!(simd => without_offset(simd, plan, levels, tile, values, out));
        }
        (LevelSet::Iq4, _) => {
            vectorized!(simd => without_offset(simd, plan, Iq4, tile, values, out))
        }
        (LevelSet::Fp4, _) => {
            vectorized!(simd => without_offset(simd, plan, Fp4, tile, values, out))
        }
    }
}

/// Each run's best trial so far.
struct Best<S: Simd> {
    error: f32x16<S>,
    scale: f32x16<S>,
    offset: f32x16<S>,
}

impl<S: Simd> Best<S> {
    /// The first guess stands only if no trial has a finite error.
    #[inline(always)]
    fn first_guess(scale: f32x16<S>, offset: f32x16<S>) -> Self {
        Self { error: f32x16::splat(scale.simd, f32::INFINITY), scale, offset }
    }

    #[inline(always)]
    fn consider(&mut self, error: f32x16<S>, scale: f32x16<S>, offset: f32x16<S>) {
        let better = error.simd_lt(self.error);
        self.error = better.select(error, self.error);
        self.scale = better.select(scale, self.scale);
        self.offset = better.select(offset, self.offset);
    }
}

#[inline(always)]
fn without_offset<S: Simd>(
    simd: S,
    plan: &Plan,
    levels: impl Levels,
    tile: &mut Tile,
    values: &[f32],
    out: &mut Quantized,
) {
    let zero = f32x16::splat(simd, 0.0);
    let extreme = tile.range(simd).extreme();
    if !plan.search.is_empty() {
        tile.weigh(extreme, plan.emphasis);
    }
    let extreme = if plan.levels.is_symmetric() { extreme.abs() } else { extreme };
    let guess = extreme / plan.levels.farthest();
    let scales = Storable::around(guess, plan.storage, plan.run);
    let mut best = Best::first_guess(scales.round(guess), zero);
    match plan.search {
        Search::Measure(trials) => {
            for &(level, units) in trials {
                let scale = scales.round_beyond(extreme * (1.0 / level), units);
                best.consider(measure(tile, levels, scale), scale, zero);
            }
        }
        Search::Fit(trials) => {
            let per_extreme = reciprocal(extreme);
            for &level in trials {
                let sums = Sums::of::<false>(tile, levels, per_extreme * level, zero);
                let scale = scales.round(sums.products * reciprocal(sums.squares));
                let error = scale * (scale * sums.squares - (sums.products + sums.products));
                best.consider(error, scale, zero);
            }
        }
        Search::FitWithOffset(_) => unreachable!("only integer levels have an offset"),
    }
    out.scales = scales.fields(best.scale, 1.0);
    write_codes(levels, &best, plan.run, values, out);
}

#[inline(always)]
fn with_offset<S: Simd>(
    simd: S,
    plan: &Plan,
    levels: Integers,
    margins: &[(f32, f32)],
    tile: &mut Tile,
    values: &[f32],
    out: &mut Quantized,
) {
    let range @ Range { mut low, high } = tile.range(simd);
    if plan.offset_is_never_positive() {
        low = low.min(0.0);
    }
    let top = levels.high as f32;
    let guess = (high - low) / top;
    let scales = Storable::around(guess, plan.storage, plan.run);
    let offsets = Storable::around(low, plan.storage, plan.run);
    let mut best = Best::first_guess(scales.round(guess), offsets.round(low));
    if !margins.is_empty() {
        tile.weigh(range.extreme(), plan.emphasis);
        let (mean, total_weight) = tile.center(simd);
        let per_weight = reciprocal(total_weight);
        let per_span = reciprocal(high - low);
        for trial in 0..margins.len() + plan.polish {
            let (per_scale, level_of_mean) = if let Some(&(below, above)) = margins.get(trial) {
                let per_scale = per_span * (top + below + above);
                (per_scale, (mean - low) * per_scale - below)
            } else {
                let per_scale = reciprocal(best.scale);
                (per_scale, (mean - best.offset) * per_scale)
            };
            // The line of least squares through the points (level, value). The values are centred.
            let sums = Sums::of::<true>(tile, levels, per_scale, level_of_mean);
            let mean_level = sums.levels * per_weight;
            let spread = sums.squares - sums.levels * mean_level;
            let free_scale = scales.round(sums.products * reciprocal(spread));
            let offset = offsets.round(mean - free_scale * mean_level);
            // The stored offset can be far from the line's, so the scale is fitted again through it.
            let rise = mean - offset;
            let scale =
                scales.round((sums.products + rise * sums.levels) * reciprocal(sums.squares));
            let miss = scale * mean_level - rise;
            let error = scale * (scale * spread - (sums.products + sums.products));
            best.consider(error + total_weight * miss * miss, scale, offset);
        }
    }
    out.scales = scales.fields(best.scale, 1.0);
    out.offsets = offsets.fields(best.offset, -1.0);
    write_codes(levels, &best, plan.run, values, out);
}

/// The weighted squared error of each run at `scale`.
#[inline(always)]
fn measure<S: Simd>(tile: &Tile, levels: impl Levels, scale: f32x16<S>) -> f32x16<S> {
    let simd = scale.simd;
    let per_scale = reciprocal(scale);
    let mut error = f32x16::splat(simd, 0.0);
    for (values, weights) in tile.rows() {
        let values = f32x16::load_array_ref(simd, values);
        let miss = levels.nearest(values * per_scale) * scale - values;
        error += miss * miss * f32x16::load_array_ref(simd, weights);
    }
    error
}

/// Weighted sums over the levels that a trial picks. They give the error of those levels at any
/// scale and offset, less the sum of the squared values, which is the same for every trial.
struct Sums<S: Simd> {
    levels: f32x16<S>,
    squares: f32x16<S>,
    /// Of each level and its value.
    products: f32x16<S>,
}

impl<S: Simd> Sums<S> {
    #[inline(always)]
    fn of<const SHIFTED: bool>(
        tile: &Tile,
        levels: impl Levels,
        per_scale: f32x16<S>,
        shift: f32x16<S>,
    ) -> Self {
        let simd = per_scale.simd;
        let zero = f32x16::splat(simd, 0.0);
        let mut sums = Self { levels: zero, squares: zero, products: zero };
        for (values, weights) in tile.rows() {
            let values = f32x16::load_array_ref(simd, values);
            let scaled = values * per_scale;
            let level = levels.nearest(if SHIFTED { scaled + shift } else { scaled });
            let weighted = level * f32x16::load_array_ref(simd, weights);
            sums.levels += weighted;
            sums.squares += weighted * level;
            sums.products += weighted * values;
        }
        sums
    }
}

/// Works on the values in their first order, so that nothing has to be turned back.
#[inline(always)]
fn write_codes<S: Simd>(
    levels: impl Levels,
    best: &Best<S>,
    run: usize,
    values: &[f32],
    out: &mut Quantized,
) {
    let per_scale = reciprocal(best.scale).to_array();
    let offset = best.offset.to_array();
    for (row, (values, codes)) in values.as_chunks().0.iter().zip(&mut out.codes.0).enumerate() {
        let lane = if run == 16 { row % 16 } else { row / 2 };
        let values = f32x16::load_array_ref(best.scale.simd, values);
        levels.code((values - offset[lane]) * per_scale[lane]).store_array(codes);
    }
}
