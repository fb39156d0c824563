"""A folder of saves: listing them, and pruning them."""

import json
from collections.abc import Iterable
from functools import partial

from . import _job, _native, _records
from ._checkpoint import DEFAULTS, Path, expanded
from ._job import Progress
from .results import Pruning, Run


def saves(run: Path, *, threads: int | None = None) -> Run:
    """Lists the saves in a run's folder: step, loss, metric, size, and whether each resumes."""
    call = partial(_native.saves, expanded(run), DEFAULTS)
    return _records.build(Run, json.loads(_job.run(call, threads, False)[0]))


def prune(
    run: Path,
    keep: str | Iterable[str] = (),
    *,
    strip_optimizer: bool = False,
    yes: bool = False,
    threads: int | None = None,
    progress: Progress = None,
) -> Pruning:
    """Plans the removal of a run's old saves, and with `yes=True`, removes them.

    The newest save that resumes always stays, as does one that is being written or is linked to.

    Args:
        keep: Rules, in a list or with commas between: `"best"`, `"last"`, `"last:N"`, `"every:N"` for
            each Nth save, and `"steps:N"` for each step that is a multiple of N.
        strip_optimizer: Of the other saves, remove only the training state, and leave the weights.
    """
    rules = keep.split(",") if isinstance(keep, str) else list(keep)
    call = partial(_native.prune, expanded(run), {"keep": rules, "strip_optimizer": strip_optimizer, "yes": yes})
    return _records.build(Pruning, json.loads(_job.run(call, threads, progress)[0]))
