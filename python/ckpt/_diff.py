"""Comparing checkpoints."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

from . import _job, _native, _records
from ._arguments import OPENING, Patterns, Renames, View, included, listed, rename_rules
from ._checkpoint import Checkpoint, Source, opened
from ._errors import warn_of
from ._job import Progress
from .results import Candidate, Diff, Table

Transposes: TypeAlias = str | Iterable[str] | Mapping[str, Iterable[int] | None]

# The options of `open` that say which tensors are looked at.
_SCOPE = "view", "root", "dequantize", "int8_as"


def diff(
    a: Source,
    b: Source,
    *,
    include: Patterns | None = None,
    view: View | None = None,
    root: str | None = None,
    dequantize: bool = False,
    regex: bool = False,
    rename: Renames = (),
    transpose: Transposes = (),
    atol: float = 0.0,
    rtol: float = 0.0,
    structure: bool = False,
    metadata: bool = True,
    by: Literal["layer", "kind"] | None = None,
    same: bool = False,
    threads: int | None = None,
    progress: Progress = None,
) -> Diff:
    """Compares two checkpoints of any formats and layouts. `a` is the reference, and its view is that of both.

    Args:
        include: Compare only the tensors that these names, prefixes or globs match.
        rename: Rules that pair up tensors whose names differ.
        transpose: Regular expressions for kernels that are `[..., in, out]` where their partners are `[out, in, ...]`.
            A mapping gives each its order of axes, or `None` for that usual one.
        atol, rtol: Values are the same if `|a - b| <= atol + rtol * |a|`. Dtypes may then differ.
        structure: Compare only what the headers say.
        metadata: Whether to compare plain values and configs too.
        by: Also sum the differences up, in `groups`.
        same: Also name the tensors whose values are the same, in `unchanged`.
    """
    options = _comparing(locals())
    first = opened(a, view=view, root=root, dequantize=dequantize)
    found = _records.result(Diff, _job.run(first._call("diff", _beside(first, b), options), threads, progress))
    warn_of(found.notes)
    return found


def diff_each(
    a: Source,
    others: Iterable[Source],
    *,
    include: Patterns | None = None,
    view: View | None = None,
    root: str | None = None,
    dequantize: bool = False,
    regex: bool = False,
    rename: Renames = (),
    transpose: Transposes = (),
    atol: float = 0.0,
    rtol: float = 0.0,
    metadata: bool = True,
    threads: int | None = None,
    progress: Progress = None,
) -> Table[Candidate]:
    """The size and the error of each of `others` against `a`, the largest first. The options are `diff`'s."""
    options = _comparing(locals()) | {"structure": False, "by": None, "same": False}
    first = opened(a, view=view, root=root, dequantize=dequantize)
    sources = [others] if isinstance(others, Checkpoint) else listed(others)
    call = first._call("diff_each", [_beside(first, source) for source in sources], options)
    candidates = _records.result(Table[Candidate], _job.run(call, threads, progress))
    warn_of(note for candidate in candidates for note in candidate.diff.notes)
    return candidates


def _comparing(options: dict[str, Any]) -> dict[str, Any]:
    """`diff`'s options, in the few types that `_native` takes."""
    return options | {
        "include": included(options["include"]),
        "rename": rename_rules(options["rename"]),
        "transpose": _transpose_rules(options["transpose"]),
    }


def _transpose_rules(transpose: Transposes) -> list[str]:
    if not isinstance(transpose, Mapping):
        return listed(transpose)
    return [name if axes is None else f"{name}=>{','.join(map(str, axes))}" for name, axes in transpose.items()]


def _beside(first: Checkpoint, source: Source) -> _native.Checkpoint:
    """`source`, opened to be compared with `first`."""
    second = opened(source)
    if any(second._options[name] not in (OPENING[name], first._options[name]) for name in _SCOPE):
        raise ValueError("both sides are read in the view of the first; open that one as the second is opened")
    return second._native
