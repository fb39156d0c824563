//! Fields of 1 to 8 bits, looked up in a table.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u8x16, u8x64};

use crate::simd::{unsigned_lanes, vectorized};

/// Sets `out[i]` to `levels[field]`, for field number `first + i` of `bytes`.
///
/// Fields are `bits` wide, are packed from the lowest bit up, and run across byte boundaries.
///
/// # Panics
/// Unless `bits` is 1 to 8, `levels` has `2^bits` entries, and `bytes` holds all of those fields.
pub fn unpack(bits: u32, bytes: &[u8], first: usize, levels: &[f32], out: &mut [f32]) {
    assert!((1..=8).contains(&bits) && levels.len() == 1 << bits);
    let bits = bits as usize;
    assert!((first + out.len()) * bits <= bytes.len() * 8, "the fields run past the bytes");
    // Every eighth field starts on a byte boundary.
    let (head, body) = out.split_at_mut((first.wrapping_neg() % 8).min(out.len()));
    one_by_one(bits, bytes, first, levels, head);
    let bytes = &bytes[(first + head.len()) / 8 * bits..];
    let done = match bits {
        1 => by_words::<1>(bytes, levels, body),
        2 => by_words::<2>(bytes, levels, body),
        3 => by_words::<3>(bytes, levels, body),
        4 => vectorized!(simd => by_shuffles(simd, bytes, levels, body)),
        5 => by_words::<5>(bytes, levels, body),
        6 => by_words::<6>(bytes, levels, body),
        7 => by_words::<7>(bytes, levels, body),
        _ if vectorized!(_ => counts_up(levels)) => {
            vectorized!(simd => by_adding(simd, bytes, levels[0], body))
        }
        _ => by_words::<8>(bytes, levels, body),
    };
    one_by_one(bits, bytes, done, levels, &mut body[done..]);
}

/// The plain definition. The faster ways below each return how many fields they have done.
fn one_by_one(bits: usize, bytes: &[u8], first: usize, levels: &[f32], out: &mut [f32]) {
    for (value, index) in out.iter_mut().zip(first..) {
        let (at, shift) = (index * bits / 8, index * bits % 8);
        let pair = u16::from_le_bytes([bytes[at], bytes.get(at + 1).copied().unwrap_or(0)]);
        *value = levels[usize::from(pair >> shift) & (levels.len() - 1)];
    }
}

/// Takes eight fields from each load of 64 bits.
fn by_words<const BITS: usize>(mut bytes: &[u8], levels: &[f32], out: &mut [f32]) -> usize {
    let levels = &levels[..1 << BITS];
    let mut done = 0;
    for values in out.as_chunks_mut::<8>().0 {
        let Some(&word) = bytes.first_chunk() else { break };
        let word = u64::from_le_bytes(word);
        *values = std::array::from_fn(|at| levels[(word >> (at * BITS)) as usize % (1 << BITS)]);
        (bytes, done) = (&bytes[BITS..], done + 8);
    }
    done
}

/// A shuffle looks up 16 bytes in a table of 16, so each byte of the levels gets its own table.
#[inline(always)]
fn by_shuffles<S: Simd>(simd: S, bytes: &[u8], levels: &[f32], out: &mut [f32]) -> usize {
    let mut planes = [u8x16::splat(simd, 0); 4];
    for (code, level) in levels[..16].iter().enumerate() {
        for (plane, byte) in planes.iter_mut().zip(level.to_ne_bytes()) {
            plane[code] = byte;
        }
    }
    let runs = out.as_chunks_mut::<32>().0;
    for (values, bytes) in runs.iter_mut().zip(bytes.as_chunks().0) {
        let packed = u8x16::load_array_ref(simd, bytes);
        let (early, late) = (packed & 15).interleave(packed >> 4);
        look_up(planes, early).store_slice(&mut values[..16]);
        look_up(planes, late).store_slice(&mut values[16..]);
    }
    runs.len() * 32
}

#[inline(always)]
fn look_up<S: Simd>(planes: [u8x16<S>; 4], codes: u8x16<S>) -> f32x16<S> {
    let (even_low, even_high) =
        planes[0].swizzle_dyn(codes).interleave(planes[2].swizzle_dyn(codes));
    let (odd_low, odd_high) = planes[1].swizzle_dyn(codes).interleave(planes[3].swizzle_dyn(codes));
    let ((first, second), (third, fourth)) =
        (even_low.interleave(odd_low), even_high.interleave(odd_high));
    let bytes: u8x64<S> = first.combine(second).combine(third.combine(fourth));
    bytes.bitcast()
}

/// Whether each level is the first plus its code, as in every integer scheme.
#[inline(always)]
fn counts_up(levels: &[f32]) -> bool {
    let mut mismatch = 0;
    for (code, level) in levels[..256].iter().enumerate() {
        mismatch |= level.to_bits() ^ (levels[0] + code as i32 as f32).to_bits();
    }
    mismatch == 0
}

#[inline(always)]
fn by_adding<S: Simd>(simd: S, bytes: &[u8], lowest: f32, out: &mut [f32]) -> usize {
    let rows = out.as_chunks_mut::<16>().0;
    for (row, bytes) in rows.iter_mut().zip(bytes.as_chunks::<16>().0) {
        (unsigned_lanes(simd, bytes).to_float::<f32x16<S>>() + lowest).store_array(row);
    }
    rows.len() * 16
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Random, on_every_level};

    #[test]
    fn fields_run_across_bytes() {
        let mut out = [0.0; 3];
        unpack(3, &[0b1000_1000, 0b0000_1011], 1, &[0., 1., 2., 3., 4., 5., 6., 7.], &mut out);
        assert_eq!(out, [1.0, 6.0, 5.0]);
    }

    #[test]
    fn any_run_of_fields_matches_the_plain_definition() {
        on_every_level(|| {
            let mut random = Random(3);
            for case in 0..2000 {
                let bits = 1 + case % 8;
                let first = random.below(40);
                let count = random.below(150);
                let bytes = random.bytes(((first + count) * bits).div_ceil(8));
                let level = |code| if case % 3 == 0 { code - 128 } else { random.bits() as i32 };
                let levels: Vec<f32> =
                    (0..1 << bits).map(level).map(|level| level as f32).collect();
                let (mut found, mut expected) = (vec![0.5; count], vec![0.5; count]);
                unpack(bits as u32, &bytes, first, &levels, &mut found);
                one_by_one(bits, &bytes, first, &levels, &mut expected);
                assert_eq!(found, expected, "{count} fields of {bits} bits from {first}");
            }
        });
    }
}
