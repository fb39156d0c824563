"""A PEFT LoRA as llama.cpp's adapter file: it is the converter's, and llama.cpp computes with it what PEFT does."""

import json

import peft
import pytest
import reference
import safetensors.torch
import torch
from support import run
from test_for_llama_cpp import assert_same_logits, for_llama_cpp, random_sizes, tolerance_of, vision_language
from tiny_decoders import save, save_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def adapt(model, folder, **settings):
    torch.manual_seed(1)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**dict(r=4, lora_alpha=6) | settings))
    with torch.no_grad():
        for name, factor in adapted.named_parameters():
            if "lora_" in name:
                factor.normal_(std=0.06)
    adapted.save_pretrained(folder)
    return adapted.eval()


def assert_computes_as_peft(tmp_path, adapted, tokenizer, name):
    for_llama_cpp(tmp_path / "base", tmp_path / "base.gguf", "--dtype", "f32")
    for_llama_cpp(tmp_path / "adapter", tmp_path / "lora.gguf", "--config", tmp_path / "base")
    lora = ["--lora", tmp_path / "lora.gguf"]
    assert_same_logits(tmp_path / "base.gguf", adapted, tokenizer, *lora, tolerance=tolerance_of(name))


def assert_is_the_converters(tmp_path, *flags):
    flags = ["--base", tmp_path / "base", *flags]
    reference.convert(tmp_path / "adapter", tmp_path / "theirs.gguf", *flags, script="convert_lora_to_gguf.py")
    reference.assert_same_gguf(tmp_path / "lora.gguf", tmp_path / "theirs.gguf")


def without_the_card(folder):
    (folder / "README.md").unlink()


@pytest.mark.parametrize(
    "name, targets",
    [
        ("llama", "all-linear"),
        ("mistral", ["embed_tokens", "lm_head", "k_proj"]),
        ("qwen3", "all-linear"),
        ("gemma2", "all-linear"),
        ("phi3", "all-linear"),
        ("qwen3_moe", ["q_proj", "v_proj"]),
    ],
)
def test_it_is_the_converters_file_and_gives_pefts_logits(tmp_path, name, targets):
    model, tokenizer = save(tmp_path / "base", name, **random_sizes(name))
    adapted = adapt(model, tmp_path / "adapter", target_modules=targets)
    assert_computes_as_peft(tmp_path, adapted, tokenizer, name)
    without_the_card(tmp_path / "adapter")
    assert_is_the_converters(tmp_path)
    for_llama_cpp(tmp_path / "adapter", tmp_path / "lora.gguf", "--config", tmp_path / "base", "--dtype", "f16")
    assert_is_the_converters(tmp_path, "--outtype", "f16")


@pytest.mark.parametrize(
    "name, settings",
    [
        ("llama", dict(use_rslora=True, rank_pattern={"v_proj": 8}, alpha_pattern={"q_proj": 1})),
        ("gpt2", dict(fan_in_fan_out=True)),
        ("gpt_neox", {}),
        ("grouped falcon", {}),
        ("qwen3_5", {}),
    ],
)
def test_what_the_converter_gets_wrong_or_stops_at(tmp_path, name, settings):
    model, tokenizer = save(tmp_path / "base", name, **random_sizes(name))
    adapted = adapt(model, tmp_path / "adapter", target_modules="all-linear", **settings)
    assert_computes_as_peft(tmp_path, adapted, tokenizer, name)


def test_the_factors_of_a_vision_tower_are_left_out(tmp_path):
    model = vision_language("qwen2_5_vl")
    model.save_pretrained(tmp_path / "base")
    adapted = adapt(model, tmp_path / "adapter", target_modules=["q_proj", "up_proj"])
    assert_computes_as_peft(tmp_path, adapted, save_tokenizer(tmp_path / "base"), "qwen2_5_vl")


def test_the_factors_of_each_expert_are_stacked(tmp_path):
    """transformers 4 had a module for each expert, which PEFT adapted as any other."""
    model, tokenizer = save(tmp_path / "base", "qwen3_moe", **random_sizes("qwen3_moe"))
    factors = {}
    for layer, block in enumerate(model.model.layers):
        gates, ups = block.mlp.experts.gate_up_proj.data.chunk(2, dim=1)
        for kind, weights in dict(gate_proj=gates, up_proj=ups, down_proj=block.mlp.experts.down_proj.data).items():
            for expert, weight in enumerate(weights):
                down, up = 0.2 * torch.randn(2, weight.shape[1]), 0.2 * torch.randn(weight.shape[0], 2)
                weight += 1.5 * up @ down
                module = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{kind}"
                factors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    (tmp_path / "adapter").mkdir()
    safetensors.torch.save_file(factors, tmp_path / "adapter/adapter_model.safetensors")
    settings = dict(peft_type="LORA", r=2, lora_alpha=3, target_modules=["gate_proj", "up_proj", "down_proj"])
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(settings))
    assert_computes_as_peft(tmp_path, model, tokenizer, "qwen3_moe")
    assert_is_the_converters(tmp_path)


@pytest.mark.parametrize(
    "name, settings, word",
    [
        ("llama", dict(use_dora=True), "DoRA"),
        ("llama", dict(bias="all"), "bias"),
        ("llama", dict(modules_to_save=["norm"]), "norm"),
        ("llama", dict(trainable_token_indices=[3]), "embed_tokens"),
        ("llama 3", dict(target_modules=["lm_head"]), "also the head"),
        ("deepseek_v3", dict(target_modules=["q_b_proj"]), "ignore"),
    ],
)
def test_what_llama_cpp_would_not_apply_is_refused(tmp_path, name, settings, word):
    model, _ = save(tmp_path / "base", name, **random_sizes(name))
    adapt(model, tmp_path / "adapter", **dict(target_modules=["q_proj"]) | settings)
    flags = ["--as", "llama.cpp", "--config", tmp_path / "base"]
    said = run("convert", tmp_path / "adapter", tmp_path / "lora.gguf", *flags, code=2).stderr
    assert word in said
    assert "--merge-lora" in said
    assert not (tmp_path / "lora.gguf").exists()
