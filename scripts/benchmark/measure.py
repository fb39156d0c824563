"""Timing whole processes side by side."""

import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .tools import GNU_TIME


@dataclass(frozen=True)
class Runs:
    """How many warm runs a time is the median of."""

    usual: int
    # Of a program that takes seconds.
    slow: int

    def of(self, command: "Command") -> int:
        return self.slow if command.is_slow else self.usual


FULL, SHORT = Runs(usual=15, slow=3), Runs(usual=5, slow=1)


@dataclass(frozen=True)
class Command:
    """A program to time. It runs in an empty folder, where what it prints goes to the file `stdout`."""

    label: str
    argv: Sequence[str | Path]
    # What is dropped from the page cache before its cold run.
    reads: Sequence[Path]
    # Given that folder, raises unless the output is right.
    check: Callable[[Path], None] | None = None
    is_slow: bool = False
    before_each_run: Callable[[], object] | None = None
    # Whether its time is the first word that it prints, and not that of the process.
    times_itself: bool = False


@dataclass
class Timing:
    cold: float
    warm_runs: list[float] = field(default_factory=list)
    peak_runs: list[float] = field(default_factory=list)

    @property
    def warm(self) -> float:
        return statistics.median(self.warm_runs)

    @property
    def peak_mib(self) -> float:
        return statistics.median(self.peak_runs)


def measure(commands: Sequence[Command], out: Path, runs: Runs) -> list[Timing]:
    """Runs each command cold and checks its output. Then they take turns, so that noise meets them alike."""
    timings = []
    for command in commands:
        _evict(command.reads)
        timings.append(Timing(cold=run(command, out)[0]))
        if command.check:
            command.check(out)
    for turn in range(runs.usual):
        for command, timing in zip(commands, timings, strict=True):
            if turn < runs.of(command):
                seconds, peak_mib = run(command, out)
                timing.warm_runs.append(seconds)
                timing.peak_runs.append(peak_mib)
    shutil.rmtree(out)
    return timings


def run(command: Command, out: Path) -> tuple[float, float]:
    """The seconds that one run takes, and its peak resident memory in MiB."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    if command.before_each_run:
        command.before_each_run()
    # What is still to be written must not be charged to this run.
    os.sync()
    # A child of this process would count this one's memory in its peak. A child of GNU time does not.
    argv = [GNU_TIME, "--format=%M", *command.argv]
    with (out / "stdout").open("wb") as stdout:
        started = time.perf_counter()
        done = subprocess.run(argv, cwd=out, stdin=subprocess.DEVNULL, stdout=stdout, stderr=subprocess.PIPE, text=True)
        seconds = time.perf_counter() - started
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command.argv))} failed:\n{done.stderr}")
    if command.times_itself:
        seconds = float((out / "stdout").read_text().split()[0])
    return seconds, int(done.stderr.split()[-1]) / 1024


def files_in(path: Path) -> list[Path]:
    return [file for file in (path, *path.rglob("*")) if file.is_file()]


def _evict(paths: Sequence[Path]) -> None:
    # Only pages that are on the disk can be dropped.
    os.sync()
    for path in paths:
        for name in files_in(path):
            with name.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
