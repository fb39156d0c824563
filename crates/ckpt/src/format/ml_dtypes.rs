//! The element types of JAX and TensorFlow: NumPy's, and those of `ml_dtypes`, of which none is packed.

use ckpt_numeric::DType;

use super::numpy::Descr;
use crate::error::{Error, Result};
use crate::model::Tensor;
use crate::transform::elementwise;

#[derive(Clone, Copy)]
pub struct Element {
    /// A type of the same width, as which the bytes are first taken.
    pub stored: DType,
    pub dtype: DType,
    pub is_big_endian: bool,
    is_signed_pair_of_bits: bool,
}

impl Element {
    /// Takes a name such as `bfloat16`, or a code such as `<f4`.
    pub fn parse(name: &str) -> Result<Self> {
        let (stored, dtype, is_big_endian) = match (name, Descr::parse(name)) {
            ("int4", _) => (DType::U8, DType::I4, false),
            ("uint4", _) => (DType::U8, DType::U4, false),
            ("float4_e2m1fn", _) => (DType::U8, DType::F4, false),
            ("int2", _) => (DType::I8, DType::I8, false),
            ("uint2", _) => (DType::U8, DType::U8, false),
            (_, Descr::Number { dtype, big_endian }) if dtype.block_elements() == 1 => {
                (dtype, dtype, big_endian)
            }
            _ => return Err(Error::unsupported(format!("its type {name:.80} is not read"))),
        };
        Ok(Self { stored, dtype, is_big_endian, is_signed_pair_of_bits: name == "int2" })
    }

    /// A single byte has no order.
    pub fn in_byte_order(self, is_big_endian: bool) -> Self {
        Self { is_big_endian: is_big_endian && self.stored.block_bytes() > 1, ..self }
    }

    /// The tensor that `stored`, which is of the stored type, stands for.
    pub fn decode(self, stored: Tensor) -> Result<Tensor> {
        if self.is_big_endian {
            elementwise::swap_bytes(&stored)
        } else if self.is_signed_pair_of_bits {
            elementwise::in_place(&stored, |_, bytes| {
                for byte in bytes {
                    *byte = ((*byte << 6).cast_signed() >> 6).cast_unsigned();
                }
            })
        } else if self.stored != self.dtype {
            stored.packed_in_pairs(self.dtype)
        } else {
            Ok(stored)
        }
    }
}
