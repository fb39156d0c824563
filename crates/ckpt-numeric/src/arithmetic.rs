//! Small operations in place, which turn stored bytes into the values that they stand for.

use crate::scalar::widen;
use crate::{Class, DType, cast};

/// Reverses the byte order of each element, and of each half of a complex one by itself.
pub fn swap_bytes(dtype: DType, bytes: &mut [u8]) {
    fn reverse_each<const N: usize>(bytes: &mut [u8]) {
        bytes.as_chunks_mut::<N>().0.iter_mut().for_each(|element| element.reverse());
    }
    match dtype.component().block_bytes() {
        2 => reverse_each::<2>(bytes),
        4 => reverse_each::<4>(bytes),
        8 => reverse_each::<8>(bytes),
        _ => {}
    }
}

/// Negates each element. Integers wrap around.
pub fn negate(dtype: DType, bytes: &mut [u8]) {
    let width = dtype.component().block_bytes() as usize;
    for element in bytes.chunks_exact_mut(width) {
        if matches!(dtype.class(), Class::Signed | Class::Unsigned) {
            write_integer(element, read_integer(element).wrapping_neg());
        } else {
            element[width - 1] ^= 0x80;
        }
    }
}

/// Negates the imaginary part of each complex element.
pub fn conjugate(dtype: DType, bytes: &mut [u8]) {
    if dtype.class() == Class::Complex {
        let width = dtype.block_bytes() as usize;
        bytes.chunks_exact_mut(width).for_each(|element| element[width - 1] ^= 0x80);
    }
}

/// Adds `addends` to `sums`, element by element. Integers wrap around, and truth values are or-ed.
///
/// # Panics
/// If `dtype` is a minifloat or a block.
pub fn add(dtype: DType, sums: &mut [u8], addends: &[u8]) {
    let width = dtype.block_bytes() as usize;
    match dtype.class() {
        Class::Bool => sums.iter_mut().zip(addends).for_each(|(sum, addend)| *sum |= addend),
        Class::Signed | Class::Unsigned => {
            for (sum, addend) in sums.chunks_exact_mut(width).zip(addends.chunks_exact(width)) {
                write_integer(sum, read_integer(sum).wrapping_add(read_integer(addend)));
            }
        }
        _ => {
            let float = dtype.component();
            let pairs = widen(float, sums).into_iter().zip(widen(float, addends));
            let wide: Vec<u8> =
                pairs.flat_map(|(sum, addend)| (sum + addend).to_le_bytes()).collect();
            cast(DType::F64, &wide, float, sums);
        }
    }
}

fn read_integer(element: &[u8]) -> u64 {
    let mut wide = [0; 8];
    wide[..element.len()].copy_from_slice(element);
    u64::from_le_bytes(wide)
}

fn write_integer(element: &mut [u8], value: u64) {
    element.copy_from_slice(&value.to_le_bytes()[..element.len()]);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn floats(values: &[f32]) -> Vec<u8> {
        values.iter().flat_map(|value| value.to_le_bytes()).collect()
    }

    #[test]
    fn complex_halves_are_swapped_apart() {
        let mut bytes = [1, 2, 3, 4, 5, 6, 7, 8];
        swap_bytes(DType::C64, &mut bytes);
        assert_eq!(bytes, [4, 3, 2, 1, 8, 7, 6, 5]);
    }

    #[test]
    fn conjugating_and_negating_flip_the_right_signs() {
        let mut bytes = floats(&[1.0, 2.0]);
        conjugate(DType::C64, &mut bytes);
        assert_eq!(bytes, floats(&[1.0, -2.0]));
        negate(DType::C64, &mut bytes);
        assert_eq!(bytes, floats(&[-1.0, 2.0]));
    }

    #[test]
    fn sums_follow_the_type() {
        let mut small = [200];
        let mut real = floats(&[0.5]);
        add(DType::U8, &mut small, &[100]);
        add(DType::F32, &mut real, &floats(&[0.25]));
        assert_eq!((small, real), ([44], floats(&[0.75])));
    }
}
