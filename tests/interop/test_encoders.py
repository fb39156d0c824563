"""ggml decodes what our encoders write, and finds it no farther from the source than its own."""

import ctypes
import subprocess

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from support import BUILD, REPOSITORY

TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()
SHAPE = ROWS, COLUMNS = 128, 768
GGML = ctypes.CDLL(str(REPOSITORY / ".venv/llama.cpp/lib/libggml-base.so"))


def gpt2_rows(name):
    with safe_open(hf_hub_download("openai-community/gpt2", "model.safetensors"), "np") as model:
        # GPT-2 stores a layer's inputs along its first axis.
        return model.get_tensor(name).T[:ROWS, :COLUMNS]


def as_bf16(values):
    """With so few bits, a block's least and greatest values often have one magnitude."""
    return (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


SOURCES = {
    "normal": lambda random: random.normal(0, 0.02, SHAPE),
    "normal in BF16": lambda random: as_bf16(random.normal(0, 0.02, SHAPE)),
    "small": lambda random: random.normal(0, 0.001, SHAPE),
    "off centre": lambda random: random.normal(0.5, 1, SHAPE),
    "positive": lambda random: np.abs(random.normal(0, 1, SHAPE)),
    "uniform": lambda random: random.uniform(-1, 1, SHAPE),
    "heavy-tailed": lambda random: random.standard_t(3, SHAPE) * 0.02,
    "half zeros": lambda random: random.normal(0, 0.02, SHAPE) * random.integers(0, 2, SHAPE),
    "GPT-2 attention": lambda _: gpt2_rows("h.0.attn.c_attn.weight"),
    "GPT-2 feed-forward": lambda _: gpt2_rows("h.3.mlp.c_proj.weight"),
}
IMPORTANCES = {
    "none": lambda _: None,
    "even": lambda _: np.ones(COLUMNS, np.float32),
    "uneven": lambda random: random.lognormal(0, 1, COLUMNS).astype(np.float32),
    "a few loud columns": lambda random: random.lognormal(0, 3, COLUMNS).astype(np.float32),
}


def address(array):
    return None if array is None else ctypes.c_void_p(array.ctypes.data)


def ggml_function(prefix, dtype):
    return GGML[prefix + dtype.lower().replace("_k", "_K")]


def encoded_by_ggml(dtype, values, importance):
    elements, width = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
    blocks = np.empty(values.size // elements * width, np.uint8)
    shape = map(ctypes.c_int64, values.shape)
    ggml_function("quantize_", dtype)(address(values), address(blocks), *shape, address(importance))
    return blocks


def encoded_by_us(dtype, values, importance):
    weights = np.empty(0, np.float32) if importance is None else importance
    command = [BUILD / "examples/time_encode", dtype, str(weights.size), "1"]
    done = subprocess.run(command, input=weights.tobytes() + values.tobytes(), capture_output=True, check=True)
    return np.frombuffer(done.stdout, np.uint8)


def squared_error(encoder, dtype, values, importance):
    blocks = encoder(dtype, values, importance)
    decoded = np.empty_like(values)
    ggml_function("dequantize_row_", dtype)(address(blocks), address(decoded), ctypes.c_int64(values.size))
    squares = np.square(decoded - values, dtype=np.float64)
    return np.sum(squares if importance is None else squares * importance)


@pytest.mark.parametrize("weighting", IMPORTANCES)
@pytest.mark.parametrize("source", SOURCES)
def test_no_type_has_more_error_than_with_ggml(source, weighting):
    random = np.random.default_rng(0)
    values = np.ascontiguousarray(SOURCES[source](random), np.float32)
    importance = IMPORTANCES[weighting](random)
    worse = {}
    for dtype in TYPES:
        ours = squared_error(encoded_by_us, dtype, values, importance)
        theirs = squared_error(encoded_by_ggml, dtype, values, importance)
        if not ours <= theirs:
            worse[dtype] = ours / theirs
    assert not worse
