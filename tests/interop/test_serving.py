"""Quantized folders, held against compressed-tensors and loaded by transformers."""

import json
from functools import cache

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from support import assert_same, exported, hashes, run

PRESETS = {
    "fp8": "FP8_DYNAMIC",
    "fp8-block": "FP8_BLOCK",
    "int8": "W8A16",
    "int4": "W4A16",
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
}
SIZES = dict(vocab_size=96, hidden_size=128, num_hidden_layers=2, num_attention_heads=4, intermediate_size=256)
GROUPED = dict(SIZES, num_key_value_heads=2, head_dim=32)
VISION = dict(hidden_size=128, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2, image_size=28)
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**GROUPED, tie_word_embeddings=True),
    "gpt_neox": lambda: transformers.GPTNeoXConfig(**SIZES),
    "mixtral": lambda: transformers.MixtralConfig(**GROUPED, num_local_experts=3),
    "qwen2_moe": lambda: transformers.Qwen2MoeConfig(
        **GROUPED, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=128, shared_expert_intermediate_size=128
    ),
    "gpt_oss": lambda: transformers.GptOssConfig(**GROUPED, num_local_experts=2, num_experts_per_tok=2),
    "llava": lambda: transformers.LlavaConfig(
        text_config=dict(GROUPED, model_type="llama"),
        vision_config=dict(VISION, patch_size=14, model_type="clip_vision_model"),
        image_token_index=95,
    ),
}
TOKENS = torch.arange(3, 23)[None]


def auto(family):
    return transformers.AutoModelForImageTextToText if family == "llava" else transformers.AutoModelForCausalLM


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(family)
        auto(family).from_config(CONFIGS[family](), dtype=torch.bfloat16).save_pretrained(folder)
        return folder

    return save


def loaded(family, folder):
    model, info = auto(family).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def distance(found, wanted):
    return ((found.float() - wanted.float()).norm() / wanted.float().norm()).item()


@pytest.mark.parametrize("scheme", PRESETS)
@pytest.mark.parametrize("family", CONFIGS)
def test_transformers_loads_the_weights_that_we_meant(saved, tmp_path, family, scheme):
    run("convert", saved(family), tmp_path / "quantized", "--quantize", scheme)
    run("convert", tmp_path / "quantized", tmp_path / "plain", "--dequantize", "--dtype", "bf16")
    quantized, plain = loaded(family, tmp_path / "quantized"), loaded(family, tmp_path / "plain")
    with torch.no_grad():
        found, wanted = quantized(TOKENS).logits, plain(TOKENS).logits
    # FP8's schemes round the inputs too.
    assert distance(found, wanted) < (0.12 if scheme.startswith("fp8") else 0.02)
    weights = quantized.state_dict()
    for name, weight in plain.state_dict().items():
        assert distance(weights[name], weight) < 0.006 or not weight.any(), name

    source, stored = (load_file(path / "model.safetensors") for path in (saved(family), tmp_path / "quantized"))
    kept = {name for name, weight in source.items() if name in stored and stored[name].dtype == weight.dtype}
    assert_same({name: stored[name] for name in kept}, {name: source[name] for name in kept})
    for name, weight in source.items():
        is_kept = any(word in name for word in ("embed", "lm_head", "gate.", "router", "vision", "projector"))
        assert (name in kept) == (is_kept or weight.ndim != 2 or name.endswith("bias")), name


def by_the_reference(weight, arguments, joined):
    rows, columns = weight.shape
    height, width = arguments.block_structure or (1, arguments.group_size or columns)
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -rows % height))
    tiles = padded.reshape(-1, height, columns // width, width)
    global_scale = generate_gparam(joined.min().float(), joined.max().float()) if arguments.group_size == 16 else None
    scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments, global_scale)
    return fake_quantize(weight, scale, zero, arguments, global_scale=global_scale)


@pytest.mark.parametrize("scheme", PRESETS)
def test_the_settings_are_a_presets_and_the_error_is_no_greater(saved, tmp_path, scheme):
    notes = run("convert", saved("llama"), tmp_path / "out", "--quantize", scheme).stderr
    stated = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    ours = QuantizationConfig.model_validate(stated).config_groups["group_0"]
    preset = preset_name_to_scheme(PRESETS[scheme], ["Linear"])
    differences = {"zp_dtype", "observer"} | ({"strategy", "group_size"} if scheme == "int8" else set())
    assert ours.weights.model_dump(exclude=differences) == preset.weights.model_dump(exclude=differences)
    assert ours.input_activations == preset.input_activations

    source, decoded = load_file(saved("llama") / "model.safetensors"), exported(tmp_path / "out", "--dequantize")
    names = [f"model.layers.{layer}.self_attn.k_proj.weight" for layer in range(2)]
    theirs = []
    for name in names:
        joined = torch.cat([source[name.replace("k_proj", f"{letter}_proj")] for letter in "qkv"])
        theirs.append(by_the_reference(source[name], ours.weights, joined))
    wanted = torch.cat([source[name] for name in names])
    error = distance(torch.cat([decoded[name] for name in names]), wanted)
    assert error <= 1.002 * distance(torch.cat(theirs), wanted)
    assert f"2 tensors as {scheme}, {100 * error:.2f}% off" in notes


def test_matrices_that_a_server_joins_share_a_global_scale(saved, tmp_path):
    run("convert", saved("llama"), tmp_path / "out", "--quantize", "nvfp4")
    stored = load_file(tmp_path / "out/model.safetensors")
    for layers in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        assert len({stored[f"model.layers.0.{layer}_proj.weight_global_scale"].item() for layer in layers}) == 1


@pytest.mark.parametrize("scheme", PRESETS)
def test_parts_make_the_same_tensors(saved, tmp_path, scheme):
    flags = ["--quantize", scheme, "--max-shard-size", "40KB"]
    run("convert", saved("llama"), tmp_path / "whole", "--quantize", scheme)
    for part in ("2/2", "1/2"):
        run("convert", saved("llama"), tmp_path / "parts", *flags, "--part", part, "--threads", 1)
    assert hashes(tmp_path / "parts") == hashes(tmp_path / "whole")


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_a_cast_to_fp8_is_torchs_within_the_range(tmp_path, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    finite, largest = every[every.isfinite()], torch.finfo(getattr(torch, dtype)).max
    save_file({"weight": finite}, tmp_path / "in.safetensors")
    wanted = finite.clamp(-largest, largest).to(getattr(torch, dtype))
    assert_same(exported(tmp_path / "in.safetensors", "--dtype", dtype), {"weight": wanted})
