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

/// A cosine, whose last digits tell near from equal, or a dash if there is none.
pub fn cosine(cosine: Option<f64>) -> String {
    cosine.map_or("-".to_owned(), |cosine| format!("{cosine:.6}"))
}

/// A hyper-parameter, to four significant digits.
pub fn brief(number: f64) -> String {
    let number: f64 = format!("{number:.3e}").parse().unwrap_or(number);
    if number != 0.0 && number.abs() < 1e-3 { format!("{number:e}") } else { number.to_string() }
}

/// A measured number in at most ten characters, or a dash if there is none.
pub fn figure(number: Option<f64>) -> String {
    match number {
        None => "-".to_owned(),
        Some(number) if number.fract() == 0.0 && number.abs() < 1e7 || !number.is_finite() => {
            number.to_string()
        }
        Some(number) if (1e-3..1e5).contains(&number.abs()) => {
            format!("{number:.*}", (3 - number.abs().log10().floor() as i32).max(0) as usize)
        }
        Some(number) => format!("{number:.3e}"),
    }
}

/// A share from 0 to 1. It is never rounded to none or to all.
pub fn percent(share: f64) -> String {
    match share {
        0.0 | 1.0 => format!("{}%", share * 100.0),
        ..0.001 => "<0.1%".to_owned(),
        0.999.. => ">99.9%".to_owned(),
        _ => format!("{:.1}%", share * 100.0),
    }
}

/// The parts that there are, with commas between.
pub fn listed(parts: impl IntoIterator<Item = Option<impl Display>>) -> String {
    parts.into_iter().flatten().map(|part| part.to_string()).collect::<Vec<_>>().join(", ")
}
