//! The keys and values that a model keeps of each token, as transformers keeps them.
//!
//! The rules are those of `cache_utils.py` and of each attention class in transformers 5.27.

use ckpt_numeric::DType;

use super::layers::Sheet;
use super::sizes::{config_keys, whole_number};
use super::transformers::Class;
use super::{Config, Family};
use crate::error::{Error, Note, Result};
use crate::model::Value;
use crate::text::count;

#[derive(Clone, Default)]
pub struct Cache {
    /// Only those that keep something for each token.
    pub layers: Vec<CachedLayer>,
    /// The layers that keep a state of a fixed size, which is not counted.
    pub recurrent: usize,
    /// How many tokens are allocated for a layer that needs so many in a sequence of so many.
    pub allocates: Option<fn(u64, u64) -> u64>,
    pub notes: Vec<Note>,
}

#[derive(Clone, Copy)]
pub struct CachedLayer {
    /// The numbers that it keeps of a token.
    pub width: u64,
    /// The most tokens that it looks back on.
    pub window: Option<u64>,
}

impl Cache {
    /// The size of what is kept of `context` tokens.
    pub fn bytes(&self, context: u64, dtype: DType) -> u64 {
        self.sum(context, dtype, |tokens, _| tokens)
    }

    /// The same, with the room that the program keeps spare.
    pub fn allocated_bytes(&self, context: u64, dtype: DType) -> u64 {
        self.sum(context, dtype, self.allocates.unwrap_or(|tokens, _| tokens))
    }

    fn sum(&self, context: u64, dtype: DType, room: fn(u64, u64) -> u64) -> u64 {
        let bytes = |layer: &CachedLayer| {
            let tokens = room(layer.window.unwrap_or(context).min(context), context);
            let blocks = layer.width.div_ceil(dtype.block_elements());
            blocks.saturating_mul(dtype.block_bytes()).saturating_mul(tokens)
        };
        self.layers.iter().map(bytes).fold(0, u64::saturating_add)
    }

    /// What its size leaves out or takes for granted.
    pub fn caveats(&self) -> Vec<Note> {
        let recurrent = (self.recurrent > 0).then(|| {
            Note::new(format!(
                "the state of {} does not grow with the context, and is not counted",
                count(self.recurrent, "recurrent layer")
            ))
        });
        self.notes.iter().cloned().chain(recurrent).collect()
    }

    pub fn of_config(config: &Config) -> Result<Self> {
        if only_encodes(config) {
            return Ok(Self::default());
        }
        let sheet = Sheet::of_config(config)?.ok_or_else(|| unstated("the number of layers"))?;
        if sheet.is_on("block_configs") {
            return Err(Error::unsupported(
                "the cache of layers that each have a design of their own is not known",
            ));
        }
        let attention = Attention::of(config, &sheet);
        if config.is_on("is_encoder_decoder") {
            return attention.of_decoder();
        }
        let mut cache = Self::default();
        let sharing = sheet.whole("num_kv_shared_layers").unwrap_or(0);
        for layer in 0..sheet.count.saturating_sub(sharing) {
            let kind = attention.kind(layer);
            let window = |name| attention.whole(&[name], layer);
            let window = match kind {
                "full_attention" | "attention" | "global" | "hybrid" | "*" => None,
                "sliding_attention" | "hybrid_sliding" => window("sliding_window"),
                "chunked_attention" => window("attention_chunk_size"),
                "windowed_attention" => window("attention_window_size"),
                // GPT-Neo masks what is outside its window, and keeps it.
                "local" => None,
                "linear_attention" | "mamba" | "conv" | "recurrent" | "M" => {
                    cache.recurrent += 1;
                    continue;
                }
                "mlp" | "moe" | "-" | "E" => continue,
                "indexed_attention" | "deepseek_sparse_attention"
                    if sheet.is_on("kv_lora_rank") =>
                {
                    None
                }
                other => {
                    return Err(Error::unsupported(format!(
                        "the cache of a layer of the kind {other} is not known"
                    )));
                }
            };
            cache.recurrent += usize::from(kind.starts_with("hybrid"));
            cache.layers.push(CachedLayer { width: attention.width(layer, kind)?, window });
        }
        Ok(cache)
    }
}

pub(super) fn unstated(what: &str) -> Error {
    Error::unsupported(format!("the size of its cache is not known, since nothing states {what}"))
}

/// Whether the model reads its input at once, and generates nothing.
fn only_encodes(config: &Config) -> bool {
    let Some(model_type) = config.model_type() else { return false };
    if config.is_on("is_decoder") || config.is_on("is_encoder_decoder") {
        return false;
    }
    let classes = Class::all_of(model_type);
    // A model that speaks or sings has its heads in the models inside it.
    let generates = |name: &str| {
        ["Causal", "Generation"].iter().any(|word| name.contains(word))
            || Class::named(name).is_some_and(|class| class.head.is_some())
    };
    let mut known_or_stated = classes.iter().map(String::as_str).chain(config.class());
    classes.iter().any(|name| name.ends_with("ForMaskedLM"))
        || !classes.is_empty() && !known_or_stated.any(generates)
}

/// The settings of a model's attention.
struct Attention<'a> {
    sheet: &'a Sheet,
    /// Those that the family has if the config leaves them out.
    defaults: Option<super::slots::Variables>,
}

impl<'a> Attention<'a> {
    fn of(config: &Config, sheet: &'a Sheet) -> Self {
        let family = Family::named(&sheet.family).filter(|family| family.has_slots());
        let section = config.get(config.text_section().unwrap_or(""));
        let defaults = family.zip(section).and_then(|(it, section)| it.settings(section, "").ok());
        Self { sheet, defaults }
    }

    /// The first of `names` that the config has for `layer`.
    fn whole(&self, names: &[&str], layer: u64) -> Option<u64> {
        let stated = |name: &&str| whole_number(self.sheet.in_layer(name, layer)?);
        let usual = || self.defaults.as_ref()?.size(names.first()?).ok();
        names.iter().find_map(stated).or_else(usual).filter(|number| *number > 0)
    }

    fn size(&self, name: &'static str, others: &[&str], layer: u64) -> Option<u64> {
        let keys = config_keys(name);
        let usual = || self.defaults.as_ref()?.size(name).ok();
        self.whole(&[others, keys].concat(), layer).or_else(usual).filter(|number| *number > 0)
    }

    /// What the config calls the kind of a layer.
    fn kind(&self, layer: u64) -> &'a str {
        let sheet = self.sheet;
        let listed = |name| sheet.in_layer(name, layer).and_then(Value::as_str);
        let attends_if = |attends| if attends { "full_attention" } else { "recurrent" };
        let is_among = |name| {
            let numbers = sheet.list(name).unwrap_or_default();
            numbers.iter().any(|number| number.as_u64() == Some(layer))
        };
        let pattern = sheet.settings.get("hybrid_override_pattern").and_then(Value::as_str);
        let has_heads = self.size("heads", &[], layer).is_some();
        let is_switched_off =
            matches!(sheet.settings.get("use_sliding_window"), Some(Value::Bool(false)));

        if let Some(kind) =
            ["layer_types", "layers_block_type", "attention_layers"].into_iter().find_map(listed)
        {
            kind
        } else if let Some(letter) = pattern.and_then(|it| it.get(layer as usize..=layer as usize))
        {
            letter
        } else if let Some(kind) = listed("block_types") {
            if kind == "attention" { "windowed_attention" } else { kind }
        } else if let Some(flag) = sheet.in_layer("attn_type_list", layer) {
            attends_if(flag.as_u64() != Some(0))
        } else if let Some(numbers) =
            sheet.settings.get("linear_attn_config").and_then(|it| it.child("full_attn_layers"))
        {
            // These count from 1.
            attends_if(
                numbers.one_or_more().iter().any(|number| number.as_u64() == Some(layer + 1)),
            )
        } else if let Some(period) = sheet.whole("attn_layer_period") {
            attends_if(layer.checked_rem(period) == sheet.whole("attn_layer_offset"))
        } else if sheet.family == "bamba" || sheet.is_on("full_attn_idxs") {
            attends_if(is_among("attn_layer_indices") || is_among("full_attn_idxs"))
        } else if is_among("cross_attention_layers") {
            // What it keeps goes by the images, and not by the tokens.
            "mlp"
        } else if sheet.family.starts_with("rwkv")
            || sheet.is_on("state_size")
            || !has_heads && sheet.is_on("d_state")
        {
            "recurrent"
        } else if sheet.family == "falcon_h1" {
            "hybrid"
        } else if sheet.is_on("sliding_window") && !is_switched_off {
            "sliding_attention"
        } else {
            "full_attention"
        }
    }

    /// How many numbers a layer keeps of a token.
    fn width(&self, layer: u64, kind: &str) -> Result<u64> {
        let sheet = self.sheet;
        let whole = |names: &[&str]| self.whole(names, layer);
        if let Some(latent) = whole(&["kv_lora_rank"]) {
            let shares_index =
                sheet.in_layer("indexer_types", layer).and_then(Value::as_str) == Some("shared");
            let index = if shares_index { None } else { whole(&["index_head_dim"]) };
            let parts = [Some(latent), whole(&["qk_rope_head_dim"]), index];
            return Ok(parts.into_iter().flatten().fold(0, u64::saturating_add));
        }
        let heads =
            self.size("heads", &["num_query_heads"], layer).ok_or_else(|| unstated("its heads"))?;
        // Gemma 4's layers with full attention have sizes of their own.
        let has_own_sizes = kind == "full_attention" && !sheet.is_on("per_layer_config");
        let of_full = |name| if has_own_sizes { sheet.whole(name) } else { None };
        let has_one = sheet.is_on("multi_query") && !sheet.is_on("new_decoder_architecture");
        let nested =
            sheet.settings.get("attn_config").and_then(|it| whole_number(it.child("kv_n_heads")?));
        let shares_values = sheet.is_on("attention_k_eq_v");
        let own = if shares_values { of_full("num_global_key_value_heads") } else { None };
        let kv_heads = own
            .or(has_one.then_some(1))
            .or(nested)
            .or_else(|| {
                self.size(
                    "kv_heads",
                    &["multi_query_group_num", "n_head_kv", "num_attention_groups"],
                    layer,
                )
            })
            .unwrap_or(heads);
        let key = of_full("global_head_dim")
            .or_else(|| whole(&["head_dim", "attention_head_dim", "kv_channels", "d_kv"]))
            .or_else(|| Some(self.size("width", &["model_dim"], layer)? / heads))
            .ok_or_else(|| unstated("its width"))?;
        let value = whole(&["v_head_dim"]).unwrap_or(key);
        Ok(kv_heads.saturating_mul(key.saturating_add(value)))
    }

    /// A decoder keeps its own tokens, and those of the encoder.
    fn of_decoder(&self) -> Result<Cache> {
        let layers =
            self.whole(&["num_decoder_layers", "decoder_layers"], 0).unwrap_or(self.sheet.count);
        let width = self.width(0, "")?.saturating_mul(2).saturating_mul(layers);
        Ok(Cache {
            layers: vec![CachedLayer { width, window: None }],
            notes: vec![Note::new(
                "the encoder and the decoder are each taken to have the whole context",
            )],
            ..Cache::default()
        })
    }
}
