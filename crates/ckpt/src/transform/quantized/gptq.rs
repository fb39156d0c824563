//! GPTQ and AWQ: `qweight`, `qzeros` and `scales`, each stored with the output along its rows.
//!
//! GPTQ packs `qweight` down its columns and AWQ along its rows, so the shapes tell them apart.

use super::field::Field;
use super::scaled::ScaleGrid;
use super::{ModuleTensors, Pitfall, QuantizationSettings, Weight, misshapen};
use crate::error::{Error, Note, Result};
use crate::model::{Tensor, Value};

const COMPANIONS: &[&str] = &["qzeros", "scales", "g_idx"];

pub(super) fn weight(module: &ModuleTensors<'_>) -> Option<Weight> {
    if module.leaf != "qweight" {
        return None;
    }
    let outputs = module.get("scales").and_then(|scales| scales.shape().get(1));
    let is_awq = match module.settings.method() {
        Some(method) => method == "awq",
        None => outputs.is_some() && module.codes.shape().get(1) != outputs,
    };
    if is_awq {
        return Some(module.weight("AWQ, 4 bits", "weight", COMPANIONS, awq(module)));
    }
    // A config may give some layers other widths, and the zero points have the true one.
    let bits = module
        .get("qzeros")
        .zip(outputs)
        .and_then(|(zeros, &outputs)| (zeros.shape().get(1)? * 32).checked_div(outputs));
    let scheme = bits.map_or("GPTQ".to_owned(), |bits| format!("GPTQ, {bits} bits"));
    let weight = module.weight(scheme, "weight", COMPANIONS, gptq(module, bits.unwrap_or(0)));
    Some(Weight { pitfall: Some(Pitfall::GptqVersion), ..weight })
}

fn transposed(module: &ModuleTensors<'_>, leaf: &str) -> Result<Tensor> {
    match module.require(leaf)? {
        matrix if matrix.shape().len() == 2 => matrix.permuted(&[1, 0]),
        other => Err(misshapen(format!("its {leaf} is {other}"))),
    }
}

fn gptq(module: &ModuleTensors<'_>, bits: u64) -> Result<Tensor> {
    let format = module.settings.word("checkpoint_format").or(module.settings.word("format"));
    // The original format stores each zero point less one.
    let offset = match (format.as_deref(), module.settings.get("is_marlin_format")) {
        (_, Some(Value::Bool(true))) => {
            return Err(Error::unsupported("GPTQ in Marlin's layout cannot be decoded"));
        }
        (None | Some("gptq"), _) => 1,
        (Some("gptq_v2"), _) => 0,
        (Some(other), _) => {
            return Err(Error::unsupported(format!(
                "GPTQ in the format {other} cannot be decoded"
            )));
        }
    };
    let (words, scales, zeros) =
        (transposed(module, "qweight")?, transposed(module, "scales")?, module.require("qzeros")?);
    let (outputs, groups) = (scales.shape()[0], scales.shape()[1]);
    let order = module
        .demand("g_idx", groups > 1 && module.settings.is_reordered())?
        .map(Field::plain)
        .transpose()?;
    let inputs = order.as_ref().and_then(|order| order.shape.first().copied());
    let inputs = inputs.or((words.shape()[1] * 32).checked_div(bits)).unwrap_or(0);
    let zeros = Field::stream(zeros, &[groups, outputs], Field::integers(bits, offset))?
        .into_tensor()?
        .permuted(&[1, 0])?;
    let grid =
        ScaleGrid { zeros: Some(Field::plain(&zeros)?), order, ..Field::plain(&scales)?.into() };
    grid.apply(
        Field::stream(&words, &[outputs, inputs], Field::integers(bits, 0))?,
        &module.settings.blocks(),
    )
}

fn awq(module: &ModuleTensors<'_>) -> Result<Tensor> {
    let layout = module
        .settings
        .word("version")
        .or(module.settings.word("format"))
        .unwrap_or_else(|| "gemm".to_owned());
    let bits = module
        .settings
        .get("bits")
        .or(module.settings.get("w_bit"))
        .and_then(Value::as_u64)
        .unwrap_or(4);
    if layout != "gemm" || bits != 4 {
        return Err(Error::unsupported(format!(
            "AWQ is decoded in the layout gemm with 4 bits, and this is {layout} with {bits}"
        )));
    }
    let grid = ScaleGrid {
        zeros: Some(Field::awq(module.require("qzeros")?)?),
        ..Field::plain(&transposed(module, "scales")?)?.into()
    };
    let codes = Field::awq(module.codes)?;
    if codes.shape[0] != grid.scales.shape[0] {
        return Err(misshapen(format!(
            "its qweight is {}, for {} outputs",
            module.codes, grid.scales.shape[0]
        )));
    }
    grid.apply(codes, &module.settings.blocks())
}

pub(super) fn note(weights: &[Weight], settings: &QuantizationSettings<'_>) -> Option<Note> {
    let has_gptq = weights.iter().any(|weight| weight.pitfall == Some(Pitfall::GptqVersion));
    (has_gptq && !settings.is_declared()).then(|| {
        Note::warning("with no config beside it, GPTQ is taken to be in its original format; as gptq_v2, each value would be one step off")
    })
}
