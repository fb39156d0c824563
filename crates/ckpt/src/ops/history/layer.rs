//! One layer from save to save.

use foldhash::HashMap;

use super::LayerHistory;
use super::alarm::AlarmKind;
use super::pace::{LONG_MEMORY, Pace, Past};
use super::read::{Condition, Figures};
use super::tensor::{Shift, TensorTrack};
use crate::error::{ErrorKind, Result};
use crate::model::Entry;

/// Below this, 16-bit weights move by the luck of rounding.
const MIN_UPDATE: f64 = 0.01;

/// A name, and how many tensors of the save had it before. The stored view has one for each rank.
pub type TensorId = (String, usize);

/// A tensor of the save that is being taken in.
pub struct TrackedWeight<'a> {
    pub id: TensorId,
    pub entry: &'a Entry,
    pub reading: Result<Figures>,
}

/// Which save is being taken in.
#[derive(Clone, Copy)]
pub struct Moment {
    pub save: usize,
    pub step: u64,
}

#[derive(Default)]
pub struct LayerTrack {
    /// The list of layers that it is in, if any.
    pub stack: Option<String>,
    baseline: Option<Baseline>,
    tensors: HashMap<TensorId, TensorTrack>,
    past: Past<LONG_MEMORY>,
    samples: Vec<Option<Sample>>,
}

struct Baseline {
    moment: Moment,
    /// Whether its save may have lost tensors without a trace.
    is_doubtful: bool,
    /// Each with its norm.
    tensors: HashMap<TensorId, (Entry, f64)>,
}

#[derive(Clone, Copy)]
struct Sample {
    norm: f64,
    moving_norm: f64,
    update: Option<f64>,
}

/// What a save has of a layer.
pub enum LayerState<'a> {
    /// This tensor is the first with NaN or Inf.
    Diverged(&'a Entry),
    /// A part of a layer moves at a pace of its own, so it is no measure of the whole.
    Partial,
    Whole(Vec<Measured<'a>>),
}

pub struct Measured<'a> {
    id: TensorId,
    entry: &'a Entry,
    norm: f64,
    pub moved: Option<Shift>,
}

/// The norms of a layer, or of all of them, and of the change since the baseline.
#[derive(Clone, Copy, Default)]
pub struct Sums {
    pub norm: f64,
    is_compared: bool,
    distance: f64,
    base: f64,
}

/// How a whole layer moved.
pub struct Movement<'a> {
    pub sums: Sums,
    /// Only if it moved at all.
    pub pace: Option<Pace>,
    /// The update that its own past leads one to expect.
    usual: Option<f64>,
    /// The tensor that moved furthest, and how far.
    furthest: Option<(&'a Entry, f64)>,
    /// The tensor with the greatest jump of its own, and its factor.
    sharpest: Option<(&'a Entry, f64)>,
}

impl Sums {
    pub fn add(&mut self, other: Self) {
        self.norm = self.norm.hypot(other.norm);
        self.is_compared |= other.is_compared;
        self.distance = self.distance.hypot(other.distance);
        self.base = self.base.hypot(other.base);
    }

    pub fn update(self) -> Option<f64> {
        let update = if self.distance == 0.0 { 0.0 } else { self.distance / self.base };
        (self.is_compared && update.is_finite()).then_some(update)
    }
}

impl LayerTrack {
    pub fn in_stack(stack: Option<&str>) -> Self {
        Self { stack: stack.map(str::to_owned), ..Self::default() }
    }

    pub fn baseline_of(&self, id: &TensorId) -> Option<&Entry> {
        Some(&self.baseline.as_ref()?.tensors.get(id)?.0)
    }

    pub fn state<'a>(
        &self,
        mut weights: Vec<TrackedWeight<'a>>,
        now: Moment,
        condition: &Condition<'_>,
    ) -> LayerState<'a> {
        // What this version cannot read is no loss, and is left out of every save alike.
        weights
            .retain(|it| !it.reading.as_ref().is_err_and(|e| e.kind() == ErrorKind::Unsupported));
        let has_diverged = |weight: &&TrackedWeight<'_>| {
            let reading = weight.reading.as_ref();
            reading.is_ok_and(|reading| condition.has_diverged(weight.entry, &reading.moments))
        };
        if let Some(weight) = weights.iter().find(has_diverged) {
            return LayerState::Diverged(weight.entry);
        }
        // A baseline that had lost tensors is no measure of the whole either.
        let baseline = self.baseline.as_ref();
        let baseline = baseline.filter(|it| !it.is_doubtful || it.tensors.len() >= weights.len());
        let measure = |TrackedWeight { id, entry, reading }| {
            let Figures { moments, update } = reading.ok()?;
            let norm = moments.l2();
            let base = baseline.and_then(|it| it.tensors.get(&id)).map(|(_, base)| *base);
            let moved = base.zip(update).map(|(base, update)| Shift {
                distance: if base == 0.0 { norm } else { update * base },
                base,
                count: entry.tensor.element_count(),
            });
            Some(Measured { id, entry, norm, moved })
        };
        match weights.into_iter().map(measure).collect::<Option<Vec<_>>>() {
            Some(measured) if !self.has_lost_tensors(&measured, now, condition) => {
                LayerState::Whole(measured)
            }
            _ => LayerState::Partial,
        }
    }

    fn has_lost_tensors(
        &self,
        measured: &[Measured<'_>],
        now: Moment,
        condition: &Condition<'_>,
    ) -> bool {
        let Some(baseline) = &self.baseline else { return false };
        let kept = measured.iter().filter(|own| baseline.tensors.contains_key(&own.id)).count();
        let has_gone_blank =
            |own: &Measured<'_>| own.norm == 0.0 && own.moved.is_some_and(|it| it.base > 0.0);
        // Zeros that are still there a save later are the weights themselves.
        let is_news = baseline.moment.save + 1 == now.save;
        condition.is_damaged() && kept < baseline.tensors.len()
            || is_news && measured.iter().any(has_gone_blank) && condition.ends_in_zeros()
    }

    /// Lets go of the files of a layer that two saves in a row have done without.
    pub fn note_absence(&mut self, now: Moment) {
        self.baseline.take_if(|baseline| baseline.moment.save + 1 < now.save);
    }

    /// Takes in a save that has the whole layer, and makes it the baseline.
    pub fn advance<'a>(
        &mut self,
        measured: Vec<Measured<'a>>,
        now: Moment,
        usual_stride: f64,
        condition: &Condition<'_>,
    ) -> Movement<'a> {
        let steps = self.baseline.as_ref().map_or(1, |it| now.step.saturating_sub(it.moment.step));
        let span = steps.max(1) as f64;
        let mut movement = Movement {
            sums: Sums::default(),
            pace: None,
            usual: self.past.usual(span),
            furthest: None,
            sharpest: None,
        };
        let mut moving_norm = 0f64;
        let mut tensors = HashMap::default();
        for Measured { id, entry, norm, moved } in measured {
            let track = self.tensors.entry(id.clone()).or_insert(TensorTrack::new(now.save));
            if let Some(first) = moved.filter(|it| !track.has_moved && it.distance > 0.0) {
                track.has_moved = true;
                // Until now it has had this one norm.
                for earlier in self.samples.iter_mut().skip(track.first_save).flatten() {
                    earlier.moving_norm = earlier.moving_norm.hypot(first.base);
                }
            }
            let mut sums = Sums { norm, is_compared: moved.is_some(), ..Sums::default() };
            // A large constant, such as a mask's -1e4, would swamp the weights beside it.
            if track.has_moved {
                moving_norm = moving_norm.hypot(norm);
                if let Some(own) = moved {
                    sums.distance = own.distance;
                    sums.base = own.base;
                    keep_greater(&mut movement.furthest, entry, own.distance);
                    if let Some(factor) = track.follow(own, span, usual_stride) {
                        keep_greater(&mut movement.sharpest, entry, factor);
                    }
                }
            }
            movement.sums.add(sums);
            tensors.insert(id, (entry.clone(), norm));
        }

        let update = movement.sums.update();
        if let Some(update) = update.filter(|update| *update > 0.0) {
            movement.pace = Some(Pace { update, span });
            self.past.remember(Pace { update, span });
        }
        self.samples.resize(now.save, None);
        self.samples.push(Some(Sample { norm: movement.sums.norm, moving_norm, update }));
        self.baseline =
            Some(Baseline { moment: now, is_doubtful: condition.is_damaged(), tensors });
        movement
    }

    pub fn into_history(mut self, name: String, saves: usize) -> LayerHistory {
        self.samples.resize(saves, None);
        let each = |figure: fn(Sample) -> Option<f64>| {
            self.samples.iter().map(|sample| sample.and_then(figure)).collect()
        };
        LayerHistory {
            name,
            norms: each(|sample| Some(sample.norm)),
            updates: each(|sample| sample.update),
            moving_norms: each(|sample| Some(sample.moving_norm)),
        }
    }
}

impl<'a> Movement<'a> {
    /// How it stands out, in which tensor and by what factor. `peers` is the usual pace in its stack.
    pub fn jump(&self, peers: Option<Pace>) -> Option<(AlarmKind, &'a Entry, f64)> {
        let of_one_tensor = || self.sharpest.map(|it| (AlarmKind::TensorJump, it.0, it.1));
        self.jump_of_layer(peers).or_else(of_one_tensor)
    }

    fn jump_of_layer(&self, peers: Option<Pace>) -> Option<(AlarmKind, &'a Entry, f64)> {
        let pace = self.pace.filter(|pace| pace.update >= MIN_UPDATE)?;
        let (kind, usual) = match self.usual {
            Some(own) => (AlarmKind::LayerJump, own),
            None => (AlarmKind::LayerOutlier, peers?.allows(pace.span)),
        };
        Some((kind, self.furthest?.0, pace.beyond(usual)?))
    }
}

fn keep_greater<'a>(leader: &mut Option<(&'a Entry, f64)>, entry: &'a Entry, figure: f64) {
    if leader.is_none_or(|(_, greatest)| figure >= greatest) {
        *leader = Some((entry, figure));
    }
}
