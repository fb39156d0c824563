//! ggml's numbering of types, from `ggml.h`, and llama.cpp's of mixes, from `llama.h`.

use ckpt_numeric::DType::{self, *};

use crate::error::Error;

pub const FIRST_DISPUTED_ID: u32 = 42;

#[rustfmt::skip]
const TYPES: &[(u32, DType)] = &[
    (0, F32), (1, F16), (2, Q4_0), (3, Q4_1), (6, Q5_0), (7, Q5_1), (8, Q8_0), (9, Q8_1),
    (10, Q2_K), (11, Q3_K), (12, Q4_K), (13, Q5_K), (14, Q6_K), (15, Q8_K),
    (16, IQ2_XXS), (17, IQ2_XS), (18, IQ3_XXS), (19, IQ1_S), (20, IQ4_NL), (21, IQ3_S),
    (22, IQ2_S), (23, IQ4_XS), (24, I8), (25, I16), (26, I32), (27, I64), (28, F64), (29, IQ1_M),
    (30, BF16), (34, TQ1_0), (35, TQ2_0), (39, MXFP4), (40, NVFP4), (41, Q1_0), (42, Q2_0),
    (43, F8_E4M3),
];

#[rustfmt::skip]
const MIXES: &[(u64, &str)] = &[
    (2, "Q4_0"), (3, "Q4_1"), (7, "Q8_0"), (8, "Q5_0"), (9, "Q5_1"), (10, "Q2_K"),
    (11, "Q3_K_S"), (12, "Q3_K_M"), (13, "Q3_K_L"), (14, "Q4_K_S"), (15, "Q4_K_M"),
    (16, "Q5_K_S"), (17, "Q5_K_M"), (18, "Q6_K"), (19, "IQ2_XXS"), (20, "IQ2_XS"), (21, "Q2_K_S"),
    (22, "IQ3_XS"), (23, "IQ3_XXS"), (24, "IQ1_S"), (25, "IQ4_NL"), (26, "IQ3_S"), (27, "IQ3_M"),
    (28, "IQ2_S"), (29, "IQ2_M"), (30, "IQ4_XS"), (31, "IQ1_M"), (36, "TQ1_0"), (37, "TQ2_0"),
    (38, "MXFP4_MOE"), (39, "NVFP4"), (40, "Q1_0"),
];

pub fn dtype(id: u32) -> Option<DType> {
    TYPES.iter().find(|row| row.0 == id).map(|row| row.1)
}

pub fn id(dtype: DType) -> Option<u32> {
    TYPES.iter().find(|row| row.1 == dtype).map(|row| row.0)
}

pub const STRING: u32 = 8;
pub const ARRAY: u32 = 9;

/// The other types that a key's value can have.
#[rustfmt::skip]
const VALUE_TYPES: &[(u32, DType)] = &[
    (0, U8), (1, I8), (2, U16), (3, I16), (4, U32), (5, I32), (6, F32), (7, BOOL), (10, U64),
    (11, I64), (12, F64),
];

pub fn of_value(kind: u32) -> Option<DType> {
    VALUE_TYPES.iter().find(|row| row.0 == kind).map(|row| row.1)
}

pub fn value_kind(dtype: DType) -> Option<u32> {
    VALUE_TYPES.iter().find(|row| row.1 == dtype).map(|row| row.0)
}

pub fn unknown(id: u32) -> Error {
    let was_removed = matches!(id, 4 | 5 | 31..=33 | 36..=38);
    Error::unsupported(format!("ggml type {id} is unknown")).with_help(match was_removed {
        true => "ggml has dropped this type; quantize the model again",
        false => "the file is damaged, or comes from a fork or a later release of llama.cpp",
    })
}

/// The quantized mix that a `general.file_type` stands for.
pub fn mix_name(file_type: u64) -> Option<&'static str> {
    MIXES.iter().find(|row| row.0 == file_type).map(|row| row.1)
}

/// Where the F16 scales are in a block, for the types that `gguf-convert-endian` swaps.
pub fn scale_offsets(dtype: DType) -> Option<&'static [usize]> {
    match dtype {
        Q4_0 | Q8_0 => Some(&[0]),
        Q4_K => Some(&[0, 2]),
        Q6_K => Some(&[208]),
        MXFP4 | NVFP4 => Some(&[]),
        _ => None,
    }
}
