"""`diff` pairs a Hugging Face model with what llama.cpp's converter and quantizer make of it."""

import json

import gguf
import numpy as np
import pytest
import safetensors.numpy
from support import CORPUS, llama_cpp, run, run_json
from transformers import AutoModelForCausalLM

CASES = CORPUS / "hf-and-gguf"
MODELS = ["llama", "llama3", "mistral", "mixtral", "qwen2", "qwen2-moe", "qwen3", "qwen3-moe"]
# The relative error of each type on normal values. Rows in the wrong order would give more than 1.
ERRORS = {"Q8_0": (0.004, 0.007), "Q5_1": (0.03, 0.045), "Q4_0": (0.07, 0.1), "IQ4_NL": (0.06, 0.09)}
EXACT = ["--atol", "1e-30"]


def weights(model):
    return safetensors.numpy.load_file(CASES / model / "hf/model.safetensors")


def diff(*args, code):
    return json.loads(run("diff", *args, "--json", code=code).stdout)


def quantized(model, kind, folder):
    llama_cpp("llama-quantize", "--pure", CASES / model / "f16.gguf", folder / "q.gguf", kind, 1)
    return folder / "q.gguf"


@pytest.mark.parametrize("model", MODELS)
def test_the_converter_changes_no_value(model):
    sides = [CASES / model / "hf", CASES / model / "f16.gguf"]
    for a, b in (sides, sides[::-1]):
        found = run_json("diff", a, b, *EXACT)
        assert (found["only_a"], found["only_b"], found["changed"]) == ([], [], [])
        assert found["equal"] and found["same"] == len(weights(model))


@pytest.mark.parametrize("model", MODELS)
def test_without_a_tolerance_only_the_widened_tensors_differ(model):
    found = diff(CASES / model / "hf", CASES / model / "f16.gguf", code=1)
    changes = {(row["a"]["dtype"], row["b"]["dtype"], row["max_abs"]) for row in found["changed"]}
    assert changes == {("F16", "F32", 0)}


@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize("model", MODELS)
def test_every_quantized_tensor_has_a_small_error(tmp_path, model, kind):
    found = diff(CASES / model / "hf", quantized(model, kind, tmp_path), *EXACT, code=1)
    is_router = ("gate.weight", "shared_expert_gate.weight")
    matrices = [name for name, array in weights(model).items() if array.ndim == 2 and not name.endswith(is_router)]
    assert sorted(row["name"] for row in found["changed"]) == sorted(matrices)
    assert found["only_a"] == [] and found["same"] == len(weights(model)) - len(matrices)
    low, high = ERRORS[kind]
    for row in found["changed"]:
        assert row["b"]["dtype"] == kind and low < row["rel_l2"] < high and row["cosine"] > 0.99, row


def test_the_errors_are_those_that_gguf_py_finds(tmp_path):
    """The order of the rows has no bearing on the error, so the two GGUFs can be compared as they are."""
    path = quantized("llama", "Q4_0", tmp_path)
    before, after = (
        {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(file).tensors}
        for file in (CASES / "llama/f16.gguf", path)
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    changed = diff(CASES / "llama/hf", path, *EXACT, code=1)["changed"]
    assert len(changed) == 16
    for row in changed:
        name = names.get_name(row["name"], try_suffixes=[".weight"])
        error = before[name].astype(np.float64) - after[name]
        assert row["max_abs"] == pytest.approx(abs(error).max(), rel=1e-6)
        assert row["rel_l2"] == pytest.approx(np.linalg.norm(error) / np.linalg.norm(before[name]), rel=1e-6)


@pytest.mark.parametrize("model", ["llama3", "mixtral", "qwen2", "qwen2-moe", "qwen3-moe"])
def test_a_state_dict_with_stacked_experts_or_a_tied_head(tmp_path, model):
    state = AutoModelForCausalLM.from_pretrained(CASES / model / "hf", dtype="float16").state_dict()
    safetensors.numpy.save_file({name: tensor.numpy() for name, tensor in state.items()}, tmp_path / "m.safetensors")
    found = run_json("diff", tmp_path / "m.safetensors", CASES / model / "f16.gguf", *EXACT)
    assert found["equal"] and found["same"] == len(state)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("llama", "model.layers.1.self_attn.k_proj.weight"),
        ("llama", "model.layers.0.self_attn.q_proj.bias"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.2.w3.weight"),
        ("qwen3-moe", "model.layers.0.mlp.experts.10.down_proj.weight"),
    ],
)
def test_one_changed_value_is_found(tmp_path, model, name):
    changed = weights(model)
    changed[name].flat[-3] += 1
    safetensors.numpy.save_file(changed, tmp_path / "m.safetensors")
    [row] = diff(tmp_path / "m.safetensors", CASES / model / "f16.gguf", *EXACT, code=1)["changed"]
    assert (row["name"], row["share_changed"]) == (name, 1 / changed[name].size)
    assert row["max_abs"] == pytest.approx(1, abs=1e-3)
