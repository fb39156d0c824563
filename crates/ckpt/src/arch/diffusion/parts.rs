//! The models of a pipeline, and what the names of each start with.

use std::fmt;

use crate::model::key;

/// A model of a pipeline that a LoRA can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    /// The UNet or the transformer.
    Denoiser,
    FirstEncoder,
    SecondEncoder,
    ThirdEncoder,
    /// FLUX's is the second text encoder to diffusers and the third to kohya, so it goes by its kind.
    T5,
}

/// In pipelines, in single files, and in the LoRAs that keep their dots.
const PREFIXES: &[(&str, Part)] = &[
    ("unet", Part::Denoiser),
    ("transformer", Part::Denoiser),
    ("model.diffusion_model", Part::Denoiser),
    ("diffusion_model", Part::Denoiser),
    ("text_encoder", Part::FirstEncoder),
    ("cond_stage_model.transformer", Part::FirstEncoder),
    ("cond_stage_model.model", Part::FirstEncoder),
    ("conditioner.embedders.0.transformer", Part::FirstEncoder),
    ("text_encoders.clip_l.transformer", Part::FirstEncoder),
    ("text_encoder_2", Part::SecondEncoder),
    ("conditioner.embedders.1.model", Part::SecondEncoder),
    // SDXL's refiner has only the second.
    ("conditioner.embedders.0.model", Part::SecondEncoder),
    ("text_encoders.clip_g.transformer", Part::SecondEncoder),
    ("text_encoder_3", Part::ThirdEncoder),
    ("text_encoders.t5xxl.transformer", Part::T5),
];

/// kohya writes an underscore for every dot of a module's name.
const KOHYA_PREFIXES: &[(&str, Part)] = &[
    ("lora_unet_", Part::Denoiser),
    ("lora_transformer_", Part::Denoiser),
    ("lora_te_", Part::FirstEncoder),
    ("lora_te1_", Part::FirstEncoder),
    ("lora_te2_", Part::SecondEncoder),
    ("lora_te3_", Part::ThirdEncoder),
];

/// A name, taken apart after the prefix of its model.
pub struct Prefixed<'a> {
    pub prefix: &'static str,
    pub part: Part,
    pub rest: &'a str,
}

pub fn split(name: &str) -> Option<Prefixed<'_>> {
    let dotted =
        PREFIXES.iter().find_map(|&(prefix, part)| Some((prefix, part, key::under(name, prefix)?)));
    let (prefix, part, rest) = dotted.or_else(|| {
        KOHYA_PREFIXES
            .iter()
            .find_map(|&(prefix, part)| Some((prefix, part, name.strip_prefix(prefix)?)))
    })?;
    let part = if part != Part::Denoiser && is_of_t5(rest) { Part::T5 } else { part };
    Some(Prefixed { prefix, part, rest })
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

impl fmt::Display for Part {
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
