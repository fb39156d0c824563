//! From values to positions, with round numbers to label them by.

use serde::Serialize;

use super::snapped;
use crate::render::units::brief;

/// Beyond these, the arithmetic on a range would overflow.
const LEAST: f64 = 1e-300;
const MOST: f64 = 1e300;

pub struct Axis {
    low: f64,
    high: f64,
    is_logarithmic: bool,
    ticks: Vec<f64>,
}

#[derive(Serialize)]
pub struct Tick {
    at: f64,
    label: String,
}

impl Axis {
    /// From `low` to `high`, with up to `ticks` steps of at least `min_step`.
    fn linear(low: f64, high: f64, ticks: f64, min_step: f64) -> Self {
        let step = round_step(((high - low) / ticks).max(min_step));
        let ticks = (0..=ticks as u32).map(|at| ((low / step).ceil() + f64::from(at)) * step);
        let ticks = ticks.filter(|tick| *tick <= high + step * 1e-9).collect();
        Self { low, high, is_logarithmic: false, ticks }
    }

    /// For layers or steps.
    pub fn counting(values: impl Iterator<Item = f64>) -> Self {
        let (low, high) = range(values).unwrap_or_default();
        Self::linear(low, high.max(low + 1.0), 5.0, 1.0)
    }

    /// For magnitudes: from zero, unless that would flatten the small ones.
    pub fn of_magnitudes(values: impl Iterator<Item = f64> + Clone) -> Self {
        let (low, high) = range(values.clone()).unwrap_or((0.0, 1.0));
        if low > 0.0
            && high / low > 30.0
            && let Some(axis) = Self::logarithmic(values)
        {
            return axis;
        }
        let step = round_step(if high > 0.0 { high.clamp(LEAST, MOST) / 4.0 } else { 1.0 });
        let high = (high.min(MOST) / step).ceil().max(1.0) * step;
        Self::linear(0.0, high, 4.0, step * 0.99)
    }

    /// Around the positive ones of `values`, if there are any.
    pub fn logarithmic(values: impl Iterator<Item = f64>) -> Option<Self> {
        let positive = values.filter(|value| *value > 0.0 && value.is_finite());
        let (low, high) = range(positive.map(|value| value.clamp(LEAST, MOST)))?;
        let margin = ((high / low).ln().min(10.0) * 0.03).max(0.002).exp();
        let low = low / margin;
        let high = high * margin;
        let decades = high.log10() - low.log10();
        if decades < 0.7 {
            return Some(Self { is_logarithmic: true, ..Self::linear(low, high, 5.0, LEAST) });
        }
        let factors: &[f64] = match decades {
            ..1.8 => &[1.0, 2.0, 5.0],
            ..2.8 => &[1.0, 3.0],
            _ => &[1.0],
        };
        let powers = low.log10().floor() as i32..=high.log10().ceil() as i32;
        let ticks = (powers.step_by((decades / 6.0).ceil() as usize))
            .flat_map(|power| factors.iter().map(move |factor| factor * 10f64.powi(power)));
        let ticks = ticks.filter(|tick| (low..=high).contains(tick)).collect();
        Some(Self { low, high, is_logarithmic: true, ticks })
    }

    pub fn is_logarithmic(&self) -> bool {
        self.is_logarithmic
    }

    /// Where `value` is, from 0 to 100.
    pub fn at(&self, value: f64) -> f64 {
        let [value, low, high] = [value, self.low, self.high]
            .map(|number| if self.is_logarithmic { number.max(LEAST).ln() } else { number });
        let share = if high > low { (value - low) / (high - low) } else { 0.5 };
        snapped(100.0 * share.clamp(0.0, 1.0))
    }

    pub fn ticks(&self) -> Vec<Tick> {
        let label = |value: f64| match value {
            1e9.. => format!("{:e}", format!("{value:.3e}").parse().unwrap_or(value)),
            1e6.. => format!("{}M", brief(value / 1e6)),
            1e4.. => format!("{}k", brief(value / 1e3)),
            _ => brief(value),
        };
        self.ticks.iter().map(|&value| Tick { at: self.at(value), label: label(value) }).collect()
    }
}

fn range(values: impl Iterator<Item = f64>) -> Option<(f64, f64)> {
    values.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

/// The least of 1, 2, 5, 10, 20 and so on that is at least `step`.
pub fn round_step(step: f64) -> f64 {
    let power = 10f64.powf(step.log10().floor());
    let steps = [1.0, 2.0, 5.0].map(|factor| factor * power);
    steps.into_iter().find(|round| *round >= step * (1.0 - 1e-9)).unwrap_or(10.0 * power)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: &Axis) -> Vec<String> {
        axis.ticks().into_iter().map(|tick| tick.label).collect()
    }

    #[test]
    fn ticks_are_round() {
        assert_eq!(labels(&Axis::counting([0.0, 29.0].into_iter())), ["0", "10", "20"]);
        assert_eq!(labels(&Axis::counting([5e3, 2e4].into_iter())), ["5000", "10k", "15k", "20k"]);
        assert_eq!(
            labels(&Axis::of_magnitudes([0.2, 0.27].into_iter())),
            ["0", "0.1", "0.2", "0.3"]
        );
        assert_eq!(
            labels(&Axis::of_magnitudes([9e-4, 2.0].into_iter())),
            ["0.001", "0.01", "0.1", "1"]
        );
    }

    #[test]
    fn any_values_have_a_place_and_a_few_ticks() {
        let values = [0.0, f64::from_bits(1), 1e-30, 1.0, 1f64.next_up(), 3.0, 1e38, f64::MAX];
        for pair in values.iter().flat_map(|&a| values.map(|b| [a, b])) {
            let axes =
                [Some(Axis::of_magnitudes(pair.into_iter())), Axis::logarithmic(pair.into_iter())];
            for axis in axes.into_iter().flatten() {
                assert!((1..=8).contains(&axis.ticks().len()), "{pair:?}: {:?}", labels(&axis));
                assert!(
                    pair.iter().all(|&value| (0.0..=100.0).contains(&axis.at(value))),
                    "{pair:?}"
                );
            }
        }
    }
}
