"""transformers loads what `convert` writes."""

from pathlib import Path

import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from huggingface_hub import snapshot_download
from support import CORPUS, REPOSITORY, assert_same, run
from transformers import AutoModelForCausalLM, AutoTokenizer


def load_whole(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


def test_gpt2_goes_from_the_hub_cache_to_bf16_shards(tmp_path):
    wanted = ["model.safetensors", "config.json", "tokenizer*.json", "vocab.json", "merges.txt"]
    snapshot = Path(snapshot_download("openai-community/gpt2", allow_patterns=wanted))
    run("convert", snapshot.parents[1], tmp_path, "--dtype", "bf16", "--max-shard-size", "100MB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    original = AutoModelForCausalLM.from_pretrained(snapshot).bfloat16()
    assert_same(load_whole(tmp_path).state_dict(), original.state_dict())
    assert AutoTokenizer.from_pretrained(tmp_path).encode("Hello world") == [15496, 995]


def test_the_example_exports_as_deepspeed_exports_it(tmp_path):
    example = REPOSITORY / "examples/tiny-llama-zero2"
    run("convert", example, tmp_path)
    assert_same(load_whole(tmp_path).state_dict(), get_fp32_state_dict_from_zero_checkpoint(example))


def test_a_merged_tensor_parallel_model_loads(tmp_path):
    run("convert", CORPUS / "tensor-parallel/llama-2-shards", tmp_path)
    model = load_whole(tmp_path)
    assert (model.config.architectures, model.dtype) == (["LlamaForCausalLM"], torch.float16)
