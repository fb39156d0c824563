//! The choice of instruction set at run time, and loads that the kernels share.
//!
//! Vectors have a fixed number of lanes and nothing is fused, so every instruction set gives the
//! same bits. Whatever runs under [`vectorized`] must be `#[inline(always)]`: a function that is
//! left out of line is compiled for the baseline.

use fearless_simd::prelude::*;
use fearless_simd::{Level, f32x16, i32x16, u8x64, u32x16};

/// Compiles an expression for each instruction set, and runs the best that the processor has.
macro_rules! vectorized {
    ($simd:pat => $body:expr) => {
        fearless_simd::dispatch!($crate::simd::level(), $simd => $body)
    };
}
pub(crate) use vectorized;

pub fn level() -> Level {
    #[cfg(test)]
    if let Some(level) = crate::testing::FORCED_LEVEL.get() {
        return level;
    }
    Level::new()
}

/// A buffer whose vectors do not straddle cache lines.
#[repr(align(64))]
pub struct Aligned<T>(pub T);

/// The first 16 bytes, one in each lane.
#[inline(always)]
pub fn unsigned_lanes<S: Simd>(simd: S, bytes: &[u8]) -> i32x16<S> {
    let mut lanes = [0; 16];
    for (lane, &byte) in lanes.iter_mut().zip(&bytes[..16]) {
        *lane = byte.into();
    }
    lanes.simd_into(simd)
}

/// The first 16 bytes as two's complement numbers.
#[inline(always)]
pub fn signed_lanes<S: Simd>(simd: S, bytes: &[u8]) -> f32x16<S> {
    let mut lanes = [0.0; 16];
    for (lane, &byte) in lanes.iter_mut().zip(&bytes[..16]) {
        *lane = byte.cast_signed().into();
    }
    lanes.simd_into(simd)
}

#[inline(always)]
pub fn f32_lanes<S: Simd>(simd: S, bytes: &[u8; 64]) -> f32x16<S> {
    let lanes: u32x16<S> = u8x64::load_array_ref(simd, bytes).bitcast();
    if cfg!(target_endian = "big") { lanes.swap_bytes() } else { lanes }.bitcast()
}
