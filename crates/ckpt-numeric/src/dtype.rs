use std::fmt;

/// What the bytes of a [`DType`] stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Class {
    /// One byte, zero or not.
    Bool,
    /// An unsigned integer.
    Unsigned,
    /// A two's complement integer.
    Signed,
    /// A float of 16 bits or more.
    Float,
    /// A float of 8 bits or fewer.
    Minifloat,
    /// A real part and an imaginary part.
    Complex,
    /// One of ggml's blocks of quantized values with their scales.
    Block,
    /// Nothing is known.
    Unknown,
}

/// Each row: the name, the class, elements in a block / bytes in a block, and torch's name.
macro_rules! dtypes {
    ($($name:ident $class:ident $elements:literal / $bytes:literal $($torch:literal)?,)*) => {
        /// An element type, spelled as safetensors and ggml spell it.
        ///
        /// Every type is a *block* of some elements in some whole bytes: 1 in 4 for `F32`,
        /// 2 in 1 for `F4`, 256 in 144 for `Q4_K`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[allow(non_camel_case_types, missing_docs)]
        #[non_exhaustive]
        pub enum DType {
            $($name,)*
            /// A type that the file does not state, or that this crate does not know.
            Unknown,
        }

        impl DType {
            /// Every known type.
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            /// The name, such as `BF16`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)* Self::Unknown => "?" }
            }

            /// What the bytes stand for.
            pub const fn class(self) -> Class {
                match self { $(Self::$name => Class::$class,)* Self::Unknown => Class::Unknown }
            }

            /// How many elements a block holds.
            pub const fn block_elements(self) -> u64 {
                match self { $(Self::$name => $elements,)* Self::Unknown => 1 }
            }

            /// How many bytes a block takes; 0 for [`Self::Unknown`].
            pub const fn block_bytes(self) -> u64 {
                match self { $(Self::$name => $bytes,)* Self::Unknown => 0 }
            }

            /// What follows `torch.` in PyTorch's name for the type, if it has one.
            pub const fn torch_name(self) -> Option<&'static str> {
                match self { $($(Self::$name => Some($torch),)?)* _ => None }
            }
        }
    };
}

// The sizes of the blocks are those of ggml's `ggml-common.h`.
dtypes! {
    BOOL Bool 1 / 1 "bool",
    U8 Unsigned 1 / 1 "uint8",
    U16 Unsigned 1 / 2 "uint16",
    U32 Unsigned 1 / 4 "uint32",
    U64 Unsigned 1 / 8 "uint64",
    I8 Signed 1 / 1 "int8",
    I16 Signed 1 / 2 "int16",
    I32 Signed 1 / 4 "int32",
    I64 Signed 1 / 8 "int64",
    F16 Float 1 / 2 "float16",
    BF16 Float 1 / 2 "bfloat16",
    F32 Float 1 / 4 "float32",
    F64 Float 1 / 8 "float64",
    C32 Complex 1 / 4 "complex32",
    C64 Complex 1 / 8 "complex64",
    C128 Complex 1 / 16 "complex128",
    F8_E4M3 Minifloat 1 / 1 "float8_e4m3fn",
    F8_E5M2 Minifloat 1 / 1 "float8_e5m2",
    F8_E4M3FNUZ Minifloat 1 / 1 "float8_e4m3fnuz",
    F8_E5M2FNUZ Minifloat 1 / 1 "float8_e5m2fnuz",
    F8_E8M0 Minifloat 1 / 1 "float8_e8m0fnu",
    F8_E5M3FNU Minifloat 1 / 1 "float8_e5m3fnu",
    F6_E2M3 Minifloat 4 / 3,
    F6_E3M2 Minifloat 4 / 3,
    F4 Minifloat 2 / 1 "float4_e2m1fn_x2",
    Q1_0 Block 128 / 18,
    Q2_0 Block 64 / 18,
    Q4_0 Block 32 / 18,
    Q4_1 Block 32 / 20,
    Q5_0 Block 32 / 22,
    Q5_1 Block 32 / 24,
    Q8_0 Block 32 / 34,
    Q8_1 Block 32 / 36,
    Q2_K Block 256 / 84,
    Q3_K Block 256 / 110,
    Q4_K Block 256 / 144,
    Q5_K Block 256 / 176,
    Q6_K Block 256 / 210,
    Q8_K Block 256 / 292,
    IQ1_S Block 256 / 50,
    IQ1_M Block 256 / 56,
    IQ2_XXS Block 256 / 66,
    IQ2_XS Block 256 / 74,
    IQ2_S Block 256 / 82,
    IQ3_XXS Block 256 / 98,
    IQ3_S Block 256 / 110,
    IQ4_NL Block 32 / 18,
    IQ4_XS Block 256 / 136,
    TQ1_0 Block 256 / 54,
    TQ2_0 Block 256 / 66,
    MXFP4 Block 32 / 17,
    NVFP4 Block 64 / 36,
    I4 Signed 2 / 1,
    U4 Unsigned 2 / 1,
}

impl DType {
    /// Reads a name in any letter case: ours (`bf16`), torch's (`torch.bfloat16`) or a common one
    /// (`fp16`, `half`).
    pub fn parse(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        match name.strip_prefix("torch.").unwrap_or(&name) {
            "fp16" | "half" => Some(Self::F16),
            "fp32" | "float" => Some(Self::F32),
            "fp64" | "double" => Some(Self::F64),
            "fp8" | "fp8_e4m3" | "fp8_e4m3fn" => Some(Self::F8_E4M3),
            "fp8_e5m2" => Some(Self::F8_E5M2),
            name => Self::ALL.iter().copied().find(|dtype| {
                dtype.name().eq_ignore_ascii_case(name) || dtype.torch_name() == Some(name)
            }),
        }
    }

    /// The size of `elements` values, or `None` if they overflow or do not fill whole blocks.
    pub fn byte_len(self, elements: u64) -> Option<u64> {
        let whole = elements.is_multiple_of(self.block_elements());
        whole.then(|| (elements / self.block_elements()).checked_mul(self.block_bytes()))?
    }

    /// How many elements the whole blocks of `bytes` hold; 0 for [`Self::Unknown`].
    pub(crate) fn elements_in(self, bytes: &[u8]) -> usize {
        let blocks = bytes.len().checked_div(self.block_bytes() as usize).unwrap_or(0);
        blocks * self.block_elements() as usize
    }

    /// The size of the whole blocks among `elements` values that are in memory.
    pub(crate) fn byte_len_of(self, elements: usize) -> usize {
        elements / self.block_elements() as usize * self.block_bytes() as usize
    }

    /// The type of each half of a complex number, and otherwise the type itself.
    pub const fn component(self) -> Self {
        match self {
            Self::C32 => Self::F16,
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            other => other,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_in_every_spelling() {
        for name in ["BF16", "bf16", "bfloat16", "torch.bfloat16"] {
            assert_eq!(DType::parse(name), Some(DType::BF16));
        }
        assert_eq!(DType::parse("q4_k"), Some(DType::Q4_K));
        assert_eq!(DType::parse("?"), None);
    }

    #[test]
    fn sizes_need_whole_blocks() {
        assert_eq!(DType::F6_E2M3.byte_len(8), Some(6));
        assert_eq!(DType::Q4_K.byte_len(255), None);
        assert_eq!(DType::F64.byte_len(u64::MAX / 2), None);
    }
}
