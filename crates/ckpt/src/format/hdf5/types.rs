//! Datatypes and dataspaces: what the elements are, and how many.

use ckpt_numeric::DType;

use super::file::{Structure, text, width_for};
use crate::error::Result;
use crate::model::Tensor;
use crate::transform::elementwise;

#[derive(Clone, Copy, PartialEq)]
pub struct Number {
    pub dtype: DType,
    pub is_big_endian: bool,
}

impl Number {
    pub fn to_little_endian(self, stored: Tensor) -> Result<Tensor> {
        if self.is_big_endian { elementwise::swap_bytes(&stored) } else { Ok(stored) }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Datatype {
    Number(Number),
    /// So many bytes that HDF5 gives no meaning.
    Opaque(u64),
    /// Text of so many bytes.
    FixedText(u64),
    /// Text in the global heap.
    Text,
    Other,
}

/// The start of every datatype message.
struct Head {
    class: u8,
    version: u8,
    bits: u64,
    size: u64,
}

impl Head {
    fn read(message: &mut Structure) -> Result<Self> {
        let first = message.byte()?;
        let bits = message.number(3)?;
        let size = message.number(4)?;
        Ok(Self { class: first & 15, version: first >> 4, bits, size })
    }

    fn member_count(&self) -> u64 {
        self.bits & 0xFFFF
    }
}

impl Datatype {
    pub fn read(mut message: Structure) -> Result<Self> {
        let head = Head::read(&mut message)?;
        let number = match head.class {
            0 | 1 => plain(&head, &mut message)?,
            3 => return Ok(Self::FixedText(head.size)),
            5 => return Ok(Self::Opaque(head.size)),
            6 if head.member_count() == 2 => real_and_imaginary(&head, &mut message)?,
            8 => enumeration(&head, &mut message)?,
            9 if head.bits & 15 == 1 => return Ok(Self::Text),
            11 => inner(&mut message)?.and_then(complex),
            _ => None,
        };
        let number = number.filter(|number| number.dtype.block_bytes() == head.size);
        Ok(number.map_or(Self::Other, Self::Number))
    }
}

/// An integer or a float that fills its bytes in the usual way.
fn plain(head: &Head, message: &mut Structure) -> Result<Option<Number>> {
    if head.class > 1 || message.number(2)? != 0 || message.number(2)? != 8 * head.size {
        return Ok(None);
    }
    let dtype = if head.class == 0 {
        let letter = if head.bits & 8 != 0 { 'I' } else { 'U' };
        DType::parse(&format!("{letter}{}", 8 * head.size))
    } else {
        // Where the exponent is and its bits, the same of the mantissa, and the bias.
        let fields = message.take(4)?.to_vec();
        match (head.size, &fields[..], message.number(4)?) {
            (2, [10, 5, 0, 10], 15) => Some(DType::F16),
            (2, [7, 8, 0, 7], 127) => Some(DType::BF16),
            (4, [23, 8, 0, 23], 127) => Some(DType::F32),
            (8, [52, 11, 0, 52], 1023) => Some(DType::F64),
            _ => None,
        }
    };
    Ok(dtype.map(|dtype| Number { dtype, is_big_endian: head.bits & 1 != 0 }))
}

fn inner(message: &mut Structure) -> Result<Option<Number>> {
    plain(&Head::read(message)?, message)
}

fn complex(part: Number) -> Option<Number> {
    let dtypes = [DType::C32, DType::C64, DType::C128];
    let dtype = dtypes.into_iter().find(|dtype| dtype.component() == part.dtype)?;
    Some(Number { dtype, ..part })
}

/// h5py keeps a truth value as an enumeration of `FALSE` and `TRUE`.
fn enumeration(head: &Head, message: &mut Structure) -> Result<Option<Number>> {
    let base = inner(message)?;
    let is_bool = head.size == 1 && head.member_count() == 2 && text(message.rest()) == "FALSE";
    Ok(base.map(|base| if is_bool { Number { dtype: DType::BOOL, ..base } } else { base }))
}

/// h5py keeps a complex number as a compound of `r` and `i`.
fn real_and_imaginary(head: &Head, message: &mut Structure) -> Result<Option<Number>> {
    let mut parts = Vec::new();
    for (name, offset) in [("r", 0), ("i", head.size / 2)] {
        if text(message.rest()) != name {
            return Ok(None);
        }
        let is_padded = head.version < 3;
        message.skip(if is_padded { 8 } else { 2 })?;
        let is_in_place =
            message.number(if is_padded { 4 } else { width_for(head.size) })? == offset;
        message.skip(if head.version == 1 { 28 } else { 0 })?;
        match inner(message)? {
            Some(part) if is_in_place => parts.push(part),
            _ => return Ok(None),
        }
    }
    Ok(if parts[0] == parts[1] { complex(parts[0]) } else { None })
}

pub struct Dataspace {
    pub shape: Vec<u64>,
    /// What each axis may grow to, if there is a limit.
    pub max_shape: Vec<Option<u64>>,
}

impl Dataspace {
    /// `None` for the null dataspace, which has not even a shape.
    pub fn read(mut message: Structure, length_width: u64) -> Result<Option<Self>> {
        let &[version, rank, flags, kind] = message.take(4)? else { return Ok(None) };
        match (version, kind) {
            (1, _) => message.skip(4)?,
            (_, 2) => return Ok(None),
            _ => {}
        }
        let mut sizes = || (0..rank).map(|_| message.length()).collect::<Result<Vec<u64>>>();
        let shape = sizes()?;
        let max_shape = if flags & 1 != 0 { sizes()? } else { shape.clone() };
        let unlimited = u64::MAX >> (64 - 8 * length_width);
        let limit = |size: u64| Some(size).filter(|&size| size != unlimited);
        Ok(Some(Self { shape, max_shape: max_shape.into_iter().map(limit).collect() }))
    }
}
