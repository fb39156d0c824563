//! A `TensorProto`, whose values are raw bytes, a repeated field, or a range of another file.

use std::collections::BTreeMap;
use std::ops::Range;

use ckpt_numeric::DType::{self, *};

use super::varints;
use crate::error::{Error, Result};
use crate::format::data_files::{DataFiles, Extent};
use crate::format::protobuf::{Protobuf, WireField};
use crate::model::{Tensor, element_count};
use crate::source::Span;

// The repeated fields that hold values.
const FLOAT_DATA: u64 = 4;
const INT32_DATA: u64 = 5;
const INT64_DATA: u64 = 7;
const DOUBLE_DATA: u64 = 10;
const UINT64_DATA: u64 = 11;

pub const FLOAT: u64 = 1;
pub const INT64: u64 = 7;
pub const STRING: u64 = 8;
const UINT2: u64 = 25;
const INT2: u64 = 26;

/// `TensorProto.DataType`, with the field that each type's values are in if they are not raw.
#[rustfmt::skip]
const TYPES: &[(u64, DType, u64)] = &[
    (FLOAT, F32, FLOAT_DATA), (2, U8, INT32_DATA), (3, I8, INT32_DATA), (4, U16, INT32_DATA),
    (5, I16, INT32_DATA), (6, I32, INT32_DATA), (INT64, I64, INT64_DATA), (9, BOOL, INT32_DATA),
    (10, F16, INT32_DATA), (11, F64, DOUBLE_DATA), (12, U32, UINT64_DATA), (13, U64, UINT64_DATA),
    (14, C64, FLOAT_DATA), (15, C128, DOUBLE_DATA), (16, BF16, INT32_DATA),
    (17, F8_E4M3, INT32_DATA), (18, F8_E4M3FNUZ, INT32_DATA), (19, F8_E5M2, INT32_DATA),
    (20, F8_E5M2FNUZ, INT32_DATA), (21, U4, INT32_DATA), (22, I4, INT32_DATA), (23, F4, INT32_DATA),
    (24, F8_E8M0, INT32_DATA), (UINT2, U8, INT32_DATA), (INT2, I8, INT32_DATA),
];

pub fn type_name(data_type: u64) -> String {
    match TYPES.iter().find(|row| row.0 == data_type) {
        _ if data_type == STRING => "string".to_owned(),
        Some((_, dtype, _)) => dtype.to_string(),
        None => format!("type {data_type}"),
    }
}

/// The values of a repeated field, as they would be if they were packed in one run.
#[derive(Default)]
pub struct Repeated {
    runs: Vec<Range<u64>>,
    /// Those that came each under a tag of its own.
    loose: Vec<u8>,
}

impl Repeated {
    pub fn push(&mut self, proto: &Protobuf, field: WireField) -> Result<()> {
        match field {
            WireField::Bytes(range) => self.runs.push(range),
            WireField::Fixed(range) => proto.append(range, &mut self.loose)?,
            WireField::Varint(number) => prost::encoding::encode_varint(number, &mut self.loose),
        }
        Ok(())
    }

    fn bytes(&self, file: &Span) -> Result<Span> {
        let run = |range: &Range<u64>| file.slice(range.start, range.end - range.start);
        match (&self.runs[..], &self.loose[..]) {
            ([only], []) => run(only),
            ([], loose) => Ok(Span::memory(&file.file().into(), loose)),
            (runs, []) => {
                Ok(Span::concat(file.file(), runs.iter().map(run).collect::<Result<Vec<_>>>()?))
            }
            _ => Err(Error::unsupported("its values are packed only in part")),
        }
    }

    /// The sizes of a shape.
    pub fn sizes(&self, file: &Span) -> Result<Vec<u64>> {
        const MAX_BYTES: u64 = 4 << 10;
        let bytes = self.bytes(file)?;
        if bytes.len() > MAX_BYTES {
            return Err(Error::damaged("a tensor has impossibly many axes"));
        }
        let sizes = Protobuf::new(&bytes);
        let mut position = 0;
        let next = || (position < bytes.len()).then(|| sizes.varint(&mut position));
        std::iter::from_fn(next).collect()
    }
}

#[derive(Default)]
pub struct TensorProto {
    pub name: String,
    pub data_type: u64,
    pub shape: Vec<u64>,
    raw: Option<Range<u64>>,
    typed: BTreeMap<u64, Repeated>,
    pub external: Option<Extent>,
    /// The length that the entry for external data states, if it does.
    external_len: Option<u64>,
}

impl TensorProto {
    pub fn read(proto: &Protobuf, message: Range<u64>) -> Result<Self> {
        let mut tensor = Self::default();
        let mut dims = Repeated::default();
        let mut is_external = false;
        let mut settings = BTreeMap::new();
        proto.fields(message, &mut |number, field| {
            match (number, field) {
                (1, field) => dims.push(proto, field)?,
                (2, WireField::Varint(data_type)) => tensor.data_type = data_type,
                (FLOAT_DATA | INT32_DATA | INT64_DATA | DOUBLE_DATA | UINT64_DATA, field) => {
                    tensor.typed.entry(number).or_default().push(proto, field)?;
                }
                (8, WireField::Bytes(name)) => tensor.name = proto.text(name)?,
                (9, WireField::Bytes(raw)) => tensor.raw = Some(raw),
                (13, WireField::Bytes(entry)) => {
                    settings.insert(proto.find_text(entry.clone(), 1)?, proto.find_text(entry, 2)?);
                }
                (14, WireField::Varint(location)) => is_external = location == 1,
                _ => {}
            }
            Ok(())
        })?;
        tensor.shape = dims.sizes(&proto.file)?;
        if is_external {
            tensor.place_outside(&settings).map_err(|error| error.at_key(&tensor.name))?;
        }
        Ok(tensor)
    }

    fn place_outside(&mut self, settings: &BTreeMap<String, String>) -> Result<()> {
        let number = |key: &str| {
            let parse = |text: &String| {
                let wrong = |_| Error::damaged(format!("its external {key} is {text:?}"));
                text.trim().parse::<u64>().map_err(wrong)
            };
            settings.get(key).map(parse).transpose()
        };
        self.external_len = number("length")?;
        self.external = Some(Extent {
            file: settings.get("location").cloned().unwrap_or_default(),
            offset: number("offset")?.unwrap_or(0),
            len: self.storage().map_or(0, |storage| storage.len),
        });
        Ok(())
    }

    /// What a Constant node's `value_float`, `value_ints` and the like stand for.
    pub fn of_numbers(
        file: &Span,
        data_type: u64,
        values: Repeated,
        is_list: bool,
    ) -> Result<Self> {
        let bytes = values.bytes(file)?;
        let (field, count) = match data_type {
            FLOAT => (FLOAT_DATA, bytes.len() / 4),
            _ => (INT64_DATA, varints::count(&bytes)?),
        };
        let shape = if is_list { vec![count] } else { Vec::new() };
        Ok(Self { data_type, shape, typed: [(field, values)].into(), ..Self::default() })
    }

    pub fn is_of_two_bits(&self) -> bool {
        matches!(self.data_type, UINT2 | INT2)
    }

    fn storage(&self) -> Result<BlockPacking> {
        let Some(&(_, dtype, field)) = TYPES.iter().find(|row| row.0 == self.data_type) else {
            return Err(Error::unsupported(format!("ONNX's type {} is not read", self.data_type)));
        };
        let per_block = if self.is_of_two_bits() { 4 } else { dtype.block_elements() };
        let blocks = element_count(&self.shape)?.div_ceil(per_block);
        Ok(BlockPacking { dtype, field, blocks, len: blocks.saturating_mul(dtype.block_bytes()) })
    }

    /// `explain` gives the fault of a tensor whose values cannot be had.
    pub fn tensor(
        &self,
        file: &Span,
        outside: &DataFiles,
        explain: &dyn Fn(Error) -> Error,
    ) -> Result<Tensor> {
        let storage = match self.storage() {
            Ok(storage) => storage,
            Err(error) => return Tensor::absent(Unknown, &self.shape, explain(error)),
        };
        let flat = self.flat(&storage, file, outside).or_else(|error| {
            Tensor::absent(storage.dtype, &[storage.elements()], explain(error))
        })?;
        match self.is_of_two_bits() {
            true => flat.unpacked_integers(2, storage.dtype, &self.shape),
            false => flat.without_padding(&self.shape),
        }
    }

    fn flat(&self, storage: &BlockPacking, file: &Span, outside: &DataFiles) -> Result<Tensor> {
        let require_len = |stated: u64| match stated == storage.len {
            true => Ok(()),
            false => Err(Error::damaged(format!(
                "its shape {:?} needs {} bytes, and it has {stated}",
                self.shape, storage.len
            ))),
        };
        let bytes = match (&self.external, &self.raw, self.typed.get(&storage.field)) {
            (Some(extent), ..) => {
                self.external_len.map_or(Ok(()), require_len)?;
                outside.bytes(extent)?
            }
            (None, Some(raw), _) => file.slice(raw.start, raw.end - raw.start)?,
            (None, None, Some(typed)) if matches!(storage.field, FLOAT_DATA | DOUBLE_DATA) => {
                typed.bytes(file)?
            }
            (None, None, Some(typed)) => {
                return varints::tensor(storage.dtype, storage.blocks, &typed.bytes(file)?);
            }
            (None, None, None) => file.slice(0, 0)?,
        };
        require_len(bytes.len())?;
        Tensor::stored(storage.dtype, &[storage.elements()], &bytes, 0)
    }
}

/// How a tensor's values are kept: in whole blocks, of which the last may be padded.
struct BlockPacking {
    dtype: DType,
    field: u64,
    blocks: u64,
    len: u64,
}

impl BlockPacking {
    fn elements(&self) -> u64 {
        self.blocks * self.dtype.block_elements()
    }
}
