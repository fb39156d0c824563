"""Tiny random models of families whose names in memory are not those on disk, or that tie or transpose."""

import torch
import transformers as hf

TEXT = dict(vocab_size=64, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
DECODER = TEXT | dict(num_key_value_heads=1, pad_token_id=0, bos_token_id=1, eos_token_id=2)
VISION = dict(
    hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4
)
GPT2 = dict(vocab_size=64, n_embd=16, n_layer=1, n_head=2, n_positions=16, bos_token_id=1, eos_token_id=2)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=4, initializer_range=0.3)
ROTARY = dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1]))
IDS = torch.arange(3, 11)[None]


def qwen_vision(**settings):
    return dict(depth=1, hidden_size=16, intermediate_size=24, num_heads=2, out_hidden_size=16, **settings)


def bert_to_gpt2():
    config = hf.EncoderDecoderConfig.from_encoder_decoder_configs(hf.BertConfig(**TEXT), hf.GPT2Config(**GPT2))
    return hf.EncoderDecoderModel(config)


def llava(text_type, vision_type):
    text, vision = dict(model_type=text_type, **DECODER), dict(model_type=vision_type, **VISION)
    return hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(text_config=text, vision_config=vision, image_token_index=63)
    )


def qwen3_vl_moe():
    text = DECODER | EXPERTS | ROTARY | dict(head_dim=8)
    config = hf.Qwen3VLMoeConfig(text_config=text, vision_config=qwen_vision(deepstack_visual_indexes=[0]))
    return hf.Qwen3VLMoeForConditionalGeneration(config)


def qwen3_vl():
    text = DECODER | ROTARY | dict(head_dim=8, tie_word_embeddings=True)
    vision = qwen_vision(deepstack_visual_indexes=[0])
    return hf.Qwen3VLForConditionalGeneration(
        hf.Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True)
    )


def bart():
    sides = {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 24)]
    }
    return hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=64, d_model=16, **sides))


MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)),
    "tied llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, tie_word_embeddings=True)),
    "gemma2": lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**DECODER, head_dim=8)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2)),
    "neox": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**TEXT)),
    "tied neox": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**TEXT, tie_word_embeddings=True)),
    "opt": lambda: hf.OPTForCausalLM(hf.OPTConfig(**TEXT, ffn_dim=24, word_embed_proj_dim=16)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4, initializer_range=0.3)),
    "square mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(**DECODER | dict(intermediate_size=16), num_local_experts=4, initializer_range=0.3)
    ),
    "qwen3_moe": lambda: hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**DECODER, **EXPERTS)),
    "olmoe": lambda: hf.OlmoeForCausalLM(hf.OlmoeConfig(**DECODER, num_experts=4, num_experts_per_tok=2)),
    "granitemoe": lambda: hf.GraniteMoeForCausalLM(
        hf.GraniteMoeConfig(**DECODER, num_local_experts=4, initializer_range=0.3)
    ),
    "gpt_oss": lambda: hf.GptOssForCausalLM(
        hf.GptOssConfig(
            **DECODER | dict(intermediate_size=16),
            head_dim=8,
            num_local_experts=4,
            num_experts_per_tok=2,
            initializer_range=0.3,
        )
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)),
    "pretrained bert": lambda: hf.BertForPreTraining(hf.BertConfig(**TEXT)),
    "bare bert": lambda: hf.BertModel(hf.BertConfig(**TEXT)),
    "roberta": lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**TEXT)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    ),
    "bart": bart,
    "bert to gpt2": bert_to_gpt2,
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**VISION, num_labels=5)),
    "bare vit": lambda: hf.ViTModel(hf.ViTConfig(**VISION), add_pooling_layer=False),
    "llava": lambda: llava("llama", "clip_vision_model"),
    "llava of others": lambda: llava("mixtral", "siglip_vision_model"),
    "gemma3": lambda: hf.Gemma3ForConditionalGeneration(
        hf.Gemma3Config(text_config=DECODER | dict(head_dim=8), vision_config=VISION, mm_tokens_per_image=4)
    ),
    "qwen2_5_vl": lambda: hf.Qwen2_5_VLForConditionalGeneration(
        hf.Qwen2_5_VLConfig(text_config=DECODER | ROTARY, vision_config=qwen_vision(fullatt_block_indexes=[0]))
    ),
    "qwen3_vl": qwen3_vl,
    "qwen3_vl_moe": qwen3_vl_moe,
}


def build(name):
    torch.manual_seed(0)
    return MODELS[name]().eval()


@torch.no_grad()
def output(model):
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.linspace(-1, 1, 192).reshape(1, 3, 8, 8)}
    else:
        inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {})
    return model.eval()(**inputs)[0]


def load(folder):
    """As the class that its config names, which must want nothing more and leave nothing over."""
    cls = getattr(hf, hf.AutoConfig.from_pretrained(folder).architectures[0])
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model
