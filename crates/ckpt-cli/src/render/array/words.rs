//! The elements of an array as words of one width, by the rules of NumPy's default print options.

use ckpt::{DType, Scalar};
use ckpt_numeric::shortest;

const PRECISION: usize = 8;

/// One element by itself, in the fewest digits that its type needs.
pub fn word(dtype: DType, value: Scalar) -> String {
    let float = |value: f64| match shortest(dtype, value) {
        value if value.is_nan() => "nan".to_owned(),
        value if value != 0.0 && value.is_finite() && !(1e-4..1e16).contains(&value.abs()) => {
            scientific(&format!("{value:e}"), 2)
        }
        value => value.to_string(),
    };
    match value {
        Scalar::Bool(value) => if value { "True" } else { "False" }.to_owned(),
        Scalar::Int(value) => value.to_string(),
        Scalar::Float(value) => float(value),
        Scalar::Complex(re, im) => {
            format!("({}{}{}j)", float(re), if im.is_sign_negative() { "" } else { "+" }, float(im))
        }
        _ => "?".to_owned(),
    }
}

pub fn aligned(dtype: DType, values: &[Scalar]) -> Vec<String> {
    let parts = values.iter().filter_map(|value| match *value {
        Scalar::Float(value) => Some((value, 0.0)),
        Scalar::Complex(re, im) => Some((re, im)),
        _ => None,
    });
    let (real, imaginary): (Vec<f64>, Vec<f64>) = parts.unzip();
    match values.first() {
        Some(Scalar::Float(_)) => floats(dtype, &real, ""),
        Some(Scalar::Complex(..)) => {
            let join = |(re, im): (String, String)| {
                format!("{re}{:1$}", format!("{}j", im.trim_end()), im.len() + 1)
            };
            floats(dtype, &real, "")
                .into_iter()
                .zip(floats(dtype, &imaginary, "+"))
                .map(join)
                .collect()
        }
        first => {
            let least = if matches!(first, Some(Scalar::Bool(_))) { "False".len() } else { 0 };
            pad_left(values.iter().map(|&value| word(dtype, value)).collect(), least)
        }
    }
}

/// `plus` goes before the values that have no minus.
fn floats(dtype: DType, values: &[f64], plus: &str) -> Vec<String> {
    let finite = || values.iter().copied().filter(|value| value.is_finite());
    let magnitudes = || finite().map(f64::abs).filter(|&value| value > 0.0);
    let smallest = magnitudes().fold(f64::INFINITY, f64::min);
    let largest = magnitudes().fold(0.0, f64::max);
    let too_large = match dtype.component() {
        DType::F16 => 1e3,
        DType::F64 => 1e8,
        _ => 1e6,
    };
    let is_scientific = largest >= too_large || smallest < 1e-4 || largest / smallest > 1e3;

    let decimals = |text: &str| text.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    // The fewest digits that tell a value from its neighbours, up to the precision.
    let digits = |value: f64| {
        let short = shortest(dtype, value);
        let (short, cut) = if is_scientific {
            (format!("{short:e}"), format!("{value:.PRECISION$e}"))
        } else {
            (short.to_string(), format!("{value:.PRECISION$}"))
        };
        let mantissa = |text: &str| text.split('e').next().unwrap_or_default().to_owned();
        match mantissa(&short) {
            short if !short.contains('.') => short + ".",
            short if decimals(&short) <= PRECISION => short,
            _ => mantissa(&cut).trim_end_matches('0').to_owned(),
        }
    };
    let places = finite().map(|value| decimals(&digits(value))).max().unwrap_or(0);
    let exponent_digits = if largest >= 1e100 || smallest < 1e-99 { 3 } else { 2 };
    let spell = |&value: &f64| {
        let text = match value {
            _ if !value.is_finite() => word(dtype, Scalar::Float(value)),
            _ if is_scientific => {
                let exact = format!("{value:.places$e}");
                let short = format!("{:e}", shortest(dtype, value));
                let text = if decimals(short.split('e').next().unwrap_or_default()) == places {
                    short
                } else {
                    exact
                };
                scientific(
                    &if places == 0 { text.replace('e', ".e") } else { text },
                    exponent_digits,
                )
            }
            _ => {
                let text = digits(value);
                format!("{text}{:1$}", "", places - decimals(&text))
            }
        };
        if text.starts_with('-') { text } else { format!("{plus}{text}") }
    };
    pad_left(values.iter().map(spell).collect(), 0)
}

/// Respells Rust's `1.5e-7` as `1.5e-07`.
fn scientific(text: &str, digits: usize) -> String {
    let (mantissa, exponent) = text.split_once('e').unwrap_or((text, "0"));
    format!("{mantissa}e{:+0width$}", exponent.parse::<i32>().unwrap_or(0), width = digits + 1)
}

fn pad_left(words: Vec<String>, least: usize) -> Vec<String> {
    let width = words.iter().map(String::len).fold(least, usize::max);
    words.into_iter().map(|word| format!("{word:>width$}")).collect()
}
