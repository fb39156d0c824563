//! Putting new numbers in a given dtype. A fraction is rounded; nothing else may change.

use ckpt_numeric::{Class, DType, Scalar};

use crate::error::{Error, Result};
use crate::model::{Computed, Tensor, Value, with_scratch};

/// The little-endian bytes of `value` as one element of `dtype`.
pub fn number(value: &Value, dtype: DType) -> Result<Vec<u8>> {
    let scalar = match value {
        Value::Bool(value) => Some(Scalar::Bool(*value)),
        Value::Int(value) => Some(Scalar::Int((*value).into())),
        Value::BigInt(digits) => digits.parse().ok().map(Scalar::Int),
        Value::Float(value) => Some(Scalar::Float(*value)),
        Value::Float32(value) => Some(Scalar::Float((*value).into())),
        _ => None,
    };
    scalar.and_then(|scalar| encode(scalar, dtype)).ok_or_else(|| unfit(value, dtype))
}

/// `input` in `dtype`. Reading it fails at a value that does not fit.
pub fn tensor(input: &Tensor, dtype: DType) -> Result<Tensor> {
    if input.dtype() == dtype {
        return Ok(input.clone());
    }
    input.require_data()?;
    if dtype.block_elements() != 1 || input.dtype().block_elements() != 1 {
        let error =
            Error::unsupported(format!("{} values cannot be packed as {dtype}", input.dtype()));
        return Err(error.with_help("edit the model before it is quantized"));
    }
    Tensor::computed(dtype, input.shape(), Fitted { input: [input.clone()], dtype })
}

fn encode(scalar: Scalar, dtype: DType) -> Option<Vec<u8>> {
    let mut bytes = vec![0; dtype.block_bytes() as usize];
    let (real, whole) = match scalar {
        Scalar::Bool(value) if dtype == DType::BOOL => return Some(vec![value.into()]),
        Scalar::Complex(re, im) if dtype.class() == Class::Complex => {
            let part = |part| encode(Scalar::Float(part), dtype.component());
            return Some([part(re)?, part(im)?].concat());
        }
        Scalar::Int(value) => (value as f64, Some(value)),
        Scalar::Float(value) => (value, (value.fract() == 0.0).then_some(value as i128)),
        _ => return None,
    };
    let read_back = |bytes: &[u8]| ckpt_numeric::decode(dtype, bytes)?.first().copied();
    match dtype.class() {
        Class::Bool => whole.filter(|whole| (0..=1).contains(whole)).map(|whole| vec![whole as u8]),
        Class::Signed | Class::Unsigned if dtype.block_elements() > 1 => None,
        Class::Signed | Class::Unsigned => {
            let bytes = whole?.to_le_bytes()[..bytes.len()].to_vec();
            (read_back(&bytes)? == Scalar::Int(whole?)).then_some(bytes)
        }
        Class::Float => {
            let overflows = ckpt_numeric::cast(DType::F64, &real.to_le_bytes(), dtype, &mut bytes);
            // A counter that a float cannot hold would become another count.
            let is_exact = match (scalar, read_back(&bytes)?) {
                (Scalar::Int(value), Scalar::Float(stored)) => stored as i128 == value,
                _ => true,
            };
            (overflows == 0 && is_exact).then_some(bytes)
        }
        Class::Complex => encode(Scalar::Complex(real, 0.0), dtype),
        // Rounding to these needs a scale, which is not ours to choose.
        Class::Minifloat if dtype.block_elements() == 1 => {
            let all = ckpt_numeric::decode(dtype, &Vec::from_iter(0..=u8::MAX))?;
            all.iter().position(|&code| code == Scalar::Float(real)).map(|code| vec![code as u8])
        }
        _ => None,
    }
}

fn unfit(value: &Value, dtype: DType) -> Error {
    Error::invalid(format!("{value} does not fit {dtype}"))
}

struct Fitted {
    input: [Tensor; 1],
    dtype: DType,
}

impl Computed for Fitted {
    fn inputs(&self) -> &[Tensor] {
        &self.input
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let ([input], width) = (&self.input, self.dtype.block_bytes());
        let from = input.dtype();
        let first = offset / width;
        let count = out.len() as u64 / width;
        if (from.class(), self.dtype.class()) == (Class::Float, Class::Float) {
            let overflows = with_scratch((count * from.block_bytes()) as usize, |source| {
                input.read(first * from.block_bytes(), source)?;
                Ok::<_, Error>(ckpt_numeric::cast(from, source, self.dtype, out))
            })?;
            if overflows == 0 {
                return Ok(());
            }
        }
        let values = input.values(first..first + count)?;
        for (value, element) in values.into_iter().zip(out.chunks_mut(width as usize)) {
            element.copy_from_slice(
                &encode(value, self.dtype).ok_or_else(|| unfit(&value.into(), self.dtype))?,
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_fractions_are_rounded() {
        let fits = |value, dtype| number(&value, dtype).is_ok();
        assert!(fits(Value::Float(0.1), DType::F16) && !fits(Value::Float(7e4), DType::F16));
        assert!(
            fits(Value::Int(1 << 24), DType::F32) && !fits(Value::Int((1 << 24) + 1), DType::F32)
        );
        assert!(fits(Value::Float(3.0), DType::I8) && !fits(Value::Float(3.5), DType::I8));
        assert!(fits(Value::Int(-128), DType::I8) && !fits(Value::Int(128), DType::I8));
        assert!(
            fits(Value::integer(u64::MAX.into()), DType::U64) && !fits(Value::Int(-1), DType::U64)
        );
        assert!(fits(Value::Int(448), DType::F8_E4M3) && !fits(Value::Float(0.3), DType::F8_E4M3));
    }
}
