//! The plain definition of each block type, one element at a time, and tests against it.

use half::f16;

use super::codebook::{IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};
use super::nonlinear::IQ4_LEVELS;
use crate::testing::{Random, canonical_bits, floats_of, on_every_level};
use crate::{Class, DType};

/// Element `i` of `block`.
fn element(dtype: DType, block: &[u8], i: usize) -> f32 {
    // `count` bits, starting `skip` bits into the byte `at`.
    let bits = |at: usize, skip: usize, count: usize| -> usize {
        let bit = |bit: usize| usize::from(block[at + bit / 8] >> (bit % 8)) & 1;
        (0..count).map(|place| bit(skip + place) << place).sum()
    };
    let field = |at, width, index: usize| bits(at, index * width, width);
    let plane_of = |at, width, plane: usize, i: usize| {
        let per_byte = 8 / width;
        field(at + i / (plane * per_byte) * plane + i % plane, width, i / plane % per_byte)
    };
    let plane = |at, width, plane| plane_of(at, width, plane, i) as f32;
    let half = |at| f16::from_bits(bits(at, 0, 16) as u16).to_f32();
    let signed = |byte: u8| f32::from(byte.cast_signed());
    let sign = |bit: usize| [1.0, -1.0][bit];
    let sign_of_seven = |at, skip| {
        let seven = bits(at, skip, 7);
        sign(if i % 8 == 7 { seven.count_ones() as usize % 2 } else { (seven >> (i % 8)) & 1 })
    };
    let six_bits = |which: usize| match i / 32 {
        run @ 0..4 => bits(4 + 4 * which + run, 0, 6) as f32,
        run => (field(8 + run, 4, which) + 16 * bits(4 * which + run, 6, 2)) as f32,
    };
    let fp4 = |code: f32| {
        let level = [0, 1, 2, 3, 4, 6, 8, 12][code as usize % 8];
        (if code < 8.0 { level } else { -level }) as f32
    };
    let iq2_scale = |s: usize| half(0) * (s as f32 + 0.5) * 0.25;
    let odd = |s: usize| (2 * s + 1) as f32;
    let run = i / 32;
    let eighth = i / 8;
    match dtype {
        DType::Q1_0 => half(0) * -sign(field(2, 1, i)),
        DType::Q2_0 => half(0) * (field(2, 2, i) as f32 - 1.0),
        DType::Q4_0 => half(0) * (plane(2, 4, 16) - 8.0),
        DType::Q4_1 => half(0) * plane(4, 4, 16) + half(2),
        DType::Q5_0 => half(0) * (plane(6, 4, 16) + 16.0 * field(2, 1, i) as f32 - 16.0),
        DType::Q5_1 => half(0) * (plane(8, 4, 16) + 16.0 * field(4, 1, i) as f32) + half(2),
        DType::Q8_0 => half(0) * signed(block[2 + i]),
        DType::Q8_1 => half(0) * signed(block[4 + i]),
        DType::Q8_K => f32::from_bits(bits(0, 0, 32) as u32) * signed(block[4 + i]),
        DType::TQ1_0 => {
            let (at, digit) = match i {
                0..160 => (i % 32, i / 32),
                160..240 => (32 + i % 16, (i - 160) / 16),
                _ => (48 + i % 4, (i - 240) / 4),
            };
            let q = u32::from(block[at]) * 3u32.pow(digit as u32 + 1) / 256 % 3;
            half(52) * (q as f32 - 1.0)
        }
        DType::TQ2_0 => half(64) * (plane(0, 2, 32) - 1.0),
        DType::Q2_K => {
            let (s, t) = (field(i / 16, 4, 0) as f32, field(i / 16, 4, 1) as f32);
            half(80) * s * plane(16, 2, 32) - half(82) * t
        }
        DType::Q3_K => {
            let s = plane_of(96, 4, 8, i / 16) + 16 * plane_of(104, 2, 4, i / 16);
            half(108) * (s as f32 - 32.0) * (plane(32, 2, 32) + 4.0 * plane(0, 1, 32) - 4.0)
        }
        DType::Q4_K => half(0) * six_bits(0) * plane(16, 4, 32) - half(2) * six_bits(1),
        DType::Q5_K => {
            let q = plane(48, 4, 32) + 16.0 * plane(16, 1, 32);
            half(0) * six_bits(0) * q - half(2) * six_bits(1)
        }
        DType::Q6_K => {
            let q = plane(0, 4, 64) + 16.0 * plane(128, 2, 32);
            half(208) * signed(block[192 + i / 16]) * (q - 32.0)
        }
        DType::IQ1_S => {
            let word = 34 + 2 * run;
            let point = IQ1[field(2, 8, eighth) + 256 * field(word, 3, eighth % 4)];
            let shifted = signed(point[i % 8]) + 0.125 * sign(bits(word, 15, 1));
            half(0) * odd(bits(word, 12, 3)) * shifted
        }
        DType::IQ1_M => {
            let d: usize = (0..4).map(|word| bits(48 + 2 * word, 12, 4) << (4 * word)).sum();
            let point = IQ1[field(0, 8, eighth) + 256 * bits(32, 4 * eighth, 3)];
            let shifted = signed(point[i % 8]) + 0.125 * sign(bits(32, 4 * eighth + 3, 1));
            f16::from_bits(d as u16).to_f32() * odd(field(48 + i / 64 * 2, 3, i / 16 % 4)) * shifted
        }
        DType::IQ2_XXS => {
            let point = IQ2_XXS[field(2 + 8 * run, 8, eighth % 4)];
            let word = 6 + 8 * run;
            let sign = sign_of_seven(word, eighth % 4 * 7);
            iq2_scale(bits(word, 28, 4)) * signed(point[i % 8]) * sign
        }
        DType::IQ2_XS => {
            let point = IQ2_XS[bits(2 + 2 * eighth, 0, 9)];
            iq2_scale(field(66, 4, i / 16))
                * signed(point[i % 8])
                * sign_of_seven(2 + 2 * eighth, 9)
        }
        DType::IQ2_S => {
            let point = IQ2_S[field(2, 8, eighth) + 256 * field(66, 2, eighth)];
            iq2_scale(field(74, 4, i / 16)) * signed(point[i % 8]) * sign(field(34, 1, i))
        }
        DType::IQ3_XXS => {
            let point = IQ3_XXS[field(2, 8, i / 4)];
            let word = 66 + 4 * run;
            let scale = half(0) * (bits(word, 28, 4) as f32 + 0.5) * 0.5;
            scale * signed(point[i % 4]) * sign_of_seven(word, eighth % 4 * 7)
        }
        DType::IQ3_S => {
            let point = IQ3_S[field(2, 8, i / 4) + 256 * field(66, 1, i / 4)];
            half(0) * odd(field(106, 4, run)) * signed(point[i % 4]) * sign(field(74, 1, i))
        }
        DType::IQ4_NL => half(0) * signed(IQ4_LEVELS[plane_of(2, 4, 16, i)]),
        DType::IQ4_XS => {
            let s = field(4, 4, run) + 16 * field(2, 2, run);
            half(0) * (s as f32 - 32.0) * signed(IQ4_LEVELS[plane_of(8, 4, 16, i)])
        }
        DType::MXFP4 => 2f64.powi(i32::from(block[0]) - 128) as f32 * fp4(plane(1, 4, 16)),
        DType::NVFP4 => {
            let s = match (bits(i / 16, 3, 4), bits(i / 16, 0, 3)) {
                _ if block[i / 16] == 0x7F => 0,
                (0, mantissa) => 2 * mantissa,
                (exponent, mantissa) => (8 + mantissa) << exponent,
            };
            s as f32 / 2048.0 * fp4(plane(4, 4, 8))
        }
        _ => unreachable!("{dtype} has no definition"),
    }
}

#[test]
fn random_blocks_match_the_plain_definition() {
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.class() == Class::Block) {
        let mut bytes = Random(7).elements(dtype, 1 << 16);
        // Runs of like bytes reach the zero, infinite and NaN scales.
        for byte in [0x00, 0x80, 0x7C, 0x7F, 0xFF] {
            bytes.extend(vec![byte; dtype.block_bytes() as usize]);
        }
        let elements =
            |block| (0..dtype.block_elements() as usize).map(move |i| element(dtype, block, i));
        let blocks = bytes.chunks(dtype.block_bytes() as usize);
        let expected: Vec<u32> = blocks.flat_map(elements).map(canonical_bits).collect();
        on_every_level(|| {
            let found = floats_of(dtype, &bytes).into_iter().map(canonical_bits);
            let wrong = found.zip(&expected).position(|(found, &expected)| found != expected);
            assert_eq!(wrong, None, "{dtype}");
        });
    }
}

/// The digests are of what `dequantize_row_*` gave for the same bytes in ggml 0.12.0, which lacks
/// Q2_0 and cannot decode Q8_1. There are enough blocks to pin the codebooks too.
#[test]
fn random_blocks_match_ggml() {
    let mix = |digest: u32, bits: u32| (digest.rotate_left(5) ^ bits).wrapping_mul(0x9E37_79B1);
    for (dtype, digest) in [
        (DType::Q4_0, 0xE819_88F8),
        (DType::Q4_1, 0x2F24_FF79),
        (DType::Q5_0, 0xD0A4_8ABE),
        (DType::Q5_1, 0x834F_95BE),
        (DType::Q8_0, 0x7193_4DD3),
        (DType::Q2_K, 0x709F_99E4),
        (DType::Q3_K, 0x4D3E_87C5),
        (DType::Q4_K, 0xB3F5_9D3D),
        (DType::Q5_K, 0x8030_BFB6),
        (DType::Q6_K, 0x1589_85E8),
        (DType::Q8_K, 0x1DCD_0DF9),
        (DType::IQ2_XXS, 0x84A9_1483),
        (DType::IQ2_XS, 0x039F_0856),
        (DType::IQ3_XXS, 0x3E64_FE92),
        (DType::IQ1_S, 0x94E4_E08E),
        (DType::IQ4_NL, 0xD88F_6187),
        (DType::IQ3_S, 0xFBD3_79FD),
        (DType::IQ2_S, 0xC5CA_74B8),
        (DType::IQ4_XS, 0xD8DE_D802),
        (DType::IQ1_M, 0xEA33_C886),
        (DType::TQ1_0, 0x916C_0452),
        (DType::TQ2_0, 0x2AD5_F459),
        (DType::MXFP4, 0x25EE_4806),
        (DType::NVFP4, 0x9105_1F14),
        (DType::Q1_0, 0x66E0_74FA),
    ] {
        let values = floats_of(dtype, &Random(15).elements(dtype, 1 << 18));
        assert_eq!(values.into_iter().map(canonical_bits).fold(0, mix), digest, "{dtype}");
    }
}
