//! The messages of `tensor_bundle.proto`, and the keys that slices are stored under.

use ckpt_numeric::DType::{self, *};
use prost::Message;

pub const STRING: u64 = 7;
pub const RESOURCE: u64 = 20;
pub const VARIANT: u64 = 21;

/// `DataType` of `types.proto`. Its quantized types are plain integers.
#[rustfmt::skip]
const TYPES: &[(u64, DType)] = &[
    (1, F32), (2, F64), (3, I32), (4, U8), (5, I16), (6, I8), (8, C64), (9, I64), (10, BOOL),
    (11, I8), (12, U8), (13, I32), (14, BF16), (15, I16), (16, U16), (17, U16), (18, C128),
    (19, F16), (22, U32), (23, U64), (24, F8_E5M2), (25, F8_E4M3), (26, F8_E4M3FNUZ),
    (28, F8_E5M2FNUZ),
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
    runs: Vec<Run>,
}

#[derive(Message)]
struct Run {
    #[prost(int64, tag = "1")]
    start: i64,
    /// The whole axis, if there is none.
    #[prost(int64, optional, tag = "2")]
    len: Option<i64>,
}

impl BundleEntry {
    pub fn dtype(&self) -> Option<DType> {
        TYPES.iter().find(|row| row.0 == self.data_type).map(|row| row.1)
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
