"""A tiny random model of each family and setting that `--as llama.cpp` writes, and tokenizers of each kind."""

import io
import json
import types

import sentencepiece
import tokenizers
import torch
import transformers as hf

TEXT = "It's 2026: the quick brown fox doesn't jump over 1234567 lazy dogs.\n\n  Naïve café, 東京!  " * 8
SIZES = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=1)
COMMON = SIZES | dict(
    vocab_size=320, max_position_embeddings=512, initializer_range=0.06, bos_token_id=0, eos_token_id=1
)
PADDED = dict(pad_token_id=2)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=256)
GROUPED_EXPERTS = dict(
    n_routed_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    n_group=2,
    topk_group=1,
    first_k_dense_replace=1,
)
LLAMA_3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_theta=5e4)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=128, rope_theta=1e4)
SPELLED_OUT_YARN = YARN | dict(beta_fast=32.0, beta_slow=1.0)
WINDOWED = dict(head_dim=32, query_pre_attn_scalar=32, sliding_window=8, attn_implementation="eager")
TWO_BASES = dict(
    full_attention=dict(rope_type="linear", factor=8.0, rope_theta=2e4),
    sliding_attention=dict(rope_type="default", rope_theta=300.0),
)
LONG = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 32, long_factor=[1 + at / 4 for at in range(32)])
FOUR_HEADS = dict(hidden_size=256, num_attention_heads=4)
LATENT = dict(kv_lora_rank=32, qk_nope_head_dim=24, qk_rope_head_dim=16, v_head_dim=20, num_key_value_heads=4)
GPT_OSS = dict(model_type="gpt_oss", head_dim=32, sliding_window=8, num_local_experts=4, num_experts_per_tok=2)
LINEAR = dict(
    num_hidden_layers=4,
    head_dim=64,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    rope_parameters=dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25, mrope_section=[3, 3, 2]),
)
GEMMA_4 = dict(
    vocab_size=320,
    num_hidden_layers=4,
    layer_types=["sliding_attention", "full_attention"] * 2,
    sliding_window=8,
    head_dim=16,
    global_head_dim=32,
)
MODELS = {
    "llama": dict(model_type="llama", attention_bias=True, mlp_bias=True, head_dim=32),
    "llama 3": dict(
        model_type="llama",
        tie_word_embeddings=True,
        rope_parameters=LLAMA_3 | dict(original_max_position_embeddings=32),
    ),
    "linear": dict(model_type="llama", rope_parameters=dict(rope_type="linear", factor=4.0, rope_theta=1e4)),
    "mistral": dict(model_type="mistral", sliding_window=None),
    "mixtral": dict(model_type="mixtral", num_local_experts=4),
    "ministral3": dict(
        model_type="ministral3",
        head_dim=32,
        rope_parameters=SPELLED_OUT_YARN
        | dict(
            original_max_position_embeddings=32, factor=16.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3
        ),
        **PADDED,
    ),
    "qwen2": dict(model_type="qwen2", rope_parameters=YARN),
    "qwen2_moe": dict(model_type="qwen2_moe", shared_expert_intermediate_size=256, **EXPERTS),
    "qwen3": dict(model_type="qwen3", head_dim=32),
    "qwen3_moe": dict(model_type="qwen3_moe", norm_topk_prob=True, **EXPERTS),
    "qwen3_5": dict(model_type="qwen3_5_text", **LINEAR),
    "qwen3_5_moe": dict(model_type="qwen3_5_moe_text", shared_expert_intermediate_size=64, **EXPERTS, **LINEAR),
    "qwen3_next": dict(
        model_type="qwen3_next",
        shared_expert_intermediate_size=64,
        **EXPERTS
        | LINEAR
        | dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25)),
    ),
    "lfm2": dict(
        model_type="lfm2", num_hidden_layers=3, full_attn_idxs=[1], block_multiple_of=32, block_ffn_dim_multiplier=1.3
    ),
    "gemma": dict(model_type="gemma", head_dim=32),
    "gemma2": dict(model_type="gemma2", attn_logit_softcapping=2.0, final_logit_softcapping=3.0, **WINDOWED),
    "gemma3": dict(model_type="gemma3_text", num_hidden_layers=6, rope_parameters=TWO_BASES, **WINDOWED),
    "gemma4": dict(
        model_type="gemma4_text",
        vocab_size_per_layer_input=320,
        hidden_size_per_layer_input=32,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        final_logit_softcapping=3.0,
        **GEMMA_4,
    ),
    "gemma4 with experts": dict(
        model_type="gemma4_text",
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=32,
        attention_k_eq_v=True,
        num_key_value_heads=2,
        num_global_key_value_heads=1,
        **GEMMA_4,
    ),
    "gemma4_unified": dict(model_type="gemma4_unified_text", **GEMMA_4),
    "phi": dict(model_type="phi", partial_rotary_factor=0.5),
    "phi3": dict(model_type="phi3", partial_rotary_factor=0.75, **PADDED),
    "long phi3": dict(
        model_type="phi3", original_max_position_embeddings=16, rope_parameters=LONG, **FOUR_HEADS, **PADDED
    ),
    "gpt2": dict(model_type="gpt2", n_inner=384),
    "gpt_neox": dict(model_type="gpt_neox", rotary_pct=0.5, rotary_emb_base=500),
    "serial gpt_neox": dict(model_type="gpt_neox", use_parallel_residual=False),
    "gpt_oss": GPT_OSS | dict(rope_parameters=SPELLED_OUT_YARN | dict(truncate=True)),
    "deepseek_v3": dict(
        model_type="deepseek_v3",
        q_lora_rank=48,
        n_shared_experts=2,
        rope_parameters=SPELLED_OUT_YARN | dict(mscale=1.0, mscale_all_dim=1.0),
        **LATENT | FOUR_HEADS | GROUPED_EXPERTS,
    ),
    "light deepseek_v3": dict(
        model_type="deepseek_v3", q_lora_rank=None, norm_topk_prob=False, **LATENT | FOUR_HEADS | GROUPED_EXPERTS
    ),
    "glm4": dict(model_type="glm4", head_dim=32, **PADDED),
    "glm4_moe": dict(
        model_type="glm4_moe",
        head_dim=32,
        attention_bias=True,
        use_qk_norm=True,
        routed_scaling_factor=1.5,
        **GROUPED_EXPERTS,
    ),
    "smollm3": dict(model_type="smollm3", num_hidden_layers=5, **PADDED),
    "olmo2": dict(model_type="olmo2", **PADDED),
    "olmo3": dict(
        model_type="olmo3",
        num_hidden_layers=5,
        sliding_window=8,
        rope_parameters=dict(full_attention=YARN, sliding_attention=dict(rope_type="default", rope_theta=1e4)),
        **PADDED,
    ),
    "olmoe": dict(
        model_type="olmoe", num_experts=4, num_experts_per_tok=2, num_key_value_heads=4, **FOUR_HEADS, **PADDED
    ),
    "granite": dict(
        model_type="granite",
        tie_word_embeddings=True,
        attention_multiplier=0.1,
        embedding_multiplier=3.0,
        residual_multiplier=0.5,
        logits_scaling=2.0,
    ),
    "cohere": dict(model_type="cohere", logit_scale=0.5, **PADDED),
    "cohere2": dict(model_type="cohere2", num_hidden_layers=5, sliding_window=8, logit_scale=0.5, **PADDED),
    "starcoder2": dict(model_type="starcoder2"),
    "falcon": dict(model_type="falcon", num_kv_heads=1),
    "grouped falcon": dict(model_type="falcon", new_decoder_architecture=True, num_kv_heads=2),
}

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
WORDS = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+END|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*END"
    r"|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)
GPT_4O = CASED_WORDS.replace("END", f"{CONTRACTIONS}?").replace("DIGITS", r"\p{N}{1,3}")
# The patterns that each of llama.cpp's pre-tokenizers cuts by, as the published tokenizer has them.
PATTERNS = {
    "llama-bpe": [WORDS.replace("DIGITS", r"\p{N}{1,3}")],
    "dbrx": [WORDS.replace("DIGITS", r"\p{N}{1,3}")],
    "qwen2": [WORDS.replace("DIGITS", r"\p{N}")],
    "qwen35": [CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + SPACES],
    "tekken": [CASED_WORDS.replace("END", "").replace("DIGITS", r"\p{N}")],
    "gpt-4o": [GPT_4O],
    "tiny_aya": [r"\d{1,3}(?=(?:\d{3})*\b)", GPT_4O],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ゠-ヿ]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
        "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}
BYTE_LEVEL_KINDS = ["gpt-2", "olmo", "smollm", "command-r", "falcon", *PATTERNS]
SPECIAL = ["<s>", "</s>", "<unk>"]


def byte_level_steps(kind):
    steps = tokenizers.pre_tokenizers
    cuts = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in PATTERNS.get(kind, [])]
    if kind == "dbrx":
        cuts = [steps.Split(tokenizers.Regex(PATTERNS[kind][0]), "removed", invert=True)]
    byte_level = steps.ByteLevel(add_prefix_space=False, use_regex=not cuts)
    if kind == "falcon":
        threes = steps.Split(tokenizers.Regex("[0-9][0-9][0-9]"), "isolated")
        return [steps.Punctuation("contiguous"), byte_level, steps.Digits(), threes]
    return [*cuts, *[steps.Digits(individual_digits=True)] * (kind in ("smollm", "command-r")), byte_level]


def trained(kind):
    steps, trainers = tokenizers.pre_tokenizers, tokenizers.trainers
    if kind in ("sentencepiece", "gemma4"):
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True, unk_token="<unk>"))
        tokenizer.pre_tokenizer = steps.Metaspace(prepend_scheme="first", split=False)
        if kind == "gemma4":
            tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
            tokenizer.pre_tokenizer = steps.Split(" ", "merged_with_previous")
        tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
        every_byte = [f"<0x{byte:02X}>" for byte in range(256)]
        words = [" " * (kind == "gemma4") + word for word in TEXT.split()]
        tokenizer.train_from_iterator(words, trainers.BpeTrainer(vocab_size=320, special_tokens=SPECIAL + every_byte))
        described = json.loads(tokenizer.to_str())
        described["added_tokens"] = described["added_tokens"][:3]
        return tokenizers.Tokenizer.from_str(json.dumps(described))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=kind in ("llama-bpe", "tekken", "gpt-4o")))
    if kind in ("olmo", "command-r", "qwen2"):
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.pre_tokenizer = steps.Sequence(byte_level_steps(kind))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=310, special_tokens=SPECIAL, initial_alphabet=steps.ByteLevel.alphabet())
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_tokens(["<tool>"])
    return tokenizer


def save_tokenizer_model(folder):
    """As Gemma's, with no space before the text."""
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=proto,
        model_type="bpe",
        vocab_size=316,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        bos_id=0,
        eos_id=1,
        unk_id=2,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    added = {"316": dict(content="<|user|>", special=True), "317": dict(content="<tool>", special=False)}
    settings = dict(tokenizer_class="LlamaTokenizer", add_bos_token=True, added_tokens_decoder=added)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    pieces = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    return types.SimpleNamespace(encode=lambda text: types.SimpleNamespace(ids=pieces.encode(text, add_bos=True)))


def save_tokenizer(folder, kind="gpt-2", *special):
    if kind == "tokenizer.model":
        return save_tokenizer_model(folder)
    tokenizer = trained(kind)
    tokenizer.add_special_tokens(list(special))
    if kind in ("llama-bpe", "sentencepiece", "gemma4"):
        first = tokenizers.processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", special_tokens=[("<s>", 0)])
        tokenizer.post_processor = first
    roles = dict(bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles).save_pretrained(folder)
    return tokenizer


@torch.no_grad()
def shaken(model):
    """Gains start as ones and biases as zeros, which would hide a mix-up."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 or name.endswith("bias"):
            tensor += 0.1 * torch.randn_like(tensor)
    return model.eval()


def save(folder, name, kind="gpt-2", *special, **changes):
    torch.manual_seed(0)
    settings = json.loads(json.dumps(COMMON | MODELS[name] | changes))
    model = shaken(hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**settings)))
    model.save_pretrained(folder)
    return model, save_tokenizer(folder, kind, *special)
