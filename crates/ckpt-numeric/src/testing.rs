//! Seeded data for the tests, and a way to run them on each instruction set.

use std::cell::Cell;
use std::fmt::Debug;

use fearless_simd::Level;

pub(crate) use crate::scalar::widen as doubles_of;
use crate::{DType, cast, to_f32};

thread_local! {
    pub static FORCED_LEVEL: Cell<Option<Level>> = const { Cell::new(None) };
}

/// Runs `test` on each instruction set that this processor has. All must print the same result.
pub fn on_every_level<T: Debug>(test: impl Fn() -> T) -> T {
    let best = Level::new();
    let result = test();
    let lower = [
        Some(Level::baseline()),
        #[cfg(target_arch = "x86_64")]
        best.as_sse4_2().map(Level::Sse4_2),
        #[cfg(target_arch = "x86_64")]
        best.as_avx2().map(Level::Avx2),
    ];
    for level in lower.into_iter().flatten() {
        FORCED_LEVEL.set(Some(level));
        assert_eq!(format!("{:?}", test()), format!("{result:?}"), "{level:?} against {best:?}");
    }
    FORCED_LEVEL.set(None);
    result
}

/// The SplitMix64 generator.
pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        (0..count).map(|_| self.bits() as u8).collect()
    }

    /// Any bytes at all, for `count` elements.
    pub fn elements(&mut self, dtype: DType, count: u64) -> Vec<u8> {
        self.bytes(dtype.byte_len(count).unwrap() as usize)
    }

    /// Values spread evenly within `radius` of `center`.
    pub fn around(&mut self, center: f64, radius: f64, count: usize) -> Vec<f64> {
        (0..count).map(|_| center + radius * (self.bits() as i64 as f64 / 2f64.powi(63))).collect()
    }
}

pub fn bytes_of<T: Copy, const N: usize>(values: &[T], write: fn(T) -> [u8; N]) -> Vec<u8> {
    values.iter().flat_map(|&value| write(value)).collect()
}

/// `values`, rounded to a float type.
pub fn stored_as(dtype: DType, values: &[f64]) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * dtype.block_bytes() as usize];
    cast(DType::F64, &bytes_of(values, f64::to_le_bytes), dtype, &mut bytes);
    bytes
}

pub fn floats_of(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut floats = vec![0.0; dtype.elements_in(bytes)];
    to_f32(dtype, bytes, &mut floats);
    floats
}

/// The bits of `value`, with one pattern for all NaNs: arithmetic does not pin theirs.
pub fn canonical_bits(value: f32) -> u32 {
    if value.is_nan() { 0x7FC0_0000 } else { value.to_bits() }
}
