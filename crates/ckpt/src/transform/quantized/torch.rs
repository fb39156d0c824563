//! torch's own quantized tensors, whose scales are arguments of the call that rebuilds them.

use ckpt_numeric::DType;

use super::field::{Field, read_floats};
use super::{ModuleTensors, Weight, misshapen};
use crate::error::Result;
use crate::model::{Computed, Tensor, Value, element_count, key};
use crate::source::Span;
use crate::transform::fit;

/// What a quantized module calls its parameters, and what a plain one does.
const PACKED_NAMES: &[(&str, &str)] = &[
    ("_packed_params._packed_params.0", "weight"),
    ("_packed_params._packed_params.1", "bias"),
    ("_packed_params._packed_weight", "weight"),
];

pub(super) fn plain_name(name: &str) -> Option<String> {
    let (packed, plain) = PACKED_NAMES.iter().find(|(packed, _)| key::ends_with(name, packed))?;
    Some(format!("{}{plain}", &name[..name.len() - packed.len()]))
}

pub(super) fn weight(module: &ModuleTensors<'_>) -> Option<Weight> {
    let values = module.codes.dequantized()?.clone();
    let stored = key::join(module.prefix, module.leaf);
    let name = plain_name(&stored).unwrap_or_else(|| stored.clone());
    // These are for the module's output.
    let beside = ["scale", "zero_point"]
        .map(|leaf| format!("{}{leaf}", name.strip_suffix("weight").unwrap_or(&name)));
    let members = [stored]
        .into_iter()
        .chain(beside.into_iter().filter(|name| module.all.contains_key(&**name)));
    Some(Weight {
        scheme: "torch's quantized tensors".to_owned(),
        name,
        members: members.collect(),
        values: Ok(values),
        pitfall: None,
    })
}

/// The values of `integers`, given `(scheme, scale, zero point)`, with an axis if they are by channel.
pub fn dequantize(integers: &Tensor, parameters: &[Value]) -> Result<Tensor> {
    let (scales, zeros, axis) = match parameters {
        [_, scale, zero] => {
            (&Value::Float32(scale.number().unwrap_or(f64::NAN) as f32), zero, None)
        }
        [_, scales, zeros, axis] => {
            (scales, zeros, Some(axis.as_u64().unwrap_or(u64::MAX) as usize))
        }
        _ => return Err(misshapen("its quantizer has arguments that torch never writes")),
    };
    let scales = numbers(scales)?;
    let zeros = numbers(zeros)?;
    let shape = integers.shape();
    let (channels, run) = match axis {
        Some(axis) if axis < shape.len() => (shape[axis], element_count(&shape[axis + 1..])?),
        Some(_) => return Err(misshapen("it has no such axis")),
        None => (1, u64::MAX),
    };
    if scales.element_count() != channels || zeros.element_count() != channels {
        return Err(misshapen(format!("it has {scales} scales for {channels} channels")));
    }
    let affine = Affine {
        codes: Field::plain(integers)?,
        inputs: [integers.clone(), scales, zeros],
        channels,
        run,
    };
    Tensor::computed(DType::F32, shape, affine)
}

/// A number, a list of them or a tensor, as F64.
fn numbers(value: &Value) -> Result<Tensor> {
    if let Some(tensor) = value.as_tensor() {
        return fit::tensor(tensor, DType::F64);
    }
    let items = value.one_or_more();
    let bytes =
        items.iter().map(|item| fit::number(item, DType::F64)).collect::<Result<Vec<_>>>()?;
    Tensor::flat(DType::F64, &Span::new_bytes(bytes.concat()))
}

/// torch keeps the scales of channels as doubles, and rounds only the product.
struct Affine {
    codes: Field,
    /// The integers, the scales and the zero points.
    inputs: [Tensor; 3],
    channels: u64,
    /// How many neighbours are of one channel.
    run: u64,
}

impl Computed for Affine {
    fn inputs(&self) -> &[Tensor] {
        &self.inputs
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let doubles = |tensor: &Tensor| -> Result<Vec<f64>> {
            Ok(tensor
                .bytes()
                .to_vec()?
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| f64::from_le_bytes(bytes))
                .collect())
        };
        let (scales, zeros) = (doubles(&self.inputs[1])?, doubles(&self.inputs[2])?);
        read_floats(offset, out, |first, floats| {
            self.codes.fill(first, floats)?;
            for (at, run) in super::field::rows(first, self.run, floats) {
                let channel = (at / self.run % self.channels) as usize;
                run.iter_mut().for_each(|value| {
                    *value = (f64::from(*value - zeros[channel] as f32) * scales[channel]) as f32
                });
            }
            Ok(())
        })
    }
}
