//! Single elements, for showing to people.

use crate::widen::to_f64;
use crate::{Class, DType, cast};

/// The exact value of one element.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// A truth value.
    Bool(bool),
    /// A signed or unsigned integer.
    Int(i128),
    /// A float of any width.
    Float(f64),
    /// A real part and an imaginary part.
    Complex(f64, f64),
}

/// The elements in the whole blocks of `bytes`, or `None` if `dtype` is unknown.
pub fn decode(dtype: DType, bytes: &[u8]) -> Option<Vec<Scalar>> {
    let width = dtype.block_bytes() as usize;
    let bytes = &bytes[..bytes.len() - bytes.len().checked_rem(width)?];
    Some(match dtype.class() {
        Class::Bool => bytes.iter().map(|&byte| Scalar::Bool(byte != 0)).collect(),
        Class::Unsigned | Class::Signed if dtype.block_elements() > 1 => {
            widen(dtype, bytes).into_iter().map(|value| Scalar::Int(value as i128)).collect()
        }
        class @ (Class::Unsigned | Class::Signed) => {
            let integer = |bytes: &[u8]| {
                let negative = class == Class::Signed && bytes[width - 1] >= 0x80;
                let mut wide = [if negative { 0xFF } else { 0 }; 16];
                wide[..width].copy_from_slice(bytes);
                Scalar::Int(i128::from_le_bytes(wide))
            };
            bytes.chunks(width).map(integer).collect()
        }
        Class::Float | Class::Minifloat | Class::Block => {
            widen(dtype, bytes).into_iter().map(Scalar::Float).collect()
        }
        Class::Complex => {
            let parts = widen(dtype.component(), bytes);
            parts.chunks(2).map(|pair| Scalar::Complex(pair[0], pair[1])).collect()
        }
        Class::Unknown => return None,
    })
}

pub(crate) fn widen(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    let mut wide = vec![0.0; dtype.elements_in(bytes)];
    to_f64(dtype, bytes, &mut wide);
    wide
}

/// The number with the fewest decimal digits that `dtype` stores as `value`.
///
/// The F32 nearest to 0.1 is 0.100000001490116…, and this gives 0.1 for it. Minifloats are
/// so coarse that it would mislead (448 would be 450), and they keep their digits as F32 does.
pub fn shortest(dtype: DType, value: f64) -> f64 {
    let dtype = dtype.component();
    let stored = |value: f64| {
        let mut bytes = [0; 2];
        cast(DType::F64, &value.to_le_bytes(), dtype, &mut bytes);
        bytes
    };
    match dtype {
        // Whole numbers keep all their digits: F16's 2048 must not print as 2050.
        DType::F16 | DType::BF16 if value.fract() != 0.0 && value.is_finite() => (0..6)
            .filter_map(|decimals| format!("{value:.decimals$e}").parse().ok())
            .find(|&candidate| stored(candidate) == stored(value))
            .unwrap_or(value),
        DType::F64 => value,
        _ => format!("{:e}", value as f32).parse().unwrap_or(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_keep_their_whole_range() {
        assert_eq!(decode(DType::U64, &[0xFF; 8]), Some(vec![Scalar::Int(u64::MAX.into())]));
        assert_eq!(decode(DType::I16, &[0xFE, 0xFF]), Some(vec![Scalar::Int(-2)]));
    }

    #[test]
    fn only_unknown_types_have_no_decoder() {
        assert_eq!(decode(DType::Q8_0, &[0; 35]), Some(vec![Scalar::Float(0.0); 32]));
        assert_eq!(decode(DType::Unknown, &[0; 4]), None);
    }

    #[test]
    fn shortest_depends_on_the_type() {
        assert_eq!(shortest(DType::F32, 0.1f32.into()), 0.1);
        assert_eq!(shortest(DType::F16, 0.0999755859375), 0.1);
        assert_eq!(shortest(DType::F32, 0.0999755859375), 0.099975586);
        assert_eq!(shortest(DType::BF16, 1024.0), 1024.0);
    }
}
