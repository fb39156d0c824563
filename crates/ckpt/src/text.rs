//! Wording and ordering shared by messages and listings.

use std::cmp::Ordering;
use std::fmt::Display;

/// Orders `layers.2` before `layers.10`.
pub fn natural_order(a: &str, b: &str) -> Ordering {
    // Names share long prefixes, which are far quicker to pass over as bytes. A number stays whole.
    let alike = common_prefix_len(a.as_bytes(), b.as_bytes());
    let start =
        a[..a.floor_char_boundary(alike)].trim_end_matches(|c: char| c.is_ascii_digit()).len();
    alphanumeric_sort::compare_str(&a[start..], &b[start..])
}

fn common_prefix_len(a: &[u8], b: &[u8]) -> usize {
    let words = a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0);
    let start = 8 * words.take_while(|(a, b)| a == b).count();
    start + a[start..].iter().zip(&b[start..]).take_while(|(a, b)| a == b).count()
}

/// `1 tensor`, `2 tensors`.
pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// The first `limit` items with commas between, and how many more there are.
pub fn some_of<T: Display>(items: impl IntoIterator<Item = T>, limit: usize) -> String {
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(limit).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// A name cut at its runs of digits: `rank_3_of_8` is `rank_#_of_#` with `3` and `8`.
pub fn skeleton(name: &str) -> (String, Vec<&str>) {
    let mut skeleton = String::new();
    let mut numbers = Vec::new();
    let mut rest = name;
    // A `#` of the name's own must not pass for a number. No other digit is left in a skeleton.
    let literal = |text: &str| text.replace('#', "0");
    while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
        let digits = rest[start..].bytes().take_while(u8::is_ascii_digit).count();
        skeleton.extend([&*literal(&rest[..start]), "#"]);
        numbers.push(&rest[start..start + digits]);
        rest = &rest[start + digits..];
    }
    (skeleton + &literal(rest), numbers)
}

/// Among names of one skeleton, which run of digits tells them apart, if just one does.
pub fn varying_position(numbers: &[Vec<&str>]) -> Option<usize> {
    let first = numbers.first()?;
    let mut varying =
        (0..first.len()).filter(|&at| numbers.iter().any(|n| n.get(at) != first.get(at)));
    let only = varying.next()?;
    varying.next().is_none().then_some(only)
}

/// That run's position, and the number that each name has there.
pub fn series<'a>(names: impl IntoIterator<Item = &'a str>) -> Option<(usize, Vec<u64>)> {
    let digits: Vec<Vec<&str>> = names.into_iter().map(|name| skeleton(name).1).collect();
    let position = varying_position(&digits)?;
    let numbers = digits.iter().map(|runs| runs[position].parse().ok()).collect::<Option<_>>()?;
    Some((position, numbers))
}

/// The text before and after one of the runs of digits in `name`.
pub fn around_number(name: &str, position: usize) -> (String, String) {
    let digits = skeleton(name).1[position];
    let start = digits.as_ptr().addr() - name.as_ptr().addr();
    (name[..start].to_owned(), name[start + digits.len()..].to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passing_over_a_common_prefix_changes_no_order() {
        const PARTS: [&str; 7] = ["", "0", "1", "12", ".layers.", "é", "è點"];
        let name =
            |number: usize| [number % 7, number / 7 % 7, number / 49].map(|at| PARTS[at]).concat();
        let names: Vec<String> = (0..343).map(name).collect();
        for (a, b) in names.iter().flat_map(|a| names.iter().map(move |b| (a, b))) {
            assert_eq!(natural_order(a, b), alphanumeric_sort::compare_str(a, b), "{a} {b}");
        }
    }
}
