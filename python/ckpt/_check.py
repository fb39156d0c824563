"""Checking a checkpoint."""

import json

from . import _job, _records
from ._arguments import (
    OPENING,
    Path,
    expanded,
    optional_path,
)
from ._checkpoint import Checkpoint, Source
from ._job import Executor, Progress
from .results import (
    Report,
)


def check(
    source: Source,
    *,
    quick: bool = False,
    strict: bool = False,
    config: Path | None = None,
    base: Path | None = None,
    threads: int | None = None,
    progress: Progress = None,
    executor: Executor = None,
) -> Report:
    """Says all that is wrong with a checkpoint, or with each step in a folder. Damage raises nothing.

    Args:
        quick: Read only headers and pickles.
        strict: Take a checkpoint with a warning as not sound.
        config: A config, or a folder with one and a tokenizer, to hold the weights against.
        base: For an adapter, the model that it is to be loaded with.
        executor: `"ray"` reads on a Ray cluster that shares these files.
    """
    path, opening = source._pinned() if isinstance(source, Checkpoint) else (expanded(source), OPENING)
    options = opening | {"quick": quick, "strict": strict, "config": optional_path(config), "base": optional_path(base)}
    text, _ = _job.run(_job.native("check", path, options), threads, progress, executor)
    report, findings = json.loads(text)
    each = zip(report["checkpoints"], findings, strict=True)
    report["findings"] = [finding | {"checkpoint": checked["path"]} for checked, own in each for finding in own]
    return _records.build(Report, report | {"sound": all(checked["sound"] for checked in report["checkpoints"])})
