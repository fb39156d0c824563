//! The messages of `tensor_bundle.proto`, and the keys that slices are stored under.

use prost::Message;

use crate::error::{Error, Result};
use crate::format::ml_dtypes::Element;

pub const STRING: u64 = 7;
pub const RESOURCE: u64 = 20;
pub const VARIANT: u64 = 21;

/// `DataType` of `types.proto`, by NumPy's names. Its quantized types are plain integers.
#[rustfmt::skip]
const TYPES: &[(u64, &str)] = &[
    (1, "float32"), (2, "float64"), (3, "int32"), (4, "uint8"), (5, "int16"), (6, "int8"),
    (8, "complex64"), (9, "int64"), (10, "bool"), (11, "int8"), (12, "uint8"), (13, "int32"),
    (14, "bfloat16"), (15, "int16"), (16, "uint16"), (17, "uint16"), (18, "complex128"),
    (19, "float16"), (22, "uint32"), (23, "uint64"), (24, "float8_e5m2"), (25, "float8_e4m3fn"),
    (26, "float8_e4m3fnuz"), (28, "float8_e5m2fnuz"), (29, "int4"), (30, "uint4"), (31, "int2"),
    (32, "uint2"), (33, "float4_e2m1fn"),
];

#[derive(Message)]
pub struct Header {
    #[prost(uint32, tag = "1")]
    pub shard_count: u32,
    #[prost(bool, tag = "2")]
    pub is_big_endian: bool,
}

#[derive(Message)]
pub struct BundleEntry {
    #[prost(uint64, tag = "1")]
    pub data_type: u64,
    #[prost(message, optional, tag = "2")]
    shape: Option<Shape>,
    #[prost(uint32, tag = "3")]
    pub shard: u32,
    #[prost(uint64, tag = "4")]
    pub offset: u64,
    #[prost(uint64, tag = "5")]
    pub len: u64,
    #[prost(fixed32, tag = "6")]
    pub masked_crc: u32,
    /// If there are any, the values are in their entries.
    #[prost(message, repeated, tag = "7")]
    pub slices: Vec<Slice>,
}

#[derive(Message)]
struct Shape {
    #[prost(message, repeated, tag = "2")]
    axes: Vec<Axis>,
}

#[derive(Message)]
struct Axis {
    #[prost(uint64, tag = "1")]
    size: u64,
}

#[derive(Message)]
pub struct Slice {
    #[prost(message, repeated, tag = "1")]
    runs: Vec<SliceExtent>,
}

#[derive(Message)]
struct SliceExtent {
    #[prost(int64, tag = "1")]
    start: i64,
    /// The whole axis, if there is none.
    #[prost(int64, optional, tag = "2")]
    len: Option<i64>,
}

impl BundleEntry {
    pub fn element(&self) -> Result<Element> {
        let number = self.data_type;
        let not_read = || Error::unsupported(format!("TensorFlow's type {number} is not read"));
        Element::parse(TYPES.iter().find(|row| row.0 == number).ok_or_else(not_read)?.1)
    }

    pub fn sizes(&self) -> Vec<u64> {
        self.shape.iter().flat_map(|shape| &shape.axes).map(|axis| axis.size).collect()
    }
}

impl Slice {
    pub fn origin(&self) -> Vec<u64> {
        self.runs.iter().map(|run| run.start.cast_unsigned()).collect()
    }

    /// As `EncodeTensorNameSlice` of TensorFlow's `saved_tensor_slice_util.cc` makes it.
    pub fn key(&self, tensor: &[u8]) -> Vec<u8> {
        let mut key = vec![0];
        for &byte in tensor {
            key.push(byte);
            key.extend(matches!(byte, 0 | 0xFF).then_some(!byte));
        }
        key.extend([0, 1]);
        match self.runs.len() as u8 {
            0 => key.push(0),
            rank => key.extend([1, rank]),
        }
        for run in &self.runs {
            push_ordered(run.start, &mut key);
            push_ordered(run.len.unwrap_or(-1), &mut key);
        }
        key
    }
}

/// Signed ordered code: big-endian, with as many of the first bits flipped as there are bytes.
fn push_ordered(number: i64, out: &mut Vec<u8>) {
    let magnitude_bits = 64 - number.max(!number).leading_zeros() as usize;
    let len = magnitude_bits / 7 + 1;
    let marker = ((1i128 << len) - 1) << (7 * len);
    out.extend(&(i128::from(number) ^ marker).to_be_bytes()[16 - len..]);
}
