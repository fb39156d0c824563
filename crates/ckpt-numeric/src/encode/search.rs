//! The search for the scale and the offset of each run.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::levels::{Integers, Levels};
use super::plan::{Plan, Search};
use super::scales::{Fields, Slope, Storable, bottom, reciprocal};
use super::tile::{Range, Tile};

/// What the search settled on, for each run of a tile.
pub struct Choice<S: Simd> {
    pub scale: f32x16<S>,
    pub offset: f32x16<S>,
    pub scale_fields: Fields,
    pub offset_fields: Fields,
}

/// Each run's best trial so far.
struct Best<S: Simd> {
    error: f32x16<S>,
    scale: f32x16<S>,
    offset: f32x16<S>,
}

impl<S: Simd> Best<S> {
    /// The first guess stands if there is no trial, or none with a finite error.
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
pub fn without_offset<S: Simd>(
    simd: S,
    plan: &Plan,
    levels: impl Levels,
    tile: &mut Tile,
) -> Choice<S> {
    let zero = f32x16::splat(simd, 0.0);
    let extreme = tile.range(simd).extreme();
    let importance = tile.weigh(extreme, plan.emphasis);
    let extreme = if plan.levels.is_symmetric() { extreme.abs() } else { extreme };
    let guess = extreme * (1.0 / plan.levels.farthest());
    let mut scales = Storable::around(guess, plan.storage, plan.run);
    let mut best = Best::first_guess(scales.round(guess), zero);
    match plan.search {
        Search::Measure(trials) => {
            for &level in trials {
                let scale = scales.round(extreme / level);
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
    // One loud column can outweigh the rest of its block, and needs more than the nearest factor.
    if let Some(importance) = importance
        && scales.has_unit()
    {
        let scale = best.scale;
        let sums = Sums::of::<false>(tile, levels, reciprocal(scale), zero);
        let pull = scale * (sums.products - scale * sums.squares);
        let slope = Slope { importance, pull, stiffness: scale * scale * sums.squares };
        best.scale = scales.refit_unit(scale, slope, plan.run);
    }
    let scale_fields = scales.fields(best.scale, 1.0);
    Choice { scale: best.scale, offset: zero, scale_fields, offset_fields: Fields::default() }
}

#[inline(always)]
pub fn with_offset<S: Simd>(
    simd: S,
    plan: &Plan,
    levels: Integers,
    trials: &[(f32, f32)],
    tile: &mut Tile,
) -> Choice<S> {
    let range @ Range { low, high } = tile.range(simd);
    let low = bottom(low, plan.storage, plan.run);
    let top = levels.high as f32;
    let guess = (high - low) / top;
    let mut scales = Storable::around(guess, plan.storage, plan.run);
    let mut offsets = Storable::around(low, plan.storage, plan.run);
    let mut best = Best::first_guess(scales.round(guess), offsets.round(low));
    if !trials.is_empty() {
        let importance = tile.weigh(range.extreme(), plan.emphasis);
        let (mean, total_weight) = tile.center(simd);
        let per_weight = reciprocal(total_weight);
        let per_span = reciprocal(high - low);
        for &(below, above) in trials {
            let per_scale = per_span * (top + below + above);
            let sums = Sums::of::<true>(tile, levels, per_scale, (mean - low) * per_scale - below);
            // The line of least squares through the points (level, value).
            let mean_level = sums.levels * per_weight;
            let spread = sums.squares - sums.levels * mean_level;
            let slope = scales.round(sums.products * reciprocal(spread));
            let offset = offsets.round(mean - slope * mean_level);
            // The stored offset can be far from the line's, so the scale is fitted again through it.
            let rise = mean - offset;
            let scale =
                scales.round((sums.products + rise * sums.levels) * reciprocal(sums.squares));
            let bias = scale * mean_level - rise;
            let error = scale * (scale * spread - (sums.products + sums.products));
            best.consider(error + total_weight * bias * bias, scale, offset);
        }
        // As without an offset, for each of the two units in turn.
        if let Some(importance) = importance
            && offsets.has_unit()
        {
            let Best { scale, offset, .. } = best;
            let rise = mean - offset;
            let per_scale = reciprocal(scale);
            let sums = Sums::of::<true>(tile, levels, per_scale, rise * per_scale);
            let pull = offset * (total_weight * rise - scale * sums.levels);
            let slope = Slope { importance, pull, stiffness: offset * offset * total_weight };
            best.offset = offsets.refit_unit(offset, slope, plan.run);

            let products = sums.products + (mean - best.offset) * sums.levels;
            let pull = scale * (products - scale * sums.squares);
            let slope = Slope { importance, pull, stiffness: scale * scale * sums.squares };
            best.scale = scales.refit_unit(scale, slope, plan.run);
        }
    }
    Choice {
        scale: best.scale,
        offset: best.offset,
        scale_fields: scales.fields(best.scale, 1.0),
        offset_fields: offsets.fields(best.offset, -1.0),
    }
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
