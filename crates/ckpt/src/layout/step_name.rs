//! The step in the name of a save: `checkpoint-500`, `epoch=3-step=200.ckpt`.

use std::ops::RangeInclusive;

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

/// Whether what passes for the step in `name` is the start of a fraction or of a date, by which
/// saves do not sort.
pub fn has_false_step(name: &str) -> bool {
    STEP_WORDS.iter().find_map(|word| from_number_after(word, name)).is_some_and(|from_step| {
        let (words, numbers) = skeleton(&from_step);
        let is_a_fraction = words.starts_with("#.#") && numbers[1].contains(|digit| digit != '0');
        let is_in = |at: usize, range: RangeInclusive<u32>| {
            numbers[at].parse().is_ok_and(|n| range.contains(&n))
        };
        let is_a_date = words.replace('_', "-").starts_with("#-#-#")
            && is_in(0, 1..=31)
            && is_in(1, 1..=31)
            && is_in(2, 2001..=2099);
        is_a_fraction || is_a_date
    })
}

/// `stem` without the step at its end: `optimizer` for `optimizer_step100`.
pub fn without_step(stem: &str) -> &str {
    let is_a_joint = |c: char| matches!(c, '-' | '_' | '=');
    let stem = stem.trim_end_matches(|c: char| c.is_ascii_digit() || is_a_joint(c));
    let before = STEP_WORDS.iter().find_map(|word| stem.strip_suffix(word));
    before.map_or(stem, |before| before.trim_end_matches(is_a_joint))
}

/// The epoch in `name`. Lightning calls a metric `loss_epoch`, and its value is none.
pub fn epoch_number(name: &str) -> Option<u64> {
    let name = name.to_lowercase();
    let (before, rest) = name.split_once("epoch")?;
    let is_a_metric = before.ends_with('_') && rest.starts_with('=');
    let is_a_fraction = skeleton(rest).0.split_once('#')?.1.starts_with(".#");
    if is_a_metric || is_a_fraction { None } else { number_after("epoch", &name) }
}

fn number_after(word: &str, name: &str) -> Option<u64> {
    skeleton(&from_number_after(word, name)?).1[0].parse().ok()
}

/// `name` from the number on that follows `word`, or a longer word that starts with it.
fn from_number_after(word: &str, name: &str) -> Option<String> {
    let name = name.to_lowercase();
    let (_, rest) = name.split_once(word)?;
    let rest = rest.trim_start_matches(char::is_alphabetic).trim_start_matches(['-', '_', '=']);
    rest.starts_with(|c: char| c.is_ascii_digit()).then(|| rest.to_owned())
}
