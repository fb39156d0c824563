//! The step in the name of a save: `checkpoint-500`, `epoch=3-step=200.ckpt`.

use crate::text::skeleton;

/// The number after one of these is a step's, unlike that of `text_encoder_2`. Where a name has
/// several, the earliest in this list counts.
const STEP_WORDS: &[&str] = &["step", "iter", "checkpoint", "ckpt", "save", "epoch"];

/// Where the first word for a step starts in `name`.
pub fn step_word_at(name: &str) -> Option<usize> {
    let name = name.to_ascii_lowercase();
    STEP_WORDS.iter().filter_map(|word| name.find(word)).min()
}

pub fn step_number(name: &str) -> Option<u64> {
    STEP_WORDS.iter().find_map(|word| number_after(word, name)).or(name.parse().ok())
}

/// The epoch in `name`. Lightning calls a metric `loss_epoch`, and its value is none.
pub fn epoch_number(name: &str) -> Option<u64> {
    let name = name.to_lowercase();
    let (before, rest) = name.split_once("epoch")?;
    let is_a_metric = before.ends_with('_') && rest.starts_with('=');
    let is_a_fraction = skeleton(rest).0.split_once('#')?.1.starts_with(".#");
    if is_a_metric || is_a_fraction { None } else { number_after("epoch", &name) }
}

/// The number that follows `word`, or a longer word that starts with it, in `name`.
fn number_after(word: &str, name: &str) -> Option<u64> {
    let name = name.to_lowercase();
    let (_, rest) = name.split_once(word)?;
    let rest = rest.trim_start_matches(char::is_alphabetic).trim_start_matches(['-', '_', '=']);
    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}
