"""Tiny models of many families, with every kind of attention and of layer."""

import json

import torch
import transformers as hf

COMMON = dict(
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=4,
    num_attention_heads=4,
    vocab_size=70,
    max_position_embeddings=64,
    bos_token_id=0,
    eos_token_id=1,
    pad_token_id=2,
    initializer_range=0.2,
)
GROUPED = dict(num_key_value_heads=2, head_dim=16)
SLIDING = GROUPED | dict(sliding_window=8)
EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=16)
LATENT = EXPERTS | dict(
    num_key_value_heads=4,
    kv_lora_rank=12,
    q_lora_rank=16,
    qk_rope_head_dim=4,
    qk_nope_head_dim=8,
    v_head_dim=6,
    n_routed_experts=4,
    n_group=1,
    topk_group=1,
    first_k_dense_replace=2,
)
LINEAR = dict(linear_key_head_dim=4, linear_value_head_dim=4, linear_num_key_heads=2, linear_num_value_heads=2)
PER_LAYER = dict(vocab_size_per_layer_input=70, hidden_size_per_layer_input=4, num_kv_shared_layers=2)
ALTERNATING = dict(layer_types=["sliding_attention", "full_attention"] * 2)
SETTINGS = {
    "llama": GROUPED,
    "mistral": SLIDING,
    "qwen2": dict(num_key_value_heads=2, sliding_window=8, use_sliding_window=True, max_window_layers=2),
    "qwen3_moe": GROUPED | EXPERTS | dict(num_experts=4, decoder_sparse_step=2),
    "gemma2": SLIDING,
    "gemma3_text": SLIDING | dict(num_hidden_layers=7),
    "gemma4_text": SLIDING | PER_LAYER | ALTERNATING | dict(global_head_dim=32),
    "cohere2": dict(num_key_value_heads=2, sliding_window=8),
    "olmo3": SLIDING,
    "smollm3": GROUPED,
    "gpt_oss": SLIDING | dict(num_local_experts=4, num_experts_per_tok=2),
    "llama4_text": GROUPED
    | dict(attention_chunk_size=8, num_local_experts=2, intermediate_size_mlp=48, interleave_moe_layer_step=2),
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT | dict(index_head_dim=8, index_n_heads=2, index_topk=8),
    "qwen3_next": GROUPED | EXPERTS | LINEAR | dict(num_experts=4, shared_expert_intermediate_size=16),
    "lfm2": dict(num_key_value_heads=2, full_attn_idxs=[1, 2]),
    "jamba": dict(
        num_key_value_heads=2, num_experts=2, attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False
    ),
    "phi3": dict(num_key_value_heads=2),
    "gpt2": {},
    "gpt_neox": {},
    "gpt_bigcode": {},
    "gpt_neo": dict(attention_types=[[["global", "local"], 2]], window_size=8),
    "falcon": {},
    "bloom": {},
    "opt": dict(ffn_dim=48, word_embed_proj_dim=32),
}
# What older configs leave for transformers to work out.
WORKED_OUT = ("layer_types", "no_rope_layers", "moe_layers")


def save(folder, family, is_old=False):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **COMMON | SETTINGS[family])
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    if is_old and "layer_types" not in SETTINGS[family]:
        stated = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({key: stated[key] for key in stated if key not in WORKED_OUT}))
    return load(folder)


def load(folder, auto=hf.AutoModelForCausalLM):
    model, complaints = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(complaints.values()), complaints
    return model.eval().requires_grad_(False)
