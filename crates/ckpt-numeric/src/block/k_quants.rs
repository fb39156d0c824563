//! Blocks of 256 small integers, with a quantized scale `s` for each run of 16 or 32.

use fearless_simd::prelude::*;

use super::fields::{f16_at, float, plane, u32_at};
use crate::simd::{signed_lanes, unsigned_lanes};

/// Stores each of a block's 16 rows. Written out, a row's offsets and shifts are constants; the
/// compiler does not unroll a loop this long by itself.
macro_rules! fill_rows {
    ($out:ident, $row:ident => $values:block) => {
        fill_rows!($out, $row => $values, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($out:ident, $row:ident => $values:block, $($number:literal)*) => {$({
        let $row: usize = $number;
        $values.store_array(&mut $out.as_chunks_mut().0[$row]);
    })*};
}

/// 16 bytes of s (low nibble) and t, 2-bit q in planes of 32, d, m. The value is (d s) q - m t.
#[inline(always)]
pub fn q2_k<S: Simd>(simd: S, block: &[u8; 84], out: &mut [f32; 256]) {
    let packed = unsigned_lanes(simd, block);
    let scales = float(packed & 15) * f16_at(block, 80);
    let offsets = float(packed >> 4) * f16_at(block, 82);
    fill_rows!(out, row => {
        let q = plane(simd, &block[16..], 2, 32, row);
        float(q) * scales[row] - offsets[row]
    });
}

/// The top bit of q and then its low 2, in planes of 32; the low 4 bits of s in planes of 8, its
/// top 2 in planes of 4; d. The value is (d (s - 32)) (q - 4).
#[inline(always)]
pub fn q3_k<S: Simd>(simd: S, block: &[u8; 110], out: &mut [f32; 256]) {
    let mut packed = [[0; 4]; 4];
    for (quarter, bytes) in packed.iter_mut().enumerate() {
        let low = (u32_at(block, 96 + quarter % 2 * 4) >> (quarter / 2 * 4)) & 0x0F0F_0F0F;
        let high = (u32_at(block, 104) >> (quarter * 2)) & 0x0303_0303;
        *bytes = (low | (high << 4)).to_le_bytes();
    }
    let scales = (signed_lanes(simd, packed.as_flattened()) - 32.0) * f16_at(block, 108);
    fill_rows!(out, row => {
        let q = plane(simd, &block[32..], 2, 32, row) | (plane(simd, block, 1, 32, row) << 2);
        float(q - 4) * scales[row]
    });
}

/// d, m, 12 bytes of s and t, 4-bit q in planes of 32. The value is (d s) q - m t.
#[inline(always)]
pub fn q4_k<S: Simd>(simd: S, block: &[u8; 144], out: &mut [f32; 256]) {
    let (scales, offsets) = scales_and_offsets(simd, block);
    fill_rows!(out, row => {
        let q = plane(simd, &block[16..], 4, 32, row);
        float(q) * scales[row / 2] - offsets[row / 2]
    });
}

/// d, m, 12 bytes of s and t, the top bit of q and then its low 4, in planes of 32. As Q4_K.
#[inline(always)]
pub fn q5_k<S: Simd>(simd: S, block: &[u8; 176], out: &mut [f32; 256]) {
    let (scales, offsets) = scales_and_offsets(simd, block);
    fill_rows!(out, row => {
        let q =
            plane(simd, &block[48..], 4, 32, row) | (plane(simd, &block[16..], 1, 32, row) << 4);
        float(q) * scales[row / 2] - offsets[row / 2]
    });
}

/// The 8 products d s and the 8 products m t, from 6-bit s and t.
///
/// Four bytes hold the first four s, and four more the first four t. The top 2 bits of those bytes
/// are the top bits of the last four s and t, whose low bits are the nibbles of four more bytes.
#[inline(always)]
fn scales_and_offsets<S: Simd>(simd: S, block: &[u8]) -> ([f32; 8], [f32; 8]) {
    let mut packed = [[0; 4]; 4];
    for which in 0..2 {
        let early = u32_at(block, 4 + 4 * which);
        let nibbles = u32_at(block, 12) >> (4 * which);
        packed[2 * which] = (early & 0x3F3F_3F3F).to_le_bytes();
        packed[2 * which + 1] =
            ((nibbles & 0x0F0F_0F0F) | ((early >> 2) & 0x3030_3030)).to_le_bytes();
    }
    let (s, t) = signed_lanes(simd, packed.as_flattened()).split();
    ((s * f16_at(block, 0)).to_array(), (t * f16_at(block, 2)).to_array())
}

/// The low 4 bits of q in planes of 64, its top 2 in planes of 32, 16 signed bytes s, d.
/// The value is (d s) (q - 32).
#[inline(always)]
pub fn q6_k<S: Simd>(simd: S, block: &[u8; 210], out: &mut [f32; 256]) {
    let scales = signed_lanes(simd, &block[192..]) * f16_at(block, 208);
    fill_rows!(out, row => {
        let q = plane(simd, block, 4, 64, row) | (plane(simd, &block[128..], 2, 32, row) << 4);
        float(q - 32) * scales[row]
    });
}
