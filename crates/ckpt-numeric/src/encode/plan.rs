//! For each type: what it can store, and what its search tries.

use super::levels::Integers;
use super::scales::Storage;
use crate::DType;

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// How many values share a scale.
    pub run: usize,
    pub levels: LevelSet,
    pub storage: Storage,
    /// How much more the error of a run's largest value counts than that of a zero, less 1.
    pub emphasis: f32,
    pub search: Search,
}

#[derive(Clone, Copy, Debug)]
pub enum LevelSet {
    Integers(Integers),
    Iq4,
    Fp4,
}

/// The trials for each run. Its *extreme* is its value of the greatest magnitude.
#[derive(Clone, Copy, Debug)]
pub enum Search {
    /// Each trial measures the error at the scale that puts the extreme at this level.
    Measure(&'static [f32]),
    /// Each trial puts the extreme at this level, rounds the values, and fits a scale to them.
    Fit(&'static [f32]),
    /// Each `(below, above)` puts the least value that far below the lowest level and the greatest
    /// that far above the highest, rounds the values, and fits a scale and an offset to them.
    FitWithOffset(&'static [(f32, f32)]),
}

impl LevelSet {
    /// The level of the greatest magnitude. For FP4 it is the greatest power of two.
    pub fn farthest(self) -> f32 {
        match self {
            Self::Integers(Integers { low, high }) => (if -low > high { low } else { high }) as f32,
            Self::Iq4 => -127.0,
            Self::Fp4 => 8.0,
        }
    }

    /// Whether each level's negative is a level too, so that a scale never needs a sign.
    pub fn is_symmetric(self) -> bool {
        match self {
            Self::Integers(Integers { low, high }) => low == -high,
            Self::Iq4 => false,
            Self::Fp4 => true,
        }
    }
}

impl Plan {
    pub fn of(dtype: DType, has_importance: bool) -> Option<Self> {
        let integers = |low, high| LevelSet::Integers(Integers { low, high });
        let multiples =
            |low, high, anchor| Storage::Multiples { factors: Integers { low, high }, anchor };
        let (run, levels, storage) = match dtype {
            DType::Q4_0 => (32, integers(-8, 7), Storage::Half),
            DType::Q4_1 => (32, integers(0, 15), Storage::Half),
            DType::Q5_0 => (32, integers(-16, 15), Storage::Half),
            DType::Q5_1 => (32, integers(0, 31), Storage::Half),
            // ggml never writes -128, and its dot products negate these bytes.
            DType::Q8_0 => (32, integers(-127, 127), Storage::Half),
            DType::Q2_K => (16, integers(0, 3), multiples(0, 15, 15.0)),
            DType::Q3_K if has_importance => (16, integers(-4, 3), multiples(-32, 31, -24.0)),
            DType::Q3_K => (16, integers(-4, 3), multiples(-32, 31, -27.0)),
            DType::Q4_K => (32, integers(0, 15), multiples(0, 63, 58.0)),
            DType::Q5_K => (32, integers(0, 31), multiples(0, 63, 58.0)),
            DType::Q6_K => (16, integers(-32, 31), multiples(-128, 127, -110.0)),
            DType::IQ4_NL => (32, LevelSet::Iq4, Storage::Half),
            DType::IQ4_XS => (32, LevelSet::Iq4, multiples(-32, 31, -27.0)),
            DType::MXFP4 => (32, LevelSet::Fp4, Storage::PowerOfTwo),
            _ => return None,
        };
        let (search, emphasis) = search_for(dtype, has_importance)?;
        Some(Self { run, levels, storage, emphasis, search })
    }
}

/// The trials and the emphasis. Each trial is one pass over the values, so their number sets the
/// speed. Uneven importance spreads the best scales wider, and so repays more trials.
fn search_for(dtype: DType, has_importance: bool) -> Option<(Search, f32)> {
    use Search::{Fit, FitWithOffset, Measure};
    Some(match (dtype, has_importance) {
        // Here ggml only rounds, and to keep up with it leaves time for one trial at most.
        (DType::Q4_0, false) => (Fit(&Q4_0[..1]), 0.0),
        (DType::Q5_0, false) => (Fit(&Q5_0[..1]), 0.0),
        (DType::Q4_1 | DType::Q5_1, false) => (FitWithOffset(&[]), 0.0),

        (DType::Q4_0, true) => (Fit(Q4_0), 0.5),
        (DType::Q5_0, true) => (Fit(Q5_0), 0.5),
        (DType::Q8_0, _) => (Measure(&[127.0, 126.0, 125.0, 124.0]), 0.0),
        (DType::Q2_K, _) => (FitWithOffset(TWO_BITS), 1.0),
        (DType::Q3_K, false) => (Fit(&Q3_K[..3]), 0.5),
        (DType::Q3_K, true) => (Fit(Q3_K), 0.25),
        (DType::Q4_K, false) => (FitWithOffset(&FOUR_BITS[..10]), 0.5),
        (DType::Q4_K | DType::Q4_1, true) => (FitWithOffset(FOUR_BITS), 0.5),
        (DType::Q5_K, false) => (FitWithOffset(&FIVE_BITS[..10]), 0.5),
        (DType::Q5_K | DType::Q5_1, true) => (FitWithOffset(FIVE_BITS), 0.5),
        (DType::Q6_K, false) => (Fit(&Q6_K[..7]), 0.5),
        (DType::Q6_K, true) => (Fit(Q6_K), 0.5),
        (DType::IQ4_NL | DType::IQ4_XS, false) => (Fit(&IQ4[..9]), 0.5),
        (DType::IQ4_NL | DType::IQ4_XS, true) => (Fit(IQ4), 0.5),
        // The scale is rounded down, so the first may clip the extreme and the second cannot.
        (DType::MXFP4, _) => (Measure(&[8.0, 4.0]), 0.5),
        _ => return None,
    })
}

// Each list starts with the trial that just covers the values. The others come from a fine grid,
// roughly in the order of how much error each removed from normal, heavy-tailed and trained weights.

const Q4_0: &[f32] = &[
    -8.0, -8.7, -7.1, -9.6, -8.3, -6.1, -7.7, -6.8, 8.5, -10.0, -9.1, -7.4, -5.2, -8.5, -8.2, -7.8,
    7.2,
];
const Q5_0: &[f32] = &[
    -16.0, -15.0, -16.6, -14.0, -13.0, -18.0, -15.7, -16.3, -12.2, -15.3, -17.1, -14.7, -11.2,
    -14.3, -13.4,
];
const Q3_K: &[f32] =
    &[-4.0, -3.2, -4.4, -3.7, -4.9, -6.2, 4.5, 3.0, -4.2, -5.4, 3.3, -3.5, 3.7, -2.9];
const Q6_K: &[f32] = &[-32.0, -31.0, -30.0, -29.0, -28.0, -27.0, -32.5, -35.0, -40.0];
const IQ4: &[f32] = &[
    -127.0, 114.0, -136.0, -108.0, -122.0, 126.0, -132.0, 120.0, 108.0, -146.0, 92.0, -86.0, 138.0,
    -112.0, -100.0, -118.0,
];

#[rustfmt::skip]
const TWO_BITS: &[(f32, f32)] = &[
    (0.0, 0.0), (0.45, 0.3), (0.0, 0.45), (0.6, -0.15), (0.15, 0.6), (0.3, 0.0), (-0.15, 0.75),
    (-0.3, 0.15), (0.15, -0.9), (1.05, 0.3), (1.05, 1.2), (0.15, 1.2),
];
#[rustfmt::skip]
const FOUR_BITS: &[(f32, f32)] = &[
    (0.0, 0.0), (0.4, -0.2), (0.0, 0.4), (0.2, -0.8), (0.2, 0.0), (-0.2, 0.2), (-0.2, -0.8),
    (0.4, 0.4), (-0.2, 0.6), (0.2, -1.2), (-0.8, 0.0), (0.8, 0.0), (-1.0, -0.8), (0.0, 0.8),
    (0.4, 0.0), (-1.0, 0.2), (-0.2, 0.0), (-0.8, -1.0), (0.0, 1.4), (0.0, -0.2), (1.4, 0.4),
    (1.0, 1.0),
];
#[rustfmt::skip]
const FIVE_BITS: &[(f32, f32)] = &[
    (0.0, 0.0), (-0.8, 0.2), (-0.2, 0.2), (0.2, -0.2), (0.0, -1.0), (-1.0, -0.8), (0.0, -2.0),
    (-0.8, -1.8), (-0.2, -0.8), (0.4, 0.2), (-1.2, 0.2), (-0.8, -0.2), (0.0, 0.6), (0.6, -0.2),
    (-1.8, 0.0), (0.4, -1.0), (-2.0, -0.8), (-0.2, -1.8), (-1.0, -1.2), (0.2, 0.4), (1.0, 0.0),
    (-1.8, -1.8),
];
