"""The models under a folder."""

from . import _job, _records
from ._arguments import Path, expanded
from ._errors import warn_of
from ._job import Progress
from .results import Scanned


def scan(folder: Path, *, duplicates: bool = False, threads: int | None = None, progress: Progress = None) -> Scanned:
    """Lists every model under a folder, the Hugging Face cache and Ollama's store included. Damage raises nothing.

    Args:
        duplicates: Find the models whose weights are equal, in any format. Only the likely ones are read in full.
    """
    call = _job.native("scan", expanded(folder), duplicates)
    scanned = _records.result(Scanned, _job.run(call, threads, progress))
    warn_of(scanned.notes)
    return scanned
