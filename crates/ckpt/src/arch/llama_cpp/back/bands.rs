//! Llama 3's rotary scaling, worked out from the divisors that a GGUF has in place of its settings.
//!
//! Frequencies above a band keep their value, and those below it are divided by a factor. Within it,
//! the inverse of the divisor is linear in the frequency.

use std::f64::consts::TAU;

use super::stated::as_written;

/// The converter works the divisors out in F32.
const TOLERANCE: f64 = 1e-4;
const USUAL_CONTEXT: f64 = 8192.0;
const USUAL_FACTORS: [f64; 5] = [8.0, 32.0, 16.0, 4.0, 2.0];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Band {
    pub factor: f64,
    pub original_context: f64,
    /// The band's edges, in turns over the original context.
    pub low: f64,
    pub high: f64,
}

/// One pair of a head's values.
#[derive(Clone, Copy)]
struct RotaryPair {
    turns_for_each_token: f64,
    divisor: f64,
}

impl Band {
    /// A band that gives `divisors`. Many do, since only the edges' ratios to the context count, so
    /// Meta's edges of 1 and 4 are tried first.
    pub fn that_gives(divisors: &[f64], base: f64) -> Option<Self> {
        let pair = |(at, &divisor): (usize, &f64)| RotaryPair {
            turns_for_each_token: base.powf(-(at as f64) / divisors.len() as f64) / TAU,
            divisor,
        };
        let pairs = Vec::from_iter(divisors.iter().enumerate().map(pair));
        let last = pairs.last()?.divisor;
        let factors = USUAL_FACTORS.into_iter().chain([last]);
        let usual = factors.flat_map(|factor| Self::with_usual_edges(factor, &pairs));
        let gives = |band: &Self| {
            pairs.iter().all(|pair| (band.divisor(pair) / pair.divisor - 1.0).abs() < TOLERANCE)
        };
        usual.chain(Self::fitted(last, &pairs)).filter(Self::is_valid).find(gives)
    }

    fn with_usual_edges(factor: f64, pairs: &[RotaryPair]) -> impl Iterator<Item = Self> {
        let inside = pairs.iter().find(|pair| pair.is_inside(factor));
        let implied =
            inside.map(|pair| (1.0 + 3.0 * pair.kept(factor)) / pair.turns_for_each_token);
        let contexts = [USUAL_CONTEXT].into_iter().chain(implied.map(f64::round));
        let contexts = contexts.chain((1..24).map(|power| 2f64.powi(power)));
        contexts.map(move |original_context| Self { factor, original_context, low: 1.0, high: 4.0 })
    }

    fn fitted(factor: f64, pairs: &[RotaryPair]) -> Option<Self> {
        let start = pairs.iter().position(|pair| pair.divisor > 1.0)?;
        let end = pairs.iter().position(|pair| pair.divisor >= factor)?;
        let below = pairs[end].turns_for_each_token;
        let above = start.checked_sub(1).map_or(1.0, |at| pairs[at].turns_for_each_token);
        let (width, low) = match pairs.get(start..end)? {
            [] => (above - below, below),
            [first, rest @ ..] => {
                let turns = first.turns_for_each_token;
                let kept = first.kept(factor);
                let width = match rest.last() {
                    Some(last) => (turns - last.turns_for_each_token) / (kept - last.kept(factor)),
                    None => ((above - turns) / (1.0 - kept)).min((turns - below) / kept),
                };
                (width, turns - kept * width)
            }
        };
        let original_context = (1.0 / low).round().max(1.0);
        let edge = |turns: f64| as_written((turns * original_context) as f32);
        Some(Self { factor, original_context, low: edge(low), high: edge(low + width) })
    }

    fn is_valid(&self) -> bool {
        self.factor >= 1.0 && 0.0 < self.low && self.low < self.high && self.high.is_finite()
    }

    fn divisor(&self, pair: &RotaryPair) -> f64 {
        let turns = self.original_context * pair.turns_for_each_token;
        let kept = ((turns - self.low) / (self.high - self.low)).clamp(0.0, 1.0);
        1.0 / ((1.0 - kept) / self.factor + kept)
    }
}

impl RotaryPair {
    /// From 0 below the band to 1 above it.
    fn kept(&self, factor: f64) -> f64 {
        (factor / self.divisor - 1.0) / (factor - 1.0)
    }

    fn is_inside(&self, factor: f64) -> bool {
        1.0 < self.divisor && self.divisor < factor
    }
}
