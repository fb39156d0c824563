//! Fields packed along each row: compressed-tensors, NVFP4, gpt-oss's MXFP4 and MLX.

use ckpt_numeric::DType;

use super::field::{E2M1, Field};
use super::scaled::{self, ScaleGrid};
use super::{ModuleTensors, Weight, misshapen};
use crate::error::{Error, Result};
use crate::model::{Tensor, Value};
use crate::transform::elementwise;

pub(super) fn weight(module: &ModuleTensors<'_>) -> Option<Weight> {
    const FP4: &[&str] = &["weight_scale", "weight_global_scale", "weight_scale_2", "weight_shape"];
    const INTEGERS: &[&str] =
        &["weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"];
    Some(match (module.leaf, module.codes.dtype()) {
        ("weight_packed", DType::I32) => {
            let values = integers(module);
            let bits = values.as_ref().map_or(String::new(), |(bits, _)| format!(", {bits} bits"));
            module.weight(
                format!("compressed-tensors{bits}"),
                "weight",
                INTEGERS,
                values.map(|(_, tensor)| tensor),
            )
        }
        ("weight_packed", DType::U8) if module.get("weight_global_scale").is_some() => {
            module.weight("NVFP4", "weight", FP4, fp4(module))
        }
        ("weight", DType::U8) if module.get("weight_scale_2").is_some() => {
            module.weight("NVFP4", "weight", FP4, fp4(module))
        }
        ("weight_packed", DType::U8) => module.weight("MXFP4", "weight", FP4, fp4(module)),
        ("weight", DType::U32) if module.get("scales").is_some() => {
            let own = module.settings.get(module.prefix).filter(|own| own.is_container());
            let setting = |key| own.and_then(|own| own.child(key)).or(module.settings.get(key));
            let bits = setting("bits").and_then(Value::as_u64);
            let group = setting("group_size").and_then(Value::as_u64);
            // MLX passes a module's own entry on by itself, so that it never has the model's mode.
            let mode = own.map_or(module.settings.get("mode"), |own| own.child("mode"));
            let mode = mode.and_then(Value::as_str).unwrap_or("affine");
            let scheme = format!(
                "MLX {mode}{}",
                bits.map_or(String::new(), |bits| format!(", {bits} bits"))
            );
            module.weight(
                scheme,
                "weight",
                &["scales", "biases", "global_scale"],
                mlx(module, mode, bits.zip(group)),
            )
        }
        (leaf, DType::U8) => {
            let name = leaf.strip_suffix("_blocks")?;
            let scales = format!("{name}_scales");
            module.get(&scales).map(drop).or(module
                .settings
                .method()
                .filter(|method| method == "mxfp4")
                .map(drop))?;
            module.weight("MXFP4", name, &[&scales], experts(module, &scales))
        }
        _ => return None,
    })
}

/// The shape of `codes` with `len` values in each row.
fn with_rows_of(codes: &Tensor, len: u64) -> Vec<u64> {
    [&codes.shape()[..codes.shape().len().saturating_sub(1)], &[len]].concat()
}

/// The fields are offset by half their range. The zero points are packed down the columns.
fn integers(module: &ModuleTensors<'_>) -> Result<(u64, Tensor)> {
    let shape = module.require("weight_shape")?;
    let shape: Option<Vec<u64>> = shape
        .values(0..shape.element_count().min(8))?
        .into_iter()
        .map(|size| Value::from(size).as_u64())
        .collect();
    let shape = shape
        .filter(|shape| !shape.is_empty())
        .ok_or_else(|| misshapen("its weight_shape is not a shape"))?;
    let fits = |bits: &u64| {
        Some(&shape[shape.len() - 1].saturating_mul(*bits).div_ceil(32))
            == module.codes.shape().last()
    };
    let mut widths: Vec<u64> =
        module.settings.of_groups("num_bits").filter_map(Value::as_u64).collect();
    if widths.is_empty() {
        widths = (1..=8).collect();
    }
    widths.retain(|bits| (1..=8).contains(bits) && fits(bits));
    widths.dedup();
    let [bits] = widths[..] else {
        return Err(misshapen(format!(
            "nothing says how many bits each of {shape:?} values has in {}",
            module.codes
        )));
    };
    let (levels, scales) =
        (Field::integers(bits, -(1 << (bits - 1))), module.require("weight_scale")?);
    let zeros = match (module.zero_points("weight_zero_point")?, scales.shape()) {
        (Some(words), &[rows, groups])
            if words.dtype() == DType::I32 && words.shape().len() == 2 =>
        {
            Some(
                Field::stream(&words.permuted(&[1, 0])?, &[groups, rows], levels.clone())?
                    .into_tensor()?
                    .permuted(&[1, 0])?,
            )
        }
        (zeros, _) => zeros.cloned(),
    };
    let zeros = zeros.as_ref().map(Field::plain).transpose()?;
    let order = module
        .demand("weight_g_idx", module.settings.is_reordered())?
        .map(Field::plain)
        .transpose()?;
    let grid = ScaleGrid { zeros, order, ..Field::plain(scales)?.into() };
    Ok((bits, grid.apply(Field::stream(module.codes, &shape, levels)?, &module.settings.blocks())?))
}

/// compressed-tensors divides the scales by one for the whole weight, and ModelOpt multiplies them.
fn fp4(module: &ModuleTensors<'_>) -> Result<Tensor> {
    let overall = |leaf| module.get(leaf).map_or(Ok(1.0), scaled::only);
    let (divisor, factor) = (overall("weight_global_scale")?, overall("weight_scale_2")?);
    let scales = scaled::scales(module.require("weight_scale")?)?;
    if scales.dtype() != DType::F8_E8M0 && module.leaf == "weight_packed" {
        module.require("weight_global_scale")?;
    }
    let width = if scales.dtype() == DType::F8_E8M0 { 32 } else { 16 };
    let scales = Field::mapped(&scales, move |scales| {
        scales.iter_mut().for_each(|scale| *scale = *scale / divisor * factor)
    })?;
    let shape = with_rows_of(module.codes, 2 * module.codes.shape().last().unwrap_or(&0));
    ScaleGrid::from(scales)
        .apply(Field::stream(module.codes, &shape, E2M1.into())?, &[Vec::new(), vec![width]])
}

fn mlx(module: &ModuleTensors<'_>, mode: &str, sizes: Option<(u64, u64)>) -> Result<Tensor> {
    let (bits, group) = sizes.ok_or_else(|| {
        Error::unsupported("its shapes cannot tell MLX's bits from its group size")
            .with_help("put its config.json beside it, and open the folder")
    })?;
    let scales = match mode {
        "nvfp4" => mlx_nvfp4_scales(module)?,
        _ => scaled::scales(module.require("scales")?)?,
    };
    let shape =
        with_rows_of(module.codes, group.saturating_mul(*scales.shape().last().unwrap_or(&0)));
    let (levels, biases) = match mode {
        "affine" => (Field::integers(bits, 0), Some(Field::plain(module.require("biases")?)?)),
        "mxfp4" | "nvfp4" => (E2M1.into(), None),
        "mxfp8" => {
            let mut levels = vec![0.0; 256];
            ckpt_numeric::to_f32(DType::F8_E4M3, &Vec::from_iter(0..=u8::MAX), &mut levels);
            (levels, None)
        }
        other => return Err(Error::unsupported(format!("MLX's mode {other} cannot be decoded"))),
    };
    ScaleGrid { biases, ..Field::plain(&scales)?.into() }
        .apply(Field::stream(module.codes, &shape, levels)?, &[vec![], vec![group]])
}

/// They are E4M3 in a `U8` tensor. A `global_scale` is the largest magnitude of the weight, or of each
/// expert, which the largest code and scale stand for. See `mlx_lm/models/switch_layers.py`.
fn mlx_nvfp4_scales(module: &ModuleTensors<'_>) -> Result<Tensor> {
    const LARGEST: f32 = 6.0 * 448.0;
    let stored = module.require("scales")?;
    let scales = match stored.dtype() {
        DType::U8 => stored.window(DType::F8_E4M3, stored.shape(), 0)?,
        _ => stored.clone(),
    };
    let Some(peaks) = module.get("global_scale") else { return Ok(scales) };
    let count = peaks.element_count();
    if count == 0 || count > 1 && scales.shape().first() != Some(&count) {
        return Err(misshapen(format!("its global_scale is {peaks}, and its scales are {scales}")));
    }
    let len = scales.element_count() / count;
    let of_expert = |(at, peak): (u64, f32)| {
        elementwise::mapped(&scales.cut(at * len, &[len])?, move |scale| scale * (peak / LARGEST))
    };
    let experts = (0..).zip(Field::plain(peaks)?.to_vec(0..count)?).map(of_expert);
    Tensor::chain(&experts.collect::<Result<Vec<_>>>()?)?.cut(0, scales.shape())
}

/// gpt-oss stores [experts, out, blocks, 16], and transformers wants [experts, in, out].
fn experts(module: &ModuleTensors<'_>, scales: &str) -> Result<Tensor> {
    let &[experts, outputs, blocks, bytes] = module.codes.shape() else {
        return Err(misshapen(format!("its blocks are {}", module.codes)));
    };
    let codes = Field::stream(module.codes, &[experts, outputs, blocks * bytes * 2], E2M1.into())?;
    let scales = Field::plain(&scaled::scales(module.require(scales)?)?)?;
    ScaleGrid::from(scales).apply(codes, &[vec![], vec![bytes * 2]])?.permuted(&[0, 2, 1])
}
