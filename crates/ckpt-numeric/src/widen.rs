//! Elements of any type as F32 or F64.

use fearless_simd::prelude::*;

use crate::halves::{widen_bf16, widen_f16};
use crate::simd::{Aligned, vectorized};
use crate::{Class, DType, block, minifloat, unpack};

/// Elements in one pass through the stack: whole blocks of every type, and few enough to stay in
/// the first-level cache.
pub const BATCH: usize = 1024;

/// Decodes `bytes` into `out`. F64 and integers of 32 bits or more are rounded to nearest.
///
/// # Panics
/// If `dtype` is complex or unknown, or unless both slices hold as many elements.
pub fn to_f32(dtype: DType, bytes: &[u8], out: &mut [f32]) {
    assert!(!matches!(dtype.class(), Class::Complex | Class::Unknown), "{dtype} is not real");
    assert_eq!(dtype.byte_len(out.len() as u64), Some(bytes.len() as u64));
    macro_rules! numbers {
        ($number:ty) => {
            fill(out, bytes, |bytes| <$number>::from_le_bytes(bytes) as f32)
        };
    }
    match dtype {
        DType::BOOL => fill(out, bytes, |[byte]| f32::from(byte != 0)),
        DType::U8 => numbers!(u8),
        DType::U16 => numbers!(u16),
        DType::U32 => numbers!(u32),
        DType::U64 => numbers!(u64),
        DType::I8 => numbers!(i8),
        DType::I16 => numbers!(i16),
        DType::I32 => numbers!(i32),
        DType::I64 => numbers!(i64),
        DType::I4 => unpack(4, bytes, 0, &nibbles(8), out),
        DType::U4 => unpack(4, bytes, 0, &nibbles(0), out),
        DType::F64 => numbers!(f64),
        DType::F32 => fill(out, bytes, f32::from_le_bytes),
        DType::BF16 => vectorized!(simd => fill_halves::<_, false>(simd, out, bytes)),
        DType::F16 => vectorized!(simd => fill_halves::<_, true>(simd, out, bytes)),
        _ => match minifloat::levels(dtype) {
            Some(levels) => unpack(levels.len().ilog2(), bytes, 0, levels, out),
            None => block::dequantize(dtype, bytes, out),
        },
    }
}

/// The integer that each code of 4 bits stands for, given the bit that is its sign, if one is.
fn nibbles(sign: i8) -> [f32; 16] {
    std::array::from_fn(|code| f32::from((code as i8 ^ sign) - sign))
}

/// Decodes `bytes` into `out`, with a complex element as its magnitude.
///
/// Both slices must hold as many elements.
///
/// # Panics
/// If `dtype` is unknown.
pub fn to_f64(dtype: DType, bytes: &[u8], out: &mut [f64]) {
    match dtype {
        DType::U32 => fill(out, bytes, |bytes| u32::from_le_bytes(bytes).into()),
        DType::I32 => fill(out, bytes, |bytes| i32::from_le_bytes(bytes).into()),
        DType::U64 => fill(out, bytes, |bytes| u64::from_le_bytes(bytes) as f64),
        DType::I64 => fill(out, bytes, |bytes| i64::from_le_bytes(bytes) as f64),
        DType::F32 => fill(out, bytes, |bytes| f32::from_le_bytes(bytes).into()),
        DType::F64 => fill(out, bytes, f64::from_le_bytes),
        DType::BF16 => fill(out, bytes, |[low, high]| f32::from_le_bytes([0, 0, low, high]).into()),
        DType::C32 | DType::C64 | DType::C128 => {
            let mut parts = [[0.0; 2]; BATCH];
            for (bytes, out) in batches(dtype, bytes, BATCH).zip(out.chunks_mut(BATCH)) {
                to_f64(dtype.component(), bytes, parts[..out.len()].as_flattened_mut());
                for (value, &[real, imaginary]) in out.iter_mut().zip(&parts) {
                    *value = magnitude(real, imaginary);
                }
            }
        }
        _ => {
            let mut floats = [0.0; BATCH];
            for (bytes, out) in batches(dtype, bytes, BATCH).zip(out.chunks_mut(BATCH)) {
                to_f32(dtype, bytes, &mut floats[..out.len()]);
                vectorized!(_ => for (value, &float) in out.iter_mut().zip(&floats) {
                    *value = float.into();
                });
            }
        }
    }
}

/// Whether F32 holds every value of `dtype` exactly.
pub fn fits_f32(dtype: DType) -> bool {
    match dtype.class() {
        Class::Bool | Class::Minifloat | Class::Block => true,
        Class::Signed | Class::Unsigned => dtype.block_bytes() <= 2,
        Class::Float => dtype != DType::F64,
        Class::Complex | Class::Unknown => false,
    }
}

/// The whole blocks of `bytes`, in runs of `elements` and a last that may be shorter.
pub fn batches(dtype: DType, bytes: &[u8], elements: usize) -> impl Iterator<Item = &[u8]> {
    bytes[..dtype.byte_len_of(dtype.elements_in(bytes))].chunks(dtype.byte_len_of(elements).max(1))
}

/// Calls `visit` with each batch as F64, padded with NaN to whole rows, and with its true length.
pub fn for_rows(dtype: DType, bytes: &[u8], mut visit: impl FnMut(&[[f64; 8]], usize)) {
    if bytes.is_empty() {
        return;
    }
    let mut buffer = Aligned([[0.0; 8]; BATCH / 8]);
    for batch in batches(dtype, bytes, BATCH) {
        let count = dtype.elements_in(batch);
        let rows = &mut buffer.0[..count.div_ceil(8)];
        let (values, padding) = rows.as_flattened_mut().split_at_mut(count);
        to_f64(dtype, batch, values);
        padding.fill(f64::NAN);
        visit(rows, count);
    }
}

pub fn magnitude(real: f64, imaginary: f64) -> f64 {
    // `hypot` is many times slower, and is needed only where the squares leave the range.
    let squares = real * real + imaginary * imaginary;
    if (1e-290..1e290).contains(&squares) {
        squares.sqrt()
    } else if imaginary == 0.0 {
        real.abs()
    } else {
        real.hypot(imaginary)
    }
}

pub fn fill<T, const N: usize>(values: &mut [T], bytes: &[u8], read: impl Fn([u8; N]) -> T) {
    vectorized!(_ => for (value, &bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = read(bytes);
    })
}

#[inline(always)]
fn fill_halves<S: Simd, const F16: bool>(simd: S, values: &mut [f32], bytes: &[u8]) {
    let ((rows, rest), (row_bytes, rest_bytes)) = (values.as_chunks_mut(), bytes.as_chunks());
    for (row, bytes) in rows.iter_mut().zip(row_bytes) {
        if F16 { widen_f16(simd, bytes) } else { widen_bf16(simd, bytes) }.store_array(row);
    }
    let mut padded = [0; 32];
    padded[..rest_bytes.len()].copy_from_slice(rest_bytes);
    let last = if F16 { widen_f16(simd, &padded) } else { widen_bf16(simd, &padded) };
    rest.copy_from_slice(&last.as_slice()[..rest.len()]);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Random, canonical_bits, floats_of, on_every_level};
    use crate::{Scalar, decode};

    #[test]
    fn every_type_widens_to_its_exact_value_rounded_once() {
        for &dtype in DType::ALL {
            let bytes = Random(2).elements(dtype, 1280);
            let exact = decode(dtype, &bytes).unwrap().into_iter().map(|scalar| match scalar {
                Scalar::Bool(truth) => (f32::from(truth), f64::from(truth)),
                Scalar::Int(integer) => (integer as f32, integer as f64),
                Scalar::Float(float) => (float as f32, float),
                Scalar::Complex(real, imaginary) => (0.0, magnitude(real, imaginary)),
            });
            let (narrow, wide): (Vec<f32>, Vec<f64>) = exact.unzip();
            on_every_level(|| {
                let mut found = vec![0.0; wide.len()];
                to_f64(dtype, &bytes, &mut found);
                assert_eq!(format!("{found:?}"), format!("{wide:?}"), "{dtype}");
                if dtype.class() != Class::Complex {
                    let found = floats_of(dtype, &bytes).into_iter().map(canonical_bits);
                    assert!(found.eq(narrow.iter().copied().map(canonical_bits)), "{dtype}");
                }
            });
        }
    }

    #[test]
    fn magnitudes_neither_overflow_nor_underflow() {
        for unit in [1.0, 2f64.powi(900), 2f64.powi(-900)] {
            assert_eq!(magnitude(3.0 * unit, -4.0 * unit), 5.0 * unit);
        }
    }
}
