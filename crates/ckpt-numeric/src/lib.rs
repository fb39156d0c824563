//! The element types of model checkpoints, and kernels over slices of them.
//!
//! Every slice here is little-endian bytes with no alignment, as it comes from a file.
//! Kernels choose their SIMD instructions at run time, and give the same results with any of them.
//!
//! ```
//! use ckpt_numeric::{DType, Scalar, cast, decode};
//!
//! let mut half = [0; 2];
//! let overflows = cast(DType::F32, &1.5f32.to_le_bytes(), DType::BF16, &mut half);
//! assert_eq!(overflows, 0);
//! assert_eq!(decode(DType::BF16, &half), Some(vec![Scalar::Float(1.5)]));
//! ```

mod arithmetic;
mod block;
mod cast;
pub mod combine;
mod difference;
mod dtype;
mod encode;
mod halves;
mod histogram;
mod median;
mod minifloat;
mod moments;
mod narrow;
mod scalar;
mod scale;
mod scaled;
mod simd;
pub mod svd;
#[cfg(test)]
mod testing;
mod transpose;
mod unbounded;
mod unpack;
mod widen;

pub use arithmetic::{add, conjugate, negate, swap_bytes};
pub use cast::{can_cast_to, cast, from_f32};
pub use difference::Difference;
pub use dtype::{Class, DType};
pub use encode::{Loss, can_encode, encode};
pub use histogram::histogram;
pub use median::median;
pub use moments::Moments;
pub use scalar::{Scalar, decode, shortest};
pub use scale::{add_scaled, rescale, rescale_listed};
pub use scaled::{Codes, raise_peaks};
pub use transpose::{Matrix, transpose};
pub use unpack::unpack;
pub use widen::{to_f32, to_f64};
