"""The arguments that several calls share, and their forms for `_native`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

from . import _arrays

Path: TypeAlias = str | os.PathLike[str]
View: TypeAlias = Literal["model", "optimizer", "stored"]
Patterns: TypeAlias = str | Iterable[str]
Renames: TypeAlias = Mapping[str, str] | Patterns

# The options of `open`, with their defaults.
OPENING: dict[str, Any] = {
    **dict.fromkeys(("root", "int8_as", "variant", "tag", "weights", "merge_rules")),
    "view": "model",
    "dequantize": False,
    "salvage": False,
}


def completed(function: str, options: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A function's `**options`, which must be among `defaults`, with the rest of those."""
    if unknown := options.keys() - defaults.keys():
        raise TypeError(f"{function}() got an unexpected keyword argument {min(unknown)!r}")
    return defaults | options


def expanded(path: Path) -> str:
    if not os.fsdecode(path):
        raise ValueError("the path is empty")
    return os.path.expanduser(os.fsdecode(path))


def anchored(path: Path) -> str:
    """`path`, such that it means the same in any working folder."""
    text = expanded(path)
    return text if "://" in text or os.path.isabs(text) else os.path.join(os.getcwd(), text)


def optional_path(path: Path | None) -> str | None:
    return None if path is None else expanded(path)


def paths(given: Path | Iterable[Path] | None) -> list[str]:
    # An open checkpoint is iterable, and the names of its tensors would pass for paths.
    if isinstance(given, Mapping):
        raise TypeError(f"expected paths, and not a {type(given).__name__}")
    return [expanded(path) for path in listed(given)]


def listed(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | os.PathLike) else list(items or ())


def numbers(given: float | Iterable[float]) -> list[float]:
    return list(given) if isinstance(given, Iterable) else [given]


def included(include: Patterns | None) -> list[str]:
    patterns = listed(include)
    if include is not None and not patterns:
        raise ValueError("include is empty, so no tensor would be taken")
    return patterns


def rename_rules(rename: Renames) -> list[str]:
    return [f"{old}=>{new}" for old, new in rename.items()] if isinstance(rename, Mapping) else listed(rename)


def byte_size(size: float | str | None) -> str | None:
    return str(int(size)) if isinstance(size, int | float) else size


def optional_dtype(dtype: Any) -> str | None:
    return None if dtype is None else _arrays.dtype_name(dtype)
