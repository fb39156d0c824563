//! Which diffusion model some tensors are of, or are a LoRA for.
//!
//! A model is known by the names of its blocks, in the original code and in diffusers, and by the
//! width of the text that it attends to.

use serde::Serialize;

use crate::model::Entry;

/// A diffusion model, or a part of one.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diffusion {
    /// Such as `SD 1.5`, which stands for every 1.x, `SDXL`, `SD3`, `FLUX` or `VAE`.
    pub name: String,
    /// Which of a pipeline's models it has: `UNet`, `transformer`, `ControlNet`, `VAE`, `text encoder`.
    pub parts: Vec<&'static str>,
    /// The channels of its VAE's latents.
    pub latent_channels: Option<u64>,
    #[serde(skip)]
    is_only_a_vae: bool,
}

/// Each transformer, with parts of names that show it. Those that are built on FLUX come before it.
/// Every dot is written `_`, as many LoRAs have it.
const TRANSFORMERS: &[(&str, &[&str])] = &[
    ("HunyuanVideo", &["token_refiner_"]),
    ("Chroma", &["distilled_guidance_layer_"]),
    ("AuraFlow", &["joint_transformer_blocks_"]),
    ("FLUX.2", &["double_stream_modulation"]),
    ("FLUX", &["double_blocks_", "single_blocks_", "single_transformer_blocks_"]),
    ("Qwen-Image", &["_img_mod_1_", "_img_mlp_net_"]),
    ("SD3", &["joint_blocks_"]),
];
/// Of the transformers whose blocks attend to text and image together, and that no name tells
/// apart, the widths.
const JOINT_WIDTHS: &[(u64, &str)] = &[(1536, "SD3"), (2432, "SD3"), (3072, "FLUX")];
const UNET_BLOCKS: &[&str] = &["input_blocks_", "output_blocks_", "down_blocks_", "up_blocks_"];
/// The width of the text that a UNet attends to.
const TEXT_WIDTHS: &[(u64, &str)] =
    &[(768, "SD 1.5"), (1024, "SD 2"), (1280, "SDXL refiner"), (2048, "SDXL")];
const TEXT_ENCODERS: &[&str] =
    &["cond_stage_model_", "conditioner_embedders_", "text_encoder", "lora_te"];
const UNKNOWN: &str = "an unknown family";
const CONTROL: &[&str] = &["controlnet_", "input_hint_block_"];

struct NamedShapes<'a>(Vec<(String, &'a [u64])>);

impl NamedShapes<'_> {
    fn has(&self, parts: &[&str]) -> bool {
        self.0.iter().any(|(name, _)| parts.iter().any(|part| name.contains(part)))
    }

    /// How many inputs a module has, by its weight or by the first factor of its LoRA.
    fn inputs(&self, module: &str) -> Option<u64> {
        let is_second = |name: &str| name.contains("lora_B") || name.contains("_up_weight");
        let own = self.0.iter().filter(|(name, _)| name.contains(module) && !is_second(name));
        let whole = own.filter(|(name, _)| name.ends_with("_weight"));
        whole.into_iter().find_map(|(_, shape)| shape.get(1).copied())
    }

    fn transformer(&self) -> Option<&'static str> {
        let by_name = TRANSFORMERS.iter().find(|(_, signs)| self.has(signs)).map(|row| row.0);
        by_name.or_else(|| {
            let is_joint = self.has(&["_attn_add_k_proj", "_attn_to_k_lora"])
                && self.has(&["transformer_blocks_"]);
            if !is_joint {
                return None;
            }
            let width = self.inputs("_attn_to_k")?;
            let by_width = JOINT_WIDTHS.iter().find(|row| row.0 == width).map(|row| row.1);
            by_width.or(self.has(&["pos_embed_proj_"]).then_some("SD3"))
        })
    }

    fn unet(&self) -> Option<&'static str> {
        let width = self.inputs("_attn2_to_k").or_else(|| self.inputs("_attn2_processor_to_k"));
        if !self.has(UNET_BLOCKS) || width.is_none() && !self.has(&["time_embed"]) {
            return None;
        }
        match TEXT_WIDTHS.iter().find(|row| Some(row.0) == width) {
            Some(_) if self.has(&["temporal_transformer_", "time_stack_"]) => {
                Some("Stable Video Diffusion")
            }
            Some((_, name)) => Some(name),
            None => Some(UNKNOWN),
        }
    }

    /// Whether most of the tensors are an encoder's or a decoder's.
    fn is_mostly_a_vae(&self) -> bool {
        let own =
            self.0.iter().filter(|(name, _)| name.contains("coder_") && !name.contains("text_"));
        own.count() * 2 > self.0.len()
    }
}

impl Diffusion {
    pub(crate) fn of(entries: &[Entry]) -> Option<Self> {
        let may_be_one =
            |entry: &Entry| entry.name.contains("_blocks") || entry.name.contains(".conv_in.");
        if !entries.iter().any(may_be_one) {
            return None;
        }
        let named =
            entries.iter().map(|entry| (entry.name.replace('.', "_"), entry.tensor.shape()));
        let named = NamedShapes(named.collect());
        let denoiser = match named.transformer() {
            Some(name) => Some((name, "transformer")),
            None => named.unet().map(|name| (name, "UNet")),
        };
        let has_vae = named.has(&["decoder_up_"]) && named.has(&["decoder_mid"]);
        let latent_channels = if has_vae { named.inputs("decoder_conv_in_") } else { None };
        let is_only_a_vae = denoiser.is_none() && named.is_mostly_a_vae();
        let name = match denoiser {
            Some((name, _)) => name,
            None if latent_channels.is_none() => return None,
            None if is_only_a_vae => "VAE",
            None => UNKNOWN,
        };
        let parts = [
            denoiser.map(|(_, part)| if named.has(CONTROL) { "ControlNet" } else { part }),
            latent_channels.is_some().then_some("VAE"),
            named.has(TEXT_ENCODERS).then_some("text encoder"),
        ];
        Some(Self {
            name: name.to_owned(),
            parts: parts.into_iter().flatten().collect(),
            latent_channels,
            is_only_a_vae,
        })
    }

    pub(crate) fn is_only_a_vae(&self) -> bool {
        self.is_only_a_vae
    }
}
