"""Each decoder and encoder on one thread, beside ggml's own."""

import ctypes
import statistics
import subprocess
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from .checks import require
from .report import markdown, verdict
from .tools import GGML_KERNELS, build

# As many as the engine decodes at once. They stay in the core's cache.
VALUES = 1 << 16
# As in `examples/time_decode.rs`.
SAMPLES, CALLS = 101, 20
TURNS = 9
TYPES = """F16 BF16 Q1_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S
    IQ3_XXS IQ3_S IQ4_NL IQ4_XS TQ1_0 TQ2_0 MXFP4 NVFP4""".split()
ENCODED_TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()
COLUMNS = 1024
ENCODER_SAMPLES = 21


def table() -> str:
    return markdown(["Type", "ckpt:", "ggml:", "Ratio:", "Goal"], list(_rows()))


def encoders_table() -> str:
    """Millions of values a second, and our squared error as a share of ggml's."""
    program, random = build("--package", "ckpt-numeric", "--example", "time_encode"), np.random.default_rng(0)
    values = random.normal(0, 0.02, VALUES).astype(np.float32)
    importance = random.lognormal(0, 1, COLUMNS).astype(np.float32)
    rows = [_encoder_row(program, name, values, weights) for name in ENCODED_TYPES for weights in (None, importance)]
    return markdown(["Type", "Importance", "ckpt:", "ggml:", "Ratio:", "Goal", "Error:"], rows)


def _encoder_row(
    program: Path, name: str, values: NDArray[np.float32], importance: NDArray[np.float32] | None
) -> list[str]:
    elements, width = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    their_blocks = np.empty(VALUES // elements * width, np.uint8)
    kernel = ctypes.CDLL(str(GGML_KERNELS))[f"quantize_{_ggml_spelling(name)}"]
    kernel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p]
    source, target = values.ctypes.data, their_blocks.ctypes.data
    weights = None if importance is None else importance.ctypes.data

    def their_seconds(rows: int) -> float:
        times = timeit.repeat(lambda: kernel(source, target, rows, COLUMNS, weights), repeat=ENCODER_SAMPLES, number=1)
        return statistics.median(times)

    command: list[str | Path] = [program, name, str(0 if importance is None else COLUMNS), str(ENCODER_SAMPLES)]
    floats = (b"" if importance is None else importance.tobytes()) + values.tobytes()
    ours, theirs = [], []
    for _ in range(TURNS):
        done = subprocess.run(command, input=floats, capture_output=True, check=True)
        ours.append(float(done.stderr))
        # A call for no rows takes the time that ctypes adds.
        theirs.append(their_seconds(VALUES // COLUMNS) - their_seconds(0))

    error, their_error = (_error(name, blocks, values, importance) for blocks in (done.stdout, their_blocks.tobytes()))
    require(error <= their_error, name)
    speeds = [VALUES / statistics.median(seconds) / 1e6 for seconds in (ours, theirs)]
    ratio = speeds[0] / speeds[1]
    goal = 8 if name.endswith("_K") else 1
    return [
        name,
        "no" if importance is None else "yes",
        *(f"{speed:,.0f}" for speed in speeds),
        f"{ratio:.2f}×",
        verdict(f"{goal}×", ratio >= goal),
        f"{error / their_error:.1%}",
    ]


def _error(name: str, blocks: bytes, values: NDArray[np.float32], importance: NDArray[np.float32] | None) -> float:
    """The squared error, weighted by the importance if there is one."""
    decoded = np.empty_like(values)
    _ggml(name)(blocks, decoded.ctypes.data, decoded.size)
    squares = np.square(decoded - values, dtype=np.float64).reshape(-1, COLUMNS)
    return float(np.sum(squares if importance is None else squares * importance))


def _rows() -> Iterator[list[str]]:
    program, random = build("--package", "ckpt-numeric", "--example", "time_decode"), np.random.default_rng(0)
    spare = np.empty(VALUES + 16, np.float32)
    decoded = spare[-spare.ctypes.data % 64 // 4 :][:VALUES]
    for name in TYPES:
        elements, width = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        blocks = random.bytes(VALUES // elements * width)
        kernel, ours, theirs = _ggml(name), [], []
        for _ in range(TURNS):
            done = subprocess.run([program, name], input=blocks, capture_output=True, check=True)
            ours.append(float(done.stderr))
            # A call for no values takes the time that ctypes adds.
            idle, busy = (_seconds(kernel, blocks, decoded.ctypes.data, count) for count in (0, VALUES))
            theirs.append(busy - idle)
            require(np.array_equal(np.frombuffer(done.stdout, np.float32), decoded, equal_nan=True), name)
        speeds = [VALUES / statistics.median(seconds) / 1e9 for seconds in (ours, theirs)]
        ratio = speeds[0] / speeds[1]
        yield [name, *(f"{speed:.1f}" for speed in speeds), f"{ratio:.2f}×", verdict("1×", ratio >= 1)]


def _ggml(name: str) -> Callable[[bytes, int, int], None]:
    floats = {"F16": "ggml_cpu_fp16_to_fp32", "BF16": "ggml_cpu_bf16_to_fp32"}
    kernel = ctypes.CDLL(str(GGML_KERNELS))[floats.get(name, f"dequantize_row_{_ggml_spelling(name)}")]
    kernel.argtypes, kernel.restype = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64], None
    return kernel


def _ggml_spelling(name: str) -> str:
    return name.lower().replace("_k", "_K")


def _seconds(kernel: Callable[[bytes, int, int], None], blocks: bytes, out: int, count: int) -> float:
    return statistics.median(timeit.repeat(lambda: kernel(blocks, out, count), repeat=SAMPLES, number=CALLS)) / CALLS
