"""`info --context` and `--fit` give what transformers and llama.cpp allocate."""

import re

import pytest
import small_models
import torch
import transformers as hf
from support import llama_cpp, run, run_json
from tiny_decoders import MODELS, save

CONTEXT = 20


def cached_numbers(cache, context):
    """A sliding layer drops its oldest token after each step, and has room for it during the next."""
    total = 0
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            kept = [layer.keys, layer.values, *getattr(layer, "compressed_states", {}).values()]
            tokens = layer.keys.shape[-2]
            total += sum(it.numel() for it in kept) // tokens * min(tokens + 1, context)
    return total


@pytest.mark.parametrize("family", small_models.SETTINGS)
@pytest.mark.parametrize("is_old", [False, True])
def test_the_cache_is_that_of_transformers(tmp_path, family, is_old):
    model = small_models.save(tmp_path, family, is_old)
    cache = model(torch.arange(3, 3 + CONTEXT)[None], use_cache=True).past_key_values
    memory = run_json("info", tmp_path, "--context", CONTEXT)["memory"]
    assert memory["kv_cache"] == 2 * cached_numbers(cache, CONTEXT) > 0
    assert memory["weights"] == sum(
        it.nbytes for it in {it.data_ptr(): it for it in model.state_dict().values()}.values()
    )


def test_a_decoder_keeps_the_encoders_tokens_too(tmp_path):
    config = hf.T5Config(vocab_size=40, d_model=16, d_kv=6, d_ff=8, num_heads=2, num_layers=1, num_decoder_layers=3)
    model = hf.AutoModelForSeq2SeqLM.from_config(config).eval()
    model.save_pretrained(tmp_path)
    ids = torch.arange(CONTEXT)[None]
    cache = model(ids, decoder_input_ids=ids, use_cache=True).past_key_values
    wanted = sum(cached_numbers(it, CONTEXT) for it in (cache.self_attention_cache, cache.cross_attention_cache))
    assert run_json("info", tmp_path, "--context", CONTEXT)["memory"]["kv_cache"] == 2 * wanted


def allocated_mib(path, context, *flags):
    log = llama_cpp(
        "llama-debug", "-m", path, "-p", "a", "-c", context, "-t", 1, "--no-warmup", "-fit", "off", "-v", *flags
    )
    sizes = re.findall(r"llama_kv_cache: size = +([\d.]+) MiB", log.stdout + log.stderr)
    assert sizes, log.stderr
    return sum(map(float, sizes))


@pytest.mark.parametrize("name", [name for name in MODELS if " " not in name])
def test_the_cache_is_that_of_llama_cpp(tmp_path, name):
    save(tmp_path / "hf", name)
    run("convert", tmp_path / "hf", tmp_path / "model.gguf", "--as", "llama.cpp")
    for dtype in ["f16", "q8_0"][: 1 + (name == "gemma2")]:
        memory = run_json("info", tmp_path / "model.gguf", "--context", 9000, "--cache-dtype", dtype)["memory"]
        allocated = allocated_mib(tmp_path / "model.gguf", 9000, "-ctk", dtype, "-ctv", dtype)
        assert (memory["kv_cache"] + memory["kv_padding"]) / 2**20 == pytest.approx(allocated, abs=0.011)


def test_each_quantization_has_the_size_that_llama_quantize_gives_it(tmp_path):
    save(tmp_path / "hf", "qwen3_moe")
    run("convert", tmp_path / "hf", tmp_path / "model.gguf", "--as", "llama.cpp")
    of_folder, of_gguf = (run_json("info", tmp_path / it, "--fit", "1MB")["memory"] for it in ("hf", "model.gguf"))
    assert of_folder["fit"]["quantizations"][1:] == of_gguf["fit"]["quantizations"]
    for row in of_gguf["fit"]["quantizations"][::4]:
        llama_cpp("llama-quantize", tmp_path / "model.gguf", tmp_path / "small.gguf", row["name"], 1)
        assert run_json("info", tmp_path / "small.gguf")["bytes"] == row["weights"]
