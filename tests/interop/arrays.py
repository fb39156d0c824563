"""Random NumPy arrays, and what ckpt should list for them."""

import hashlib

import ml_dtypes
import numpy as np
from support import hashes

DTYPES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "int4": "I4",
    "uint64": "U64", "uint32": "U32", "uint16": "U16", "uint8": "U8", "uint4": "U4",
    "complex64": "C64", "complex128": "C128", "float4_e2m1fn": "F4",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ",
}  # fmt: skip


def sample(rng, name, shape):
    """Finite values. Integers cover their type's range."""
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    if "int" in name:
        span = ml_dtypes.iinfo(dtype)
        wide = np.uint64 if name == "uint64" else np.int64
        return np.asarray(rng.integers(span.min, span.max, shape, wide, endpoint=True)).astype(dtype)
    values = np.asarray(rng.standard_normal(shape))
    if dtype.kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values > 0 if name == "bool" else values).astype(dtype)


def described(arrays):
    def row(array):
        dtype = DTYPES[array.dtype.name]
        data = (array.byteswap() if array.dtype.byteorder == ">" else array).tobytes()
        if dtype in ("I4", "U4", "F4"):
            halves = np.frombuffer(data + bytes(len(data) % 2), np.uint8) & 15
            data = (halves[::2] | halves[1::2] << 4).tobytes()
        return dtype, list(array.shape), hashlib.sha256(data).hexdigest()

    return {name: row(np.asarray(array)) for name, array in arrays.items()}


def listed(path):
    return hashes(path, "--view", "stored")
