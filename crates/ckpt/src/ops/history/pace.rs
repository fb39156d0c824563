//! How fast a layer or a tensor moves, and when that is a jump.

use std::collections::VecDeque;

use ckpt_numeric::median;

/// A warm-up makes an update up to three times the one before it.
const MIN_FACTOR: f64 = 5.0;
/// How many earlier updates say what is usual. The short memory shows a jump after a calm, and the
/// long one a steady rise.
pub const SHORT_MEMORY: usize = 5;
pub const LONG_MEMORY: usize = 100;

#[derive(Clone, Copy)]
pub struct Pace {
    /// `‖w - w_before‖ / ‖w_before‖`.
    pub update: f64,
    /// How many steps of training it took.
    pub span: f64,
}

/// The last `MEMORY` paces, the latest first.
#[derive(Default)]
pub struct Past<const MEMORY: usize>(VecDeque<Pace>);

impl Pace {
    /// The update that this pace allows in `span` steps. Saves that are further apart may differ by
    /// as much more.
    pub fn allows(self, span: f64) -> f64 {
        self.update * (span / self.span).max(1.0)
    }

    /// How many times `usual` it is, if that makes it a jump.
    pub fn beyond(self, usual: f64) -> Option<f64> {
        Some(self.update / usual).filter(|factor| *factor >= MIN_FACTOR)
    }
}

impl<const MEMORY: usize> Past<MEMORY> {
    /// The update to expect in `span` steps, if there has been one before.
    pub fn usual(&self, span: f64) -> Option<f64> {
        let of_last = |count| median(self.0.iter().take(count).map(|pace| pace.allows(span)));
        Some(of_last(SHORT_MEMORY)?.min(of_last(MEMORY)?))
    }

    pub fn remember(&mut self, pace: Pace) {
        self.0.truncate(MEMORY - 1);
        self.0.push_front(pace);
    }
}
