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
    /// How many more times a fit with an offset starts from the best so far.
    pub polish: usize,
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
    /// For types with few scales to choose from. Each `(level, units)` measures the error at the
    /// scale that puts the extreme at `level`, made larger by that many of the block's units.
    Measure(&'static [(f32, f32)]),
    /// Each trial puts the extreme at this level, rounds the values, and fits a scale to them.
    Fit(&'static [f32]),
    /// Each `(below, above)` puts the least value that far below the lowest level and the greatest
    /// that far above the highest, rounds the values, and fits a scale and an offset to them.
    FitWithOffset(&'static [(f32, f32)]),
}

impl Search {
    pub fn is_empty(self) -> bool {
        match self {
            Self::Measure(trials) | Self::FitWithOffset(trials) => trials.is_empty(),
            Self::Fit(trials) => trials.is_empty(),
        }
    }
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
        use Search::{Fit, FitWithOffset, Measure};
        let integers = |low, high| LevelSet::Integers(Integers { low, high });
        let multiples =
            |low, high, anchor| Storage::Multiples { factors: Integers { low, high }, anchor };
        let (run, levels, storage) = match dtype {
            DType::Q4_0 => (32, integers(-8, 7), Storage::Half),
            DType::Q4_1 => (32, integers(0, 15), Storage::Half),
            DType::Q5_0 => (32, integers(-16, 15), Storage::Half),
            DType::Q5_1 => (32, integers(0, 31), Storage::Half),
            DType::Q8_0 => (32, integers(-127, 127), Storage::Half),
            DType::Q2_K => (16, integers(0, 3), multiples(0, 15, 15.0)),
            DType::Q3_K => (16, integers(-4, 3), multiples(-32, 31, -31.0)),
            DType::Q4_K => (32, integers(0, 15), multiples(0, 63, 62.0)),
            DType::Q5_K => (32, integers(0, 31), multiples(0, 63, 62.0)),
            DType::Q6_K => (16, integers(-32, 31), multiples(-128, 127, -124.0)),
            DType::IQ4_NL => (32, LevelSet::Iq4, Storage::Half),
            DType::IQ4_XS => (32, LevelSet::Iq4, multiples(-32, 31, -30.0)),
            DType::MXFP4 => (32, LevelSet::Fp4, Storage::PowerOfTwo),
            _ => return None,
        };
        let search = match (dtype, has_importance) {
            (DType::Q4_0, false) => Fit(&[-8.0]),
            (DType::Q5_0, false) => Fit(&[-16.0]),
            (DType::Q4_1 | DType::Q5_1, false) => FitWithOffset(&[]),
            (DType::Q4_0, true) => Fit(Q4_0),
            (DType::Q5_0, true) => Fit(Q5_0),
            (DType::Q4_1, true) => FitWithOffset(SIXTEEN_LEVELS),
            (DType::Q5_1, true) => FitWithOffset(THIRTY_TWO_LEVELS),
            (DType::Q2_K, _) => FitWithOffset(FOUR_LEVELS),
            (DType::Q3_K, false) => Fit(&[-4.0, 3.2, -4.4, -3.7]),
            (DType::Q3_K, true) => Fit(Q3_K),
            (DType::Q4_K, false) => FitWithOffset(&SIXTEEN_LEVELS[..10]),
            (DType::Q4_K, true) => FitWithOffset(SIXTEEN_LEVELS),
            (DType::Q5_K, false) => FitWithOffset(&THIRTY_TWO_LEVELS[..10]),
            (DType::Q5_K, true) => FitWithOffset(THIRTY_TWO_LEVELS),
            (DType::Q6_K, false) => Fit(&Q6_K[..7]),
            (DType::Q6_K, true) => Fit(Q6_K),
            (DType::IQ4_NL | DType::IQ4_XS, _) => Fit(IQ4),
            (DType::Q8_0, _) => Measure(&[(127.0, 0.0), (126.0, 0.0), (125.0, 0.0), (124.0, 0.0)]),
            _ => Measure(&[(8.0, 0.0), (4.0, 0.0)]),
        };
        Some(Self { run, levels, storage, emphasis: 1.0, search, polish: 1 })
    }

    /// The K types store an offset as an unsigned factor, and subtract it.
    pub fn offset_is_never_positive(&self) -> bool {
        matches!(self.storage, Storage::Multiples { .. })
    }
}

const Q4_0: &[f32] = &[
    -8.0, -8.7, -7.1, -9.6, -8.3, -6.1, -7.7, -6.8, 8.5, -10.0, -9.1, -7.4, -5.2, -8.5, -8.2, -7.8,
    7.2,
];
const Q5_0: &[f32] = &[
    -16.0, -15.0, -16.6, -14.0, -13.0, -18.0, -15.7, -16.3, -12.2, -15.3, -17.1, -14.7, -11.2,
    -14.3, -13.4,
];
const Q3_K: &[f32] = &[-4.0, -4.9, 3.2, -4.3, -6.0, -3.7, 4.4, -2.9, -4.6, 3.4, -5.3, 3.9];
const Q6_K: &[f32] = &[-32.0, -31.0, -30.0, -29.0, 28.0, -32.4, -27.0, -31.7, -25.9, -25.0];
const IQ4: &[f32] = &[
    -127.0, 114.0, -136.0, -108.0, -122.0, 126.0, -132.0, 120.0, 108.0, -146.0, 92.0, -86.0, 138.0,
    -112.0, -100.0, -118.0,
];
const FOUR_LEVELS: &[(f32, f32)] = &[
    (0.0, 0.0),
    (0.45, 0.3),
    (0.0, 0.45),
    (0.6, -0.15),
    (0.15, 0.6),
    (0.3, 0.0),
    (-0.15, 0.75),
    (-0.3, 0.15),
    (0.15, -0.9),
    (1.05, 0.3),
    (1.05, 1.2),
    (0.15, 1.2),
];
const SIXTEEN_LEVELS: &[(f32, f32)] = &[
    (0.0, 0.0),
    (0.4, -0.2),
    (-0.2, 0.4),
    (0.2, -0.8),
    (0.4, 0.2),
    (0.2, 0.4),
    (0.2, -0.2),
    (-0.2, -0.8),
    (-0.8, 0.0),
    (0.2, -1.2),
    (0.8, 0.0),
    (0.0, 0.8),
    (-1.0, -0.8),
    (-0.2, 0.0),
    (0.0, -0.2),
    (0.6, 0.2),
    (-0.8, -1.0),
    (0.2, 0.6),
    (1.4, 0.4),
    (-0.2, 0.2),
    (-1.0, 0.2),
    (1.0, 1.0),
    (0.0, 1.4),
    (0.2, 0.2),
];
const THIRTY_TWO_LEVELS: &[(f32, f32)] = &[
    (0.0, 0.0),
    (0.2, -0.8),
    (0.4, -0.2),
    (-0.2, 0.4),
    (-1.0, -1.0),
    (-1.0, 0.0),
    (0.2, -1.2),
    (-1.0, -1.8),
    (0.4, -1.8),
    (0.4, 0.2),
    (-0.2, -0.8),
    (-0.2, 0.0),
    (0.0, -1.8),
    (1.0, 0.0),
    (-1.8, -1.8),
    (-1.0, 0.4),
    (-1.8, -1.0),
    (0.0, 0.4),
    (0.0, -0.2),
    (-0.8, -0.2),
    (-0.2, 0.8),
    (-1.8, -0.2),
    (0.6, 0.2),
    (0.4, 0.6),
];
