"""`save_file`: a dict of arrays and lazy tensors, written as `convert` writes a checkpoint."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from . import _arrays, _job, _native
from ._arguments import Path, completed, expanded
from ._checkpoint import Checkpoint
from ._convert import EXPORTING, exporting, written
from ._errors import CheckpointError, make
from ._job import Progress
from ._lend import lend, place
from ._tensor import Tensor
from .results import Conversion

# Another process could not tell whether it has the same arrays, so a save is done at once.
_OPTIONS = {name: default for name, default in EXPORTING.items() if name not in ("resume", "part")} | {"force": True}


def save(
    tensors: Mapping[str, Any],
    filename: Path,
    metadata: Mapping[str, str] | None,
    *,
    threads: int | None = None,
    progress: Progress = None,
    **options: Any,
) -> Conversion:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a mapping from names to tensors, and not a {type(tensors).__name__}")
    # A mapping may make its values on demand, and an address tells ties only while its array lives.
    values = {name: _checked(name, value) for name, value in tensors.items()}
    sources = _sources(values.values())
    for source in sources:
        _require_no_variant_over_its_folder(source, expanded(filename))
        _require_no_shard_over_its_folder(source, expanded(filename))
    opening = sources[0]._options if sources else {}
    options = exporting(opening | completed("save_file", options, _OPTIONS))
    options["metadata"] = None if metadata is None else list(metadata.items())
    call = _job.native("save", _natives(values), [source._native for source in sources], expanded(filename), options)
    outcome = _job.run(call, threads, progress)
    for source in sources:
        if source._native.is_stale():
            source._refresh()
    return written(outcome)


def _checked(name: object, value: Any) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name is a str, and not {name!r}")
    if isinstance(value, np.generic):
        return np.asarray(value)
    if not isinstance(value, Tensor) and not _arrays.is_array(value):
        raise TypeError(f"{name!r} is a {type(value).__name__}, and not an array or a tensor")
    return value


def _sources(values: Iterable[Any]) -> list[Checkpoint]:
    """The checkpoints that the lazy tensors are from, first the one with most of their bytes."""
    sizes = Counter[Checkpoint]()
    for value in values:
        if isinstance(value, Tensor):
            sizes[value._checkpoint] += value.nbytes
    return [checkpoint for checkpoint, _ in sizes.most_common()]


def _require_no_variant_over_its_folder(source: Checkpoint, to: str) -> None:
    """A folder's weights are written under their plain names, which belong to another variant."""
    variant, folder = source._options["variant"], source._anchored
    if variant and os.path.isdir(to) and os.path.isdir(folder) and os.path.samefile(to, folder):
        message = f"{to}: the {variant} variant would stay as it is, and the main weights would be replaced"
        raise make("already-exists", message, file=to, help="name the variant's file, or write somewhere else")


def _require_no_shard_over_its_folder(source: Checkpoint, to: str) -> None:
    """Writing a folder replaces all its shards, and the program has seen only one of them."""
    file = source._anchored
    if not (os.path.isdir(to) and os.path.isfile(file) and os.path.samefile(to, os.path.dirname(file))):
        return
    try:
        whole = Checkpoint(to, {})
    except CheckpointError:
        return
    if set(source) < set(whole):
        message = f"{to}: only one of its files was opened, and the tensors of the others would be lost"
        raise make("already-exists", message, file=to, help="open the whole folder, or save to that one file")


def _natives(values: dict[str, Any]) -> list[tuple[str, _native.Tensor]]:
    """Tied arrays become one tensor, which is how the library knows a tie."""
    lent: dict[Hashable, _native.Tensor] = {}

    def native(name: str, value: Any) -> _native.Tensor:
        if isinstance(value, Tensor):
            return value._native
        try:
            key = place(value)
            if key not in lent:
                lent[key] = lend(value)
        except Exception as error:
            error.add_note(f"in the tensor {name!r}")
            raise
        return lent[key]

    return [(name, native(name, value)) for name, value in values.items()]
