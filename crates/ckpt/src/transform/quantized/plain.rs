//! Weights of one byte each, FP8 or int8, with a scale for the tensor, each row, or each block.

use ckpt_numeric::{Class, DType};

use super::field::Field;
use super::int8::{Int8, Int8Readings};
use super::scaled::{self, ScaleGrid};
use super::{ModuleTensors, Pitfall, Weight};
use crate::error::Result;
use crate::model::Tensor;

/// What DeepSeek's `weight_scale_inv` is for, where no config says.
const USUAL_BLOCK: u64 = 128;

impl ModuleTensors<'_> {
    /// The leaf with its scales. Despite its name, `_scale_inv` is multiplied by too.
    pub(super) fn scale_leaf(&self) -> Option<String> {
        let dtype = self.codes.dtype();
        let is_fp8 = dtype.class() == Class::Minifloat && dtype.block_elements() == 1;
        if !is_fp8 && dtype != DType::I8 {
            return None;
        }
        let own = ["_scale_inv", "_scale"].map(|end| format!("{}{end}", self.leaf));
        let of_module: &[&str] =
            if self.leaf == "weight" && is_fp8 { &["scale_weight", "scale"] } else { &[] };
        let of_module = of_module.iter().map(|&leaf| leaf.to_owned());
        own.into_iter().chain(of_module).find(|leaf| self.get(leaf).is_some())
    }
}

pub(super) fn weight(module: &ModuleTensors<'_>, readings: &Int8Readings) -> Option<Weight> {
    let leaf = module.scale_leaf()?;
    let scales = module.get(&leaf)?;
    let zeros = format!("{}_zero_point", module.leaf);
    let reading = (module.codes.dtype() == DType::I8).then(|| readings.of_weight(module));
    let kind = match reading {
        None => "FP8",
        Some(Ok(Int8::Fp8)) => "FP8 stored as I8",
        Some(Ok(Int8::Integer)) => "int8",
        Some(Err(_)) => "I8 that may be int8 or FP8",
    };
    let reach = match (scales.element_count(), module.codes.shape().split_last()) {
        (1, _) if module.settings.blocks()[0].is_empty() => "tensor",
        (count, Some((_, outer))) if count == outer.iter().product::<u64>() => "channel",
        _ => "block",
    };
    let values = || -> Result<Tensor> {
        let is_fp8 = reading.clone().transpose()? == Some(Int8::Fp8);
        let codes = if is_fp8 {
            module.codes.window(DType::F8_E4M3, module.codes.shape(), 0)?
        } else {
            module.codes.clone()
        };
        let mut blocks = module.settings.blocks();
        if leaf.ends_with("_inv") && blocks[0].is_empty() {
            blocks = [vec![USUAL_BLOCK], vec![USUAL_BLOCK]];
        }
        let zeros = module.zero_points(&zeros)?.map(Field::plain).transpose()?;
        ScaleGrid { zeros, ..Field::plain(&scaled::scales(scales)?)?.into() }
            .apply(Field::plain(&codes)?, &blocks)
    };
    let mut weight = module.weight(
        format!("{kind} with a scale for each {reach}"),
        module.leaf,
        &[&leaf, &zeros],
        values(),
    );
    if matches!(reading, Some(Ok(Int8::Fp8))) {
        weight.pitfall = Some(Pitfall::Fp8AsI8);
    }
    // How it is read may be open, but not how large it is.
    if let Some(Err(doubt)) = reading {
        weight.values = Tensor::absent(DType::F32, module.codes.shape(), doubt);
    }
    Some(weight)
}
