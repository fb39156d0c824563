//! bitsandbytes: LLM.int8, and the 4-bit formats, whose shape is in JSON inside a tensor.

use ckpt_numeric::DType;

use super::field::Field;
use super::scaled::{self, ScaleGrid};
use super::{ModuleTensors, Weight, misshapen};
use crate::error::{Error, Result};
use crate::model::{Tensor, element_count};
use crate::source::Span;

const MAX_STATE_BYTES: usize = 64 << 10;

#[derive(serde::Deserialize)]
struct QuantState {
    shape: Vec<u64>,
    blocksize: u64,
    nested_blocksize: Option<u64>,
    nested_offset: Option<f32>,
}

pub(super) fn is_state(name: &str) -> bool {
    name.rsplit('.').next().is_some_and(|leaf| leaf.starts_with("bitsandbytes__"))
}

pub(super) fn weight(module: &ModuleTensors<'_>) -> Option<Weight> {
    if (module.leaf, module.codes.dtype()) == ("weight", DType::I8)
        && let Some(scales) = module.get("SCB")
    {
        return Some(module.weight(
            "bitsandbytes int8",
            "weight",
            &["SCB", "weight_format"],
            int8(module, scales),
        ));
    }
    // The codes may be labelled as any dtype, so only the state gives them away.
    if !module.any_has_state {
        return None;
    }
    module
        .get(&format!("{}.absmax", module.leaf))
        .or((module.leaf == "weight").then_some(module.codes))?;
    let state = |kind: &'static str| {
        Some((kind, format!("{}.quant_state.bitsandbytes__{kind}", module.leaf)))
            .filter(|(_, leaf)| module.get(leaf).is_some())
    };
    let (kind, state) = state("nf4").or_else(|| state("fp4"))?;
    let parts = ["absmax", "quant_map", "nested_absmax", "nested_quant_map"]
        .map(|part| format!("{}.{part}", module.leaf));
    let companions: Vec<&str> = parts.iter().chain([&state]).map(String::as_str).collect();
    Some(module.weight(
        format!("bitsandbytes {}", kind.to_uppercase()),
        module.leaf,
        &companions,
        four_bits(module, &state, &parts),
    ))
}

fn int8(module: &ModuleTensors<'_>, scales: &Tensor) -> Result<Tensor> {
    if module
        .get("weight_format")
        .map(scaled::only)
        .transpose()?
        .is_some_and(|format| format != 0.0)
    {
        return Err(Error::unsupported(
            "its rows are tiled for one kind of GPU, which cannot be undone",
        ));
    }
    let scales =
        Field::mapped(scales, |scales| scales.iter_mut().for_each(|scale| *scale /= 127.0))?;
    ScaleGrid::from(scales).apply(Field::plain(module.codes)?, &Default::default())
}

fn four_bits(
    module: &ModuleTensors<'_>,
    state: &str,
    [absmax, map, nested_absmax, nested_map]: &[String; 4],
) -> Result<Tensor> {
    let state: QuantState =
        serde_json::from_slice(&module.require(state)?.bytes().head(MAX_STATE_BYTES)?)
            .map_err(|error| misshapen(format!("its quant_state is malformed: {error}")))?;
    let levels = |leaf: &str, count: u64| match module.require(leaf)? {
        map if map.element_count() == count => Field::plain(map)?.to_vec(0..count),
        other => Err(misshapen(format!("its {leaf} is {other}"))),
    };
    let mut scales = module.require(absmax)?.clone();
    if let Some(block) = state.nested_blocksize {
        let outer = module.require(nested_absmax)?;
        let offset = state.nested_offset.unwrap_or(0.0);
        let offset = Tensor::stored(DType::F32, &[1], &Span::new_bytes(offset.to_le_bytes()), 0)?;
        let offsets = offset.strided(&[outer.element_count()], 0, &[0])?;
        let codes = Field::stream(&scales, &[scales.element_count()], levels(nested_map, 256)?)?;
        scales = ScaleGrid { biases: Some(Field::plain(&offsets)?), ..Field::plain(outer)?.into() }
            .apply(codes, &[vec![], vec![block]])?;
    }
    // Blocks run on across the ends of rows.
    let codes = Field::stream(module.codes, &[element_count(&state.shape)?], levels(map, 16)?)?
        .high_first();
    ScaleGrid::from(Field::plain(&scales)?)
        .apply(codes, &[vec![], vec![state.blocksize]])?
        .cut(0, &state.shape)
}
