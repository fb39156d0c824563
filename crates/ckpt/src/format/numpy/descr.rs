//! NumPy's type strings, such as `<f4`, and the arrays that they describe.

use ckpt_numeric::DType::{self, *};

use crate::error::{Error, Result};
use crate::model::{Tensor, Value, element_count};
use crate::source::Span;
use crate::transform::elementwise;

#[rustfmt::skip]
const CODES: &[(&str, DType)] = &[
    ("b1", BOOL), ("u1", U8), ("u2", U16), ("u4", U32), ("u8", U64), ("i1", I8), ("i2", I16),
    ("i4", I32), ("i8", I64), ("f2", F16), ("f4", F32), ("f8", F64), ("c8", C64), ("c16", C128),
];
/// Arrays of strings become plain values, which are held in memory.
const MAX_TEXT_BYTES: u64 = 16 << 20;

pub fn code(dtype: DType) -> Option<&'static str> {
    CODES.iter().find(|row| row.1 == dtype).map(|row| row.0)
}

pub enum Descr<'a> {
    Number {
        dtype: DType,
        big_endian: bool,
    },
    /// Strings of `chars` characters, in UTF-32 if `wide` and otherwise in bytes.
    Text {
        chars: u64,
        wide: bool,
        big_endian: bool,
    },
    Objects,
    Other(&'a str),
}

impl<'a> Descr<'a> {
    /// Also takes the names of `ml_dtypes`, which are torch's.
    pub fn parse(text: &'a str) -> Self {
        let (big_endian, code) =
            (text.starts_with('>'), text.trim_start_matches(['<', '>', '|', '=']));
        let by_code = CODES.iter().find(|row| row.0 == code).map(|row| row.1);
        let by_name = || DType::ALL.iter().copied().find(|dtype| dtype.torch_name() == Some(code));
        // MLX and ml_dtypes spell BF16 so. NumPy's own raw bytes have no order: `|V2`.
        let as_raw_bytes = (text == "<V2").then_some(BF16);
        if let Some(dtype) = by_code.or_else(by_name).or(as_raw_bytes) {
            return Self::Number { dtype, big_endian };
        }
        match code.split_at_checked(1).map(|(kind, size)| (kind, size.parse())) {
            Some(("O", _)) => Self::Objects,
            Some((kind @ ("U" | "S"), Ok(chars @ 1..=MAX_TEXT_BYTES))) => {
                Self::Text { chars, wide: kind == "U", big_endian }
            }
            _ => Self::Other(text),
        }
    }

    /// The array whose data is at `offset` in `data`.
    pub fn array(&self, shape: &[u64], fortran: bool, data: &Span, offset: u64) -> Result<Value> {
        let unreadable = |what: &str| {
            let reason =
                Error::unsupported(format!("NumPy's {what} are not tensors")).in_file(data.file());
            Tensor::absent(Unknown, shape, reason).map(Value::Tensor)
        };
        match *self {
            Self::Number { dtype, big_endian } => {
                let stored = Tensor::stored(dtype, shape, data, offset)?;
                let ordered = if fortran { stored.column_major()? } else { stored };
                Ok(Value::Tensor(if big_endian {
                    elementwise::swap_bytes(&ordered)?
                } else {
                    ordered
                }))
            }
            Self::Text { chars, wide, big_endian } => {
                let width = if wide { chars * 4 } else { chars };
                let len = element_count(shape)?.saturating_mul(width);
                if len > MAX_TEXT_BYTES || shape.len() > 1 {
                    return unreadable("tables of strings");
                }
                let bytes = data.slice(offset, len)?.to_vec()?;
                let mut strings =
                    bytes.chunks(width as usize).map(|bytes| string(bytes, wide, big_endian));
                Ok(if shape.is_empty() {
                    strings.next().unwrap_or(Value::None)
                } else {
                    Value::List(strings.collect())
                })
            }
            Self::Objects => unreadable("objects"),
            Self::Other(text) => unreadable(&format!("{text} values")),
        }
    }
}

fn string(bytes: &[u8], wide: bool, big_endian: bool) -> Value {
    let read = if big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
    let character =
        |&unit: &[u8; 4]| char::from_u32(read(unit)).unwrap_or(char::REPLACEMENT_CHARACTER);
    let text: String = match wide {
        true => bytes.as_chunks().0.iter().map(character).collect(),
        false => String::from_utf8_lossy(bytes).into_owned(),
    };
    Value::text(text.trim_end_matches('\0'))
}
