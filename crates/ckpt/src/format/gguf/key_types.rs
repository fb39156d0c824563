//! The types that llama.cpp needs a GGUF's keys to have. It refuses a model over any other.
//!
//! The facts are from `gguf_writer.py` and `constants.py` of the `gguf` package 0.19.0, and from
//! llama.cpp's `src/llama-model-loader.cpp` (both MIT, by the ggml authors). A list has the type of
//! its items. Lists of text need no row.

use ckpt_numeric::DType;

use crate::format::{KeyType, NeededType};
use crate::model::key;

/// Each row has a type and its keys. A leading `*.` stands for whatever comes before: an
/// architecture's name, or an encoder's. A `*` further on stands for a number.
const KNOWN: &[(KeyType, &str)] = &[
    (
        KeyType::Text,
        "general.type general.architecture general.name general.author general.version
        general.organization general.finetune general.basename general.description
        general.quantized_by general.size_label general.license general.license.name
        general.license.link general.url general.doi general.uuid general.repo_url
        general.source.url general.source.doi general.source.uuid general.source.repo_url
        general.sampling.sequence
        general.base_model.*.name general.base_model.*.author general.base_model.*.version
        general.base_model.*.organization general.base_model.*.description general.base_model.*.url
        general.base_model.*.doi general.base_model.*.uuid general.base_model.*.repo_url
        general.dataset.*.name general.dataset.*.author general.dataset.*.version
        general.dataset.*.organization general.dataset.*.description general.dataset.*.url
        general.dataset.*.doi general.dataset.*.uuid general.dataset.*.repo_url
        tokenizer.ggml.model tokenizer.ggml.pre tokenizer.chat_template tokenizer.huggingface.json
        adapter.type *.tensor_data_layout *.rope.scaling.type *.projector_type",
    ),
    (
        KeyType::Number(DType::F32),
        "general.sampling.top_p general.sampling.min_p general.sampling.xtc_probability
        general.sampling.xtc_threshold general.sampling.temp general.sampling.penalty_repeat
        general.sampling.mirostat_tau general.sampling.mirostat_eta
        tokenizer.ggml.scores adapter.lora.alpha xielu.alpha_p xielu.alpha_n xielu.beta xielu.eps
        *.logit_scale *.attn_logit_softcapping *.router_logit_softcapping *.final_logit_softcapping
        *.expert_weights_scale *.expert_group_scale *.residual_scale *.embedding_scale
        *.activation_sparsity_scale *.swiglu_clamp_exp *.swiglu_clamp_shexp *.image_mean *.image_std
        *.attention.max_alibi_bias *.attention.clamp_kqv *.attention.layer_norm_epsilon
        *.attention.layer_norm_rms_epsilon *.attention.group_norm_epsilon *.attention.scale
        *.attention.output_scale *.attention.temperature_scale
        *.rope.freq_base *.rope.freq_base_swa *.rope.scale_linear *.rope.scaling.factor
        *.rope.scaling.alpha *.rope.scaling.attn_factor *.rope.scaling.yarn_log_multiplier
        *.rope.scaling.yarn_ext_factor *.rope.scaling.yarn_attn_factor
        *.rope.scaling.yarn_beta_fast *.rope.scaling.yarn_beta_slow",
    ),
    (
        KeyType::Number(DType::BOOL),
        "tokenizer.ggml.add_bos_token tokenizer.ggml.add_eos_token tokenizer.ggml.add_sep_token
        tokenizer.ggml.add_space_prefix tokenizer.ggml.remove_extra_whitespaces
        diffusion.shift_logits *.use_parallel_residual *.expert_weights_norm *.swin_norm
        *.attention.causal *.rope.scaling.finetuned *.ssm.dt_b_c_rms *.has_vision_encoder
        *.has_audio_encoder *.use_gelu *.use_silu *.is_deepstack_layers",
    ),
    (
        KeyType::Number(DType::I32),
        "general.sampling.top_k general.sampling.penalty_last_n general.sampling.mirostat
        split.tensors.count tokenizer.ggml.token_type *.rope.dimension_sections *.wa_layer_indexes",
    ),
    (KeyType::Number(DType::U16), "split.no split.count"),
    (KeyType::Number(DType::U8), "tokenizer.ggml.precompiled_charsmap"),
    (
        KeyType::Number(DType::U32),
        "general.quantization_version general.alignment general.file_type general.base_model.count
        general.dataset.count tokenizer.ggml.token_type_count tokenizer.ggml.bos_token_id
        tokenizer.ggml.eos_token_id tokenizer.ggml.unknown_token_id tokenizer.ggml.eot_token_id
        tokenizer.ggml.eom_token_id tokenizer.ggml.seperator_token_id tokenizer.ggml.mask_token_id
        tokenizer.ggml.padding_token_id
        *.vocab_size *.context_length *.embedding_length *.embedding_length_out *.features_length
        *.embedding_length_per_layer_input *.block_count *.leading_dense_block_count
        *.decoder_block_count *.decoder_start_token_id *.full_attention_interval
        *.feed_forward_length *.expert_feed_forward_length *.expert_shared_feed_forward_length
        *.expert_chunk_feed_forward_length *.expert_count *.expert_used_count *.expert_shared_count
        *.expert_group_count *.expert_group_used_count *.expert_gating_func *.experts_per_group
        *.moe_every_n_layers *.moe_latent_size *.interleave_moe_layer_step *.nextn_predict_layers
        *.rescale_every_n_layers *.time_mix_extra_dim *.time_decay_extra_dim *.token_shift_count
        *.pooling_type *.n_deepstack_layers *.shortconv.l_cache *.altup.active_idx
        *.altup.num_inputs *.wkv.head_size *.kda.head_dim
        *.attention.head_count *.attention.head_count_kv *.attention.key_length
        *.attention.value_length *.attention.key_length_mla *.attention.value_length_mla
        *.attention.key_length_swa *.attention.value_length_swa *.attention.shared_kv_layers
        *.attention.group_norm_groups *.attention.q_lora_rank *.attention.kv_lora_rank
        *.attention.decay_lora_rank *.attention.iclr_lora_rank *.attention.gate_lora_rank
        *.attention.value_residual_mix_lora_rank *.attention.relative_buckets_count
        *.attention.sliding_window *.attention.temperature_length
        *.rope.dimension_count *.rope.dimension_count_swa *.rope.scaling.original_context_length
        *.ssm.conv_kernel *.ssm.inner_size *.ssm.state_size *.ssm.time_step_rank *.ssm.group_count
        *.projection_dim *.patch_size *.image_size *.spatial_merge_size *.num_mel_bins",
    ),
];

pub fn needed(name: &str) -> Option<NeededType> {
    let unnumbered = key::kind(name);
    let names_it = |known: &str| match known.strip_prefix("*.") {
        Some(suffix) => name != suffix && key::ends_with(name, suffix),
        None => known == unnumbered,
    };
    let &(kind, _) = KNOWN.iter().find(|(_, keys)| keys.split_whitespace().any(names_it))?;
    Some(NeededType { kind, by: "llama.cpp" })
}
