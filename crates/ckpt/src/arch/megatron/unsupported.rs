//! The settings that change what a model computes in a way that no config here can state.
//!
//! They are from `TransformerConfig` and `GPTModel`, and from the arguments that fill those. Left
//! out are the settings of training alone (dropout, losses, initialization), those of precision, and
//! those that matter only under one which is listed.

use super::settings::{MegatronSettings, SettingsSource, StatedValue};
use crate::arch::framework::no_counterpart;
use crate::error::{Error, Result};
use crate::model::{Value, key};

/// What a setting may be, besides absent.
enum Neutral {
    /// False, zero or empty.
    Off,
    One,
    /// Any of these, in either case.
    Word(&'static [&'static str]),
}

use Neutral::{Off, One, Word};

/// Megatron's default for each of these is not the word, so it must be stated.
const REQUIRED: &[(&str, Neutral)] =
    &[("normalization", Word(&["RMSNorm"])), ("position_embedding_type", Word(&["rope"]))];

const OF_ANY_MODEL: &[(&str, Neutral)] = &[
    // Other kinds of model
    ("multi_latent_attention", Off),
    ("experimental_attention_variant", Off),
    ("is_hybrid_model", Off),
    ("hybrid_layer_pattern", Off),
    ("hybrid_override_pattern", Off),
    ("hybrid_attention_ratio", Off),
    ("hybrid_mlp_ratio", Off),
    ("heterogeneous_block_specs", Off),
    ("heterogeneous_layers_config_path", Off),
    ("heterogeneous_layers_config_encoded_json", Off),
    ("decoder_num_layers", Off),
    ("retro_add_retriever", Off),
    ("use_legacy_models", Off),
    ("spec", Off),
    ("restore_modelopt_state", Off),
    // Attention
    ("softmax_type", Word(&["vanilla"])),
    ("attn_logit_softcapping", Off),
    ("attention_output_gate", Off),
    ("qk_l2_norm", Off),
    ("window_attn_skip_freq", Off),
    ("rotary_percent", One),
    ("no_rope_freq", Off),
    ("mrope_section", Off),
    // The feed-forward block
    ("squared_relu", Off),
    ("quick_geglu", Off),
    ("glu_linear_offset", Off),
    ("activation_func_clamp_value", Off),
    ("activation_func_tanh_clamp_scale", Off),
    ("activation_func_tanh_clamp_scale_linear", Off),
    // The residual stream
    ("apply_residual_connection_post_layernorm", Off),
    ("enable_mhc_connections", Off),
    ("wide_residual", Off),
    ("wide_residual_num_streams", Off),
    ("use_mup", Off),
    ("mup_embedding_mult", One),
    ("mup_output_mult", One),
    // NeMo's own
    ("apply_embedding_scaling", Off),
    ("mcore_customization_config", Off),
    ("transformer_block_type", Word(&["pre_ln"])),
    ("drop_layers", Off),
    ("hyena", Off),
];

const OF_EXPERTS: &[(&str, Neutral)] = &[
    ("moe_router_score_function", Word(&["softmax"])),
    // Sinkhorn and quantile balancing choose other experts, and not only in training.
    (
        "moe_router_load_balancing_type",
        Word(&["aux_loss", "seq_aux_loss", "global_aux_loss", "none"]),
    ),
    ("moe_router_topk_scaling_factor", One),
    ("moe_router_enable_expert_bias", Off),
    ("moe_router_group_topk", Off),
    ("moe_router_topk_limited_devices", Off),
    ("moe_router_force_load_balancing", Off),
    ("moe_router_force_biased", Off),
    ("moe_num_hash_layers", Off),
    ("moe_apply_probs_on_input", Off),
    ("moe_latent_size", Off),
    ("moe_shortcut_connection", Off),
    // Releases differ on whether these reorder the rows that are saved.
    ("moe_mlp_glu_interleave_size", Off),
    ("moe_shared_expert_glu_interleave_size", Off),
];

/// The classes that build a `GPTModel` from their fields, and do nothing else to it.
const PLAIN_PROVIDERS: [&str; 2] = ["GPTModelProvider", "GPTModelConfig"];
/// The modules whose functions give `GPTModel`'s own layers.
const STOCK_SPECS: [&str; 2] = ["megatron.bridge.models.gpt_provider", "megatron.core.models.gpt"];

impl Neutral {
    fn allows(&self, value: &Value) -> bool {
        match (self, value) {
            (Off, _) => !super::settings::is_on(value),
            (One, _) => value.number() == Some(1.0),
            (Word(_), Value::List(items)) => items.iter().all(|item| self.allows(item)),
            (Word(words), _) => words.iter().any(|word| word.eq_ignore_ascii_case(&value.as_key())),
        }
    }
}

impl StatedValue<'_> {
    pub(super) fn refused(&self) -> Error {
        self.refused_in("any model that ckpt can write for transformers")
    }

    pub(super) fn refused_in(&self, model: &str) -> Error {
        no_counterpart(format!("{} = {}", self.key(), self.value), model)
            .with_help("a plain `ckpt convert` exports the tensors under Megatron's names")
    }
}

/// Fails at the first such setting, and then for one that should be stated and is not.
pub fn require_none(settings: &MegatronSettings<'_>) -> Result<()> {
    let of_experts = if settings.is_on("num_experts") { OF_EXPERTS } else { &[] };
    let activation = activation(settings.dialect);
    for (name, neutral) in
        OF_ANY_MODEL.iter().chain(of_experts).chain(REQUIRED).chain([&activation])
    {
        if let Some(stated) = settings.get(name).filter(|stated| !neutral.allows(stated.value)) {
            return Err(stated.refused());
        }
    }
    for name in ["swiglu", "gated_linear_unit"] {
        if !settings.is_gated()
            && let Some(stated) = settings.get(name)
        {
            return Err(stated.refused());
        }
    }
    REQUIRED.iter().chain([&activation]).try_for_each(|(name, _)| settings.require(name).map(drop))
}

/// Fails for a model that was built by code of its own, which may change anything. Only the user
/// can vouch for a config of such a model.
pub fn require_stock_code(settings: &MegatronSettings<'_>) -> Result<()> {
    if settings.dialect != SettingsSource::RunConfig {
        return Ok(());
    }
    let is_plain = |class: &str| PLAIN_PROVIDERS.contains(&key::split_leaf(class).1);
    let is_stock = |spec: &str| STOCK_SPECS.iter().any(|module| key::under(spec, module).is_some());
    let provider = settings.text("_target_").filter(|class| !is_plain(class));
    let spec = settings.text("transformer_layer_spec._target_").filter(|spec| !is_stock(spec));
    provider.or(spec).map_or(Ok(()), |code| {
        Err(super::config::needs_a_config(format!(
            "the model was built by {code}, whose code may do more than its settings say"
        )))
    })
}

fn activation(dialect: SettingsSource) -> (&'static str, Neutral) {
    match dialect {
        SettingsSource::Arguments => ("swiglu", Word(&["True"])),
        SettingsSource::RunConfig => {
            ("activation_func._target_", Word(&["torch.nn.functional.silu"]))
        }
        SettingsSource::Nemo => ("activation", Word(&["swiglu", "fast-swiglu"])),
    }
}
