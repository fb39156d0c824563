//! The encoders' search, one value at a time. It gives the values that a block should decode to.

use half::f16;

use super::levels::Integers;
use super::plan::{LevelSet, Plan, Search};
use super::scales::{HALF_OF_LEAST_F16, LARGEST_POWER, Storage};
use super::tile::LEAST_WEIGHT;
use crate::DType;
use crate::block::IQ4_LEVELS;

pub fn quantize(dtype: DType, floats: &[f32], importance: Option<&[f32]>) -> Vec<f32> {
    let plan = Plan::of(dtype, importance.is_some()).unwrap();
    let block_len = dtype.block_elements() as usize;
    let mut decoded = Vec::new();
    for (block, values) in floats.chunks(block_len).enumerate() {
        let has_negatives = values.iter().any(|&value| value < 0.0);
        let mut runs = Vec::new();
        for (run, values) in values.chunks(plan.run).enumerate() {
            let at = block * block_len + run * plan.run;
            let importance = importance.map(|all| &all[at % all.len()..][..plan.run]);
            runs.push(Run::new(&plan, values, importance, has_negatives));
        }
        let scales = Storable::around(plan.storage, runs.iter().map(|run| run.guess));
        let offsets = Storable::around(plan.storage, runs.iter().map(|run| run.low));
        let mut best: Vec<Trial> = runs.iter().map(|run| run.best_trial(scales, offsets)).collect();
        if importance.is_some() {
            refit_units(&runs, &mut best, scales, offsets);
        }
        for (run, Trial { scale, offset, .. }) in runs.iter().zip(best) {
            let decode = |value| run.nearest((value - offset) * reciprocal(scale)) * scale + offset;
            decoded.extend(run.values.iter().map(decode));
        }
    }
    decoded
}

fn refit_units(runs: &[Run], best: &mut [Trial], scales: Storable, offsets: Storable) {
    let mut sums = Vec::new();
    if let Search::FitWithOffset(_) = runs[0].plan.search {
        let mut slopes = Vec::new();
        for (run, &Trial { scale, offset, .. }) in runs.iter().zip(&*best) {
            let per_scale = reciprocal(scale);
            let own = run.sums(run.mean(), per_scale, (run.mean() - offset) * per_scale);
            let pull = offset * (run.total_weight() * (run.mean() - offset) - scale * own.levels);
            slopes.push((pull, offset * offset * run.total_weight()));
            sums.push(own);
        }
        offsets.refit(runs, &slopes, best.iter_mut().map(|trial| &mut trial.offset));
        for ((run, trial), own) in runs.iter().zip(&*best).zip(&mut sums) {
            own.products += (run.mean() - trial.offset) * own.levels;
        }
    } else {
        for (run, trial) in runs.iter().zip(&*best) {
            sums.push(run.sums(0.0, reciprocal(trial.scale), 0.0));
        }
    }
    let mut slopes = Vec::new();
    for (own, &Trial { scale, .. }) in sums.iter().zip(&*best) {
        slopes.push((scale * (own.products - scale * own.squares), scale * scale * own.squares));
    }
    scales.refit(runs, &slopes, best.iter_mut().map(|trial| &mut trial.scale));
}

struct Sums {
    levels: f32,
    squares: f32,
    products: f32,
}

struct Run<'a> {
    plan: &'a Plan,
    values: &'a [f32],
    weights: Vec<f32>,
    /// The largest among the values, or 0 if there is none.
    importance: f32,
    low: f32,
    high: f32,
    extreme: f32,
    /// The scale that just covers the values.
    guess: f32,
}

struct Trial {
    error: f32,
    scale: f32,
    offset: f32,
}

impl<'a> Run<'a> {
    fn new(
        plan: &'a Plan,
        values: &'a [f32],
        importance: Option<&[f32]>,
        block_has_negatives: bool,
    ) -> Self {
        let (mut low, high) = range(values.iter().copied());
        let mut extreme = if high > -low { high } else { low };
        let shares = values.iter().map(|value| value * reciprocal(extreme));
        let mut weights: Vec<f32> =
            shares.map(|share| share * share * plan.emphasis + 1.0).collect();
        let mut largest = 0.0;
        if let Some(importance) = importance {
            let clean = |&given: &f32| if given > 0.0 { given.min(f32::MAX) } else { 0.0 };
            (_, largest) = range(importance.iter().map(clean));
            for (weight, given) in weights.iter_mut().zip(importance) {
                *weight *= clean(given) * reciprocal(largest) + LEAST_WEIGHT;
            }
        }
        if plan.levels.is_symmetric() {
            extreme = extreme.abs();
        }
        if block_has_negatives && matches!(plan.storage, Storage::Multiples { .. }) {
            low = low.min(0.0);
        }
        let guess = match plan.search {
            Search::FitWithOffset(_) => (high - low) / plan.levels.farthest(),
            _ => extreme * (1.0 / plan.levels.farthest()),
        };
        Self { plan, values, weights, importance: largest, low, high, extreme, guess }
    }

    fn best_trial(&self, scales: Storable, offsets: Storable) -> Trial {
        let mut best = Trial { error: f32::INFINITY, scale: scales.round(self.guess), offset: 0.0 };
        let trials: Vec<Trial> = match self.plan.search {
            Search::Measure(levels) => levels.iter().map(|&to| self.measure(to, scales)).collect(),
            Search::Fit(levels) => levels.iter().map(|&to| self.fit(to, scales)).collect(),
            Search::FitWithOffset(margins) => {
                best.offset = offsets.round(self.low);
                margins.iter().map(|&pair| self.fit_with_offset(pair, scales, offsets)).collect()
            }
        };
        for trial in trials {
            if trial.error < best.error {
                best = trial;
            }
        }
        best
    }

    fn measure(&self, level_of_extreme: f32, scales: Storable) -> Trial {
        let scale = scales.round(self.extreme / level_of_extreme);
        let miss = |value| self.nearest(value * reciprocal(scale)) * scale - value;
        let error = self.sum(|value, weight| miss(value) * miss(value) * weight);
        Trial { error, scale, offset: 0.0 }
    }

    fn fit(&self, level_of_extreme: f32, scales: Storable) -> Trial {
        let per_scale = reciprocal(self.extreme) * level_of_extreme;
        let Sums { squares, products, .. } = self.sums(0.0, per_scale, 0.0);
        let scale = scales.round(products * reciprocal(squares));
        Trial { error: scale * (scale * squares - 2.0 * products), scale, offset: 0.0 }
    }

    fn fit_with_offset(&self, margins: (f32, f32), scales: Storable, offsets: Storable) -> Trial {
        let (below, above) = margins;
        let total_weight = self.total_weight();
        let mean = self.mean();
        let per_scale =
            reciprocal(self.high - self.low) * (self.plan.levels.farthest() + below + above);
        let level_of_mean = (mean - self.low) * per_scale - below;
        let Sums { levels, squares, products } = self.sums(mean, per_scale, level_of_mean);

        let mean_level = levels * reciprocal(total_weight);
        let spread = squares - levels * mean_level;
        let slope = scales.round(products * reciprocal(spread));
        let offset = offsets.round(mean - slope * mean_level);
        let scale = scales.round((products + (mean - offset) * levels) * reciprocal(squares));
        let bias = scale * mean_level - (mean - offset);
        let error = scale * (scale * spread - 2.0 * products) + total_weight * bias * bias;
        Trial { error, scale, offset }
    }

    /// Over the levels nearest to `(value - center) * per_scale + shift`.
    fn sums(&self, center: f32, per_scale: f32, shift: f32) -> Sums {
        let level = |value: f32| self.nearest((value - center) * per_scale + shift);
        Sums {
            levels: self.sum(|value, weight| weight * level(value)),
            squares: self.sum(|value, weight| weight * level(value) * level(value)),
            products: self.sum(|value, weight| weight * level(value) * (value - center)),
        }
    }

    fn total_weight(&self) -> f32 {
        self.sum(|_, weight| weight)
    }

    fn mean(&self) -> f32 {
        self.sum(|value, weight| weight * value) / self.total_weight()
    }

    fn sum(&self, term: impl Fn(f32, f32) -> f32) -> f32 {
        self.values.iter().zip(&self.weights).map(|(&value, &weight)| term(value, weight)).sum()
    }

    fn nearest(&self, scaled: f32) -> f32 {
        match self.plan.levels {
            LevelSet::Integers(integers) => nearest_integer(integers, scaled),
            LevelSet::Iq4 => {
                first_nearest(&IQ4_LEVELS.map(|level| level.cast_signed().into()), scaled)
            }
            // The levels with even codes come first, to win ties.
            LevelSet::Fp4 => {
                first_nearest(&[0.0, 2.0, 4.0, 8.0, 1.0, 3.0, 6.0, 12.0], scaled.abs())
                    .copysign(scaled)
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Storable {
    Half,
    PowerOfTwo,
    Multiples { factors: Integers, unit: f32 },
}

impl Storable {
    fn around(storage: Storage, guesses: impl Iterator<Item = f32>) -> Self {
        match storage {
            Storage::Half => Self::Half,
            Storage::PowerOfTwo => Self::PowerOfTwo,
            Storage::Multiples { factors, anchor } => {
                let (low, high) = range(guesses);
                let exact = if high > -low { high } else { low } / anchor;
                let unit = Self::Half.round(exact + HALF_OF_LEAST_F16.copysign(exact));
                Self::Multiples { factors, unit }
            }
        }
    }

    /// `slopes` has the pull and the stiffness of each run, as in `scales::Slope`.
    fn refit<'a>(
        self,
        runs: &[Run],
        slopes: &[(f32, f32)],
        numbers: impl Iterator<Item = &'a mut f32>,
    ) {
        let Self::Multiples { unit, .. } = self else { return };
        let (_, loudest) = range(runs.iter().map(|run| run.importance));
        let mut pull = 0.0;
        let mut stiffness = 0.0;
        for (run, (own_pull, own_stiffness)) in runs.iter().zip(slopes) {
            let share = run.importance * reciprocal(loudest);
            pull += own_pull * share;
            stiffness += own_stiffness * share;
        }
        let refitted = Self::Half.round(unit * (pull * reciprocal(stiffness) + 1.0));
        for number in numbers {
            *number = (*number * reciprocal(unit)).round_ties_even() * refitted;
        }
    }

    fn round(self, wanted: f32) -> f32 {
        match self {
            Self::Half => f16::from_f32(wanted).to_f32(),
            Self::PowerOfTwo => {
                let exponent = f64::from(wanted).log2().floor();
                (exponent.exp2() as f32).clamp(f32::MIN_POSITIVE, LARGEST_POWER)
            }
            Self::Multiples { factors, unit } => {
                nearest_integer(factors, wanted * reciprocal(unit)) * unit
            }
        }
    }
}

fn nearest_integer(Integers { low, high }: Integers, scaled: f32) -> f32 {
    scaled.round_ties_even().clamp(low as f32, high as f32)
}

fn first_nearest(levels: &[f32], scaled: f32) -> f32 {
    // Far beyond the levels, every distance would round to the same number.
    let distance = |level: f32| (f64::from(level) - f64::from(scaled.clamp(-256.0, 256.0))).abs();
    levels.iter().copied().min_by(|&a, &b| distance(a).total_cmp(&distance(b))).unwrap()
}

fn range(values: impl Iterator<Item = f32>) -> (f32, f32) {
    values.fold((f32::MAX, f32::MIN), |(low, high), value| (low.min(value), high.max(value)))
}

fn reciprocal(value: f32) -> f32 {
    if value.abs() >= f32::MIN_POSITIVE { 1.0 / value } else { 0.0 }
}
