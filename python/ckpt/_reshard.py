"""Moving a ZeRO save to another number of ranks."""

from . import _job
from ._arguments import Path, expanded
from ._checkpoint import Source, opened
from ._convert import written
from ._job import Progress
from .results import Conversion


def reshard(
    source: Source,
    destination: Path,
    world_size: int,
    *,
    tag: str | None = None,
    dry_run: bool = False,
    force: bool = False,
    sync: bool = False,
    threads: int | None = None,
    progress: Progress = None,
) -> Conversion:
    """Writes a ZeRO save, with its optimizer's state, that DeepSpeed resumes on `world_size` ranks."""
    options = dict(locals())
    if not 1 <= world_size <= 1 << 20:
        raise ValueError(f"world_size is from 1 to {1 << 20}")
    call = opened(source, tag=tag)._call("reshard", expanded(destination), options)
    return written(_job.run(call, threads, progress))
