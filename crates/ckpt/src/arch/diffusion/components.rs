//! The models of a pipeline, and what the names of each start with.

use std::fmt;

use crate::model::key;

/// A model of a pipeline that a LoRA can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ComponentKind {
    /// The UNet or the transformer.
    Denoiser,
    FirstEncoder,
    SecondEncoder,
    ThirdEncoder,
    /// FLUX's is the second text encoder to diffusers and the third to kohya, so it goes by its kind.
    T5,
}

/// In pipelines, in single files, and in the LoRAs that keep their dots.
const PREFIXES: &[(&str, ComponentKind)] = &[
    ("unet", ComponentKind::Denoiser),
    ("transformer", ComponentKind::Denoiser),
    ("model.diffusion_model", ComponentKind::Denoiser),
    ("diffusion_model", ComponentKind::Denoiser),
    ("text_encoder", ComponentKind::FirstEncoder),
    ("cond_stage_model.transformer", ComponentKind::FirstEncoder),
    ("cond_stage_model.model", ComponentKind::FirstEncoder),
    ("conditioner.embedders.0.transformer", ComponentKind::FirstEncoder),
    ("text_encoders.clip_l.transformer", ComponentKind::FirstEncoder),
    ("text_encoder_2", ComponentKind::SecondEncoder),
    ("conditioner.embedders.1.model", ComponentKind::SecondEncoder),
    // SDXL's refiner has only the second.
    ("conditioner.embedders.0.model", ComponentKind::SecondEncoder),
    ("text_encoders.clip_g.transformer", ComponentKind::SecondEncoder),
    ("text_encoder_3", ComponentKind::ThirdEncoder),
    ("text_encoders.t5xxl.transformer", ComponentKind::T5),
];

/// kohya writes an underscore for every dot of a module's name.
const KOHYA_PREFIXES: &[(&str, ComponentKind)] = &[
    ("lora_unet_", ComponentKind::Denoiser),
    ("lora_transformer_", ComponentKind::Denoiser),
    ("lora_te_", ComponentKind::FirstEncoder),
    ("lora_te1_", ComponentKind::FirstEncoder),
    ("lora_te2_", ComponentKind::SecondEncoder),
    ("lora_te3_", ComponentKind::ThirdEncoder),
];

/// A name, taken apart after the prefix of its model.
pub struct Prefixed<'a> {
    pub prefix: &'static str,
    pub component: ComponentKind,
    pub rest: &'a str,
}

pub fn split(name: &str) -> Option<Prefixed<'_>> {
    let dotted = PREFIXES
        .iter()
        .find_map(|&(prefix, component)| Some((prefix, component, key::under(name, prefix)?)));
    let (prefix, component, rest) = dotted.or_else(|| {
        KOHYA_PREFIXES
            .iter()
            .find_map(|&(prefix, component)| Some((prefix, component, name.strip_prefix(prefix)?)))
    })?;
    let component = if component != ComponentKind::Denoiser && is_of_t5(rest) {
        ComponentKind::T5
    } else {
        component
    };
    Some(Prefixed { prefix, component, rest })
}

pub fn is_of_t5(name: &str) -> bool {
    name.starts_with("encoder.block.") || name.starts_with("encoder_block_")
}

/// One spelling for a module, with dots or kohya's underscores. Since transformers 5, a CLIP text
/// encoder may lack its `text_model.`.
pub fn flat(module: &str) -> String {
    let flat = module.replace('.', "_");
    flat.strip_prefix("text_model_").map(str::to_owned).unwrap_or(flat)
}

impl fmt::Display for ComponentKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Denoiser => "UNet or transformer",
            Self::FirstEncoder => "first text encoder",
            Self::SecondEncoder => "second text encoder",
            Self::ThirdEncoder => "third text encoder",
            Self::T5 => "T5 text encoder",
        })
    }
}
