"""The models under a folder."""

import json
from functools import partial

from . import _job, _native, _records
from ._checkpoint import Path, expanded
from ._errors import warn
from ._job import Progress
from .results import Scanned


def scan(folder: Path, *, duplicates: bool = False, threads: int | None = None, progress: Progress = None) -> Scanned:
    """Lists every model under a folder, the Hugging Face cache and Ollama's store included. Damage raises nothing.

    Args:
        duplicates: Find the models whose weights are equal, in any format. Only the likely ones are read in full.
    """
    text, _ = _job.run(partial(_native.scan, expanded(folder), duplicates), threads, progress)
    scanned = _records.build(Scanned, json.loads(text))
    for remark in [note.message for note in scanned.notes if note.severity == "warning"]:
        warn(remark)
    return scanned
