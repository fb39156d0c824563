//! Layers as the user lists them.

use super::sheet::MAX_LAYERS;
use crate::error::{Error, Result};
use crate::wording::{Setting, text};

/// The layers that `list` names, in order, of a model that has `count`.
///
/// It reads what `tree` prints: `0..3,7`, `{0..30..2}`. A range is inclusive and may run backwards,
/// and an end that is left out is the model's.
pub fn select(list: &str, count: u64) -> Result<Vec<u64>> {
    let last = count.saturating_sub(1);
    let unreadable = |part: &str| {
        Error::invalid(format!("{part:?} is no layer and no range of layers"))
            .with_help(text!("write them as in {}", Setting::Layers.to("0..3,7")))
    };
    let mut layers = Vec::new();
    for part in list.trim().trim_start_matches('{').trim_end_matches('}').split(',') {
        let number = |text: &str, default: Option<u64>| {
            let number = if text.is_empty() { default } else { text.parse().ok() };
            number.ok_or_else(|| unreadable(part))
        };
        let (from, to, step) = match Vec::from_iter(part.split("..").map(str::trim))[..] {
            [only] => (number(only, None)?, number(only, None)?, 1),
            [from, to] => (number(from, Some(0))?, number(to, Some(last))?, 1),
            [from, to, step] => {
                (number(from, Some(0))?, number(to, Some(last))?, number(step, None)?)
            }
            _ => return Err(unreadable(part)),
        };
        if step == 0 {
            return Err(unreadable(part));
        } else if from.max(to) > last {
            let message = format!("there is no layer {}: the model has 0..{last}", from.max(to));
            return Err(Error::invalid(message).with_help("a range includes both of its ends"));
        }
        let offsets = (0..=from.abs_diff(to)).step_by(step as usize).take(MAX_LAYERS as usize + 1);
        layers.extend(offsets.map(|offset| if from < to { from + offset } else { from - offset }));
        if layers.len() as u64 > MAX_LAYERS {
            return Err(Error::invalid(format!("that is more than {MAX_LAYERS} layers")));
        }
    }
    Ok(layers)
}
