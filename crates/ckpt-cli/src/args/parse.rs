//! The values of flags, from text.

use bytesize::ByteSize;
use ckpt::DType;

/// The error says how such a value is written.
type Parsed<T> = Result<T, &'static str>;

pub fn dtype(name: &str) -> Parsed<DType> {
    DType::parse(name).ok_or("it is a dtype such as f16, q8_0 or f8_e4m3")
}

/// One that tensors can be cast to.
pub fn float_dtype(name: &str) -> Parsed<DType> {
    DType::parse(name).filter(|dtype| ckpt_numeric::can_cast_to(*dtype)).ok_or(
        "the choices are F64, F32, F16, BF16, F8_E4M3, F8_E5M2 and their FNUZ forms, or torch's names for them",
    )
}

pub fn tensor_type(text: &str) -> Parsed<(String, DType)> {
    let typed = text
        .rsplit_once('=')
        .and_then(|(pattern, name)| Some((pattern.to_owned(), DType::parse(name)?)));
    typed.ok_or("it is written as attn_v=Q6_K")
}

pub fn shard_size(text: &str) -> Parsed<u64> {
    size(text, 100)
}

pub fn memory_size(text: &str) -> Parsed<u64> {
    size(text, 1000)
}

/// A bare number below `least_bare` is far likelier to be meant as gigabytes than as bytes.
fn size(text: &str, least_bare: u64) -> Parsed<u64> {
    let least = if text.ends_with(|last: char| last.is_ascii_digit()) { least_bare } else { 1 };
    let size = text.parse().ok().map(|ByteSize(bytes)| bytes);
    size.filter(|bytes| *bytes >= least).ok_or("a size is written as 5GB, 500MB or 2GiB")
}

pub fn tokens(text: &str) -> Parsed<u64> {
    let (digits, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
    let number = digits.parse::<u64>().ok().and_then(|number| number.checked_mul(unit));
    number.ok_or("a context is written as 8192, or as 8k for the same")
}

pub fn tolerance(text: &str) -> Parsed<f64> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
    number.ok_or("a tolerance is a number from 0 up")
}
