//! The modules' names in the original code, paired with those in diffusers.
//!
//! The pairs are those that diffusers 0.44 converts in `loaders/single_file_utils.py`. Only modules
//! with a matrix or a kernel are here. A `*` stands for the same text on both sides.

use super::ComponentKind;

/// One weight of the original, and the modules that have its rows in diffusers, in order.
pub struct Pair {
    pub original: String,
    pub diffusers: Vec<String>,
}

type NameTable = &'static [(&'static str, &'static [&'static str])];

/// The original has the shift and then the scale. diffusers has them the other way round.
const SWAPPED_HALVES: &str = "final_layer.adaLN_modulation.1";

#[rustfmt::skip]
const FLUX: NameTable = &[
    ("img_in", &["x_embedder"]),
    ("txt_in", &["context_embedder"]),
    ("time_in.in_layer", &["time_text_embed.timestep_embedder.linear_1"]),
    ("time_in.out_layer", &["time_text_embed.timestep_embedder.linear_2"]),
    ("vector_in.in_layer", &["time_text_embed.text_embedder.linear_1"]),
    ("vector_in.out_layer", &["time_text_embed.text_embedder.linear_2"]),
    ("guidance_in.in_layer", &["time_text_embed.guidance_embedder.linear_1"]),
    ("guidance_in.out_layer", &["time_text_embed.guidance_embedder.linear_2"]),
    ("final_layer.linear", &["proj_out"]),
    (SWAPPED_HALVES, &["norm_out.linear"]),
];

#[rustfmt::skip]
const FLUX_DOUBLE_BLOCK: NameTable = &[
    ("img_mod.lin", &["norm1.linear"]),
    ("img_attn.qkv", &["attn.to_q", "attn.to_k", "attn.to_v"]),
    ("img_attn.proj", &["attn.to_out.0"]),
    ("img_mlp.0", &["ff.net.0.proj"]),
    ("img_mlp.2", &["ff.net.2"]),
    ("txt_mod.lin", &["norm1_context.linear"]),
    ("txt_attn.qkv", &["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"]),
    ("txt_attn.proj", &["attn.to_add_out"]),
    ("txt_mlp.0", &["ff_context.net.0.proj"]),
    ("txt_mlp.2", &["ff_context.net.2"]),
];

const FLUX_SINGLE_BLOCK: NameTable = &[
    ("modulation.lin", &["norm.linear"]),
    ("linear1", &["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"]),
    ("linear2", &["proj_out"]),
];

const OPEN_CLIP_LAYER: NameTable = &[
    ("attn.in_proj", &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    ("attn.out_proj", &["self_attn.out_proj"]),
    ("mlp.c_fc", &["mlp.fc1"]),
    ("mlp.c_proj", &["mlp.fc2"]),
];

const UNET: NameTable = &[
    ("time_embed.0", &["time_embedding.linear_1"]),
    ("time_embed.2", &["time_embedding.linear_2"]),
    ("label_emb.0.0", &["add_embedding.linear_1"]),
    ("label_emb.0.2", &["add_embedding.linear_2"]),
    ("input_blocks.0.0", &["conv_in"]),
    ("out.2", &["conv_out"]),
];

const RESNET: NameTable = &[
    ("in_layers.2", &["conv1"]),
    ("emb_layers.1", &["time_emb_proj"]),
    ("out_layers.3", &["conv2"]),
    ("skip_connection", &["conv_shortcut"]),
];
const ATTENTION: NameTable = &[("*", &["*"])];
const DOWNSAMPLER: NameTable = &[("op", &["conv"])];
const UPSAMPLER: NameTable = &[("conv", &["conv"])];

impl Pair {
    pub fn has_swapped_halves(&self) -> bool {
        self.original == SWAPPED_HALVES
    }

    /// This pair with its `*` filled in, if `module` is its name on either side.
    fn of(&self, module: &str) -> Option<Self> {
        let filling = |pattern: &String| match pattern.split_once('*') {
            Some((before, after)) => module.strip_prefix(before)?.strip_suffix(after),
            None => (pattern == module).then_some(""),
        };
        let text = filling(&self.original).or_else(|| filling(&self.diffusers[0]))?;
        Some(Self {
            original: self.original.replace('*', text),
            diffusers: self.diffusers.iter().map(|name| name.replace('*', text)).collect(),
        })
    }
}

/// The pairs of one model. The first that has a name is the one for it.
#[derive(Default)]
pub struct Naming(Vec<Pair>);

impl Naming {
    /// `has` says whether the model has a module whose name starts with the given text.
    pub fn of(component: ComponentKind, has: impl Fn(&str) -> bool) -> Self {
        let mut naming = Self::default();
        if component != ComponentKind::Denoiser {
            naming.add("transformer.resblocks.*.", "encoder.layers.*.", OPEN_CLIP_LAYER);
        } else if ["double_blocks.", "single_blocks.", "single_transformer_blocks.", "x_embedder"]
            .into_iter()
            .any(&has)
        {
            naming.add("", "", FLUX);
            naming.add("double_blocks.*.", "transformer_blocks.*.", FLUX_DOUBLE_BLOCK);
            naming.add("single_blocks.*.", "single_transformer_blocks.*.", FLUX_SINGLE_BLOCK);
        } else {
            naming.add_unet(has);
        }
        naming
    }

    pub fn pair_of(&self, module: &str) -> Option<Pair> {
        self.0.iter().find_map(|pair| pair.of(module))
    }

    fn add(&mut self, original: &str, diffusers: &str, table: NameTable) {
        self.0.extend(table.iter().map(|(one, several)| Pair {
            original: format!("{original}{one}"),
            diffusers: several.iter().map(|name| format!("{diffusers}{name}")).collect(),
        }));
    }

    /// The original numbers its blocks straight through, and diffusers within each resolution.
    fn add_unet(&mut self, has: impl Fn(&str) -> bool) {
        self.add("", "", UNET);
        self.add("middle_block.0.", "mid_block.resnets.0.", RESNET);
        self.add("middle_block.1.", "mid_block.attentions.0.", ATTENTION);
        self.add("middle_block.2.", "mid_block.resnets.1.", RESNET);

        // The resnets of each resolution on the way down. A downsampler comes between two.
        let mut depths = Vec::new();
        let mut block = 1;
        loop {
            let down = format!("down_blocks.{}", depths.len());
            let mut depth = 0;
            while has(&format!("{down}.resnets.{depth}."))
                || has(&format!("input_blocks.{block}.0.in_layers."))
            {
                let input = format!("input_blocks.{block}");
                self.add(&format!("{input}.0."), &format!("{down}.resnets.{depth}."), RESNET);
                self.add(&format!("{input}.1."), &format!("{down}.attentions.{depth}."), ATTENTION);
                depth += 1;
                block += 1;
            }
            if depth == 0 {
                break;
            }
            let input = format!("input_blocks.{block}.0.");
            self.add(&input, &format!("{down}.downsamplers.0."), DOWNSAMPLER);
            depths.push(depth);
            block += 1;
        }

        // The way up has one resnet more at each resolution, and the last block has the upsampler.
        let mut block = 0;
        for (level, &last) in depths.iter().rev().enumerate() {
            let up = format!("up_blocks.{level}");
            for depth in 0..=last {
                let output = format!("output_blocks.{block}");
                let attention = format!("{up}.attentions.{depth}.");
                let has_attention =
                    has(&attention) || has(&format!("{output}.1.transformer_blocks."));
                self.add(&format!("{output}.0."), &format!("{up}.resnets.{depth}."), RESNET);
                if has_attention {
                    self.add(&format!("{output}.1."), &attention, ATTENTION);
                }
                if depth == last {
                    let upsampler = format!("{output}.{}.", if has_attention { 2 } else { 1 });
                    self.add(&upsampler, &format!("{up}.upsamplers.0."), UPSAMPLER);
                }
                block += 1;
            }
        }
    }
}
