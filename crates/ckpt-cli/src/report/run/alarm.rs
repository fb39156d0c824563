//! The layers that stand out at a save, in words.

use ckpt::{Alarm, AlarmKind};
use serde::Serialize;

use crate::render::units::grouped;
use crate::report::flags::times;

/// What `--json` says of a run.
#[derive(Default, Serialize)]
pub struct Alarms {
    /// The first step at which a layer stands out.
    pub alarm: Option<Alarm>,
    /// The first with NaN or Inf, which an earlier blip must not hide.
    pub diverged: Option<Alarm>,
}

/// The gravest of one save's alarms, and how many more it has.
pub fn words(alarms: &[Alarm]) -> Option<String> {
    let (Alarm { layer, tensor, kind, factor, .. }, others) = alarms.split_first()?;
    let within = tensor.strip_prefix(layer).and_then(|rest| rest.strip_prefix('.'));
    let most = format!("most of all in {}", within.unwrap_or(tensor));
    let what = match (kind, factor.map(times)) {
        (_, None) => format!("{tensor} has NaN or Inf"),
        (AlarmKind::LayerOutlier, Some(times)) => {
            format!("{layer} moved {times} as far as the other layers, {most}")
        }
        (AlarmKind::TensorJump, Some(times)) => {
            format!("{tensor} moved {times} as far as it used to between saves")
        }
        (_, Some(times)) => {
            format!("{layer} moved {times} as far as it used to between saves, {most}")
        }
    };
    Some(match others.len() {
        0 => what,
        1 => format!("{what}, and one more layer stands out"),
        more => format!("{what}, and {} more layers stand out", grouped(more as u64)),
    })
}
