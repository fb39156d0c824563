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

/// The step in `name`, unless it is the start of a score or a date, by which saves do not sort.
pub fn step_in_order(name: &str) -> Option<u64> {
    let Some(from_step) = STEP_WORDS.iter().find_map(|word| from_number_after(word, name)) else {
        return name.parse().ok();
    };
    let (words, numbers) = skeleton(&from_step);
    let is_a_fraction = words.starts_with("#.#") && numbers[1].contains(|digit| digit != '0');
    let is_a_date = words.replace('_', "-").starts_with("#-#-#")
        && matches!([0, 1, 2].map(|at| numbers[at].len()), [1 | 2, 1 | 2, 4] | [2, 2, 2]);
    if is_a_fraction || is_a_date { None } else { step_number(name) }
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
