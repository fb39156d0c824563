//! Text as rows of the screen.

use ckpt::Value;
use unicode_width::UnicodeWidthChar;

use crate::render::escape::{escaped, width};

/// More than any vocabulary.
const MAX_ROWS: usize = 1 << 20;

/// A plain value in full: a string as it would print, and a list with an item on each row.
pub fn rows_of(value: &Value, columns: usize) -> Vec<String> {
    let rows: Box<dyn Iterator<Item = String>> = match value {
        Value::Str(text) if !text.is_empty() => {
            Box::new(text.lines().map(|line| line.replace('\t', "    ")))
        }
        Value::List(items) if !items.is_empty() => {
            let digits = (items.len() - 1).to_string().len();
            Box::new(
                items.iter().enumerate().map(move |(at, item)| format!("{at:digits$}  {item}")),
            )
        }
        Value::Map(map) if !map.entries().is_empty() => {
            let entries = map.entries().iter().map(|(key, item)| format!("{key}: {item}"));
            Box::new(map.class().map(str::to_owned).into_iter().chain(entries))
        }
        other => Box::new(std::iter::once(other.to_string())),
    };
    let mut rows: Vec<String> =
        rows.flat_map(|row| wrapped(&row, columns)).take(MAX_ROWS).collect();
    if rows.len() == MAX_ROWS {
        rows.push("… `ckpt get --json` has the rest".to_owned());
    }
    rows
}

/// The library's advice, with the browser's key for the one setting that has a key.
pub fn with_keys(advice: &ckpt::Text) -> String {
    advice.worded(|mention| match *mention == ckpt::Setting::View.to("stored") {
        true => "the stored view (press v)".to_owned(),
        false => mention.as_flag(),
    })
}

/// `text`, escaped, in rows of at most `columns`. They end after a space or a dot where they can.
pub fn wrapped(text: &str, columns: usize) -> Vec<String> {
    let text = escaped(text);
    let mut rows = Vec::new();
    let mut rest = &*text;
    loop {
        let first = rest.chars().next().map_or(0, char::len_utf8);
        let end = fitting(rest, columns).max(first);
        if end == rest.len() {
            rows.push(rest.to_owned());
            return rows;
        }
        let after = |mark| rest[..end].rfind(mark).map(|at| at + 1).filter(|&at| at > end / 2);
        let end = after(' ').or_else(|| after('.')).unwrap_or(end);
        rows.push(rest[..end].to_owned());
        rest = &rest[end..];
    }
}

/// `text`, escaped, with its middle left out if it is wider than `columns`. Names differ at both ends.
pub fn shortened(text: &str, columns: usize) -> String {
    let whole = width(text);
    let text = escaped(text);
    if whole <= columns {
        return text.into_owned();
    }
    let Some(room) = columns.checked_sub(1) else { return String::new() };
    // The files of a run differ only in their ranks, which stay if there is room.
    let is_in_numbers = |character: char| character.is_ascii_digit() || "{.,}".contains(character);
    let after_rank =
        text.split_once("rank_").map(|(_, rest)| rest.trim_start_matches(is_in_numbers));
    let telling = after_rank.map(|rest| text.len() - rest.len()).filter(|&end| end <= room);
    let head = room.div_ceil(2).max(telling.unwrap_or(0));
    let tail = room - head;
    format!("{}…{}", &text[..fitting(&text, head)], &text[fitting(&text, whole - tail)..])
}

/// How many of the first bytes of `text` fit in `columns`.
fn fitting(text: &str, columns: usize) -> usize {
    let mut used = 0;
    let overflows = |character: char| {
        used += character.width().unwrap_or(0);
        used > columns
    };
    text.find(overflows).unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrapping_loses_nothing_and_counts_wide_characters() {
        assert_eq!(wrapped("model.layers.10.mlp", 15), ["model.layers.", "10.mlp"]);
        assert_eq!(wrapped("模型层\u{7}", 5), ["模型", "层\\u{", "7}"]);
        assert_eq!(wrapped("模型", 0), ["模", "型"]);
    }

    #[test]
    fn shortening_keeps_both_ends() {
        assert_eq!(shortened("zero_pp_rank_0_optim.pt", 9), "zero…m.pt");
        assert_eq!(shortened("zero_pp_rank_12_mp_optim.pt", 20), "zero_pp_rank_12…m.pt");
    }
}
