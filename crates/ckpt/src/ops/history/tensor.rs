//! The little that is remembered of each tensor, so that memory does not grow with the saves.

use super::pace::{Pace, Past, SHORT_MEMORY};

/// One tensor is noisier than a layer, so it must move further.
const MIN_UPDATE: f64 = 0.2;
/// A few values can pass through zero together, which makes any update large.
const MIN_VALUES: u64 = 16;
/// Adam moves all values about as far. A tensor that started at zero has large updates by that alone.
const MIN_STRIDES: f64 = 2.0;

pub struct TensorTrack {
    /// The index of the first save that has it.
    pub first_save: usize,
    pub has_moved: bool,
    past: Past<SHORT_MEMORY>,
}

/// How a tensor differs from its baseline.
#[derive(Clone, Copy)]
pub struct Shift {
    /// The norm of the change.
    pub distance: f64,
    /// The norm of the baseline.
    pub base: f64,
    /// How many values it has.
    pub count: u64,
}

impl Shift {
    /// The root mean square of the change.
    pub fn stride(self) -> f64 {
        self.distance / (self.count as f64).sqrt()
    }
}

impl TensorTrack {
    pub fn new(first_save: usize) -> Self {
        Self { first_save, has_moved: false, past: Past::default() }
    }

    /// Takes in a move, and returns how many times its usual update that is, if it is a jump.
    pub fn follow(&mut self, own: Shift, span: f64, usual_stride: f64) -> Option<f64> {
        let pace = Pace { update: own.distance / own.base, span };
        if !pace.update.is_normal() {
            return None;
        }
        let usual = self.past.usual(span);
        self.past.remember(pace);
        let is_telling = pace.update >= MIN_UPDATE
            && own.count >= MIN_VALUES
            && own.stride() >= MIN_STRIDES * usual_stride;
        if is_telling { pace.beyond(usual?) } else { None }
    }
}
