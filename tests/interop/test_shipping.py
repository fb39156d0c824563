"""Real models, from where they are to a quantized GGUF in one command."""

import re
import shutil
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from sentencepiece import SentencePieceProcessor
from support import REPOSITORY, hashes, llama_cpp, run
from test_for_llama_cpp import last_logits, tokens

import ckpt

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]


def downloaded(name):
    return snapshot_download(name, allow_patterns=["model.safetensors", "*.json", "*.txt"], ignore_patterns="*/*")


def held_against(logits, model):
    """The perplexity and the KL divergence from `logits`, each with its standard error."""
    flags = ["--kl-divergence-base", logits, "--kl-divergence", "-c", 256]
    printed = llama_cpp("llama-perplexity", "-m", model, *flags)
    rows = (re.search(rf"Mean +{name} *: *([\d.]+) ± *([\d.]+)", printed.stdout) for name in (r"PPL\(Q\)", "KLD"))
    return [tuple(map(float, row.groups())) for row in rows]


@pytest.mark.parametrize("name", MODELS)
def test_perplexity_is_no_worse_than_with_llama_quantize(tmp_path, name):
    text, logits, whole = tmp_path / "text", tmp_path / "logits", tmp_path / "whole.gguf"
    text.write_text(topics["objects"] + topics["execmodel"])
    run("convert", downloaded(name), tmp_path / "ours.gguf", "--quantize", "Q4_K_M")
    run("convert", downloaded(name), whole, "--as", "llama.cpp")
    llama_cpp("llama-quantize", whole, tmp_path / "theirs.gguf", "Q4_K_M")
    llama_cpp("llama-perplexity", "-m", whole, "-f", text, "-c", 256, "--chunks", 4, "--kl-divergence-base", logits)
    ours, theirs = (held_against(logits, tmp_path / f"{whose}.gguf") for whose in ("ours", "theirs"))
    print(f"{name}: {ours} against {theirs}")
    # On so short a text, the divergence is the finer measure.
    for (found, _), (wanted, standard_error) in zip(ours, theirs, strict=True):
        assert found < wanted + standard_error


def test_a_zero_run_and_a_lora_in_one_call(tmp_path):
    save = shutil.copytree(REPOSITORY / "examples/tiny-llama-zero2", tmp_path / "run")
    run("convert", save, tmp_path / "base", "--as", "hf")
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    adapted = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    shutil.copy(REPOSITORY / "tests/corpus/hf-and-gguf/llama/hf/tokenizer.model", save)

    text = SentencePieceProcessor(str(save / "tokenizer.model")).decode(list(range(5, 15)))
    path = tmp_path / "model.gguf"
    ckpt.convert(save, path, merge_lora=[tmp_path / "adapter"], quantize="Q8_0")
    wanted = adapted(torch.tensor([tokens(path, text)])).logits[0, -1]
    assert (last_logits(path, text) - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize(("to", "scheme"), [("model.gguf", "Q4_K_M"), ("model", "int4")])
def test_from_the_hub_with_no_download(tmp_path, to, scheme):
    (tmp_path / "local").mkdir()
    run("convert", f"hf://{MODELS[0]}", tmp_path / to, "--quantize", scheme)
    ckpt.convert(downloaded(MODELS[0]), tmp_path / "local" / to, quantize=scheme)
    assert hashes(tmp_path / to) == hashes(tmp_path / "local" / to)
