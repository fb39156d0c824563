"""Stands in for `safetensors.numpy`."""

from collections.abc import Mapping
from typing import Any

from ._arguments import Path
from ._compatible import safe_open
from ._save import save
from .results import Conversion

__all__ = ["load_file", "safe_open", "save_file"]


def load_file(filename: Path, *, backend: str = "mmap") -> dict[str, Any]:
    """Reads the model view of any checkpoint as NumPy arrays."""
    return safe_open(filename, "numpy", backend=backend).get_tensors()


def save_file(
    tensor_dict: Mapping[str, Any], filename: Path, metadata: Mapping[str, str] | None = None, **options: Any
) -> Conversion:
    """Streams NumPy arrays and lazy tensors to any file or folder that `ckpt.convert` writes.

    The checkpoint that most of the lazy bytes are from gives the config and the tokenizer, and the
    metadata unless that is given. What is at `filename` is replaced, even if it is that checkpoint.

    Args:
        options: Those of `convert` that say what to write, such as `dtype`, `config` and `max_shard_size`.
    """
    return save(tensor_dict, filename, metadata, **options)
