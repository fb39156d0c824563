"""How a long call is run: its threads, its progress, and its executor."""

import operator
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

from . import _native
from ._text import size

Progress: TypeAlias = bool | Callable[[str, int, int], object] | None
Executor: TypeAlias = Literal["ray"] | None

_PATIENCE_SECONDS = 0.5
_BAR_WIDTH = 24


@dataclass(frozen=True)
class Job:
    """What `_native` is told."""

    threads: int | None = None
    progress: Callable[[str, int, int], object] | None = None
    executor: Callable[[bytes], list[bytes]] | None = None
    assignment: tuple[bytes, str] | None = None


class _Bar:
    """One line on stderr, which terminals and notebooks both redraw at a carriage return."""

    def __init__(self, patience: float) -> None:
        self.due = time.monotonic() + patience
        self.width = 0

    def __call__(self, task: str, done: int, total: int) -> None:
        if time.monotonic() >= self.due:
            filled = _BAR_WIDTH * done // max(total, 1)
            amount = str if task == "parts" else size
            line = f"{task} [{'#' * filled:<{_BAR_WIDTH}}] {amount(done)} of {amount(total)}"
            self.width = max(self.width, len(line))
            print(f"\r{line:<{self.width}}", end="", file=sys.stderr, flush=True)
            self.due = time.monotonic() + 0.1

    def clear(self) -> None:
        if self.width:
            print(f"\r{'':<{self.width}}\r", end="", file=sys.stderr, flush=True)


def native(function: str, *args: Any) -> Callable[[Job], Any]:
    """A call of one of `_native`'s functions, which can be pickled to a worker."""
    return partial(_call_native, function, args)


def _call_native(function: str, args: tuple[Any, ...], job: Job) -> Any:
    return getattr(_native, function)(*args, job)


def run(call: Callable[[Job], Any], threads: int | None, progress: Progress, executor: Executor = None) -> Any:
    """Makes `call`. With an executor, it is pickled, and each worker makes it too."""
    if executor not in (None, "ray"):
        raise ValueError(f'executor is "ray" or None, and not {executor!r}')
    if threads is not None and operator.index(threads) < 1:
        raise ValueError("threads is 1 or more")
    bar = _Bar(0 if progress else _PATIENCE_SECONDS)
    if progress is None:
        progress = _is_watched()
    show = progress if callable(progress) else bar if progress else None
    on_ray = None
    if executor:
        from . import _ray

        on_ray = partial(_ray.run, partial(_ray.perform_call, call), cpus=threads, progress=show)
    try:
        return call(Job(threads, show, on_ray))
    finally:
        bar.clear()


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
