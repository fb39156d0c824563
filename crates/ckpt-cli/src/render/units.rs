//! Numbers for people.

use std::fmt::Display;

/// `4,138,297,600`.
pub fn grouped(number: impl Into<u64>) -> String {
    indicatif::HumanCount(number.into()).to_string()
}

/// `1,762 tensors`.
pub fn counted(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number as u64), if number == 1 { "" } else { "s" })
}

/// `16.6 GB`, in powers of 1,000.
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

/// `4.1B`, as models are named, for a million or more.
pub fn rounded(number: u64) -> Option<String> {
    let (scale, letter) = [(1e12, 'T'), (1e9, 'B'), (1e6, 'M')]
        .into_iter()
        .find(|(scale, _)| number as f64 >= *scale)?;
    Some(format!("{:.1}{letter}", number as f64 / scale))
}

/// A hyper-parameter, to four significant digits.
pub fn brief(number: f64) -> String {
    let number: f64 = format!("{number:.3e}").parse().unwrap_or(number);
    if number != 0.0 && number.abs() < 1e-3 { format!("{number:e}") } else { number.to_string() }
}

/// The parts that there are, with commas between.
pub fn listed(parts: impl IntoIterator<Item = Option<impl Display>>) -> String {
    parts.into_iter().flatten().map(|part| part.to_string()).collect::<Vec<_>>().join(", ")
}
