//! Codes and scales to the bytes of blocks. The decoders in [`crate::block`] describe each layout.

use fearless_simd::i32x16;
use fearless_simd::prelude::*;

use super::codes::Quantized;
use super::scales::low_bytes;
use crate::DType;
use crate::simd::vectorized;

/// One block's share of a tile, with the names that the decoders give its fields.
struct Block<'a, S: Simd> {
    simd: S,
    q: &'a [[i32; 16]],
    d: [u8; 2],
    m: [u8; 2],
    s: &'a [u8],
    t: &'a [u8],
}

/// Writes as many blocks as `out` holds.
pub fn pack(dtype: DType, tile: &Quantized, out: &mut [u8]) {
    macro_rules! packers {
        ($($name:ident / $runs:literal => $packer:ident,)*) => {
            match dtype {
                $(DType::$name => {
                    const ROWS: usize = DType::$name.block_elements() as usize / 16;
                    let blocks = out.as_chunks_mut::<{ DType::$name.block_bytes() as usize }>().0;
                    vectorized!(simd => for (index, out) in blocks.iter_mut().enumerate() {
                        let lane = index * $runs;
                        let block = Block {
                            simd,
                            q: &tile.codes.0[index * ROWS..][..ROWS],
                            d: tile.scales.halves[lane],
                            m: tile.offsets.halves[lane],
                            s: &tile.scales.codes[lane..][..$runs],
                            t: &tile.offsets.codes[lane..][..$runs],
                        };
                        block.$packer(out);
                    })
                })*
                _ => unreachable!("{dtype} has no plan"),
            }
        };
    }
    // The type, the runs in a block, and the method.
    packers! {
        Q4_0 / 1 => q4_0,
        Q4_1 / 1 => q4_1,
        Q5_0 / 1 => q5_0,
        Q5_1 / 1 => q5_1,
        Q8_0 / 1 => q8_0,
        Q2_K / 16 => q2_k,
        Q3_K / 16 => q3_k,
        Q4_K / 8 => q4_k,
        Q5_K / 8 => q5_k,
        Q6_K / 16 => q6_k,
        IQ4_NL / 1 => q4_0,
        IQ4_XS / 8 => iq4_xs,
        MXFP4 / 1 => mxfp4,
    }
}

impl<S: Simd> Block<'_, S> {
    #[inline(always)]
    fn q4_0(&self, out: &mut [u8; 18]) {
        out[..2].copy_from_slice(&self.d);
        self.planes::<4, 16>(0, &mut out[2..]);
    }

    #[inline(always)]
    fn q4_1(&self, out: &mut [u8; 20]) {
        out[..2].copy_from_slice(&self.d);
        out[2..4].copy_from_slice(&self.m);
        self.planes::<4, 16>(0, &mut out[4..]);
    }

    #[inline(always)]
    fn q5_0(&self, out: &mut [u8; 22]) {
        out[..2].copy_from_slice(&self.d);
        self.fifth_bits(&mut out[2..6]);
        self.planes::<4, 16>(0, &mut out[6..]);
    }

    #[inline(always)]
    fn q5_1(&self, out: &mut [u8; 24]) {
        out[..2].copy_from_slice(&self.d);
        out[2..4].copy_from_slice(&self.m);
        self.fifth_bits(&mut out[4..8]);
        self.planes::<4, 16>(0, &mut out[8..]);
    }

    #[inline(always)]
    fn q8_0(&self, out: &mut [u8; 34]) {
        out[..2].copy_from_slice(&self.d);
        for (row, out) in out[2..].as_chunks_mut().0.iter_mut().enumerate() {
            *out = low_bytes((self.row(row) - 127) & 255);
        }
    }

    #[inline(always)]
    fn q2_k(&self, out: &mut [u8; 84]) {
        for (run, out) in out[..16].iter_mut().enumerate() {
            *out = self.s[run] | (self.t[run] << 4);
        }
        self.planes::<2, 32>(0, &mut out[16..80]);
        out[80..82].copy_from_slice(&self.d);
        out[82..].copy_from_slice(&self.m);
    }

    #[inline(always)]
    fn q3_k(&self, out: &mut [u8; 110]) {
        self.planes::<1, 32>(2, &mut out[..32]);
        self.planes::<2, 32>(0, &mut out[32..96]);
        out[96..108].fill(0);
        for (run, &s) in self.s.iter().enumerate() {
            out[96 + run % 8] |= (s & 15) << (run / 8 * 4);
            out[104 + run % 4] |= (s >> 4) << (run / 4 * 2);
        }
        out[108..].copy_from_slice(&self.d);
    }

    #[inline(always)]
    fn q4_k(&self, out: &mut [u8; 144]) {
        self.scales_and_offsets(&mut out[..16]);
        self.planes::<4, 32>(0, &mut out[16..]);
    }

    #[inline(always)]
    fn q5_k(&self, out: &mut [u8; 176]) {
        self.scales_and_offsets(&mut out[..16]);
        self.planes::<1, 32>(4, &mut out[16..48]);
        self.planes::<4, 32>(0, &mut out[48..]);
    }

    #[inline(always)]
    fn q6_k(&self, out: &mut [u8; 210]) {
        self.planes::<4, 64>(0, &mut out[..128]);
        self.planes::<2, 32>(4, &mut out[128..192]);
        for (out, &s) in out[192..208].iter_mut().zip(self.s) {
            *out = s.wrapping_sub(128);
        }
        out[208..].copy_from_slice(&self.d);
    }

    #[inline(always)]
    fn iq4_xs(&self, out: &mut [u8; 136]) {
        out[..2].copy_from_slice(&self.d);
        out[2..8].fill(0);
        for (run, &s) in self.s.iter().enumerate() {
            out[2 + run / 4] |= (s >> 4) << (run % 4 * 2);
            out[4 + run / 2] |= (s & 15) << (run % 2 * 4);
        }
        self.planes::<4, 16>(0, &mut out[8..]);
    }

    #[inline(always)]
    fn mxfp4(&self, out: &mut [u8; 17]) {
        out[0] = self.s[0];
        self.planes::<4, 16>(0, &mut out[1..]);
    }

    #[inline(always)]
    fn row(&self, row: usize) -> i32x16<S> {
        i32x16::load_array_ref(self.simd, &self.q[row])
    }

    /// Writes `BITS` bits of each code, from bit `lowest` up, in planes of `WIDTH`.
    #[inline(always)]
    fn planes<const BITS: usize, const WIDTH: usize>(&self, lowest: u32, out: &mut [u8]) {
        let planes = 8 / BITS;
        let rows_in_plane = WIDTH / 16;
        for (at, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
            let first = at / rows_in_plane * planes * rows_in_plane + at % rows_in_plane;
            let mut bytes = i32x16::splat(self.simd, 0);
            for plane in 0..planes {
                let field = (self.row(first + plane * rows_in_plane) >> lowest) & ((1 << BITS) - 1);
                bytes |= field << (plane * BITS) as u32;
            }
            *out = low_bytes(bytes);
        }
    }

    #[inline(always)]
    fn fifth_bits(&self, out: &mut [u8]) {
        for (row, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
            *out = (self.row(row).simd_gt(15).to_bitmask() as u16).to_le_bytes();
        }
    }

    /// The first 16 bytes of Q4_K and Q5_K.
    #[inline(always)]
    fn scales_and_offsets(&self, out: &mut [u8]) {
        out[..2].copy_from_slice(&self.d);
        out[2..4].copy_from_slice(&self.m);
        for early in 0..4 {
            let late = early + 4;
            out[4 + early] = self.s[early] | (self.s[late] >> 4 << 6);
            out[8 + early] = self.t[early] | (self.t[late] >> 4 << 6);
            out[12 + early] = (self.s[late] & 15) | (self.t[late] << 4);
        }
    }
}
