"""The analysis of a run."""

import json
import os
from collections.abc import Iterable
from functools import partial

from . import _job, _native, _records
from ._checkpoint import DEFAULTS, Path, View, expanded
from ._job import Progress
from .results import History


def history(
    run: Path | Iterable[Path],
    *,
    view: View = "model",
    root: str | None = None,
    dequantize: bool = False,
    threads: int | None = None,
    progress: Progress = None,
) -> History:
    """Follows each layer through the saves of a run, and finds where one blows up. Damage raises nothing.

    Args:
        run: A folder of steps, or the paths of several saves. Those are sorted by their step numbers
            if each has its own, and else stay in their order.
        view, root, dequantize: As for `open`.
    """
    options = DEFAULTS | {"view": view, "root": root, "dequantize": dequantize}
    paths = [run] if isinstance(run, str | os.PathLike) else run
    call = partial(_native.history, [expanded(path) for path in paths], options)
    return _records.build(History, json.loads(_job.run(call, threads, progress)[0]))
