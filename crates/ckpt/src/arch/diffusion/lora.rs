//! The factors in a LoRA of kohya's, diffusers' or ComfyUI's, and their scales.
//!
//! The spellings are those that diffusers 0.44 reads in `loaders/lora_conversion_utils.py` and
//! `utils/state_dict_utils.py`.

use ckpt_numeric::Class;
use foldhash::HashMap;
use indexmap::IndexMap;

use super::components::{self, ComponentKind};
use crate::arch::names::PEFT_WRAPPER;
use crate::arch::peft::PeftSettings;
use crate::error::{Error, Result};
use crate::model::{Entry, Tensor, Value, key};

/// The key in a file's metadata under which diffusers keeps PEFT's settings, as JSON.
pub const SETTINGS: &str = "lora_adapter_metadata";

#[derive(Clone, Copy)]
enum FactorKind {
    Down,
    Up,
    Alpha,
}

const PEFT_DOWN: &str = ".lora_A.weight";
const ENDINGS: &[(&str, FactorKind)] = &[
    (".lora_down.weight", FactorKind::Down),
    (".lora_up.weight", FactorKind::Up),
    (PEFT_DOWN, FactorKind::Down),
    (".lora_B.weight", FactorKind::Up),
    (".lora.down.weight", FactorKind::Down),
    (".lora.up.weight", FactorKind::Up),
    (".lora_linear_layer.down.weight", FactorKind::Down),
    (".lora_linear_layer.up.weight", FactorKind::Up),
    ("_lora.down.weight", FactorKind::Down),
    ("_lora.up.weight", FactorKind::Up),
    (".alpha", FactorKind::Alpha),
];

/// What the oldest LoRAs of diffusers call the layers of attention, and what they are called now.
const OLD_LAYERS: &[(&str, &str)] = &[
    ("self_attn.to_q", "self_attn.q_proj"),
    ("self_attn.to_k", "self_attn.k_proj"),
    ("self_attn.to_v", "self_attn.v_proj"),
    ("self_attn.to_out", "self_attn.out_proj"),
    ("processor.to_q", "to_q"),
    ("processor.to_k", "to_k"),
    ("processor.to_v", "to_v"),
    ("processor.to_out", "to_out.0"),
];

/// A part of a tensor's name, and the method that it is a sign of.
const OTHER_METHODS: &[(&str, &str)] = &[
    (".hada_", "LoHa"),
    (".lokr_", "LoKr"),
    (".oft_", "OFT"),
    (".dora_scale", "DoRA"),
    (".lora_magnitude_vector", "DoRA"),
    (".lora_mid", "a Tucker decomposition (lora_mid)"),
    (".diff", "whole differences (diff)"),
];

/// Language models have a `transformer.` too, but none of these.
const DENOISER_SIGNS: &[&str] =
    &["transformer_blocks.", "double_blocks.", "single_blocks.", "time_embed", "t_embedder."];

/// The update of one module: `scale * up @ down`.
pub struct Factors {
    /// What the names of its tensors start with.
    pub name: String,
    pub component: ComponentKind,
    /// Its name within that model.
    pub(super) module: String,
    /// [rank, inputs], and then the kernel of a convolution.
    pub down: Tensor,
    /// [outputs, rank], and then only axes of one.
    pub up: Tensor,
    pub scale: f64,
}

impl Factors {
    pub fn rank(&self) -> u64 {
        self.down.shape()[0]
    }

    /// How many inputs each output has.
    pub fn width(&self) -> u64 {
        self.down.element_count() / self.rank()
    }
}

/// Whether the factors are named as PEFT names them, with no alphas among them.
pub fn is_spelled_as_peft(adapter: &[Entry]) -> bool {
    let any_ends = |end: &str| adapter.iter().any(|entry| entry.name.ends_with(end));
    any_ends(PEFT_DOWN) && !any_ends(".alpha")
}

/// Whether the names are those of a diffusion LoRA, which needs no file beside it for its scale.
pub fn is_one(adapter: &[Entry], base: &[Entry]) -> bool {
    let is_for_a_denoiser =
        base.iter().any(|entry| DENOISER_SIGNS.iter().any(|sign| entry.name.contains(sign)));
    let may_lack_a_prefix = is_for_a_denoiser && !is_spelled_as_peft(adapter);
    adapter.iter().any(|entry| match components::split(&entry.name) {
        Some(name) => name.prefix != "transformer" || is_for_a_denoiser,
        None => may_lack_a_prefix && !entry.name.starts_with(PEFT_WRAPPER),
    })
}

/// `settings` is what the file has under [`SETTINGS`]. Fails for any tensor that is not understood.
pub fn factors(adapter: &[Entry], settings: Option<&Value>) -> Result<Vec<Factors>> {
    let mut modules = IndexMap::<&str, [Option<&Tensor>; 3]>::new();
    for entry in adapter {
        let (name, kind) = ENDINGS
            .iter()
            .find_map(|(end, kind)| Some((entry.name.strip_suffix(end)?, *kind)))
            .ok_or_else(|| not_a_factor(&entry.name))?;
        entry.fault().map_or(Ok(()), Err)?;
        if modules.entry(name).or_default()[kind as usize].replace(&entry.tensor).is_some() {
            return Err(Error::invalid("the adapter has it under two names").at_key(&entry.name));
        }
    }
    let settings = settings.map(settings_by_prefix).transpose()?.unwrap_or_default();
    let read = |(name, tensors)| read(name, tensors, &settings).map_err(|error| error.at_key(name));
    modules.into_iter().map(read).collect()
}

fn not_a_factor(name: &str) -> Error {
    let message = match OTHER_METHODS.iter().find(|(sign, _)| name.contains(sign)) {
        Some((_, method)) => format!("an adapter with {method} cannot be merged"),
        None => "it is neither a factor of a LoRA nor its alpha, and cannot be merged".to_owned(),
    };
    Error::unsupported(message).at_key(name).with_help("merge it with the program that trained it")
}

/// A pipeline puts each model's prefix before its settings, as before its tensors.
fn settings_by_prefix(all: &Value) -> Result<HashMap<&'static str, PeftSettings>> {
    if !matches!(all, Value::Map(_)) {
        return Err(Error::invalid("it is not a JSON object").at_key(SETTINGS));
    }
    let mut grouped = HashMap::<&str, Vec<(Value, Value)>>::default();
    for (name, value) in all.entries() {
        let name = name.as_key();
        let (prefix, rest) =
            components::split(&name).map_or(("", &*name), |it| (it.prefix, it.rest));
        grouped.entry(prefix).or_default().push((Value::text(rest), value.clone()));
    }
    let parse = |(prefix, pairs)| Ok((prefix, PeftSettings::of(Value::map(pairs))?));
    grouped.into_iter().map(parse).collect()
}

fn read(
    name: &str,
    [down, up, alpha]: [Option<&Tensor>; 3],
    settings: &HashMap<&str, PeftSettings>,
) -> Result<Factors> {
    let (Some(down), Some(up)) = (down, up) else {
        return Err(Error::invalid("the adapter does not have both of its factors"));
    };
    let rank = rank(down, up)?;
    let (prefix, component, module) = components::split(name)
        .map_or(("", ComponentKind::Denoiser, name), |it| (it.prefix, it.component, it.rest));
    let module = match OLD_LAYERS.iter().find(|(old, _)| key::ends_with(module, old)) {
        Some((old, new)) => format!("{}{new}", &module[..module.len() - old.len()]),
        None => module.to_owned(),
    };
    let scale = match (alpha, settings.get(prefix)) {
        (Some(_), Some(_)) => {
            return Err(Error::invalid(format!("it has an alpha, and another in {SETTINGS}")));
        }
        (Some(alpha), None) => {
            let number = Value::Tensor(alpha.clone()).number().filter(|it| it.is_finite());
            number.ok_or_else(|| Error::invalid("its alpha is not one finite number"))? / rank
        }
        (None, Some(settings)) => stated_scale(settings, &module, rank)
            .map_err(|error| error.with_help(format!("mend the file's {SETTINGS}")))?,
        (None, None) if settings.contains_key("") || prefix.is_empty() && !settings.is_empty() => {
            return Err(Error::invalid(format!("{SETTINGS} does not have the prefix that it has")));
        }
        (None, None) => 1.0,
    };
    Ok(Factors {
        name: name.to_owned(),
        component,
        module,
        down: down.clone(),
        up: up.clone(),
        scale,
    })
}

fn rank(down: &Tensor, up: &Tensor) -> Result<f64> {
    let is_float = |it: &Tensor| matches!(it.dtype().class(), Class::Float | Class::Minifloat);
    match (down.shape(), up.shape()) {
        ([rank @ (1..), _, ..], [_, same, kernel @ ..])
            if rank == same
                && kernel.iter().all(|it| *it == 1)
                && is_float(down)
                && is_float(up) =>
        {
            Ok(*rank as f64)
        }
        _ => Err(Error::invalid(format!("{down} and {up} are not the factors of a LoRA"))),
    }
}

fn stated_scale(settings: &PeftSettings, module: &str, rank: f64) -> Result<f64> {
    let stated = settings.rank(module)?;
    if settings.uses_dora() {
        Err(Error::invalid("the settings say DoRA, and it has no magnitudes"))
    } else if stated != rank {
        Err(Error::invalid(format!("the settings give it the rank {stated}, and it has {rank}")))
    } else {
        settings.scale(module)
    }
}
