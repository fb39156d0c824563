"""Changing a checkpoint's values and tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _arrays, _job, _native, _records
from ._arguments import Path, Patterns, Renames, View, expanded, listed, optional_path, rename_rules
from ._checkpoint import Checkpoint, Source, opened
from ._errors import warn_of
from ._job import Progress
from ._lend import lend
from ._tensor import Tensor
from .results import Edited, Recovery


def edit(
    source: Source,
    values: Mapping[str, Any] | None = None,
    *,
    output: Path | None = None,
    in_place: bool = False,
    view: View | None = None,
    root: str | None = None,
    tag: str | None = None,
    lr: float | None = None,
    add: bool = False,
    eos: str | int | None = None,
    template: Path | None = None,
    delete: Patterns = (),
    regex: bool = False,
    rename: Renames = (),
    dry_run: bool = False,
    force: bool = False,
    sync: bool = False,
    threads: int | None = None,
    progress: Progress = None,
) -> Edited:
    """Changes values and tensors in every file that has them, all or none, and leaves the rest as it is.

    Args:
        values: From keys or globs to numbers, text, lists, arrays or tensors. A value keeps its stored
            type, unless its key ends in another, such as `:float` or `:u32`. `w[0:4]` sets a slice.
        output: Write an edited copy there.
        in_place: Change the files themselves, through a journal.
        lr: The learning rate, as a trainer is given it, in every place that a resume reads.
        add: Create the keys that do not exist.
        eos: The token, by its text or its id, that is to be the EOS of a model's folder or a GGUF.
        template: A file with the chat template that it is to have.
        delete: Remove what these keys, prefixes or globs match.
        rename: From regular expressions to their replacements.
        dry_run: List the changes, and write nothing.
    """
    options = dict(locals())
    has_output = output is not None
    if (has_output and in_place) or not (has_output or in_place or dry_run):
        raise ValueError("say where the result goes: output=PATH, or in_place=True, or dry_run=True to only look")
    options |= {
        "values": [(key, _plain(value)) for key, value in (values or {}).items()],
        "output": optional_path(output),
        "eos": None if eos is None else str(eos),
        "template": optional_path(template),
        "delete": listed(delete),
        "rename": rename_rules(rename),
    }
    if lr is None and eos is None and not (template or options["values"] or options["delete"] or options["rename"]):
        raise ValueError("there is nothing to change: give values, lr, eos, template, delete or rename")
    call = opened(source, view=view, root=root, tag=tag)._call("edit", options)
    try:
        outcome = _job.run(call, threads, progress)
    finally:
        # An edit that was rolled back has touched the files too.
        if in_place and isinstance(source, Checkpoint):
            source._refresh()
    edited = _records.result(Edited, outcome)
    warn_of(edited.notes)
    return edited


def recover(path: Path, *, dry_run: bool = False) -> list[Recovery]:
    """Undoes or finishes each edit in place that was cut short. With `dry_run`, it only says which it would do."""
    return _records.result(list[Recovery], _native.recover(expanded(path), dry_run))


def _plain(value: Any) -> Any:
    """`value` in the few types that `_native` takes."""
    if isinstance(value, Tensor):
        return value._native
    if _arrays.is_array(value):
        return lend(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value
