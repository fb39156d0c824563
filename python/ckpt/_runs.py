"""A training's folder of saves."""

from collections.abc import Iterable
from typing import Any

from . import _job, _records
from ._arguments import OPENING, Path, completed, expanded, paths
from ._job import Progress
from .results import History, Pruning, Run


def saves(run: Path, *, threads: int | None = None, progress: Progress = None) -> Run:
    """Lists the saves in a run's folder: step, loss, metric, size, and whether each resumes."""
    return _records.result(Run, _job.run(_job.native("saves", expanded(run), OPENING), threads, progress))


def history(
    run: Path | Iterable[Path], *, threads: int | None = None, progress: Progress = None, **options: Any
) -> History:
    """Follows each layer through the saves of a run, and finds where one blows up. Damage raises nothing.

    Args:
        run: A folder of steps, or the paths of several saves. Those are sorted by their step numbers
            if each has its own, and else stay in their order.
        options: Any of `open`'s, such as `view`, `root` and `dequantize`.
    """
    call = _job.native("history", paths(run), completed("history", options, OPENING))
    return _records.result(History, _job.run(call, threads, progress))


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
    call = _job.native("prune", expanded(run), {"keep": rules, "strip_optimizer": strip_optimizer, "yes": yes})
    return _records.result(Pruning, _job.run(call, threads, progress))
