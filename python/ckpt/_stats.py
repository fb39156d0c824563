"""The statistics of a checkpoint's tensors."""

from typing import Literal

from ._arguments import View
from ._checkpoint import Source, opened
from ._job import Executor, Progress
from .results import Stats, Table


def stats(
    source: Source,
    *patterns: str,
    view: View | None = None,
    root: str | None = None,
    tag: str | None = None,
    dequantize: bool = False,
    regex: bool = False,
    by: Literal["layer", "kind"] | None = None,
    bins: int | None = None,
    threads: int | None = None,
    progress: Progress = None,
    executor: Executor = None,
) -> Table[Stats]:
    """As `Checkpoint.stats`."""
    checkpoint = opened(source, view=view, root=root, tag=tag, dequantize=dequantize)
    return checkpoint.stats(
        *patterns, regex=regex, by=by, bins=bins, threads=threads, progress=progress, executor=executor
    )
