"""Making one model, or an adapter, of several."""

from collections.abc import Iterable
from typing import Any

from . import _job, _records
from ._arguments import OPENING, Path, Patterns, completed, expanded, numbers, optional_path, paths
from ._convert import EXPORTING, exporting, written
from ._errors import warn_of
from ._job import Executor, Progress
from .results import Conversion, Extraction


def merge(
    models: Path | Iterable[Path] | None,
    output: Path,
    *,
    method: str | None = None,
    ratio: float | Iterable[float] = (),
    base: Path | None = None,
    density: float | None = None,
    last: int | None = None,
    ema: float | None = None,
    seed: int = 0,
    recipe: Path | None = None,
    threads: int | None = None,
    progress: Progress = None,
    executor: Executor = None,
    **options: Any,
) -> Conversion:
    """Averages or merges checkpoints of any formats, layouts and namings, and writes the result as `convert` does.

    Args:
        models: Their paths or URLs. With `last` or `ema`, one path is a run. With `recipe`, None.
        method: `"linear"` (the default), `"slerp"`, `"nuslerp"`, `"task_arithmetic"`, `"ties"`, `"dare_linear"`,
            `"dare_ties"`, `"della"`, `"della_linear"`, `"breadcrumbs"`, `"breadcrumbs_ties"`, `"model_stock"`
            or `"passthrough"`.
        ratio: A weight for each model. By default they are equal, and add up to 1.
        base: The model that the others were tuned from.
        density: The share of each model's change that is kept, for the methods that prune.
        last: Take only the last so many saves.
        ema: Weigh the saves as a moving average with this decay does.
        seed: For DARE and DELLA. One seed gives the same bytes on any machine.
        recipe: A YAML file, as mergekit reads it, in place of the models and the arguments from `method` to `ema`.
        options: Any of `convert`'s, such as `dtype`, `quantize`, `resume` and `dry_run`, and any of `open`'s.
    """
    own = {"method": method, "ratio": numbers(ratio), "density": density, "last": last, "ema": ema, "seed": seed}
    own |= {"base": optional_path(base), "recipe": optional_path(recipe)}
    options = exporting(completed("merge", options, OPENING | EXPORTING)) | own
    call = _job.native("merge", paths(models), expanded(output), options)
    return written(_job.run(call, threads, progress, executor))


def extract_lora(
    base: Path,
    tuned: Path,
    output: Path,
    *,
    rank: int,
    config: Path | None = None,
    dtype: Any = None,
    include: Patterns | None = None,
    exclude: Patterns = (),
    regex: bool = False,
    resume: bool = False,
    part: str | None = None,
    dry_run: bool = False,
    force: bool = False,
    sync: bool = False,
    threads: int | None = None,
    progress: Progress = None,
    executor: Executor = None,
    **options: Any,
) -> Extraction:
    """Writes the LoRA adapter of `rank` that brings `base` nearest to `tuned`, as a folder that PEFT loads.

    Args:
        include, exclude: Take, or leave out, the changes of the tensors that match, by the models' names.
        dtype: Cast the adapter to this. By default the factors are float32.
        options: Any of `open`'s, for both models.

    The others are `convert`'s.
    """
    own = {name: value for name, value in locals().items() if name in EXPORTING}
    options = exporting(completed("extract_lora", options, OPENING) | own) | {"rank": rank}
    call = _job.native("extract_lora", paths([base, tuned]), expanded(output), options)
    extraction = _records.result(Extraction, _job.run(call, threads, progress, executor))
    warn_of(extraction.notes)
    return extraction
