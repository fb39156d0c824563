//! ggml's quantized blocks, decoded to the same F32 bits as ggml gives.
//!
//! The line above each decoder lists a block's fields in order. `d` is an F16 scale and `m` an F16
//! offset. "Planes of n" means that n bytes hold n elements in their lowest field, the next n
//! elements in the field above it, and so on; then the next n bytes start.
//!
//! The order of the multiplications is part of the format, since each of them rounds. Only
//! the payload of a NaN is not pinned.

mod codebook;
mod fields;
mod flat;
mod k_quants;
mod nonlinear;
#[cfg(test)]
mod reference;

pub use nonlinear::IQ4_LEVELS;

use crate::DType;
use crate::simd::vectorized;

/// Decodes the blocks of `bytes`. Other types are not for this function, and leave `out` as it is.
pub fn dequantize(dtype: DType, bytes: &[u8], out: &mut [f32]) {
    macro_rules! decoders {
        ($($name:ident => $decoder:path,)*) => {
            match dtype {
                $(DType::$name => {
                    // The decoder's signature must agree with these sizes.
                    let blocks = bytes.as_chunks::<{ DType::$name.block_bytes() as usize }>().0;
                    let runs = out.as_chunks_mut::<{ DType::$name.block_elements() as usize }>().0;
                    vectorized!(simd => for (block, run) in blocks.iter().zip(runs) {
                        $decoder(simd, block, run);
                    })
                })*
                _ => {}
            }
        };
    }
    decoders! {
        Q1_0 => flat::q1_0,
        Q2_0 => flat::q2_0,
        Q4_0 => flat::q4_0,
        Q4_1 => flat::q4_1,
        Q5_0 => flat::q5_0,
        Q5_1 => flat::q5_1,
        Q8_0 => flat::q8_0,
        Q8_1 => flat::q8_1,
        Q8_K => flat::q8_k,
        TQ1_0 => flat::tq1_0,
        TQ2_0 => flat::tq2_0,
        Q2_K => k_quants::q2_k,
        Q3_K => k_quants::q3_k,
        Q4_K => k_quants::q4_k,
        Q5_K => k_quants::q5_k,
        Q6_K => k_quants::q6_k,
        IQ1_S => codebook::iq1_s,
        IQ1_M => codebook::iq1_m,
        IQ2_XXS => codebook::iq2_xxs,
        IQ2_XS => codebook::iq2_xs,
        IQ2_S => codebook::iq2_s,
        IQ3_XXS => codebook::iq3_xxs,
        IQ3_S => codebook::iq3_s,
        IQ4_NL => nonlinear::iq4_nl,
        IQ4_XS => nonlinear::iq4_xs,
        MXFP4 => nonlinear::mxfp4,
        NVFP4 => nonlinear::nvfp4,
    }
}
